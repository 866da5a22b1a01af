import multiprocessing
import os
import resource
import shutil
import time
from types import SimpleNamespace

import psutil
import pytest
import torch
from torch.utils.data import DataLoader

from lightning_memguard.probes import budget, process, workers
from lightning_memguard.units import MIB
from tests.support.isolation import run_isolated


def test_rss_agrees_with_psutil():
    assert process.rss_bytes() == pytest.approx(psutil.Process().memory_info().rss, abs=4 * MIB)


def descriptors():
    resource.setrlimit(resource.RLIMIT_NOFILE, (200, 300))
    before = process.open_descriptors()
    os.pipe()
    return process.open_descriptors(os.getpid()) - before, process.descriptor_limit()


def test_descriptors_are_counted_against_the_soft_limit():
    assert run_isolated(descriptors) == (2, 200)


def test_a_process_that_is_gone_has_no_descriptors_and_no_memory():
    gone = 2**22 + 1  # Above the largest pid that Linux gives.
    assert process.open_descriptors(gone) is None
    assert workers._read([gone]).private_bytes == workers.resident_bytes([gone]) == 0


def test_shared_memory_is_that_of_dev_shm(monkeypatch):
    sizes = {"/dev/shm": SimpleNamespace(used=3, total=8)}
    monkeypatch.setattr(shutil, "disk_usage", sizes.get)
    assert process.shared_memory() == process.SharedMemory(3, 8)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: os.stat("missing"))
    assert process.shared_memory() is None


def found_workers(start_method):
    # A spawned worker that imports torch costs seconds, and this is all that a DataLoader does.
    context = multiprocessing.get_context(start_method)
    worker = context.Process(target=time.sleep, args=(60,), daemon=True)
    worker.start()
    multiprocessing.get_context("fork").Process(target=time.sleep, args=(60,)).start()
    with multiprocessing.get_context("fork").Pool(1):
        found = workers.worker_pids()
    worker.kill()
    worker.join()
    return found == [worker.pid], workers.worker_pids(), workers.worker_memory()


@pytest.mark.parametrize("start_method", ["fork", "spawn"])
def test_live_workers_are_told_from_other_children(start_method):
    assert run_isolated(found_workers, start_method) == (True, [], None)


class Pids(torch.utils.data.Dataset):
    def __len__(self):
        return 2

    def __getitem__(self, index):
        return os.getpid()


def test_the_workers_of_a_fork_server_are_found():
    run_isolated(os.getpid)  # Starts the server that has torch loaded.
    loader = DataLoader(
        Pids(), batch_size=None, num_workers=2, multiprocessing_context="forkserver"
    )
    batches = iter(loader)
    assert {next(batches), next(batches)} <= set(workers.worker_pids())


def forked_readings():
    shared = torch.ones(50 * MIB)
    batches = iter(DataLoader(Pids(), batch_size=None, num_workers=2))
    pids = sorted([next(batches), next(batches)])
    first = workers.worker_memory()
    return pids, first, workers.worker_memory(fresh=True), shared.nbytes


def test_pages_shared_with_the_parent_count_in_part_and_are_not_private():
    pids, first, fresh, shared_bytes = run_isolated(forked_readings)
    assert list(first.pids) == pids
    assert first.private_bytes < shared_bytes / 2
    assert first.share_bytes - first.private_bytes > shared_bytes * 0.6
    assert fresh.time > first.time


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0, reads=0, cost=0.1)
    clock.monotonic = clock.thread_time = lambda: clock.now

    def read():
        clock.now += clock.cost
        clock.reads += 1
        return clock.reads

    clock.read = read
    monkeypatch.setattr(budget, "time", clock)
    return clock


def test_a_slow_reading_keeps_to_its_share_of_the_time(clock):
    reading = budget.Budgeted(clock.read, share=0.01, burst_s=0.2)
    while clock.now < 1000:
        assert reading() == clock.reads
        clock.now += 0.5
    assert clock.reads == pytest.approx(102, abs=2)


def test_one_slow_call_holds_the_next_back_for_half_a_minute(clock):
    reading = budget.Budgeted(clock.read, share=0.0002, burst_s=0.02)
    clock.cost = 0.5
    assert [reading(), reading()] == [1, 1]
    clock.now += 31
    assert reading() == 2


def test_calls_that_are_always_slow_come_back_to_their_share(clock):
    reading = budget.Budgeted(clock.read, share=0.0002, burst_s=0.02)
    while clock.now < 500_000:
        reading()
        clock.now += 10
    assert clock.reads * clock.cost / clock.now == pytest.approx(0.0002, rel=0.2)


def test_a_pause_saves_up_no_more_than_the_burst(clock):
    reading = budget.Budgeted(clock.read, share=0.01, burst_s=0.25)
    reading()
    clock.now += 1e6
    assert [reading() for _ in range(5)] == [2, 3, 4, 4, 4]
    assert reading(fresh=True) == 5


def test_callers_in_the_same_moment_share_a_reading(clock):
    reading = budget.Budgeted(clock.read, share=0.01, burst_s=10, min_age_s=1)
    assert [reading(), reading()] == [1, 1]
    clock.now += 1
    assert reading() == 2
