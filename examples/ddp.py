"""One of two DDP ranks runs out of memory. It recovers alone, and the ranks stay in step.

The memory cap is real, and needs Linux. In your own run, the one line to add is `MemGuard()`.
"""

import lightning.pytorch as pl
import torch
from torch import nn
from torch.nn.utils import parameters_to_vector
from torch.utils.data import DataLoader

from lightning_memguard import MemGuard
from lightning_memguard.probes.data_cap import host_cap, prepare_host


class Autoencoder(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(8, 1024), nn.GELU(), nn.Linear(1024, 8))

    def training_step(self, batch):
        return nn.functional.mse_loss(self.net(batch), batch)

    def on_train_end(self):
        first, second = self.all_gather(parameters_to_vector(self.parameters()).detach())
        self.print(f"Largest difference between the ranks: {(first - second).abs().max():.1e}")

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


def main():
    prepare_host()
    pl.seed_everything(0)
    trainer = pl.Trainer(
        callbacks=[MemGuard()],
        accelerator="cpu",
        strategy="ddp",
        devices=2,
        max_epochs=1,
        logger=False,
        enable_checkpointing=False,
        enable_model_summary=False,
    )
    data = DataLoader(torch.randn(192, 1024, 8), batch_size=32)
    # A batch takes about 400 MiB, which only rank 0 has.
    with host_cap((4000 if trainer.global_rank == 0 else 300) * 2**20):
        trainer.fit(Autoencoder(), data)


if __name__ == "__main__":
    main()
