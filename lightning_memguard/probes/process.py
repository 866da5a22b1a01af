"""Reads a process's memory, descriptors and limits, and the machine that it runs on."""

import contextlib
import ctypes
import functools
import mmap
import os
import re
import shutil
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import psutil

from lightning_memguard.probes.budget import Budgeted
from lightning_memguard.units import KIB

if sys.platform == "win32":
    _ULIMITS: dict[str, int] = {}
else:
    import resource

    _ULIMITS = {"-v": resource.RLIMIT_AS, "-d": resource.RLIMIT_DATA}

# The field of /proc/self/statm that counts against each ulimit.
_STATM_FIELDS = {"-v": 0, "-d": 5}
_ZFS_STATS = Path("/proc/spl/kstat/zfs/arcstats")
_MALLINFO = "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks fordblks keepcost"


class _Mallinfo(ctypes.Structure):
    _fields_ = tuple((name, ctypes.c_size_t) for name in _MALLINFO.split())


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
    """The kernel's high-water mark. It is never reset, since others may read it too."""
    if sys.platform == "linux":
        # Not `getrusage`, whose mark a child inherits from its parent across `exec`.
        return status_bytes("VmHWM")
    elif sys.platform == "win32":
        return int(psutil.Process().memory_info().peak_wset)
    else:
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        return peak if sys.platform == "darwin" else peak * KIB


def anonymous_bytes(pid: int | None = None) -> int | None:
    """A process's RSS without mapped files and shared memory; outside Linux, all its RSS."""
    try:
        if sys.platform != "linux":
            return int(psutil.Process(pid).memory_info().rss)
        _, resident, shared, *_ = statm_bytes(pid)
    except (OSError, psutil.Error):
        return None
    return resident - shared


def free_heap_bytes() -> int | None:
    """What this process has freed and ``malloc`` still keeps. Needs glibc 2.33."""
    read = _mallinfo()
    return None if read is None else int(read().fordblks)


def faulted_bytes(pid: int) -> int | None:
    """A page for each minor fault of a process: the most that it can have copied. Linux only."""
    try:
        fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    except OSError:
        return None
    return int(fields[7]) * mmap.PAGESIZE


def inherited_bytes(pid: int) -> int | None:
    """What a forked process saves by sharing pages. Copy-on-write lowers it. Slow; Linux 5.3."""
    try:
        text = Path(f"/proc/{pid}/smaps_rollup").read_text()
    except OSError:
        return None
    kib = dict(re.findall(r"^(Anonymous|Pss_Anon): +(\d+)", text, re.MULTILINE))
    return (int(kib["Anonymous"]) - int(kib["Pss_Anon"])) * KIB if len(kib) == 2 else None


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


def memory_ulimits() -> dict[str, int]:
    """The bytes of each soft limit that is set, by its option: ``-v`` or ``-d``."""
    return {
        option: soft
        for option, name in _ULIMITS.items()
        if (soft := resource.getrlimit(name)[0]) != resource.RLIM_INFINITY
    }


def nearest_ulimit() -> tuple[int, int] | None:
    """The bytes mapped and allowed under the tighter ulimit. Only Linux enforces them."""
    if sys.platform != "linux" or not (limits := memory_ulimits()):
        return None
    mapped = statm_bytes()
    pairs = [(mapped[_STATM_FIELDS[option]], limit) for option, limit in limits.items()]
    return min(pairs, key=lambda pair: pair[1] - pair[0])


def open_descriptors(pid: int | None = None) -> int | None:
    """The open descriptors (handles on Windows) of a process, by default this one."""
    try:
        if sys.platform == "linux":
            return len(os.listdir(f"/proc/{pid or 'self'}/fd"))
        process = psutil.Process(pid)
        return process.num_handles() if sys.platform == "win32" else process.num_fds()
    except (OSError, psutil.Error):
        return None


def descriptor_limit() -> int | None:
    """How many descriptors this process may hold, as ``ulimit -n`` shows it."""
    if sys.platform == "win32":
        return None
    soft, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return None if soft == resource.RLIM_INFINITY else soft


def child_pids() -> set[int] | None:
    """This process's children, with those that ended and were never waited for. Linux only."""
    # psutil would read the status of every process on the machine.
    lists = list(Path("/proc/self/task").glob("*/children"))
    pids: set[int] = set()
    for of_one_thread in lists:
        with contextlib.suppress(OSError):  # The thread has ended.
            pids.update(map(int, of_one_thread.read_bytes().split()))
    return pids if lists else None


def machine_memory() -> MachineMemory:
    """The machine's RAM, whatever a cgroup allows this job."""
    memory = psutil.virtual_memory()
    return MachineMemory(memory.total, min(memory.available + _zfs_cache_bytes(), memory.total))


def shared_memory() -> SharedMemory | None:
    """The use of ``/dev/shm`` by all processes, or ``None`` if it is absent or has no size."""
    try:
        usage = shutil.disk_usage("/dev/shm")
    except OSError:
        return None
    return SharedMemory(usage.used, usage.total) if usage.total else None


def _zfs_cache_bytes() -> int:
    """ZFS's cache shrinks on demand, down to a minimum, but Linux counts it as used."""
    try:
        text = _ZFS_STATS.read_text() if sys.platform == "linux" else ""
    except OSError:
        return 0
    sizes = dict(re.findall(r"^(size|c_min) +\d+ +(\d+)$", text, re.MULTILINE))
    return max(int(sizes.get("size", 0)) - int(sizes.get("c_min", 0)), 0)


@functools.cache
def _mallinfo() -> Callable[[], _Mallinfo] | None:
    if sys.platform != "linux":
        return None
    # PyDLL keeps the GIL: giving it up could cost a whole switch interval.
    function = getattr(ctypes.PyDLL(None), "mallinfo2", None)
    if function is None:
        return None
    function.restype = _Mallinfo
    # It visits every free block: microseconds as a rule, but there can be millions.
    return Budgeted(function, share=0.005, burst_s=0.1)
