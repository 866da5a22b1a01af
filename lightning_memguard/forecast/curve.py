"""Memory as a function of the batch size, from dry runs at two or three sizes.

The peak is no straight line: with few rows it lies in the optimizer, and with many in the backward
pass. The memory at each single operator is one, or a parabola, so each is extended by itself.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lightning_memguard.memory.breakdown import Allocation, Breakdown
from lightning_memguard.memory.timeline import Lifetime, Site, StepPhase, Timeline

TRAINING: tuple[StepPhase, ...] = ("forward", "backward", "update")
_MOST_ROWS = 2**30
# A slope must grow by this factor to count as a parabola, rather than as rounding to pages.
_BENT = 1.3
_FULLEST = -1


class RowCounts(NamedTuple):
    """The rows of a training and of a validation batch."""

    train: float
    validation: float

    def during(self, phase: StepPhase) -> float:
        return self.validation if phase == "evaluation" else self.train


class Curve:
    """Predicts the memory of batch sizes that have not run.

    Args:
        points: Timelines by their sizes. No two have the same size in training or in validation.
    """

    def __init__(self, points: Sequence[tuple[RowCounts, Timeline]]) -> None:
        self._sizes = [size for size, _ in points]
        self._timelines = [timeline for _, timeline in points]
        tables = [_index(timeline) for timeline in self._timelines]
        keys = [key for key in tables[0] if all(key in table for table in tables)]
        self._sites = [site for site, _ in keys]
        self._phases = np.array([site.phase for site in self._sites])
        self._indices = np.array([[table[key] for key in keys] for table in tables])
        moments = [
            [timeline.moments[index] for index in indices]
            for timeline, indices in zip(self._timelines, self._indices, strict=True)
        ]
        totals = [[each.tensor_bytes + each.workspace_bytes for each in row] for row in moments]
        self._bent = np.array(
            [
                _live_bytes(lifetimes, len(timeline.moments))[indices]
                for lifetimes, timeline, indices in zip(
                    _bent_lifetimes(points), self._timelines, self._indices, strict=True
                )
            ]
        )
        self._straight = np.array(totals) - self._bent

    def peak_bytes(self, size: RowCounts, phases: Collection[StepPhase]) -> int:
        """The most that is in use during some phases."""
        totals = self._totals(size)[np.isin(self._phases, list(phases))]
        return round(float(totals.max(initial=0)))

    def most_rows(self, limit_bytes: int, phases: Collection[StepPhase], step: float = 1.0) -> int:
        """The largest count for which ``count * step`` rows stay within a limit in some phases."""
        low, high = 0, _MOST_ROWS
        while low < high:
            middle = (low + high + 1) // 2
            if self.peak_bytes(RowCounts(middle * step, middle * step), phases) <= limit_bytes:
                low = middle
            else:
                high = middle - 1
        return low

    def peak(self, size: RowCounts) -> tuple[Site, Breakdown]:
        """Where the peak lies, and what holds the memory there."""
        column = int(self._totals(size).argmax())
        site = self._sites[column]
        rows = [each.during(site.phase) for each in self._sizes]
        groups = [
            _grouped(timeline.breakdown(int(index)))
            for timeline, index in zip(self._timelines, self._indices[:, column], strict=True)
        ]
        allocations = []
        for key in groups[int(np.argmax(rows))]:
            versions = [group.get(key, []) for group in groups]
            allocations += _extend_group(rows, versions, size.during(site.phase))
        return site, Breakdown(tuple(allocations))

    def _totals(self, size: RowCounts) -> NDArray[np.float64]:
        totals = []
        for phase in ("forward", "evaluation"):
            rows, wanted = [each.during(phase) for each in self._sizes], size.during(phase)
            totals.append(
                extend(rows, self._bent, wanted)
                + extend(rows, self._straight, wanted, may_bend=False)
            )
        return np.where(self._phases == "evaluation", totals[1], totals[0])


def extend(
    rows: Sequence[float], values: Any, wanted: float, *, may_bend: bool = True
) -> NDArray[np.float64]:
    """Continue quantities that were measured at two or three numbers of rows. None ever shrinks."""
    order = np.argsort(rows)
    x, y = np.asarray(rows, float)[order], np.asarray(values, float)[order]
    slopes = [np.maximum(y[i + 1] - y[i], 0) / (x[i + 1] - x[i]) for i in range(len(x) - 1)]
    near = 0 if wanted < x[1] else -1
    line = y[near] + slopes[near] * (wanted - x[near])
    if may_bend and len(x) == 3:
        bend = (slopes[1] - slopes[0]) / (x[2] - x[0]) * (wanted - x[near]) * (wanted - x[1])
        line = line + np.where(_is_bent(x, y), bend, 0)
    return np.asarray(np.maximum(line, 0))


def _is_bent(rows: Any, values: Any) -> Any:
    """Whether values at three rising numbers of rows grow clearly faster than the rows."""
    first, second = ((values[i + 1] - values[i]) / (rows[i + 1] - rows[i]) for i in (0, 1))
    return (first > 0) & (second > _BENT * first)


def _bent_lifetimes(points: Sequence[tuple[RowCounts, Timeline]]) -> list[list[Lifetime]]:
    """Each timeline's tensors that grow with the square of the rows, as in-batch negatives do.

    They are told apart one by one, since among all the others their bend would pass for rounding.
    """
    tables: list[dict[tuple[Site, int], Lifetime]] = []
    for _, timeline in points:
        tables.append({})
        made: Counter[Site] = Counter()
        for each in timeline.lifetimes:
            if each.start < len(timeline.moments):
                site = timeline.moments[each.start].site
                tables[-1][site, made[site]] = each
                made[site] += 1
    bent = []
    for key in tables[0] if len(tables) == 3 else ():
        if all(key in table for table in tables):
            rows = [size.during(key[0].phase) for size, _ in points]
            sizes = [table[key].allocation.size_bytes for table in tables]
            if _is_bent(*zip(*sorted(zip(rows, sizes, strict=True)), strict=True)):
                bent.append(key)
    return [[table[key] for key in bent] for table in tables]


def _live_bytes(lifetimes: Sequence[Lifetime], moments: int) -> NDArray[np.float64]:
    live = np.zeros(moments)
    for each in lifetimes:
        live[each.start : int(min(each.end, moments))] += each.allocation.size_bytes
    return live


def _index(timeline: Timeline) -> dict[tuple[Site, int], int]:
    """Names for moments that stay the same at other batch sizes.

    A loop over rows calls its operators more often in a larger batch, so beside the n-th call at a
    site there is the call with the most memory in use.
    """
    table: dict[tuple[Site, int], int] = {}
    calls: Counter[Site] = Counter()
    for index, (site, tensor_bytes, _) in enumerate(timeline.moments):
        table[site, calls[site]] = index
        calls[site] += 1
        fullest = table.setdefault((site, _FULLEST), index)
        if tensor_bytes > timeline.moments[fullest].tensor_bytes:
            table[site, _FULLEST] = index
    return table


def _grouped(breakdown: Breakdown) -> dict[Allocation, list[Allocation]]:
    groups = defaultdict(list)
    for each in breakdown.allocations:
        groups[replace(each, size_bytes=0, shape=None)].append(each)
    return groups


def _extend_group(
    rows: Sequence[float], versions: Sequence[list[Allocation]], wanted: float
) -> list[Allocation]:
    """Extend allocations of one origin one by one, or together if their number varies."""
    largest = versions[int(np.argmax(rows))]
    if any(len(version) != len(largest) for version in versions):
        sums = [sum(each.size_bytes for each in version) for version in versions]
        return [
            replace(largest[0], size_bytes=round(float(extend(rows, sums, wanted))), shape=None)
        ]
    extended = []
    for twins in zip(*versions, strict=True):
        shapes = [each.shape for each in twins if each.shape is not None]
        sizes = [each.size_bytes for each in twins]
        size_bytes = round(float(extend(rows, sizes, wanted, may_bend=bool(shapes))))
        shape = None
        if len(shapes) == len(twins) and len(set(map(len, shapes))) == 1:
            shape = tuple(round(length) for length in extend(rows, shapes, wanted).tolist())
        extended.append(replace(twins[0], size_bytes=size_bytes, shape=shape))
    return extended
