"""A Fabric loop over a BatchNorm model runs out of memory, and ends on the same weights.

The memory cap is real, and needs Linux. In your own loop, the line to add is the `with`.
"""

import torch
from lightning.fabric import Fabric
from torch import nn
from torch.nn.utils import parameters_to_vector

from lightning_memguard import offload_on_oom
from lightning_memguard.probes.data_cap import host_cap, prepare_host


def train():
    torch.manual_seed(0)
    layers = [(nn.Linear(64, 64), nn.BatchNorm1d(64), nn.ReLU(), nn.Dropout()) for _ in range(12)]
    model = nn.Sequential(*sum(layers, ()), nn.Linear(64, 1))
    fabric = Fabric(accelerator="cpu")
    model, optimizer = fabric.setup(model, torch.optim.AdamW(model.parameters()))

    for step, rows in enumerate([256, 256, 8192, 256]):
        batch = torch.randn(rows, 64)
        with offload_on_oom() as offloading:
            fabric.backward(nn.functional.mse_loss(model(batch), batch[:, :1]))
            optimizer.step()
        optimizer.zero_grad()
        if offloading.offloaded_bytes:
            fabric.print(f"step {step}: offloaded {offloading.offloaded_bytes / 2**20:.0f} MiB")
    return parameters_to_vector(model.parameters()).detach()


def main():
    prepare_host()
    expected = train()
    with host_cap(32 * 2**20):
        weights = train()
    print(f"Largest difference from the uncapped run: {(weights - expected).abs().max():.1e}")


if __name__ == "__main__":
    main()
