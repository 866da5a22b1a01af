"""Lists what the CPU allocator does, which keeps no statistics of its own."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.autograd import profiler_legacy

_autograd: Any = torch.autograd


@contextmanager
def host_allocations() -> Iterator[list[int]]:
    """After the block, the list has the bytes of each allocation, and negative ones for each free.

    It stays empty while another profiler runs. The legacy profiler starts in microseconds and
    prints nothing, unlike its successor.
    """
    changes: list[int] = []
    if _autograd._profiler_enabled():
        yield changes
        return
    config = profiler_legacy.profile.config(_MemoryOnly())  # type: ignore[arg-type,no-untyped-call]
    _autograd._enable_profiler_legacy(config)
    try:
        yield changes
    finally:
        threads = _autograd._disable_profiler_legacy()
    changes += (
        e.cpu_memory_usage() for each in threads for e in each if e.kind() == "memory_alloc"
    )


class _MemoryOnly:
    """The profiler's options. Its own constructor warns on every call."""

    profiler_kind = _autograd.ProfilerState.CPU
    profile_memory = True
    record_shapes = with_stack = with_flops = with_modules = False
