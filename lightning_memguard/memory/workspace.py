"""Measures the memory that kernels take for themselves, which no operator returns."""

from collections.abc import Callable
from itertools import accumulate
from typing import Any

import torch

from lightning_memguard._compat.host_allocations import host_allocations


class WorkspaceMeter:
    """Asks the allocator about one operator at a time. On a GPU it resets the peak statistics."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._temporary_bytes = 0

    def run(self, operator: Callable[[], Any]) -> Any:
        """Call an operator, and return its result."""
        if self._device.type == "cpu":
            with host_allocations() as changes:
                result = operator()
            self._temporary_bytes = max(accumulate(changes, initial=0)) - sum(changes)
            return result
        if self._device.type == "cuda":
            torch.cuda.reset_peak_memory_stats(self._device)
        return operator()

    def bytes_beyond(self, tensor_bytes: int) -> int:
        """The most that was allocated during the last operator, beyond the tensors that it left."""
        if self._device.type != "cuda":
            return self._temporary_bytes
        stats = torch.cuda.memory_stats_as_nested_dict(self._device)
        return max(0, int(stats["allocated_bytes"]["all"]["peak"]) - tensor_bytes)
