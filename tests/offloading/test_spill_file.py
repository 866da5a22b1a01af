"""Blocks never overlap, and a file that cannot take one says why."""

import multiprocessing
import random
import signal
import sys
import time
from types import SimpleNamespace

import pytest
import torch

from lightning_memguard.offloading import spill_file
from lightning_memguard.offloading.offloader import Offloader
from lightning_memguard.offloading.spill_file import SpillFile
from lightning_memguard.units import GIB, MIB
from tests.offloading.meters import files_open_in
from tests.support.isolation import Isolated, run_isolated
from tests.support.memory_limit import MemoryLimit

pytestmark = [
    pytest.mark.cpu_only,
    pytest.mark.skipif(sys.platform != "linux", reason="reads /proc"),
]


def test_space_is_used_again_and_blocks_never_overlap(tmp_path):
    choose, file, live = random.Random(0), SpillFile(tmp_path / "made"), []
    for number in range(1000):
        live.append((number % 256, file.allocate(choose.randrange(1, 50_000)).fill_(number % 256)))
        while len(live) > choose.randrange(1, 16):
            value, storage = live.pop(choose.randrange(len(live)))
            assert torch.empty(0, dtype=torch.uint8).set_(storage).eq(value).all()
            assert storage.data_ptr() % 512 == 0
    assert len(files_open_in(tmp_path)) == 1
    del live, storage
    file.trim()
    assert (file.used_bytes, files_open_in(tmp_path)) == (0, [])


def refusal(directory=None, **options):
    with pytest.raises(OSError, match="cannot map") as caught:
        SpillFile(directory, **options).allocate(MIB)
    return caught.value.strerror.partition(": ")[2]


def refusal_of_large_files(directory):
    import resource

    resource.setrlimit(resource.RLIMIT_FSIZE, (MIB // 2, MIB // 2))
    return refusal(directory)


def test_blocks_that_the_disk_refuses_are_an_error_and_no_signal(tmp_path):
    assert run_isolated(refusal_of_large_files, tmp_path) == "File too large"


@pytest.fixture
def disk(monkeypatch):
    usage = SimpleNamespace(total=100 * GIB, free=50 * GIB)
    monkeypatch.setattr(spill_file.shutil, "disk_usage", lambda _: usage)
    return usage


def test_the_last_of_the_disk_is_left_to_others(tmp_path, disk):
    disk.free = GIB
    assert refusal(tmp_path) == "the disk has only 1 GiB left"


def test_the_disk_keeps_space_for_a_checkpoint(tmp_path, disk):
    disk.free, weights = GIB + 3 * MIB, torch.ones(MIB)
    offloader = Offloader(directory=tmp_path, long_lived=lambda: [weights])
    with pytest.raises(torch.OutOfMemoryError), MemoryLimit(0), offloader.watch() as usage:
        weights[:1024].sin()
    assert "the disk has only" in usage.problem


def test_in_a_pod_the_nodes_disk_is_not_filled_up_to_an_eviction(tmp_path, disk, monkeypatch):
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "set")
    disk.free = 14 * GIB
    assert refusal() == "the disk has only 14 GiB left"
    assert SpillFile(tmp_path).allocate(MIB).nbytes() == MIB


@pytest.mark.parametrize("kind", ["tmpfs", "ext4"])
def test_only_a_tmpfs_counts_as_host_memory(kind, tmp_path, monkeypatch):
    mounts = [SimpleNamespace(mountpoint=str(tmp_path), fstype=kind)]
    monkeypatch.setattr(spill_file.psutil, "disk_partitions", lambda all: mounts)
    if kind == "tmpfs":
        assert refusal(tmp_path / "inner", host_limit_bytes=MIB).startswith("it is a tmpfs")
    else:
        assert SpillFile(tmp_path / "inner", MIB).allocate(MIB).nbytes() == MIB


def test_a_forked_worker_keeps_what_it_saw_and_offloads_nothing():
    def work():
        go.wait()
        limit.limit_bytes = 8
        with pytest.raises(torch.OutOfMemoryError):
            torch.ones(1024)
        results.put(held[0].sum().item())

    context = multiprocessing.get_context("fork")
    go, results = context.Event(), context.SimpleQueue()
    with MemoryLimit(0) as limit, Offloader().watch():
        _keeps_the_segment, held = torch.ones(1024), [torch.ones(1024)]
        (worker := context.Process(target=work)).start()
        held.clear()
        _later = torch.zeros(1024)
    go.set()
    worker.join()
    assert (worker.exitcode, results.empty()) == (0, False)
    assert results.get() == 1024


def allocate_and_wait(folder):
    _storage = SpillFile(folder).allocate(MIB)
    time.sleep(60)


def test_a_killed_process_leaves_no_file(tmp_path):
    child = Isolated(allocate_and_wait, tmp_path)
    while child.process.is_alive() and not files_open_in(tmp_path, child.process.pid):
        time.sleep(0.02)
    child.kill()
    assert child.process.exitcode == -signal.SIGKILL
    assert list(tmp_path.iterdir()) == []
