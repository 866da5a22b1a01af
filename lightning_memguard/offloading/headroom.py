"""Frees memory ahead of the allocations that no operator makes, and so cannot be retried."""

import gc
import mmap
import time
from typing import Any

import torch
from torch import UntypedStorage

from lightning_memguard.offloading.operators import Call, RetryRule
from lightning_memguard.offloading.placement import Placement, worth_moving
from lightning_memguard.probes.free_memory import free_bytes
from lightning_memguard.units import MIB

CPU = torch.device("cpu")
# Under a ulimit, Python and the math libraries allocate from the same memory as tensors do.
HOST_BYTES = 4 * MIB
# Python maps 1 MiB at a time for its small objects, which must leave some for its large ones.
_SPARE_BYTES = 2 * MIB
# The driver loads a kernel's code to the card at its first launch.
_DRIVER_BYTES = 32 * MIB
# Compiled kernels allocate unseen: expect so many tensors like the largest that has been seen.
_COMPILED_TENSORS = 4
# A full garbage collection takes tenths of a second, so it gets only this share of the time.
_COLLECTION_SHARE = 0.02


class Headroom:
    """Keeps some memory free for Python, for the driver and for compiled kernels."""

    def __init__(self, placement: Placement) -> None:
        # To give up at a failure under a ulimit, since answering it takes memory too.
        self.spare: object = None
        self._is_exhausted = False
        self._placement = placement
        self._launched: set[tuple[int, torch.dtype]] = set()
        self._next_collection = 0.0

    def end_step(self) -> None:
        self.spare, self._is_exhausted = None, False

    def collect_garbage(self) -> bool:
        """Returns whether a collection was due."""
        if (start := time.monotonic()) < self._next_collection:
            return False
        gc.collect()
        self._next_collection = start + (time.monotonic() - start) / _COLLECTION_SHARE
        return True

    def keep_on_host(self, rule: RetryRule, result: Any) -> None:
        """After an operator under a ulimit."""
        has_enough = self._host_has_enough() or not self._placement.can_serve(CPU)
        if has_enough or (self.collect_garbage() and self._host_has_enough()):
            self._is_exhausted = False
        elif rule.may_move_others:
            self._placement.free(CPU, HOST_BYTES)
            self._is_exhausted = not self._host_has_enough()
        elif not rule.schema.may_alias:
            self._placement.move_out([one for one in worth_moving(result) if one.device == CPU])

    def must_overflow(self, call: Call) -> bool:
        """Whether moving has freed too little, so that results must stay out of the heap.

        A small tensor leaves a hole that the next one, being aligned, cannot use. So each would
        take some of Python's last memory for good.
        """
        if not (self._is_exhausted and call.rule.schema.allocates and call.device == CPU):
            return False
        return self._placement.can_serve(CPU)

    def keep_for_driver(self, call: Call) -> None:
        """Before an in-place operator on a card that has been full."""
        kernel, device = (id(call.rule), call.tensors[0].dtype), call.device
        if kernel in self._launched:
            return
        self._launched.add(kernel)
        lacking, has_freed = _DRIVER_BYTES, True
        while has_freed and torch.cuda.mem_get_info(device)[0] < _DRIVER_BYTES:
            has_freed = self._placement.free(device, lacking)
            torch.cuda.empty_cache()
            lacking *= 2

    def keep_for_compiled_code(self, tensors: Any) -> None:
        """After an operator that Inductor's code has called, with its arguments and result."""
        self._placement.note(tensors)
        if storages := worth_moving(tensors):
            device = storages[0].device
            lacking = _COMPILED_TENSORS * max(map(len, storages)) - free_bytes(device)
            if lacking > 0 and self._placement.can_serve(device):
                self._placement.free(device, lacking)

    def _host_has_enough(self) -> bool:
        """Only trying tells, since ``malloc`` may have free blocks that count as used."""
        try:
            if self.spare is None:
                self.spare = _reserve(_SPARE_BYTES)
            _reserve(HOST_BYTES)
        except RuntimeError:
            self.spare = None
        return self.spare is not None


def _reserve(nbytes: int) -> object:
    """Map it if possible. From ``malloc``, a block after each operator would fragment the heap."""
    try:
        return mmap.mmap(-1, nbytes, access=mmap.ACCESS_COPY)
    except (OSError, MemoryError):
        return UntypedStorage(nbytes, device=CPU)  # type: ignore[no-untyped-call]
