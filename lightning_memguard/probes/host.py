"""Reads every limit on host memory, and how much of each is used."""

from dataclasses import dataclass
from typing import Literal

from lightning_memguard.probes import process
from lightning_memguard.probes.cgroup import job_memory
from lightning_memguard.probes.process import SharedMemory, machine_memory, rss_bytes, shared_memory
from lightning_memguard.probes.workers import resident_bytes, worker_memory, worker_pids

Source = Literal["machine", "cgroup", "memory.high", "option", "ulimit"]


@dataclass(frozen=True)
class HostLimit:
    """One limit, and the use that counts against it."""

    source: Source
    used_bytes: int
    limit_bytes: int

    @property
    def fraction(self) -> float:
        return self.used_bytes / self.limit_bytes

    @property
    def is_per_process(self) -> bool:
        """Whether it binds each process alone, and makes an allocation raise an error."""
        return self.source == "ulimit"


@dataclass(frozen=True)
class HostReading:
    """Host memory at one moment. ``workers_bytes`` is their private memory, if it was read."""

    limits: tuple[HostLimit, ...]
    process_bytes: int
    workers_bytes: int | None = None
    shared: SharedMemory | None = None
    oom_kills: int | None = None

    @property
    def fullest(self) -> HostLimit:
        """Of the limits that this process shares with its workers."""
        shared = (limit for limit in self.limits if not limit.is_per_process)
        return max(shared, key=lambda limit: limit.fraction)


class HostProbe:
    """Reads the machine, the cgroup and ulimits, and this process's use of ``limit_bytes``."""

    def __init__(self, limit_bytes: int | None) -> None:
        self._limit_bytes = limit_bytes

    def read(self, *, with_workers: bool = False, fresh: bool = False) -> HostReading:
        """The workers are read if a limit needs them, and only estimated unless ``fresh``."""
        machine, job, rss = machine_memory(), job_memory(), rss_bytes()
        workers = _workers_bytes(fresh) if with_workers or self._limit_bytes else None
        used = machine.total_bytes - machine.available_bytes
        limits = [HostLimit("machine", used, machine.total_bytes)]
        if job is not None:
            source: Source = "memory.high" if job.throttles else "cgroup"
            limits.append(HostLimit(source, job.used_bytes, job.limit_bytes))
        if self._limit_bytes:
            limits.append(HostLimit("option", rss + (workers or 0), self._limit_bytes))
        if ulimit := process.nearest_ulimit():
            # Freed blocks stay mapped, but `malloc` can hand them out again.
            used = max(ulimit[0] - (process.free_heap_bytes() or 0), 0)
            limits.append(HostLimit("ulimit", used, ulimit[1]))
        kills = job.oom_kills if job else None
        return HostReading(tuple(limits), rss, workers, shared_memory(), kills)


def _workers_bytes(fresh: bool) -> int | None:
    """The last measurement, plus what the workers' RSS, which is cheap, has gained since."""
    pids, measured = worker_pids(), worker_memory(fresh=fresh)
    if measured is not None and list(measured.pids) != pids:
        measured = worker_memory(fresh=True)
    if measured is None:
        return 0
    if measured.private_bytes is None:
        return None
    return max(measured.private_bytes + resident_bytes(measured.pids) - measured.resident_bytes, 0)
