"""Remembers which costs failed and which fitted, and decides how large a micro-batch to try."""

import math
from dataclasses import dataclass

_FIRST_WAIT = 16
_LONGEST_WAIT = 4096
# Below this gap between what fits and what fails, a failure costs more than the search can gain.
_RESOLUTION = 1.03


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

    def allowance(self, cost: float, *, whole_or_nothing: bool = False) -> float:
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
        """Start a resumed run on what is known to fit, and look for more room soon after."""
        self.wait = self.backoff = _FIRST_WAIT
        self.searching = self.fails == math.inf
