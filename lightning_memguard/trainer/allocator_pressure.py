"""Notices a device allocator that keeps flushing its cache, as it does before it fails."""

import torch

from lightning_memguard.probes.allocator import device_memory
from lightning_memguard.units import format_bytes

_CHECK_EVERY = 20
_RISES_TO_REPORT = 3


class AllocatorPressure:
    """Follows the allocator's count of retries."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._steps = self._rises = 0
        self._retries: int | None = None

    def forget_retries(self) -> None:
        """A failure counts as a retry too, and has been reported already."""
        self._retries = None

    def warning(self) -> str | None:
        """Call after each step. Once, a warning that the allocator keeps flushing its cache."""
        self._steps += 1
        if self._steps % _CHECK_EVERY or self._rises >= _RISES_TO_REPORT:
            return None
        memory = device_memory(self._device)
        if memory is None or memory.retries is None:
            return None
        if self._retries is not None:
            self._rises = self._rises + 1 if memory.retries > self._retries else 0
        self._retries = memory.retries
        if self._rises < _RISES_TO_REPORT:
            return None
        unused = format_bytes(memory.reserved_bytes - memory.allocated_bytes)
        return (
            f"the allocator keeps flushing its cache to find room ({memory.retries} retries, "
            f"{unused} reserved but unused). That slows each step, and often comes before an "
            "out-of-memory error. Set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True, or lower "
            "the batch size."
        )
