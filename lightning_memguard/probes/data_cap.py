"""Caps this process's memory, so that the real allocator fails and the error can be caught."""

import ctypes
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_M_MMAP_THRESHOLD = -3


def can_cap_host() -> bool:
    """Only Linux counts every private mapping against ``RLIMIT_DATA``."""
    return sys.platform == "linux"


def data_bytes() -> int:
    """What counts against ``RLIMIT_DATA`` now."""
    status = Path("/proc/self/status").read_text()
    return int(status.split("VmData:")[1].split()[0]) * 1024


def return_freed_memory() -> None:
    """Have glibc map each large block by itself, so that a freed tensor stops counting."""
    ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 65536)


@contextmanager
def host_cap(headroom_bytes: int) -> Iterator[None]:
    """Allow this much more than the process holds now."""
    import resource

    before = resource.getrlimit(resource.RLIMIT_DATA)
    resource.setrlimit(resource.RLIMIT_DATA, (data_bytes() + headroom_bytes, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, before)
