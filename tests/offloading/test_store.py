"""Copies come back as they were, and a store that cannot take one says why."""

import os
import random
import signal
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from lightning_memguard import offload_on_oom
from lightning_memguard.offloading import spill_file
from lightning_memguard.offloading.offloader import Offloader
from lightning_memguard.offloading.store import Store
from lightning_memguard.probes import host
from lightning_memguard.probes.cgroup import JobMemory
from lightning_memguard.units import GIB, KIB
from tests.offloading import models
from tests.offloading.meters import Meter, files_open_in
from tests.support.isolation import Isolated, run_isolated

pytestmark = [
    pytest.mark.cpu_only,
    pytest.mark.skipif(sys.platform != "linux", reason="reads /proc"),
]
GRID = torch.arange(120.0).view(2, 3, 4, 5)


@pytest.mark.parametrize(
    "tensor",
    [
        GRID,
        GRID.bfloat16(),
        GRID > 7,
        GRID.contiguous(memory_format=torch.channels_last),
        GRID[1, :, 1:, ::2],
        GRID[0, 0, 0].expand(3, 5),
        GRID[1, 1, 1, 1],
        GRID[:0],
        torch.complex(GRID, GRID).conj(),
        torch.nn.Parameter(GRID),
    ],
)
def test_a_copy_comes_back_as_it_was(tensor, tmp_path):
    stored = Store(tmp_path / "made").put(tensor)
    for _ in range(2):
        torch.testing.assert_close(stored.load(), tensor, rtol=0, atol=0, check_stride=True)


def test_space_is_used_again_and_copies_never_overlap(tmp_path):
    choose, store, live = random.Random(0), Store(tmp_path), []
    for number in range(1000):
        tensor = torch.full((choose.randrange(256),), number, dtype=torch.int32)
        live.append((tensor, store.put(tensor)))
        while len(live) > choose.randrange(1, 16):
            tensor, stored = live.pop(choose.randrange(len(live)))
            assert torch.equal(stored.load(), tensor)
    links = Path("/proc/self/fd").iterdir()
    (file,) = [link for link in links if os.path.realpath(link).startswith(f"{tmp_path}/")]
    assert file.stat().st_size < 16 * KIB
    store.close()
    assert files_open_in(tmp_path) == []


def problem_with(directory):
    offloader = Offloader(directory=directory)
    with pytest.raises(torch.OutOfMemoryError, match="Tried to allocate"):
        models.run(models.batch_norm, Meter(300 * KIB), offloader)
    assert offloader.next_budget_bytes is None
    return offloader.problem


def problem_with_small_files(directory):
    import resource

    resource.setrlimit(resource.RLIMIT_FSIZE, (100 * KIB, 100 * KIB))
    return problem_with(directory)


def test_a_write_that_fails_gives_the_reason(tmp_path):
    problem = run_isolated(problem_with_small_files, tmp_path)
    assert problem == f"cannot write to {tmp_path}: File too large"


def test_the_last_of_the_disk_is_left_to_others(tmp_path, monkeypatch):
    disk = SimpleNamespace(total=100 * GIB, used=99 * GIB, free=GIB)
    monkeypatch.setattr(spill_file.shutil, "disk_usage", lambda _: disk)
    assert problem_with(tmp_path) == f"cannot write to {tmp_path}: the disk has only 1 GiB left"


def test_a_folder_that_cannot_be_written_is_named(tmp_path):
    (tmp_path / "file").touch()
    folder = tmp_path / "file" / "folder"
    assert problem_with(folder) == f"cannot write to {folder}: Not a directory"
    with pytest.warns(RuntimeWarning, match="offload_dir"), pytest.raises(torch.OutOfMemoryError):
        models.run(models.batch_norm, Meter(300 * KIB), offload_on_oom(folder))


def test_a_step_that_fits_survives_a_store_that_fails():
    offloader = Offloader(directory=f"{__file__}/none", budget_bytes=0)
    assert torch.equal(models.run(models.dropout, offloader), models.run(models.dropout))
    assert offloader.problem is not None


def mount(monkeypatch, folder, kind):
    mounts = [SimpleNamespace(mountpoint=str(folder), fstype=kind)]
    monkeypatch.setattr(spill_file.psutil, "disk_partitions", lambda all: mounts)


@pytest.fixture
def _full_job(monkeypatch):
    monkeypatch.setattr(host, "job_memory", lambda: JobMemory(10 * GIB, 9 * GIB, 0))


@pytest.mark.usefixtures("_full_job")
def test_a_tmpfs_counts_as_host_memory(tmp_path, monkeypatch):
    mount(monkeypatch, tmp_path, "tmpfs")
    problem = problem_with(tmp_path / "inner")
    assert "too little host memory" in problem
    assert "tmpfs" in problem


def test_a_tmpfs_serves_while_the_host_has_room_whatever_ulimit_says(tmp_path, monkeypatch):
    monkeypatch.setattr(host, "enforced_ulimits", lambda: [host.HostLimit("ulimit", GIB, GIB)])
    mount(monkeypatch, tmp_path, "tmpfs")
    assert torch.equal(Store(tmp_path).put(GRID).load(), GRID)


@pytest.mark.usefixtures("_full_job")
def test_on_a_full_host_the_file_is_flushed_as_it_is_written(tmp_path, monkeypatch):
    mount(monkeypatch, tmp_path, "ext4")
    monkeypatch.setattr(os, "fsync", (flushed := []).append)
    tensor = torch.randn(1500, 1000)
    assert torch.equal(Store(tmp_path).put(tensor).load(), tensor)
    assert len(flushed) == 2


def offload_and_wait(folder):
    with Offloader(directory=folder, budget_bytes=0):
        _loss = models.batch_norm(64, "cpu")[1]()
        time.sleep(60)


def test_a_killed_process_leaves_no_file(tmp_path):
    child = Isolated(offload_and_wait, tmp_path)
    while child.process.is_alive() and not files_open_in(tmp_path, child.process.pid):
        time.sleep(0.02)
    child.kill()
    assert child.process.exitcode == -signal.SIGKILL
    assert list(tmp_path.iterdir()) == []
