"""MemoryMonitor against a real CUDA allocator and NVML."""

import gc
import subprocess
import sys

import pynvml
import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback

from lightning_memguard import MemoryMonitor, offload_on_oom
from lightning_memguard.probes import allocator, nvml
from lightning_memguard.probes.free_memory import free_bytes
from lightning_memguard.probes.overflow import overflow_bytes
from lightning_memguard.probes.sampler import column_readers
from lightning_memguard.units import MIB
from tests.callbacks.models import Model, loader
from tests.gpu.capped import cap
from tests.support.trainers import quiet_trainer

pytestmark = pytest.mark.gpu

DEVICE = torch.device("cuda", 0)
NEIGHBOUR = """
import sys, torch
held = torch.ones(2**30, dtype=torch.uint8, device="cuda:0")
torch.cuda.synchronize()
print("ready", flush=True)
sys.stdin.read()
"""


def columns():
    return {
        name: value for read in column_readers(DEVICE).values() for name, value in read().items()
    }


class Elementwise(torch.nn.Module):
    """16 MiB of weights and no matrix product, whose cuBLAS workspaces would count as allocated."""

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(2048, 2048))

    def forward(self, batch):
        return batch * self.weight[: len(batch)]


def fit(*callbacks, **options):
    model = Model(Elementwise())
    trainer = quiet_trainer(*callbacks, accelerator="cuda", devices=1, **options)
    trainer.fit(model, loader(3, width=2048))


@pytest.fixture
def board():
    torch.ones(1, device=DEVICE).sum().item()
    uuid = allocator.device_uuid(DEVICE)
    board = uuid and nvml.board_memory(uuid)
    if not board or board.used_bytes is None:
        pytest.skip("NVML gives no memory for this device")
    return board


def test_the_allocators_figures_are_torchs_own():
    held = torch.empty(64 * MIB, dtype=torch.uint8, device=DEVICE)
    torch.empty(128 * MIB, dtype=torch.uint8, device=DEVICE)
    peak = torch.cuda.max_memory_allocated(DEVICE)
    read = columns()
    assert read["device_allocated_mib"] * MIB == torch.cuda.memory_allocated(DEVICE) >= held.nbytes
    assert read["device_reserved_mib"] * MIB == torch.cuda.memory_reserved(DEVICE)
    assert read["device_peak_mib"] * MIB == peak == torch.cuda.max_memory_allocated(DEVICE)
    assert 0 <= read["device_fragmentation_pct"] <= 100


def test_overflow_memory_is_not_counted_as_the_cards():
    with cap(64 * MIB):
        torch.cuda.reset_peak_memory_stats()
        before, free_before = columns(), free_bytes(DEVICE)
        with offload_on_oom():
            held = torch.ones(256 * MIB, dtype=torch.uint8, device=DEVICE)
            during, free_during, overflow = columns(), free_bytes(DEVICE), overflow_bytes(DEVICE)
    assert overflow >= held.nbytes
    assert free_during == pytest.approx(free_before, abs=64 * MIB)
    for name in ("device_allocated_mib", "device_reserved_mib", "device_peak_mib"):
        assert during[name] <= before[name] + 64


def test_the_limit_follows_the_per_process_fraction():
    total = torch.cuda.get_device_properties(DEVICE).total_memory
    torch.cuda.set_per_process_memory_fraction(0.5, DEVICE)
    try:
        assert columns()["device_limit_mib"] * MIB == pytest.approx(total / 2, rel=0.01)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0, DEVICE)


@pytest.mark.whole_card
def test_the_boards_figures_agree_with_nvml_and_follow_an_allocation(board):
    torch.cuda.empty_cache()
    before = columns()
    held = torch.ones(512 * MIB, dtype=torch.uint8, device=DEVICE)
    torch.cuda.synchronize()
    after = columns()
    direct = pynvml.nvmlDeviceGetMemoryInfo(pynvml.nvmlDeviceGetHandleByUUID(board.uuid))
    free, _ = torch.cuda.mem_get_info(DEVICE)
    assert after["board_total_mib"] * MIB == direct.total
    assert (
        after["device_reserved_mib"] <= after["board_used_mib"] <= (direct.total - free) / MIB + 64
    )
    grown = after["board_used_mib"] - before["board_used_mib"]
    reserved = after["device_reserved_mib"] - before["device_reserved_mib"]
    assert grown == pytest.approx(reserved, abs=128)
    assert after["device_allocated_mib"] >= held.nbytes / MIB


@pytest.mark.real_gpu
@pytest.mark.whole_card
def test_a_second_process_on_the_card_counts_as_others(board):
    before = columns()
    if before["board_others_mib"] is None:
        pytest.skip("NVML lists no processes here")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", NEIGHBOUR], **pipes) as neighbour:
        assert neighbour.stdout.readline() == "ready\n"
        during = columns()
    assert during["board_others_mib"] - before["board_others_mib"] >= 1000
    assert during["device_reserved_mib"] == before["device_reserved_mib"]


def test_the_footprint_on_the_device():
    fit()  # Lightning frees the cuBLAS workspaces of earlier tests, which would lower the baseline.
    gc.collect()
    monitor = MemoryMonitor()
    fit(monitor)
    peaks = monitor._history.peaks()
    assert monitor.events == []
    assert (peaks["parameters_mib"], peaks["gradients_mib"]) == (16, 16)
    assert peaks["optimizer_state_mib"] == pytest.approx(32, abs=0.01)
    stages = "before_setup", "model_on_device", "after_backward", "after_optimizer_step"
    used = [peaks[f"footprint_{stage}_mib"] for stage in stages]
    assert [size - used[0] for size in used] == pytest.approx([0, 16, 32, 64], abs=3)


@pytest.mark.real_gpu
def test_sampling_does_not_synchronise():
    """The stream is kept busy, and still is when the monitor's hook has returned."""
    idle = []
    busy = LambdaCallback(on_train_batch_end=lambda *_: torch.cuda._sleep(4 * 10**9))
    look = LambdaCallback(
        on_train_batch_end=lambda *_: idle.append(torch.cuda.current_stream().query())
    )
    torch.ones(1, device=DEVICE)
    columns()  # Starting NVML can take longer than the stream stays busy.
    monitor = MemoryMonitor()
    fit(busy, monitor, look, log_every_n_steps=1)
    assert idle == [False] * 3
    assert monitor.history().device_allocated_mib.count() == 4
