"""Measures the memory that kernels and libraries take, which no operator returns."""

from collections.abc import Callable
from itertools import accumulate
from typing import Any

import torch

from lightning_memguard._compat.tracking import host_allocations
from lightning_memguard.probes.allocator import device_memory


def run_measured(call: Callable[[], Any], device: torch.device) -> tuple[Any, int]:
    """An operator's result, and the most that it took beyond that. It resets CUDA's peak."""
    if device.type == "cpu":
        with host_allocations() as changes:
            result = call()
        return result, max(accumulate(changes, initial=0)) - sum(changes)
    if not has_cuda_statistics(device):
        return call(), 0
    torch.cuda.reset_peak_memory_stats(device)
    result = call()
    requested = _requested(device)
    return result, requested["peak"] - requested["current"]


def untracked_bytes(device: torch.device, tracked_bytes: int) -> int:
    """What else CUDA's allocator has handed out, such as cuBLAS's workspaces."""
    is_known = has_cuda_statistics(device)
    return max(0, _requested(device)["current"] - tracked_bytes) if is_known else 0


def has_cuda_statistics(device: torch.device) -> bool:
    """Whether it is a CUDA device without a pluggable allocator such as RMM."""
    return device.type == "cuda" and device_memory(device) is not None


def _requested(device: torch.device) -> dict[str, int]:
    stats = torch.cuda.memory_stats_as_nested_dict(device)
    # cudaMallocAsync counts only what is allocated, which it does not round up.
    name = "requested_bytes" if stats["requested_bytes"]["all"]["peak"] else "allocated_bytes"
    return dict(stats[name]["all"])
