"""A card that is short of memory without an error, on torch's real allocator."""

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback

from lightning_memguard import OOMRecovery
from lightning_memguard._compat.allocator_settings import set_allocator_settings
from lightning_memguard.probes.allocator import DeviceMemory
from lightning_memguard.trainer import allocator_pressure
from lightning_memguard.units import MIB
from tests.callbacks.models import Model, loader
from tests.support import mock_cuda
from tests.support.isolation import run_on_mock_cuda
from tests.support.trainers import quiet_trainer


def warnings_of(steps, *, mib, streams=1, others_mib=0, settings=""):
    """Each step takes `mib` on the next stream, and leaves it in that stream's cache."""
    mock_cuda.card().total_bytes, mock_cuda.card().others_bytes = 512 * MIB, others_mib * MIB
    set_allocator_settings(settings)
    pool = [torch.cuda.Stream() for _ in range(streams)]

    def allocate(trainer, module, batch, index):
        with torch.cuda.stream(pool[index % streams]):
            torch.empty(mib * MIB, dtype=torch.uint8, device="cuda")

    guard = OOMRecovery()
    quiet_trainer(LambdaCallback(on_train_batch_start=allocate), guard).fit(Model(), loader(steps))
    assert {event.kind for event in guard.events} <= {"allocator_pressure"}
    return [event.message for event in guard.events]


@pytest.mark.parametrize("settings", ["", "expandable_segments:True"])
def test_flushing_is_reported_once_and_advises_only_what_is_off(settings):
    (warning,) = run_on_mock_cuda(warnings_of, 130, mib=300, streams=2, settings=settings)
    assert "keeps flushing" in warning
    assert ("expandable_segments:True" in warning) == (not settings)


def test_a_full_card_that_serves_from_its_cache_is_quiet():
    assert run_on_mock_cuda(warnings_of, 130, mib=500) == []


def test_a_driver_that_spills_into_system_memory_is_reported():
    (warning,) = run_on_mock_cuda(warnings_of, 30, mib=700, others_mib=-1024)
    assert "on a GPU of 512 MiB" in warning
    assert "set_per_process_memory_fraction" in warning


@pytest.mark.parametrize(("device", "readings"), [("cpu", 0), ("cuda", 65)])
def test_a_healthy_run_seldom_reads_the_allocator(monkeypatch, device, readings):
    read = []
    memory = DeviceMemory(MIB, 2 * MIB, retries=7, total_bytes=8 * MIB)
    monkeypatch.setattr(allocator_pressure, "device_memory", lambda _: read.append(1) or memory)
    pressure = allocator_pressure.AllocatorPressure(torch.device(device))
    assert not any(pressure.warning() for _ in range(10_000))
    assert len(read) == readings
