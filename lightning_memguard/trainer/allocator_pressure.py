"""Notices a device that is short of memory although nothing fails, which slows each step."""

import torch

from lightning_memguard._compat.allocator_settings import can_enable_expandable_segments
from lightning_memguard.probes.allocator import DeviceMemory, device_memory
from lightning_memguard.units import format_bytes

# Steps between two readings. The gap doubles for as long as the allocator does not retry.
_SHORTEST_GAP, _LONGEST_GAP = 20, 160
_RISES_TO_REPORT = 3
_NEVER = -1


class AllocatorPressure:
    """Follows the allocator's count of retries, and whether it holds more than the card has."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        # The first reading follows the second step, which has the optimizer's state too.
        self._steps_to_reading = 2 if device.type == "cuda" else _NEVER
        self._gap = _SHORTEST_GAP
        self._rises = 0
        self._retries: int | None = None

    def forget_retries(self) -> None:
        """A failure counts as a retry too, and has been reported already."""
        self._retries = None

    def warning(self) -> str | None:
        """Call after each step. Gives at most one warning in a run."""
        self._steps_to_reading -= 1
        if self._steps_to_reading:
            return None
        memory = device_memory(self._device)
        warning = (self._spilling(memory) or self._flushing(memory)) if memory else None
        self._steps_to_reading = _NEVER if warning else self._gap
        return warning

    def _spilling(self, memory: DeviceMemory) -> str | None:
        if not memory.total_bytes or memory.reserved_bytes <= memory.total_bytes:
            return None
        return (
            f"torch has reserved {format_bytes(memory.reserved_bytes)} on a GPU of "
            f"{format_bytes(memory.total_bytes)}, so the rest is in system memory. On Windows "
            "and WSL2 the driver does that instead of raising an error, and steps get much slower. "
            "Call torch.cuda.set_per_process_memory_fraction(0.9) to get the errors back, so that "
            "they can be recovered from, or lower the batch size."
        )

    def _flushing(self, memory: DeviceMemory) -> str | None:
        before, self._retries = self._retries, memory.retries
        if before is None or memory.retries is None:
            return None
        self._rises = self._rises + 1 if memory.retries > before else 0
        self._gap = _SHORTEST_GAP if self._rises else min(2 * self._gap, _LONGEST_GAP)
        if self._rises < _RISES_TO_REPORT:
            return None
        advice = "Lower the batch size."
        if can_enable_expandable_segments():
            advice = (
                "Set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True, or lower the batch size."
            )
        unused = format_bytes(memory.reserved_bytes - memory.allocated_bytes)
        return (
            f"the allocator keeps flushing its cache to serve requests ({memory.retries} retries, "
            f"{unused} reserved but unused). That slows each step, and often comes before an "
            f"out-of-memory error. {advice}"
        )
