"""The device probes on stand-ins for the drivers. tests/gpu has them on a real card."""

import os
from types import SimpleNamespace

import pynvml
import pytest
import torch

from lightning_memguard.probes import nvml
from lightning_memguard.probes.allocator import DeviceMemory, device_memory
from lightning_memguard.probes.sampler import column_readers
from lightning_memguard.units import MIB

CUDA = torch.device("cuda", 1)


def stat(current, peak=0):
    return {"all": {"current": current * MIB, "peak": peak * MIB}}


STATS = {
    "allocated_bytes": stat(600, peak=900),
    "reserved_bytes": stat(1000),
    "inactive_split_bytes": stat(250),
    "num_alloc_retries": 3,
}


def fake_backend(monkeypatch, backend, stats):
    answers = {
        "is_initialized": lambda: True,
        "memory_stats_as_nested_dict": lambda device: stats,
        "get_device_properties": lambda device: SimpleNamespace(total_memory=8000 * MIB, uuid="b"),
        "get_per_process_memory_fraction": lambda device: 0.5,
        "synchronize": pytest.fail,
        "reset_peak_memory_stats": pytest.fail,
    }
    for name, answer in answers.items():
        monkeypatch.setattr(backend, name, answer, raising=False)


def refuse(code):
    def query(*_):
        raise pynvml.NVMLError(code)

    return query


@pytest.fixture
def driver(monkeypatch):
    """Two boards, whose handles are their indices. Tests may replace any answer."""
    uuids = ["GPU-a", "GPU-b"]
    processes = [(os.getpid(), 1400 * MIB), (1, 2000 * MIB)]
    not_found = refuse(pynvml.NVML_ERROR_NOT_FOUND)

    def answer(name, function):
        monkeypatch.setattr(pynvml, f"nvml{name}", function)

    answer("Init", lambda: None)
    answer("DeviceGetCount", lambda: len(uuids))
    answer("DeviceGetHandleByIndex", int)
    answer(
        "DeviceGetHandleByUUID", lambda uuid: uuids.index(uuid) if uuid in uuids else not_found()
    )
    answer("DeviceGetIndex", int)
    answer("DeviceGetName", lambda handle: "Tesla T4")
    answer("DeviceGetUUID", uuids.__getitem__)
    answer(
        "DeviceGetMemoryInfo",
        lambda handle, version=None: SimpleNamespace(
            total=8192 * MIB, used=(3400 if version else 3600) * MIB
        ),
    )
    answer(
        "DeviceGetComputeRunningProcesses",
        lambda handle: [SimpleNamespace(pid=pid, usedGpuMemory=size) for pid, size in processes],
    )
    nvml._library.cache_clear()
    yield SimpleNamespace(answer=answer, uuids=uuids)
    nvml._library.cache_clear()


def device_columns(device):
    read = [reader() for reader in column_readers(device).values()]
    return {
        name: value
        for columns in read
        for name, value in columns.items()
        if name.startswith(("device_", "board_")) and value is not None
    }


def test_cuda_gives_every_column(monkeypatch, driver):
    fake_backend(monkeypatch, torch.cuda, STATS)
    assert device_columns(CUDA) == {
        "device_allocated_mib": 600,
        "device_reserved_mib": 1000,
        "device_peak_mib": 900,
        "device_limit_mib": 4000,
        "device_fragmentation_pct": 25,
        "device_retries_count": 3,
        "board_used_mib": 3400,
        "board_total_mib": 8192,
        "board_others_mib": 2000,
    }


def test_a_board_that_reports_no_memory_leaves_the_allocators_columns(monkeypatch, driver):
    fake_backend(monkeypatch, torch.cuda, STATS)
    driver.answer("DeviceGetMemoryInfo", refuse(pynvml.NVML_ERROR_NOT_SUPPORTED))
    assert {name.split("_")[0] for name in device_columns(CUDA)} == {"device"}
    assert [board.total_bytes for board in nvml.boards()] == [None, None]


