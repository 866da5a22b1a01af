"""Acts on a CUDA allocator whose free memory is in the wrong places."""

import sys

import torch

from lightning_memguard._compat.allocator_settings import allocator_settings, set_allocator_settings
from lightning_memguard.diagnosis.explain import explain
from lightning_memguard.probes.allocator import device_memory
from lightning_memguard.units import format_bytes

_CHECK_EVERY = 20
_RISES_TO_REPORT = 3


class Allocator:
    """One process's allocator, as recovery sees it."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.can_thrash = device.type != "cpu"
        self._expanded = False
        self._steps = self._rises = 0
        self._retries: int | None = None

    def expand_segments(self, error: BaseException) -> bool:
        """Switch expandable segments on if unused memory would have covered the request.

        Returns:
            Whether anything changed, so that the same size is worth another try.
        """
        found = explain(error)
        if self._expanded or found is None or found.device != "cuda" or sys.platform != "linux":
            return False
        if found.requested is None or found.reserved is None or found.allocated is None:
            return False
        settings = allocator_settings()
        # The user has decided, or the backend has no such setting.
        if "expandable_segments" in settings or "cudaMallocAsync" in settings:
            return False
        if found.reserved - found.allocated < found.requested:
            return False
        self._expanded = True
        set_allocator_settings(",".join(filter(None, [settings, "expandable_segments:True"])))
        return True

    def forget_retries(self) -> None:
        """A failure counts as a retry too, and has been reported already."""
        self._retries = None

    def thrash_warning(self) -> str | None:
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
