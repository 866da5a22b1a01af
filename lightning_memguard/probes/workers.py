"""Reads the memory of the DataLoader workers.

A forked worker's RSS counts every page that it shares with its parent, so RSS does not add up.
The share (PSS) divides each page among the processes that map it, and private memory (USS) leaves
shared pages out. For both the kernel walks the page tables, which is slow.
"""

import contextlib
import multiprocessing
import re
import time
from collections.abc import Iterable
from dataclasses import dataclass

import psutil

from lightning_memguard.probes.budget import Budgeted

# A DataLoader leaves its workers the default name; pools and managers name theirs.
_DEFAULT_NAME = re.compile(r"\w*Process-[\d:]+")


@dataclass(frozen=True)
class WorkerMemory:
    """One reading of all workers.

    Attributes:
        pids: The workers that were read. They may have ended since.
        share_bytes: The sum of their PSS. Only Linux has it.
        private_bytes: The sum of their USS.
        resident_bytes: The sum of their RSS.
        time: When they were read, by ``time.monotonic``. It tells a new reading from a repeat.
    """

    pids: tuple[int, ...]
    share_bytes: int | None
    private_bytes: int | None
    resident_bytes: int
    time: float


def worker_pids() -> list[int]:
    """The live DataLoader workers of this process, under any start method.

    A daemon ``multiprocessing.Process`` with no name of its own looks the same, and is included.
    """
    return sorted(
        child.pid
        for child in multiprocessing.active_children()
        if child.pid is not None and child.daemon and _DEFAULT_NAME.fullmatch(child.name)
    )


def resident_bytes(pids: Iterable[int]) -> int:
    """The sum of the processes' RSS. It is too high, but cheap, and shows what they gain."""
    total = 0
    for pid in pids:
        with contextlib.suppress(psutil.Error):
            total += psutil.Process(pid).memory_info().rss
    return total


def worker_memory(*, fresh: bool = False) -> WorkerMemory | None:
    """The latest reading of the workers, or ``None`` while there are none.

    All callers share one reading, which is renewed as often as 0.2% of the run's time allows, or
    now if ``fresh``.
    """
    return _shared_reading(fresh=fresh) if worker_pids() else None


def _read(pids: Iterable[int]) -> WorkerMemory:
    pids = tuple(pids)
    readings = []
    for pid in pids:
        try:
            readings.append(psutil.Process(pid).memory_full_info())
        except psutil.NoSuchProcess:
            continue
        except psutil.AccessDenied:
            return WorkerMemory(pids, None, None, 0, time.monotonic())
    share = sum(reading.pss for reading in readings) if psutil.LINUX else None
    private = sum(reading.uss for reading in readings)
    resident = sum(reading.rss for reading in readings)
    return WorkerMemory(pids, share, private, resident, time.monotonic())


_shared_reading = Budgeted(lambda: _read(worker_pids()), share=0.002, burst_s=0.02, min_age_s=0.05)
