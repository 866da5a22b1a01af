"""Decides when host memory is about to run out, and how soon to check again."""

import itertools
import math
from collections import deque
from dataclasses import dataclass, replace

from lightning_memguard.probes.host import HostLimit, HostReading
from lightning_memguard.units import GIB, MIB

THRESHOLD = 0.9
LONGEST_PAUSE_S = 2.0
_SHORTEST_PAUSE_S = 0.01
# More than a few processes can fault in, so that no rise gets far between two checks.
_FASTEST_GROWTH_BYTES_PER_S = 8 * GIB
# A run's first steps allocate gradients and optimizer state: two rises are no trend.
_RISES = 3
# A run may live just under a ulimit, with recovery to catch what fails. So only growth counts
# there, beyond what the interpreter's own heap shows, and being near is no reason to check often.
_LEAST_ULIMIT_GROWTH_BYTES = MIB
_ULIMIT_PAUSE_S = 0.25


@dataclass(frozen=True)
class Pressure:
    """A limit that is near. ``growth_bytes`` is per batch, if the trend is what raised it."""

    limit: HostLimit
    growth_bytes: float | None = None


class PressureTrend:
    """Follows the last few readings."""

    def __init__(self) -> None:
        self._readings: deque[tuple[int, HostReading]] = deque(maxlen=_RISES + 1)

    def add(self, batch: int, reading: HostReading) -> None:
        """Record the reading after the run's ``batch``-th batch, in place of an earlier one."""
        if self._readings and self._readings[-1][0] == batch:
            self._readings.pop()
        self._readings.append((batch, reading))

    def pressure(self, horizon: int) -> Pressure | None:
        """The limit that is 90% used, or that steady growth reaches within ``horizon`` batches."""
        reading = self._readings[-1][1]
        if reading.fullest.fraction >= THRESHOLD:
            return Pressure(reading.fullest)
        for limit in reading.limits:
            rates = self._rates(limit)
            if len(rates) == _RISES and _batches_left(limit, min(rates)) <= horizon:
                return Pressure(limit, min(rates))
        return None

    def pause_s(self, horizon: int) -> float:
        """How long the next check can wait."""
        limits = self._readings[-1][1].limits
        for limit in limits:
            rates = self._rates(limit)
            if not rates or _batches_left(limit, rates[-1]) <= 4 * horizon:
                return 0.0
        return min(LONGEST_PAUSE_S, *map(_safe_pause_s, limits))

    def _rates(self, limit: HostLimit) -> list[float]:
        series = [
            (batch, earlier.used_bytes)
            for batch, reading in self._readings
            for earlier in reading.limits
            if earlier.source == limit.source
        ]
        return [(new[1] - old[1]) / (new[0] - old[0]) for old, new in itertools.pairwise(series)]


def is_large(size_bytes: float, reading: HostReading, limit: HostLimit) -> bool:
    """Whether some memory outside this process is enough to explain the pressure on a limit."""
    # The last test spares a small job on a machine that others have filled.
    return (
        not limit.is_per_process
        and size_bytes >= 0.2 * (reading.process_bytes + size_bytes)
        and size_bytes >= 0.02 * limit.limit_bytes
    )


def fullest_after(extra_bytes: float, reading: HostReading, local_ranks: int) -> HostLimit:
    """The fullest limit, once the workers of each rank on this machine have taken some more."""
    limits = []
    for limit in reading.limits:
        ranks = 1 if limit.source == "option" else local_ranks
        limits.append(replace(limit, used_bytes=limit.used_bytes + round(ranks * extra_bytes)))
    return replace(reading, limits=tuple(limits)).fullest


def _batches_left(limit: HostLimit, rate: float) -> float:
    least = _LEAST_ULIMIT_GROWTH_BYTES if limit.is_per_process else 0
    return (limit.limit_bytes - limit.used_bytes) / rate if rate > least else math.inf


def _safe_pause_s(limit: HostLimit) -> float:
    """How long the fastest growth would take to reach the threshold."""
    headroom = THRESHOLD * limit.limit_bytes - limit.used_bytes
    shortest_s = _ULIMIT_PAUSE_S if limit.is_per_process else _SHORTEST_PAUSE_S
    return max(headroom / _FASTEST_GROWTH_BYTES_PER_S, shortest_s)
