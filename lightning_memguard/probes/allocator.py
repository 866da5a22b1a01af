"""Reads torch's device allocators. Nothing here synchronises a device or resets a peak."""

import os
from dataclasses import dataclass, replace
from types import ModuleType

import torch

# torch's default for how far MPS may go beyond the size that Metal recommends.
_MPS_HIGH_WATERMARK_RATIO = 1.7

# The addresses of the CUDA allocator's segments that are host memory. Offloading keeps the set.
overflow_segments: set[int] = set()
# By device, once it has overflowed. It bounds torch's peak, which counts overflow memory for good.
_most_reserved_bytes: dict[int, int] = {}


@dataclass(frozen=True)
class DeviceMemory:
    """What this process's allocator holds on one device.

    Attributes:
        allocated_bytes: Held by live tensors.
        reserved_bytes: Taken from the driver: the tensors and the allocator's cache.
        peak_bytes: The most that was allocated since anyone last reset the peak.
        inactive_split_bytes: Free, but inside blocks that are partly in use.
        retries: How often the cache was flushed because an allocation failed.
        limit_bytes: The device's memory, times the per-process fraction if one is set. On MPS,
            the high watermark at which torch raises.
        overflow_bytes: Held by live tensors in overflow memory, which the other figures leave out.
    """

    allocated_bytes: int
    reserved_bytes: int
    peak_bytes: int | None = None
    inactive_split_bytes: int | None = None
    retries: int | None = None
    limit_bytes: int | None = None
    overflow_bytes: int = 0


def device_memory(device: torch.device) -> DeviceMemory | None:
    """The allocator's figures, or ``None`` on a CPU and on a device that is not started yet."""
    if device.type == "cuda" and (memory := _caching_allocator(torch.cuda, device)):
        index = torch.cuda.current_device() if device.index is None else device.index
        return _without_overflow(memory, index)
    if device.type == "xpu":
        return _caching_allocator(torch.xpu, device)
    if device.type == "mps":
        return DeviceMemory(
            torch.mps.current_allocated_memory(),
            torch.mps.driver_allocated_memory(),
            limit_bytes=_mps_limit_bytes(),
        )
    return None


def pinned_bytes() -> int:
    """The host memory that torch has pinned for CUDA. Always 0 on torch 2.6, which cannot tell."""
    try:
        stats = torch.cuda.host_memory_stats()
    except AttributeError:
        return 0
    return int(stats.get("allocated_bytes.current", 0))


def device_uuid(device: torch.device) -> str | None:
    """The name by which NVML finds a started CUDA device, whatever ``CUDA_VISIBLE_DEVICES`` is."""
    if device.type != "cuda" or not torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
        return None
    return str(torch.cuda.get_device_properties(device).uuid)


def _mps_limit_bytes() -> int | None:
    try:
        ratio = float(os.environ.get("PYTORCH_MPS_HIGH_WATERMARK_RATIO", _MPS_HIGH_WATERMARK_RATIO))
    except ValueError:
        return None
    # A ratio of 0 switches the limit off.
    return int(torch.mps.recommended_max_memory() * ratio) or None


def _caching_allocator(backend: ModuleType, device: torch.device) -> DeviceMemory | None:
    # `memory_allocated` and its siblings would each build, flatten and sort all of this.
    try:
        stats = backend.memory_stats_as_nested_dict(device)
    except RuntimeError:  # A pluggable allocator keeps no statistics.
        return None
    if not stats:
        return None
    # XPU has this only in recent versions of torch.
    read_fraction = getattr(backend, "get_per_process_memory_fraction", None)
    # With no fraction set, cudaMallocAsync answers with 2**64 bytes over the device's memory.
    fraction = min(read_fraction(device.index), 1.0) if read_fraction else 1.0
    return DeviceMemory(
        allocated_bytes=stats["allocated_bytes"]["all"]["current"],
        reserved_bytes=stats["reserved_bytes"]["all"]["current"],
        peak_bytes=stats["allocated_bytes"]["all"]["peak"],
        inactive_split_bytes=stats.get("inactive_split_bytes", {}).get("all", {}).get("current"),
        retries=stats.get("num_alloc_retries"),
        limit_bytes=int(backend.get_device_properties(device).total_memory * fraction),
    )


def _without_overflow(memory: DeviceMemory, index: int) -> DeviceMemory:
    """Takes out the segments that torch counts as the card's, although they are host memory."""
    segments = [
        segment
        for segment in (torch.cuda.memory_snapshot() if overflow_segments else ())  # type: ignore[no-untyped-call]
        if segment["address"] in overflow_segments and segment["device"] == index
    ]
    if not segments and index not in _most_reserved_bytes:
        return memory
    allocated = sum(segment["allocated_size"] for segment in segments)
    reserved = memory.reserved_bytes - sum(segment["total_size"] for segment in segments)
    gaps = sum(each["total_size"] - each["active_size"] for each in segments if each["active_size"])
    _most_reserved_bytes[index] = max(_most_reserved_bytes.get(index, 0), reserved)
    return replace(
        memory,
        allocated_bytes=memory.allocated_bytes - allocated,
        reserved_bytes=reserved,
        peak_bytes=min(memory.peak_bytes or 0, _most_reserved_bytes[index]),
        inactive_split_bytes=max((memory.inactive_split_bytes or 0) - gaps, 0),
        overflow_bytes=allocated,
    )
