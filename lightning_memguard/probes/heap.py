"""Reads the memory that a process has allocated, apart from what only makes its RSS large.

RSS also counts mapped files, such as a memory-mapped dataset, and freed blocks that ``malloc``
keeps. Both rise in a healthy run, and a leak can hide in the second.
"""

import ctypes
import functools
import mmap
import re
import sys
from collections.abc import Callable
from pathlib import Path

import psutil

from lightning_memguard.probes.budget import Budgeted
from lightning_memguard.probes.process import statm_bytes
from lightning_memguard.units import KIB

_MALLINFO = "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks fordblks keepcost"


class _Mallinfo(ctypes.Structure):
    _fields_ = tuple((name, ctypes.c_size_t) for name in _MALLINFO.split())


def anonymous_bytes(pid: int | None = None) -> int | None:
    """A process's RSS without files and shared memory; outside Linux, all its RSS."""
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
