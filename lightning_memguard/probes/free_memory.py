"""Reads how much more memory this process can take, on the host and on a device."""

import contextlib
import math

import torch

from lightning_memguard.probes.allocator import DeviceMemory, device_memory
from lightning_memguard.probes.host import HostProbe
from lightning_memguard.probes.process import machine_memory, memory_ulimits, nearest_ulimit


def free_bytes(device: torch.device) -> float:
    """What can be allocated before an allocation raises, or infinity if no such limit is known.

    On a CPU only a ulimit raises: the other limits kill the process (see `free_host_bytes`). On an
    accelerator the allocator's cache counts as free, except for the gaps in segments that are in
    use, which it cannot give back to the driver. Nothing is synchronised.
    """
    if device.type == "cpu":
        return _free_under_ulimits()
    memory = device_memory(device)
    if memory is None:
        return math.inf
    used_bytes = memory.allocated_bytes + (memory.inactive_split_bytes or 0)
    return max(0, _capacity_bytes(device, memory) - used_bytes)


def device_capacity_bytes(device: torch.device) -> float:
    """The most that this process's allocator can hold on an accelerator, with what it holds now.

    Infinity if the device is not started yet, or has a pluggable allocator such as RMM.
    """
    memory = device_memory(device)
    return math.inf if memory is None else _capacity_bytes(device, memory)


def free_host_bytes(
    limit_bytes: int | None = None, *, share: float = 1.0, with_ulimits: bool = True
) -> int:
    """What is left under the tightest limit on host memory. Too slow to read on every step.

    Args:
        limit_bytes: A limit on this process and its workers, beside the machine's and the cgroup's.
        share: The part that may be used of each limit that other processes share.
        with_ulimits: False for shared mappings and files' pages, which ``ulimit -d`` leaves out.
    """
    limits = [limit for limit in HostProbe(limit_bytes).read().limits if not limit.is_per_process]
    free = min(share * limit.limit_bytes - limit.used_bytes for limit in limits)
    return max(0, int(min(free, _free_under_ulimits()) if with_ulimits else free))


def own_limits(device: torch.device) -> tuple[float, ...]:
    """The limits that are set on this process itself: its ulimits, or CUDA's memory fraction.

    It takes microseconds, so each step can ask whether they have changed. On a CPU, an empty result
    means that no allocation will raise.
    """
    if device.type == "cpu":
        return tuple(memory_ulimits().values())
    if device.type == "cuda" and torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
        with contextlib.suppress(RuntimeError):  # A pluggable allocator has no fraction.
            return (torch.cuda.get_per_process_memory_fraction(device.index),)
    return ()


def _free_under_ulimits() -> float:
    mapped_bytes, limit_bytes = nearest_ulimit() or (0, math.inf)
    return max(0, limit_bytes - mapped_bytes)


def _capacity_bytes(device: torch.device, memory: DeviceMemory) -> float:
    limit_bytes = memory.limit_bytes or math.inf
    if device.type == "mps":
        # torch raises only well past this size, and the machine swaps in between.
        return min(limit_bytes, torch.mps.recommended_max_memory())
    return min(limit_bytes, memory.reserved_bytes + _unreserved_bytes(device))


def _unreserved_bytes(device: torch.device) -> float:
    """What the driver can still hand out, beside its contexts and other processes."""
    backend = torch.get_device_module(device)
    if device.type == "cuda" and backend.get_device_properties(device).is_integrated:
        # This GPU shares the host's memory, and its driver counts the page cache as used.
        return machine_memory().available_bytes
    try:
        return int(backend.mem_get_info(device.index)[0])
    except RuntimeError:  # Integrated Intel GPUs and some Arc cards do not tell.
        return math.inf
