"""Reads how much more this process can allocate before an allocation fails."""

import math
import mmap
import os
import sys

import torch

from lightning_memguard.probes.allocator import device_memory

if sys.platform == "linux":
    import resource

    # Each limit, and the field of /proc/self/statm that counts against it.
    _FIELDS = {resource.RLIMIT_AS: 0, resource.RLIMIT_DATA: 5}


def limits(device: torch.device) -> dict[int, float]:
    """The limits that this process can set on itself. Cheap enough for every step."""
    if device.type == "cuda" and torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
        return {0: torch.cuda.get_per_process_memory_fraction(device.index)}
    return _host_limits() if device.type == "cpu" else {}


def room_on(device: torch.device) -> float:
    """The bytes left, or infinity if no limit is known."""
    return _host_room() if device.type == "cpu" else _device_room(device)


def _host_room() -> float:
    """The bytes left under ``ulimit``. Any other limit kills the process, and raises nothing."""
    if not (set_limits := _host_limits()):
        return math.inf
    descriptor = os.open("/proc/self/statm", os.O_RDONLY)
    try:
        pages = os.read(descriptor, 128).split()
    finally:
        os.close(descriptor)
    return max(0, min(limit - int(pages[at]) * mmap.PAGESIZE for at, limit in set_limits.items()))


def _device_room(device: torch.device) -> float:
    """The bytes left on an accelerator, beside other processes. Nothing is synchronised."""
    if device.type == "cuda" and device.index is None:
        device = torch.device("cuda", torch.cuda.current_device())
    memory = device_memory(device)
    if memory is None or memory.limit_bytes is None:
        return math.inf
    limit = memory.limit_bytes
    if device.type == "cuda":
        limit = min(limit, memory.reserved_bytes + torch.cuda.mem_get_info(device)[0])
    return max(0, limit - memory.allocated_bytes)


def _host_limits() -> dict[int, float]:
    if sys.platform != "linux":
        return {}
    return {
        field: soft
        for name, field in _FIELDS.items()
        if (soft := resource.getrlimit(name)[0]) != resource.RLIM_INFINITY
    }
