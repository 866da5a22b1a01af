"""Free memory, on the real CUDA allocator, and with stand-ins for other drivers and the kernel."""

import math
import mmap
from types import SimpleNamespace

import psutil
import pytest
import torch

from lightning_memguard.probes import host, process
from lightning_memguard.probes.cgroup import JobMemory
from lightning_memguard.probes.data_cap import can_cap_host, host_cap
from lightning_memguard.probes.free_memory import (
    device_capacity_bytes,
    free_bytes,
    free_host_bytes,
    own_limits,
)
from lightning_memguard.units import GIB, MIB
from tests.probes.test_devices import CUDA, STATS, fake_backend
from tests.support import mock_cuda
from tests.support.isolation import run_isolated, run_on_mock_cuda

CPU = torch.device("cpu")


def refuse(*_):
    raise RuntimeError("not supported")


@pytest.fixture
def machine(monkeypatch, tmp_path):
    """100 GiB, of which 40 are available, and no cgroup."""
    memory = SimpleNamespace(total=100 * GIB, available=40 * GIB)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: memory)
    monkeypatch.setattr(process, "_ZFS_STATS", tmp_path / "arcstats")
    monkeypatch.setattr(host, "job_memory", lambda: None)
    return memory


def card(monkeypatch, backend=torch.cuda, *, free_mib, is_integrated=False):
    """The fraction allows 4,000 MiB. Of 1,000 reserved, 600 are allocated and 250 are gaps."""
    fake_backend(monkeypatch, backend, STATS)
    properties = SimpleNamespace(total_memory=8000 * MIB, is_integrated=is_integrated)
    monkeypatch.setattr(backend, "get_device_properties", lambda device: properties)
    monkeypatch.setattr(backend, "mem_get_info", lambda device: (free_mib * MIB, 8000 * MIB))


@pytest.mark.parametrize(("free_mib", "capacity_mib"), [(7000, 4000), (500, 1500)])
def test_the_fraction_or_the_driver_limits_a_card_and_gaps_are_not_free(
    monkeypatch, free_mib, capacity_mib
):
    card(monkeypatch, free_mib=free_mib)
    assert device_capacity_bytes(CUDA) == capacity_mib * MIB
    assert free_bytes(CUDA) == (capacity_mib - 600 - 250) * MIB
    assert own_limits(CUDA) == (0.5,)


def test_a_pluggable_allocator_has_no_known_limit(monkeypatch):
    card(monkeypatch, free_mib=500)
    monkeypatch.setattr(torch.cuda, "memory_stats_as_nested_dict", refuse)
    monkeypatch.setattr(torch.cuda, "get_per_process_memory_fraction", refuse)
    assert free_bytes(CUDA) == device_capacity_bytes(CUDA) == math.inf
    assert own_limits(CUDA) == ()


def test_an_integrated_gpu_may_use_the_page_cache(monkeypatch, machine):
    card(monkeypatch, free_mib=100, is_integrated=True)
    machine.available = 2000 * MIB
    assert device_capacity_bytes(CUDA) == 3000 * MIB


def test_an_intel_gpu_that_does_not_tell_its_free_memory_has_the_allocators_limit(monkeypatch):
    card(monkeypatch, torch.xpu, free_mib=0)
    monkeypatch.setattr(torch.xpu, "mem_get_info", refuse)
    assert device_capacity_bytes(torch.device("xpu", 0)) == 4000 * MIB


@pytest.mark.parametrize(("ratio", "capacity_gib"), [("1.7", 10), ("0.0", 10), ("0.5", 5)])
def test_mps_is_judged_by_what_metal_recommends(monkeypatch, ratio, capacity_gib):
    monkeypatch.setenv("PYTORCH_MPS_HIGH_WATERMARK_RATIO", ratio)
    monkeypatch.setattr(torch.mps, "current_allocated_memory", lambda: GIB)
    monkeypatch.setattr(torch.mps, "driver_allocated_memory", lambda: 2 * GIB)
    monkeypatch.setattr(torch.mps, "recommended_max_memory", lambda: 10 * GIB)
    assert device_capacity_bytes(torch.device("mps")) == capacity_gib * GIB
    assert free_bytes(torch.device("mps")) == (capacity_gib - 1) * GIB


def test_the_host_has_what_its_tightest_limit_leaves(monkeypatch, machine):
    assert (free_host_bytes(), free_host_bytes(share=0.75)) == (40 * GIB, 15 * GIB)
    monkeypatch.setattr(host, "job_memory", lambda: JobMemory(16 * GIB, 10 * GIB, None))
    assert (free_host_bytes(), free_host_bytes(share=0.5)) == (6 * GIB, 0)
    monkeypatch.setattr(host, "rss_bytes", lambda: GIB)
    monkeypatch.setattr(host, "worker_memory", lambda fresh: None)
    assert free_host_bytes(3 * GIB) == 2 * GIB


@pytest.mark.parametrize(("size_gib", "free_gib"), [(30, 66), (3, 40), (90, 100)])
def test_the_cache_of_zfs_is_free_above_its_minimum(machine, size_gib, free_gib):
    rows = {"hits": 7, "c_min": 4 * GIB, "size": size_gib * GIB, "l2_size": 500 * GIB}
    lines = [f"{name:<32}4    {value}\n" for name, value in rows.items()]
    process._ZFS_STATS.write_text("".join(["name                            type data\n", *lines]))
    assert free_host_bytes() == free_gib * GIB


def under_a_ulimit():
    host.machine_memory = lambda: process.MachineMemory(100 * GIB, 40 * GIB)
    host.job_memory = lambda: None
    found = [own_limits(CPU), free_bytes(CPU)]
    with host_cap(64 * MIB), mmap.mmap(-1, 16 * MIB, flags=mmap.MAP_PRIVATE):
        found += [len(own_limits(CPU)), free_bytes(CPU), free_host_bytes()]
        return [*found, free_host_bytes(with_ulimits=False)]


@pytest.mark.skipif(not can_cap_host(), reason="needs Linux")
def test_on_a_cpu_only_a_ulimit_makes_an_allocation_raise():
    left = pytest.approx(48 * MIB, abs=2 * MIB)
    assert run_isolated(under_a_ulimit) == [(), math.inf, 1, left, left, 40 * GIB]


def block(size):
    return torch.empty(size, dtype=torch.uint8, device="cuda")


def what_is_free_can_be_allocated_at_once():
    device = torch.device("cuda")
    with mock_cuda.headroom(200 * MIB):
        block(100 * MIB)
        _held = block(12 * MIB)  # From that cached segment, which can now not be given back.
        block(60 * MIB), block(90 * MIB)
        assert (free_bytes(device), device_capacity_bytes(device)) == (100 * MIB, 200 * MIB)
        block(100 * MIB)
        with pytest.raises(torch.OutOfMemoryError):
            block(102 * MIB)


def a_real_pluggable_allocator_has_no_known_limit():
    allocator = torch.cuda.CUDAPluggableAllocator("libc.so.6", "malloc", "free")
    torch.cuda.change_current_allocator(allocator)
    device = block(MIB).device
    with pytest.raises(RuntimeError):
        torch.cuda.get_per_process_memory_fraction()
    assert (free_bytes(device), own_limits(device)) == (math.inf, ())


@pytest.mark.parametrize(
    "check", [what_is_free_can_be_allocated_at_once, a_real_pluggable_allocator_has_no_known_limit]
)
def test_on_the_real_allocator(check):
    run_on_mock_cuda(check)
