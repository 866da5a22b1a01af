"""Reads this process and the machine that it runs on."""

import contextlib
import mmap
import os
import re
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path

import psutil

from lightning_memguard.units import KIB

_ZFS_STATS = Path("/proc/spl/kstat/zfs/arcstats")


@dataclass(frozen=True)
class MachineMemory:
    """The machine's RAM. What is available includes the caches that the kernel can drop."""

    total_bytes: int
    available_bytes: int


@dataclass(frozen=True)
class SharedMemory:
    """The file system through which DataLoader workers hand over their batches."""

    used_bytes: int
    total_bytes: int


def rss_bytes() -> int:
    """The resident memory of this process. Cheap enough to read on every step."""
    if sys.platform != "linux":
        return int(psutil.Process().memory_info().rss)
    return statm_bytes()[1]


def peak_rss_bytes() -> int | None:
    """The most that was resident since this process began, as the kernel recorded it.

    The mark is only read: resetting it would change it for every other reader too.
    """
    if sys.platform == "linux":
        # Not `getrusage`, whose mark a child inherits from its parent across `exec`.
        return status_bytes("VmHWM")
    elif sys.platform == "win32":
        return int(psutil.Process().memory_info().peak_wset)
    else:
        import resource

        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        return peak if sys.platform == "darwin" else peak * KIB


def status_bytes(field: str) -> int | None:
    """A size in ``/proc/self/status``, such as ``VmData``; a sandbox may lack it. Linux only."""
    with open("/proc/self/status", "rb", buffering=0) as file:
        match = re.search(rb"\n%b:\s+(\d+) kB" % field.encode(), file.read())
    return int(match[1]) * KIB if match else None


def statm_bytes(pid: int | None = None) -> list[int]:
    """A process's size, RSS, shared RSS, text, 0 and data, as in ``man proc_pid_statm``."""
    # psutil reads the same file, at several times the cost.
    descriptor = os.open(f"/proc/{pid or 'self'}/statm", os.O_RDONLY)
    try:
        pages = os.read(descriptor, 128).split()
    finally:
        os.close(descriptor)
    return [int(count) * mmap.PAGESIZE for count in pages[:6]]


def open_descriptors(pid: int | None = None) -> int | None:
    """The open descriptors (handles on Windows) of a process, by default this one."""
    try:
        if sys.platform == "linux":
            return len(os.listdir(f"/proc/{pid or 'self'}/fd"))
        process = psutil.Process(pid)
        return process.num_handles() if sys.platform == "win32" else process.num_fds()
    except (OSError, psutil.Error):
        return None


def child_pids() -> set[int] | None:
    """This process's children, with those that ended and were never waited for. Linux only."""
    # psutil would read the status of every process on the machine.
    lists = list(Path("/proc/self/task").glob("*/children"))
    pids: set[int] = set()
    for of_one_thread in lists:
        with contextlib.suppress(OSError):  # The thread has ended.
            pids.update(map(int, of_one_thread.read_bytes().split()))
    return pids if lists else None


def descriptor_limit() -> int | None:
    """How many descriptors this process may hold, as ``ulimit -n`` shows it."""
    if sys.platform == "win32":
        return None
    import resource

    soft, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return None if soft == resource.RLIM_INFINITY else soft


def machine_memory() -> MachineMemory:
    """The machine's RAM, whatever a cgroup allows this job."""
    memory = psutil.virtual_memory()
    return MachineMemory(memory.total, min(memory.available + _zfs_cache_bytes(), memory.total))


def _zfs_cache_bytes() -> int:
    """ZFS's cache shrinks on demand, down to a minimum, but Linux counts it as used."""
    try:
        text = _ZFS_STATS.read_text() if sys.platform == "linux" else ""
    except OSError:
        return 0
    sizes = dict(re.findall(r"^(size|c_min) +\d+ +(\d+)$", text, re.MULTILINE))
    return max(int(sizes.get("size", 0)) - int(sizes.get("c_min", 0)), 0)


def shared_memory() -> SharedMemory | None:
    """The use of ``/dev/shm`` by all processes, or ``None`` if it is absent or has no size."""
    try:
        usage = shutil.disk_usage("/dev/shm")
    except OSError:
        return None
    return SharedMemory(usage.used, usage.total) if usage.total else None
