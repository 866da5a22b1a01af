"""Remembers which batches have fitted: should the next run as usual, be watched, or be split?"""

import math
from dataclasses import dataclass
from functools import partial

import torch

from lightning_memguard.probes.budget import Budgeted
from lightning_memguard.probes.free_memory import free_bytes, own_limits

_FIRST_WAIT = 16
_LONGEST_WAIT = 4096
# Below this gap between what fits and what fails, a failure costs more than the search can gain.
_RESOLUTION = 1.03
# Free memory that has shrunk by less than this is noise.
_TOLERANCE = 0.98


@dataclass
class SizeSearch:
    """What is known about the largest micro-batch that fits. Costs are counts of elements.

    Attributes:
        fits: The largest cost that has run since the last failure at or below it.
        fails: The smallest cost that has run out of memory.
        wait: How many more batches are held back before a cost that failed is tried again.
        backoff: The last wait. It doubles each time that such a try fails.
        searching: Whether costs between ``fits`` and ``fails`` are tried.
    """

    fits: float = 0.0
    fails: float = math.inf
    wait: int = _FIRST_WAIT
    backoff: int = _FIRST_WAIT
    searching: bool = True

    def max_cost(self, cost: float, *, whole_or_nothing: bool = False) -> float:
        """The largest micro-batch to try of a batch. Ask once a batch.

        Args:
            cost: The batch's cost.
            whole_or_nothing: Splitting has a price, so try every batch not known to fail.
        """
        safe = self.fits
        if self.searching and self.fails > self.fits * _RESOLUTION:
            safe = (self.fits + self.fails) / 2
        if cost <= safe or (whole_or_nothing and cost < self.fails):
            return cost
        self.wait -= 1
        if self.wait >= 0:
            return safe
        # Another process may have caused the failure and have gone since, so try again.
        self.searching = True
        return cost if whole_or_nothing else max(2 * self.fits, self.fails)

    def fitted(self, cost: float, *, whole: bool) -> None:
        """Note that a micro-batch, or a whole batch, has run."""
        if cost > self.fits:
            self.fits = cost
        if cost >= self.fails:
            self.fails = math.inf if whole else 2 * cost
            if whole:
                self.wait = self.backoff = _FIRST_WAIT

    def failed(self, cost: float) -> None:
        """Note that a micro-batch, or a whole batch, has run out of memory."""
        if cost <= self.fits:
            self.fits = 0.0
        self.fails = min(self.fails, cost)
        if self.wait < 0:
            self.wait = self.backoff = min(2 * self.backoff, _LONGEST_WAIT)

    def resume(self) -> None:
        """Start a resumed run on what is known to fit, and try larger sizes soon after."""
        self.wait = self.backoff = _FIRST_WAIT
        self.searching = self.fails == math.inf


class FittedBatches:
    """A batch may fail unless one at least as large has fitted in as little free memory.

    Such records grow rare, so the share of batches that may fail tends to zero.

    Attributes:
        has_new_limit: Whether the process's own limit has changed since the last batch.
    """

    def __init__(self, device: torch.device) -> None:
        self._device, self._is_cpu = device, device.type == "cpu"
        self._read_free = Budgeted(partial(free_bytes, device), share=0.002, burst_s=0.05)
        self._limits = own_limits(device)
        self._free = math.inf
        # Pairs of a cost and the free bytes, none of which follows from another.
        self._fitted: list[tuple[int, float]] = []
        self.has_new_limit = False

    @property
    def is_limited(self) -> bool:
        """Whether a request for too much memory raises."""
        return bool(self._limits) or not self._is_cpu

    def may_fail(self, cost: int, *, is_fragile: bool) -> bool:
        """Ask once, before the batch runs.

        On a CPU without a ulimit only an absurd request raises. That risk counts only for a step
        that ``is_fragile``, since it cannot simply run again.
        """
        before, self._limits = self._limits, own_limits(self._device)
        self.has_new_limit = self._limits != before
        if self._limits or not self._is_cpu:
            self._free = self._read_free(fresh=self.has_new_limit)
        elif is_fragile:
            self._free = math.inf
        else:
            return False
        enough = self._free / _TOLERANCE
        return not any(size >= cost and free <= enough for size, free in self._fitted)

    def fitted(self, cost: int) -> None:
        """Note that a batch which might have failed has needed no help."""
        kept = [(size, free) for size, free in self._fitted if size > cost or free < self._free]
        self._fitted = sorted([*kept, (cost, self._free)], reverse=True)

    def forget(self, cost: float = 0) -> None:
        """Forget the batches from this cost on, since one has failed or the step has changed."""
        self._fitted = [pair for pair in self._fitted if pair[0] < cost]
