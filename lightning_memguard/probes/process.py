"""Reads this process and the machine that it runs on."""

import mmap
import os
import shutil
import sys
from dataclasses import dataclass

import psutil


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
    return resident_and_shared_bytes()[0]


def resident_and_shared_bytes(pid: int | None = None) -> tuple[int, int]:
    """A process's RSS, and the part of it in files and shared memory. Linux only."""
    # psutil reads the same file, at several times the cost.
    descriptor = os.open(f"/proc/{pid or 'self'}/statm", os.O_RDONLY)
    try:
        pages = os.read(descriptor, 128).split()
    finally:
        os.close(descriptor)
    return int(pages[1]) * mmap.PAGESIZE, int(pages[2]) * mmap.PAGESIZE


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
    import resource

    soft, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return None if soft == resource.RLIM_INFINITY else soft


def machine_memory() -> MachineMemory:
    """The machine's RAM, whatever a cgroup allows this job."""
    memory = psutil.virtual_memory()
    return MachineMemory(memory.total, memory.available)


def shared_memory() -> SharedMemory | None:
    """The use of ``/dev/shm`` by all processes, or ``None`` if it is absent or has no size."""
    try:
        usage = shutil.disk_usage("/dev/shm")
    except OSError:
        return None
    return SharedMemory(usage.used, usage.total) if usage.total else None
