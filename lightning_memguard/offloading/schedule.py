"""Chooses which steps to watch, where a step that fails cannot be run again."""

import functools
import math

import torch

from lightning_memguard.offloading.room import limits, room_on
from lightning_memguard.probes.budget import Budgeted

# The optimizer's state and lazily made buffers appear during these.
_FIRST_STEPS = 3
# Room that has shrunk by less than this is noise.
_TOLERANCE = 0.98
# After so many large batches in a row have fitted, what made them fail has passed.
_FITS_TO_FORGET = 20


class WatchSchedule:
    """Watches a step unless a batch at least as large has fitted in as little room.

    Such records grow rare, so the share of watched steps tends to zero. A step's ``cost`` is the
    number of elements in its batch.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._read_room = Budgeted(functools.partial(room_on, device), share=0.005, burst_s=0.05)
        self._limits = limits(device)
        self._room = math.inf
        self._steps = 0
        # Pairs of a cost and a room, none of which follows from another.
        self._fitted: list[tuple[int, float]] = []
        self._smallest_offloaded = math.inf
        self._large_fits = 0

    def wants(self, cost: int) -> bool:
        """Whether to watch the step that is about to run."""
        before, self._limits = self._limits, limits(self._device)
        if self._device.type == "cpu" and not self._limits:
            self._room = math.inf
        else:
            self._room = self._read_room(fresh=self._limits != before)
        is_known_to_fit = cost < self._smallest_offloaded and self._has_fitted(cost)
        return self._steps < _FIRST_STEPS or not is_known_to_fit

    def record(self, cost: int, *, offloaded: bool) -> None:
        """Learn from a step that finished, watched or not."""
        self._steps += 1
        if offloaded:
            self._smallest_offloaded, self._large_fits = min(self._smallest_offloaded, cost), 0
            self._fitted = [pair for pair in self._fitted if pair[0] < cost]
            return
        if cost >= self._smallest_offloaded:
            self._large_fits += 1
            if self._large_fits >= _FITS_TO_FORGET:
                self._smallest_offloaded = math.inf
        # The first step runs without the optimizer's state, so it proves little.
        if self._steps > 1 and not self._has_fitted(cost):
            kept = [(size, room) for size, room in self._fitted if size > cost or room < self._room]
            self._fitted = sorted([*kept, (cost, self._room)], reverse=True)

    def _has_fitted(self, cost: int) -> bool:
        enough = self._room / _TOLERANCE
        return any(size >= cost and room <= enough for size, room in self._fitted)
