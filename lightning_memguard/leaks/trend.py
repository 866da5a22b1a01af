"""Tells lasting growth from noise, warm-up, jumps and whatever levels off.

The *floor* at a moment is the lowest reading from then until now: memory that was never given
back. Growth is a floor that rose in every part of a window, by a real amount, without slowing.
"""

from bisect import bisect_left
from dataclasses import dataclass
from itertools import pairwise
from operator import attrgetter
from statistics import median
from typing import Literal, NamedTuple

Resource = Literal[
    "host", "free_heap", "device", "shared", "descriptors", "children", "workers", "worker_files"
]

_SHORTEST_WINDOW = 8
_AMPLE_WINDOW = 224  # Long enough for a rate that ragged batches do not sway.
_LEAST_SHARE = 0.4  # Of the usual rise: what every part of the window must reach...
_LAST_SHARE = 0.75  # ...and what the last part must, or the growth is levelling off.
_LONG_WINDOW = 32_768  # Each such stretch asks for the minimum once more, up to 16 times.
_MOST_LEVELS = 512
_END = attrgetter("end")


# Not tuples, since the pickles of 0.2.0 hold these classes.
@dataclass(frozen=True)
class Growth:
    """A floor that has risen by ``amount`` for ``batches``, lately at ``rate`` for each batch.

    The rate is over ``window`` batches. Steps are the logged ones, which validation does not move.
    """

    rate: float
    amount: float
    batches: int
    since_step: int
    steps_per_batch: float
    window: int


@dataclass(frozen=True)
class Leak:
    """Growth against a limit, which is infinite if unknown. ``culprit`` identifies the leak."""

    resource: Resource
    growth: Growth
    limit: float
    free: float
    culprit: str
    cause: str = ""

    @property
    def batches_left(self) -> float:
        return max(0, self.free) / self.growth.rate

    def has_lasted(self, patience: float) -> bool:
        """Whether it has had its time to level off, or has used half of its headroom."""
        return self.growth.batches >= min(patience, self.batches_left)

    def fits(self, batches: float | None) -> bool:
        """Whether some more batches fit; if their number is unknown, as many as there have been."""
        return 1.1 * (self.growth.batches if batches is None else batches) < self.batches_left

    def is_much_worse(self, reported: "Leak | None") -> bool:
        """Whether it is new, four times as fast as reported, or ten times as near its limit."""
        if reported is None:
            return True
        is_nearer = self.batches_left < min(reported.batches_left, 1e15) // 10
        return is_nearer or self.growth.rate > 4 * reported.growth.rate


class _Level(NamedTuple):
    """The floor's value from one batch to another, and the logged step at the latter."""

    start: int
    end: int
    value: float
    step: int


class Trend:
    """Follows one quantity, at every time scale, in bounded memory."""

    def __init__(self, minimum: float) -> None:
        self.minimum, self._judged = minimum, 0.0
        self.growth: Growth | None = None
        self._levels: list[_Level] = []

    def add(self, batch: int, step: int, value: float) -> Growth | None:
        """Take the reading after a batch, counted from the start, and say if there is growth."""
        levels, start = self._levels, batch
        while levels and levels[-1].value >= value:
            start = levels.pop().start
        levels.append(_Level(start, batch, value, step))
        if len(levels) > _MOST_LEVELS:
            self._thin()
        if self.growth or abs(value - self._judged) >= self.minimum / 32:
            self._judged = value
            self.growth = self._find_growth()
        return self.growth

    def _find_growth(self) -> Growth | None:
        last = self._levels[-1]
        # A window needs five levels: between fewer, a jump would pass for a slope.
        if len(self._levels) < 5 or last.value - self._levels[0].value < self.minimum:
            return None
        longest = last.end - self._levels[0].start
        window = max(_SHORTEST_WINDOW, last.end - self._levels[-5].end)
        found = None
        while window <= longest and not (found and found[1] >= _AMPLE_WINDOW):
            if rate := self._steady_rate(window):
                found = rate, window
            window = window + 1 if window == longest else min(longest, window * 5 // 4)
        if found is None:
            return None
        rate, window = found
        since = self._onset(rate, window)
        # A cache that fills at random slows so gently that only its whole course shows it.
        rises = self._rises(last.end - since)
        if rises[-1] < _LAST_SHARE * median(rises):
            return None
        first = self._levels[min(bisect_left(self._levels, since, key=_END), len(self._levels) - 2)]
        pace = (last.step - first.step) / (last.end - first.end)
        step = max(0, round(first.step - pace * (first.end - since)))
        return Growth(rate, last.value - self._floor(since), last.end - since, step, pace, window)

    def _steady_rate(self, window: int) -> float | None:
        # The newest floor is a single reading, and may be a spike. So the last ninth of the window
        # only checks that the rise goes on, and the rate comes from the four parts before it.
        now, ninth = self._levels[-1], window / 9
        newest, oldest = self._floor(now.end - ninth), self._floor(now.end - window)
        needed = self.minimum * min(16, 1 + window / _LONG_WINDOW)
        if newest - oldest < needed:
            return None
        rises = self._rises(window)
        usual = median(rises)  # One jump does not move it.
        if (
            4 * usual < _LAST_SHARE * needed
            or min(*rises, 2 * (now.value - newest)) < _LEAST_SHARE * usual
            or rises[-1] < _LAST_SHARE * usual
        ):
            return None
        return min(sum(rises) / 4, 1.25 * usual) / (2 * ninth)

    def _rises(self, window: int) -> list[float]:
        now = self._levels[-1].end
        floors = [self._floor(now - ninths * window / 9) for ninths in (9, 7, 5, 3, 1)]
        return [later - earlier for earlier, later in pairwise(floors)]

    def _onset(self, rate: float, window: int) -> int:
        """The batch at which the growth began: go back while the floor rose at about this rate."""
        now, origin = self._levels[-1].end, self._levels[0].start
        stride = 2 * window / 9
        late, early = now - window + stride, float(now - window)
        while early > origin:
            earlier = max(origin, early - max(stride, (now - early) / 4))
            if self._floor(early) - self._floor(earlier) < _LEAST_SHARE * rate * (early - earlier):
                break
            late, early = early, earlier
        return round(max(early, late - (self._floor(late) - self._floor(early)) / rate))

    def _floor(self, batch: float) -> float:
        index = bisect_left(self._levels, batch, key=_END)
        level = self._levels[index]
        if index == 0 or batch >= level.start:
            return level.value
        before = self._levels[index - 1]
        share = (batch - before.end) / (level.start - before.end)
        return before.value + share * (level.value - before.value)

    def _thin(self) -> None:
        """Bound the memory by dropping levels, more of them the older they are."""
        levels = self._levels
        now, kept = levels[-1].end, levels[:1]
        for level, following in pairwise(levels[1:]):
            if following.start - kept[-1].end > (now - following.start) / 12:
                kept.append(level)
        self._levels = [*kept, levels[-1]]
