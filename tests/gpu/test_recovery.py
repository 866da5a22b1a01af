"""Real CUDA failures, under a cap on the allocator."""

import contextlib
import gc

import lightning.pytorch as pl
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from lightning_memguard import OOMRecovery
from lightning_memguard.recovery.fallbacks import mixed_precision as amp
from lightning_memguard.units import MIB
from tests.support.isolation import run_isolated
from tests.support.steps import as_loader, distance, fit, kinds, messages

pytestmark = pytest.mark.gpu
CUDA = {"accelerator": "cuda", "devices": 1}
# At the start of each attempt. Recovery would undo a list on the module.
ALLOCATED = []


@contextlib.contextmanager
def cap(headroom_mib):
    gc.collect()
    torch.cuda.empty_cache()
    allowed = torch.cuda.memory_reserved() + headroom_mib * MIB
    torch.cuda.set_per_process_memory_fraction(allowed / torch.cuda.mem_get_info()[1])
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


class Wide(pl.LightningModule):
    """Its hidden layer takes 512 MiB below: two are live in forward, three in backward."""

    def __init__(self, dtype=torch.float32):
        super().__init__()
        torch.manual_seed(0)
        self.net = nn.Sequential(nn.Linear(8, 512), nn.GELU(), nn.Linear(512, 8)).to(dtype)

    def loss(self, z):
        return z.to(self.net[0].weight.dtype).square().mean()

    def training_step(self, batch, batch_idx):
        ALLOCATED.append(torch.cuda.memory_allocated())
        return self.loss(self.net(batch))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


def batches(shape, dtype=torch.float32):
    generator = torch.Generator().manual_seed(0)
    return as_loader([torch.randn(shape, dtype=dtype, generator=generator) for _ in range(4)])


@pytest.mark.parametrize("accumulate", [1, 2])
@pytest.mark.parametrize(("headroom_mib", "phase"), [(800, "forward"), (1350, "backward")])
def test_a_real_failure_ends_on_the_same_weights_and_frees_its_memory(
    headroom_mib, phase, accumulate
):
    data, options = batches((16, 8192, 8), torch.float64), {"accumulate_grad_batches": accumulate}
    free, model, guard = Wide(torch.float64), Wide(torch.float64), OOMRecovery()
    fit(free, data, **CUDA, **options)
    with cap(headroom_mib), pytest.raises(torch.OutOfMemoryError):
        fit(Wide(torch.float64), data, **CUDA, **options)
    ALLOCATED.clear()
    with cap(headroom_mib):
        fit(model, data, guard, **CUDA, **options)
    assert distance(model, free) < 1e-10
    assert f"out of memory in {phase}" in messages(guard, "oom_recovered")[0]
    assert max(ALLOCATED) - ALLOCATED[0] < 128 * MIB


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_a_row_that_fails_in_fp32_fits_in_half_precision(precision, monkeypatch):
    if precision == "fp16":
        monkeypatch.setattr(amp, "has_native_bf16", lambda _: False)
    elif not amp.has_native_bf16(torch.device("cuda")):
        pytest.skip("needs a GPU with bf16")
    data, free, model, guard = batches((1, 262144, 8)), Wide(), Wide(), OOMRecovery()
    fit(free, data, **CUDA)
    with cap(1200):
        fit(model, data, guard, **CUDA)
    assert precision in messages(guard, "amp_enabled")[0]
    assert 0 < distance(model, free) < 0.2 * distance(free, Wide())


def test_bce_loss_undoes_the_switch():
    class Binary(Wide):
        def loss(self, z):
            return F.binary_cross_entropy(z.sigmoid(), torch.ones_like(z))

    data, guard = batches((1, 262144, 8)), OOMRecovery()
    fit(Binary(), data, **CUDA)
    with cap(1200), pytest.raises(torch.OutOfMemoryError, match="unsafe to autocast"):
        fit(Binary(), data, guard, **CUDA)
    assert set(kinds(guard)) == {"oom_fatal"}
    assert guard.state_dict().get("amp") is None


class Fragments(Wide):
    """Leaves 1,000 MiB free in blocks of 250 MiB, each pinned by a neighbour, then wants 400."""

    def training_step(self, batch, batch_idx):
        def block(mib):
            return torch.empty(mib * MIB, dtype=torch.uint8, device="cuda")

        segments = [block(260) for _ in range(4)]
        del segments
        pairs = [(block(250), block(10)) for _ in range(4)]
        pins = [pin for _, pin in pairs]
        del pairs
        wanted = block(400)
        del pins, wanted
        return self.loss(self.net(batch))


def fragmented():
    data, guard = batches((4, 8, 8)), OOMRecovery()
    fit(Wide(), data, **CUDA)
    with cap(1300):
        fit(Fragments(), data, guard, **CUDA)
    return messages(guard, "oom_recovered")


def test_fragmentation_switches_expandable_segments_on():
    # In a process of its own, since the setting stays.
    (message,) = run_isolated(fragmented)
    assert "again whole" in message
    assert "expandable segments" in message
