"""Decides when host memory is about to run out and how soon to check again, and says so."""

import math
from dataclasses import replace
from itertools import pairwise

from lightning_memguard.diagnosis.advice import host as advice
from lightning_memguard.probes.host import HostLimit, HostReading
from lightning_memguard.units import GIB, MIB, format_bytes

LONGEST_PAUSE_S = 2.0
_THRESHOLD = 0.9
# More than a few processes can fault in, so that no rise gets far between two checks.
_FASTEST_GROWTH_BYTES_PER_S = 8 * GIB
# A run's first steps allocate gradients and optimizer state: two rises are no trend.
_RISES = 3
_LIMITS = {
    "machine": "the machine's {}, where the kernel kills the job",
    "cgroup": "the job's {} cgroup limit, where the kernel kills it",
    "memory.high": "the job's {} cgroup limit (memory.high), where the kernel throttles it",
    "option": "the {} limit",
    "ulimit": "the process's {} ulimit, where an allocation fails",
}


class PressureTrend:
    """Follows the last few readings. ``horizon`` is how many batches ahead it looks."""

    def __init__(self) -> None:
        self._used: dict[int, dict[str, int]] = {}  # By batch, and by the limit's source.

    def add(self, batch: int, reading: HostReading) -> None:
        """Record the reading after the run's ``batch``-th batch, in place of an earlier one."""
        self._reading = reading
        self._used[batch] = {limit.source: limit.used_bytes for limit in reading.limits}
        self._used = dict([*self._used.items()][-_RISES - 1 :])

    def pressure(self, horizon: int) -> HostLimit | None:
        """The limit that is 90% used, or that steady growth reaches within the horizon."""
        if self._reading.fullest.fraction >= _THRESHOLD:
            return self._reading.fullest
        for limit in self._reading.limits:
            if _batches_left(limit, self._growth(limit)) <= horizon:
                return limit
        return None

    def pause_s(self, horizon: int) -> float:
        """How long the next check can wait: as long as the fastest growth needs to matter."""
        pause_s = LONGEST_PAUSE_S
        for limit in self._reading.limits:
            rates = self._rates(limit)
            if not rates or _batches_left(limit, rates[-1]) <= 4 * horizon:
                return 0.0
            headroom = _THRESHOLD * limit.limit_bytes - limit.used_bytes
            # A run may live just under a ulimit, with recovery to catch what fails.
            shortest_s = 0.25 if limit.is_per_process else 0.01
            pause_s = min(pause_s, max(headroom / _FASTEST_GROWTH_BYTES_PER_S, shortest_s))
        return pause_s

    def describe(self, limit: HostLimit) -> str:
        text = f"host memory is at {describe_use(limit)}."
        growth = self._growth(limit)
        if 0 < (left := _batches_left(limit, growth)) < math.inf:
            text += f" It grows by {format_bytes(growth)} a batch: {max(left, 1):,.0f} more fit."
        return text

    def _growth(self, limit: HostLimit) -> float:
        rates = self._rates(limit)
        return min(rates) if len(rates) == _RISES else 0

    def _rates(self, limit: HostLimit) -> list[float]:
        source = limit.source
        series = [(batch, used[source]) for batch, used in self._used.items() if source in used]
        return [(new[1] - old[1]) / (new[0] - old[0]) for old, new in pairwise(series)]


def _batches_left(limit: HostLimit, rate: float) -> float:
    least = MIB if limit.is_per_process else 0  # A ulimit also shows Python's own heap grow.
    return (limit.limit_bytes - limit.used_bytes) / rate if rate > least else math.inf


def is_large(size_bytes: float, reading: HostReading, limit: HostLimit) -> bool:
    """Whether some memory outside this process is enough to explain the pressure on a limit."""
    # The share of the limit spares a small job on a machine that others have filled.
    least_bytes = max(reading.process_bytes / 4, 0.02 * limit.limit_bytes)
    return not limit.is_per_process and size_bytes >= least_bytes


def joining_warning(reading: HostReading, running: int, joining: int, ranks: int) -> str | None:
    """A warning, if validation's workers would fill a limit when they join those that run."""
    each_bytes = (reading.workers_bytes or 0) // running
    limits = []
    for limit in reading.limits:
        more_bytes = joining * each_bytes * (1 if limit.source == "option" else ranks)
        limits.append(replace(limit, used_bytes=limit.used_bytes + more_bytes))
    now, then = reading.fullest.fraction, replace(reading, limits=tuple(limits)).fullest
    # Near a limit, the pressure itself is the news, unless these workers would pass it.
    if not (now < _THRESHOLD <= then.fraction or now < 1 <= then.fraction):
        return None
    return (
        f"validation will start {joining} workers beside training's. If each takes "
        f"{format_bytes(each_bytes)}, as those do, host memory will be at {describe_use(then)}.\n"
        f"  {advice.FEWER_VALIDATION_WORKERS}"
    )


def describe_use(limit: HostLimit) -> str:
    name = _LIMITS[limit.source].format(format_bytes(limit.limit_bytes))
    return f"{format_bytes(limit.used_bytes)}, {limit.fraction:.0%} of {name}"


def describe_holders(reading: HostReading) -> str:
    workers = f" and its workers {format_bytes(size)}" if (size := reading.workers_bytes) else ""
    return f"This process holds {format_bytes(reading.process_bytes)}{workers}."
