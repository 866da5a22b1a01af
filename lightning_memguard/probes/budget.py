"""Keeps a slow reading to a share of the run's time."""

import time
from collections.abc import Callable
from typing import Generic, TypeVar

T = TypeVar("T")

_LONGEST_WAIT_S = 30.0


class Budgeted(Generic[T]):
    """Calls a slow function while its budget lasts, and otherwise repeats its last result.

    One slow call, such as NVML's first, holds the next back for 30 seconds at most. That bound
    doubles for as long as every call is slow, so the share holds in the long run.

    Args:
        share: The fraction of elapsed time that it may take in the long run.
        burst_s: How much unused budget may be saved up.
        min_age_s: A result younger than this is repeated whatever the budget.
    """

    def __init__(
        self, read: Callable[[], T], *, share: float, burst_s: float, min_age_s: float = 0.0
    ) -> None:
        self._read = read
        self._share = share
        self._burst_s = burst_s
        self._min_age_s = min_age_s
        self._credit_s = burst_s
        self._longest_wait_s = _LONGEST_WAIT_S
        self._last: tuple[float, T] | None = None

    def __call__(self, *, fresh: bool = False) -> T:
        """The reading. With ``fresh`` it is taken now, and paid for from later budget."""
        now = time.monotonic()
        credit_s = self._credit_s
        if self._last is not None:
            read_at, value = self._last
            credit_s = min(credit_s + (now - read_at) * self._share, self._burst_s)
            if not fresh and (credit_s < 0 or now - read_at < self._min_age_s):
                return value
        # CPU time, so that being descheduled once does not stop the readings for minutes.
        started = time.thread_time()
        value = self._read()
        cost_s = time.thread_time() - started
        self._credit_s = max(credit_s - cost_s, -self._longest_wait_s * self._share)
        is_slow = cost_s > _LONGEST_WAIT_S * self._share
        self._longest_wait_s = 2 * self._longest_wait_s if is_slow else _LONGEST_WAIT_S
        self._last = (now, value)
        return value