def test_xpu_and_mps_give_what_they_have(monkeypatch):
    fake_backend(monkeypatch, torch.xpu, {"allocated_bytes": stat(1, 2), "reserved_bytes": stat(3)})
    expected = DeviceMemory(MIB, 3 * MIB, 2 * MIB, limit_bytes=4000 * MIB, total_bytes=8000 * MIB)
    assert device_memory(torch.device("xpu", 0)) == expected
    monkeypatch.setattr(torch.mps, "current_allocated_memory", lambda: MIB)
    monkeypatch.setattr(torch.mps, "driver_allocated_memory", lambda: 2 * MIB)
    monkeypatch.setattr(torch.mps, "recommended_max_memory", lambda: 10 * MIB, raising=False)
    monkeypatch.delenv("PYTORCH_MPS_HIGH_WATERMARK_RATIO", raising=False)
    assert device_columns(torch.device("mps")) == {
        "device_allocated_mib": 1,
        "device_reserved_mib": 2,
        "device_limit_mib": 17,
    }
    for ratio, limit in [("0.5", 5 * MIB), ("0.0", None), ("none", None)]:
        monkeypatch.setenv("PYTORCH_MPS_HIGH_WATERMARK_RATIO", ratio)
        assert device_memory(torch.device("mps")).limit_bytes == limit


def test_the_async_allocator_without_a_fraction_is_limited_by_the_device(monkeypatch):
    fake_backend(monkeypatch, torch.cuda, STATS)
    unlimited = (2**64 - 1) / (8000 * MIB)
    monkeypatch.setattr(torch.cuda, "get_per_process_memory_fraction", lambda device: unlimited)
    assert device_memory(CUDA).limit_bytes == 8000 * MIB


def test_an_old_xpu_backend_knows_no_fraction(monkeypatch):
    fake_backend(monkeypatch, torch.xpu, STATS)
    monkeypatch.delattr(torch.xpu, "get_per_process_memory_fraction")
    assert device_memory(torch.device("xpu", 0)).limit_bytes == 8000 * MIB


def test_a_cpu_and_a_device_that_is_not_started_give_nothing(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: False)
    monkeypatch.setattr(torch.cuda.memory, "is_initialized", lambda: False)
    assert device_columns(torch.device("cpu")) == device_columns(CUDA) == {}


def test_no_driver_gives_no_boards(driver):
    driver.answer("Init", refuse(pynvml.NVML_ERROR_LIBRARY_NOT_FOUND))
    assert (nvml.boards(), nvml.board_memory("b")) == ([], None)


def test_a_board_is_found_by_its_uuid_with_or_without_a_prefix(driver):
    driver.uuids.append("MIG-c")
    found = [nvml.board_memory(uuid) for uuid in ("a", "GPU-b", "c", "d")]
    assert [board and board.uuid for board in found] == ["GPU-a", "GPU-b", "MIG-c", None]


def test_an_old_driver_in_a_strict_container_gives_what_it_can(driver):
    missing = refuse(pynvml.NVML_ERROR_FUNCTION_NOT_FOUND)
    memory = SimpleNamespace(total=9, used=4)
    driver.answer(
        "DeviceGetMemoryInfo", lambda handle, version=None: missing() if version else memory
    )
    driver.answer("DeviceGetComputeRunningProcesses", refuse(pynvml.NVML_ERROR_NO_PERMISSION))
    assert nvml.board_memory("a") == nvml.Board(0, "Tesla T4", "GPU-a", 9, 4, ())


@pytest.mark.parametrize(
    ("processes", "others"),
    [
        pytest.param(((7, 1400), (8, 1100)), 3600, id="own pid is listed"),
        pytest.param(((70, 1400), (80, 600), (90, 3000)), 3600, id="host pids in a container"),
        pytest.param(((7, None),), None, id="Windows"),
        pytest.param((), None, id="no list"),
    ],
)
def test_the_share_of_other_processes(processes, others):
    board = nvml.Board(0, "", "", 8000, 5000, processes)
    assert board.others_bytes(pid=7, reserved_bytes=1000) == others
