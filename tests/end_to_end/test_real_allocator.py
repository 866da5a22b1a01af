"""The real allocator fails, under a cap on a process of its own."""

import gc

import lightning.pytorch as pl
import pytest
import torch
from torch import nn

from lightning_memguard import MemGuard, OOMRecovery
from lightning_memguard.probes.data_cap import can_cap_host, host_cap
from lightning_memguard.units import MIB
from tests.support.isolation import run_isolated
from tests.support.steps import as_loader, distance, fit, kinds, messages

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not can_cap_host(), reason="needs RLIMIT_DATA")]


class Wide(pl.LightningModule):
    def __init__(self, dtype):
        super().__init__()
        torch.manual_seed(0)
        self.net = nn.Sequential(nn.Linear(8, 512), nn.GELU(), nn.Linear(512, 8)).to(dtype)
        self.losses = []

    def training_step(self, batch, batch_idx):
        loss = self.net(batch).to(batch.dtype).square().mean()
        # Kept with its graph, which a failed attempt must let go of.
        self.losses.append(loss)
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


def capped(shape, dtype, headroom_mib, guard, batches=2, **options):
    torch.backends.mkldnn.enabled = False
    generator = torch.Generator().manual_seed(0)
    data = as_loader([torch.randn(shape, dtype=dtype, generator=generator) for _ in range(batches)])
    free, plain, guarded = Wide(dtype), Wide(dtype), Wide(dtype)
    fit(free, data, **options)
    with pytest.raises(RuntimeError, match="DefaultCPUAllocator"), host_cap(headroom_mib * MIB):
        fit(plain, data, **options)
    del plain
    gc.collect()
    with host_cap(headroom_mib * MIB):
        fit(guarded, data, guard, **options)
    return distance(guarded, free), kinds(guard), messages(guard, "oom_recovered")


@pytest.mark.parametrize("headroom_mib", [100, 165], ids=["forward", "backward"])
def test_a_real_failure_is_survived_with_the_same_weights(headroom_mib):
    options = {"accumulate_grad_batches": 2}
    gap, counts, texts = run_isolated(
        capped, (16, 1024, 8), torch.float64, headroom_mib, MemGuard(), **options
    )
    assert gap < 1e-10
    assert set(counts) == {"oom_recovered", "offload_enabled"}
    assert "changes self.losses" in texts[0]


def test_a_real_step_fails_in_fp32_and_fits_in_bf16():
    gap, counts, _ = run_isolated(
        capped, (1, 32768, 8), torch.float32, 150, OOMRecovery(offload=False), 1
    )
    assert counts["amp_enabled"] == 1
    assert 0 < gap < 1e-3
