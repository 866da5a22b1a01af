"""Reads torch's device allocators. Nothing here synchronises a device or resets a peak."""

import os
from dataclasses import dataclass
from types import ModuleType

import torch

from lightning_memguard._compat.allocator_settings import has_expandable_segments

# torch's default for how far MPS may go beyond the size that Metal recommends.
_MPS_HIGH_WATERMARK_RATIO = 1.7


@dataclass(frozen=True)
class DeviceMemory:
    """What this process's allocator holds on one device.

    Attributes:
        allocated_bytes: Held by live tensors.
        reserved_bytes: Taken from the driver: the tensors and the allocator's cache.
        peak_bytes: The most that was allocated since anyone last reset the peak.
        inactive_split_bytes: Free, but inside segments that are partly in use. ``None`` under
            expandable segments, which torch leaves out of it.
        retries: How often the cache was flushed because an allocation failed.
        limit_bytes: The device's memory, times the per-process fraction if one is set. On MPS,
            the high watermark at which torch raises.
        total_bytes: The device's memory.
    """

    allocated_bytes: int
    reserved_bytes: int
    peak_bytes: int | None = None
    inactive_split_bytes: int | None = None
    retries: int | None = None
    limit_bytes: int | None = None
    total_bytes: int | None = None


def device_memory(device: torch.device) -> DeviceMemory | None:
    """The allocator's figures, or ``None`` on a CPU and on a device that is not started yet."""
    if device.type in ("cuda", "xpu"):
        return _caching_allocator(getattr(torch, device.type), device)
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
    total_bytes = backend.get_device_properties(device).total_memory
    gaps = stats.get("inactive_split_bytes", {}).get("all", {}).get("current")
    return DeviceMemory(
        allocated_bytes=stats["allocated_bytes"]["all"]["current"],
        reserved_bytes=stats["reserved_bytes"]["all"]["current"],
        peak_bytes=stats["allocated_bytes"]["all"]["peak"],
        inactive_split_bytes=None if has_expandable_segments() else gaps,
        retries=stats.get("num_alloc_retries"),
        limit_bytes=int(total_bytes * fraction),
        total_bytes=total_bytes,
    )
