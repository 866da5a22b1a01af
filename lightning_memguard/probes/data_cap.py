"""Caps this process's memory, so that the real allocator fails and the error can be caught."""

import ctypes
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from lightning_memguard.probes.process import status_bytes

_M_MMAP_THRESHOLD = -3


def can_cap_host() -> bool:
    """Only Linux counts every private mapping against ``RLIMIT_DATA``."""
    return sys.platform == "linux"


def data_bytes() -> int:
    """What counts against ``RLIMIT_DATA`` now."""
    return status_bytes("VmData") or 0


def return_freed_memory() -> None:
    """Have glibc map each large block by itself, so that a freed tensor stops counting."""
    ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 65536)


def prepare_host(threads: int = 1) -> None:
    """Make the process fit for a cap, for good. Call it before any run that is to be compared.

    Each thread's stack counts against the cap, and mkldnn does not survive a failed allocation.
    """
    return_freed_memory()
    torch.set_num_threads(threads)
    torch.backends.mkldnn.enabled = False  # type: ignore[assignment]


@contextmanager
def host_cap(headroom_bytes: int) -> Iterator[None]:
    """Allow this much more than the process holds now."""
    import resource

    before = resource.getrlimit(resource.RLIMIT_DATA)
    limits = [limit for limit in before if limit != resource.RLIM_INFINITY]
    resource.setrlimit(
        resource.RLIMIT_DATA, (min([data_bytes() + headroom_bytes, *limits]), before[1])
    )
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, before)


@contextmanager
def cuda_cap(headroom_bytes: int) -> Iterator[None]:
    """Allow this much more than the current device's allocator holds now, and afterwards all."""
    torch.cuda.empty_cache()
    _, total_bytes = torch.cuda.mem_get_info()
    allowed_bytes = torch.cuda.memory_reserved() + headroom_bytes
    torch.cuda.set_per_process_memory_fraction(min(allowed_bytes / total_bytes, 1.0))
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
