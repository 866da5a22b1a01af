import os
from dataclasses import replace

import pytest
import torch

from lightning_memguard.cli.doctor import describe
from lightning_memguard.cli.main import main
from lightning_memguard.diagnosis.advice.machine import Machine, changes, visible_boards
from lightning_memguard.probes.cgroup import JobMemory
from lightning_memguard.probes.nvml import Board
from lightning_memguard.probes.process import MachineMemory, SharedMemory
from lightning_memguard.probes.startup import Startup, measure_startup
from lightning_memguard.units import GIB, MIB

FIRST = Board(0, "A100", "GPU-aa11", 40 * GIB, 0, ())
SECOND = Board(1, "A100", "GPU-bb22", 40 * GIB, 0, ())
BUSY = replace(FIRST, used_bytes=30 * GIB, processes=((812, None), (9041, 29 * GIB)))
DEVICES = (("A100", "aa11", 40 * GIB), ("A100", "bb22", 40 * GIB))
STARTUP = Startup("2.6.0+cu124", "cuda", 1.5, 400 * MIB, DEVICES, 0.5, 150 * MIB, 420 * MIB)
SETTING = {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}
HEALTHY = Machine(
    environment=SETTING,
    startup=STARTUP,
    boards=[FIRST, SECOND],
    memory=MachineMemory(256 * GIB, 200 * GIB),
    job=JobMemory(64 * GIB, GIB, 0),
    ulimits={},
    shared=SharedMemory(0, 32 * GIB),
    descriptor_limit=65536,
)


def variable(name, value):
    return {"environment": {**SETTING, name: value}}


def test_the_whole_text():
    machine = replace(
        HEALTHY,
        boards=[BUSY, SECOND],
        startup=replace(STARTUP, devices=DEVICES[::-1]),
        ulimits={"-d": 48 * GIB},
        **variable("CUDA_VISIBLE_DEVICES", "1,0"),
    )
    assert describe(machine).splitlines() == [
        "GPUs",
        "  GPU 0: A100, 30 GiB of 40 GiB in use",
        "    pid 9041: 29 GiB",
        "    pid 812: size unknown",
        "  GPU 1: A100, 0 bytes of 40 GiB in use",
        "",
        "Devices that torch sees",
        "  CUDA_VISIBLE_DEVICES='1,0'",
        "  cuda:0 is GPU 1: A100, 40 GiB",
        "  cuda:1 is GPU 0: A100, 40 GiB",
        "",
        "Allocator settings",
        "  PYTORCH_CUDA_ALLOC_CONF='expandable_segments:True'",
        "",
        "Host",
        "  Memory: 200 GiB of 256 GiB available",
        "  cgroup limit: 1 GiB of 64 GiB in use",
        "  ulimit -d: 48 GiB a process",
        "  Shared memory: 0 bytes of 32 GiB in use",
        "  Descriptor limit: 65536",
        "",
        "Start-up, paid by every process",
        "  import torch (2.6.0+cu124): 1.5 s, 400 MiB of host memory",
        "  Starting CUDA: 0.5 s, 150 MiB of host memory, 420 MiB on the device",
        "",
        "What to change",
        "  Trainer(devices=[0])  # cuda:1 already has 30 GiB of 40 GiB in use",
    ]


def test_a_healthy_machine_needs_nothing():
    assert describe(HEALTHY).endswith("What to change\n  Nothing.")


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ({"startup": Startup(failure="exit code -11")}, "Importing torch failed (exit code -11)"),
        ({"startup": replace(STARTUP, backend="cpu", devices=())}, "CUDA build of torch"),
        ({"startup": replace(STARTUP, devices=())}, "Update the driver"),
        (variable("CUDA_VISIBLE_DEVICES", ""), "hides every GPU"),
        (variable("CUDA_VISIBLE_DEVICES", "0,7,1"), "'7' names no GPU"),
        ({"boards": [FIRST, replace(SECOND, name="T4")]}, "CUDA_DEVICE_ORDER=PCI_BUS_ID"),
        ({"boards": [BUSY]}, "ps -fp 812,9041"),
        ({"job": JobMemory(64 * GIB, GIB, 2)}, "already killed 2"),
        ({"job": JobMemory(4 * GIB, 3 * GIB, None)}, "Raise this job's memory limit: only 1 GiB"),
        ({"memory": MachineMemory(8 * GIB, GIB)}, "Close other programs"),
        ({"ulimits": {"-v": 16 * GIB}}, "ulimit -v unlimited"),
        ({"shared": SharedMemory(0, 64 * MIB)}, "--shm-size"),
        ({"shared": SharedMemory(31 * GIB, 32 * GIB)}, "nearly full"),
        ({"descriptor_limit": 1024}, "ulimit -n"),
        ({"environment": {}}, "expandable_segments:True"),
        (variable("PYTORCH_ALLOC_CONF", "max_split_size_mb:64"), "unset PYTORCH_ALLOC_CONF"),
        ({"environment": {"PYTORCH_ALLOC_CONF": "backend:native"}}, "before 2.10"),
        (variable("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:true"), "takes no other"),
        (variable("PYTORCH_CUDA_ALLOC_CONF", "max_split_size_mb:16"), "at least 20"),
        (variable("PYTORCH_NO_CUDA_MEMORY_CACHING", "1"), "slows every step"),
    ],
)
def test_each_fault_gets_one_change(fault, words):
    (change,) = changes(replace(HEALTHY, **fault))
    assert words in change


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ("1, 0", [SECOND, FIRST]),
        ("GPU-bb", [SECOND]),
        ("1,-1,0", [SECOND]),
        ("MIG-cc33", [None]),
        ("0,0", []),
        ("GPU-", []),
        ("[0,1]", []),
    ],
)
def test_the_mapping_where_torch_gives_no_uuids(value, expected):
    machine = replace(HEALTHY, startup=Startup(), **variable("CUDA_VISIBLE_DEVICES", value))
    assert visible_boards(machine) == expected


def test_a_board_without_memory_and_foreign_text():
    board = Board(0, "Orin \x1b[2J™", "GPU-aa11", None, None, ())
    text = describe(replace(HEALTHY, boards=[board], shared=None, job=None, descriptor_limit=None))
    assert r"Orin \x1b[2J\u2122, reports no memory" in text


def test_on_this_machine(capsys):
    assert main(["doctor"]) == 0
    out = capsys.readouterr().out
    assert f"import torch ({torch.__version__}): " in out
    assert "Failed" not in out


@pytest.mark.parametrize(
    ("source", "timeout", "failure"),
    [
        ("print('noise', end=''); raise OSError('no libcudart')", 120, "OSError: no libcudart"),
        ("import os; os._exit(3)", 120, "exit code 3"),
        ("import time; time.sleep(600)", 0.5, "no answer in 0.5 s"),
    ],
)
def test_a_broken_torch_is_reported(tmp_path, monkeypatch, source, timeout, failure):
    (tmp_path / "torch.py").write_text(source)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    assert measure_startup(timeout) == Startup(failure=failure)


@pytest.mark.gpu
def test_starting_cuda_is_measured():
    startup = measure_startup()
    assert len(startup.devices) == torch.cuda.device_count()
    assert startup.cuda_seconds > 0
