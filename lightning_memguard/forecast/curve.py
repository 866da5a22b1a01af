"""Memory as a function of the batch size, from dry runs at two or three sizes.

The peak is no straight line: with few rows it lies in the optimizer, and with many in the backward
pass. The size of each single tensor is one, or a parabola, so each is extrapolated by itself.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from lightning_memguard.memory.timeline import ByteCounts, Lifetime, Timeline

# A slope must grow by this factor to count as a parabola, rather than as rounding to pages.
_NONLINEAR = 1.3


class RowCounts(NamedTuple):
    """The rows of a training and of a validation batch. With 0, validation does not run."""

    train: float
    validation: float


class Curve:
    """Predicts the timeline at batch sizes that have not run.

    Args:
        points: Timelines by their sizes. No two have the same size in training or in validation.

    Attributes:
        largest: The timeline with the most rows, whose operators every prediction has.
    """

    def __init__(self, points: Sequence[tuple[RowCounts, Timeline]]) -> None:
        points = sorted(points, key=lambda point: point[0])
        self._rows = [rows for rows, _ in points]
        tables = [_by_origin(timeline) for _, timeline in points]
        lifetimes, columns, validates = [], [], []
        self._shapes: list[list[tuple[int, ...] | None]] = []
        for origin, group in tables[-1].items():
            versions = [table.get(origin, []) for table in tables]
            lifetimes += group
            validates += [origin[1] == "evaluation"] * len(group)
            if all(len(version) == len(group) for version in versions):
                for twins in zip(*versions, strict=True):
                    columns.append([each.allocation.size_bytes for each in twins])
                    self._shapes.append([each.allocation.shape for each in twins])
            else:  # A loop over rows makes more tensors, so each stands for its share of them.
                totals = np.array([_most_at_once(version) for version in versions])
                columns += [each.allocation.size_bytes * totals / totals[-1] for each in group]
                self._shapes += [[None]] * len(group)
        self.largest = Timeline(points[-1][1].sites, lifetimes)
        self._sizes, self._validates = np.array(columns, float).T, np.array(validates)
        # A workspace jumps when its kernel changes algorithm, which is no parabola.
        self._is_tensor = np.array([each.allocation.shape is not None for each in lifetimes])

    def sizes(self, rows: RowCounts) -> ByteCounts:
        """The bytes of each lifetime in ``largest``."""
        train, validation = (
            _extrapolate(known, self._sizes, wanted, self._is_tensor)
            for *known, wanted in zip(*self._rows, rows, strict=True)
        )
        return np.where(self._validates, validation if rows.validation else 0, train).round()

    def timeline(self, rows: RowCounts) -> Timeline:
        """The whole prediction, with the tensors' shapes."""
        lifetimes = []
        for index, size in enumerate(self.sizes(rows)):
            lifetime, shapes = self.largest.lifetimes[index], self._shapes[index]
            shape = shapes[-1] if len(set(shapes)) == 1 else None
            if shape is None and all(each and len(each) == len(shapes[0] or ()) for each in shapes):
                *known, wanted = (each[int(self._validates[index])] for each in (*self._rows, rows))
                shape = tuple(map(round, _extrapolate(known, shapes, wanted, True).tolist()))
            allocation = replace(lifetime.allocation, size_bytes=int(size), shape=shape)
            lifetimes.append(replace(lifetime, allocation=allocation))
        return Timeline(self.largest.sites, lifetimes)


def _extrapolate(rows: Sequence[float], values: Any, wanted: float, may_curve: Any) -> ByteCounts:
    """Continue quantities that were measured at two or three numbers of rows. None ever shrinks."""
    order = np.argsort(rows)
    x, y = np.asarray(rows, float)[order], np.asarray(values, float)[order]
    slopes = [np.maximum(y[i + 1] - y[i], 0) / (x[i + 1] - x[i]) for i in range(len(x) - 1)]
    near = 0 if wanted < x[1] else -1
    result = y[near] + slopes[near] * (wanted - x[near])
    if len(x) == 3:  # In-batch negatives grow with the square of the rows.
        square = (slopes[1] - slopes[0]) / (x[2] - x[0]) * (wanted - x[near]) * (wanted - x[1])
        is_nonlinear = may_curve & (slopes[0] > 0) & (slopes[1] > _NONLINEAR * slopes[0])
        result = result + np.where(is_nonlinear, square, 0)
    return np.asarray(np.maximum(result, 0))


def _by_origin(timeline: Timeline) -> dict[tuple[object, ...], list[Lifetime]]:
    """The lifetimes, under names that stay the same at other batch sizes."""
    groups = defaultdict(list)
    for each in timeline.lifetimes:
        made = each.allocation
        if made.size_bytes and each.start < min(each.end, len(timeline.sites)):
            batch, phase, *_ = timeline.sites[each.start]
            groups[batch, phase, made.kind, made.layer, made.source].append(each)
    return dict(groups)  # type: ignore[arg-type]


def _most_at_once(lifetimes: Sequence[Lifetime]) -> int:
    changes = [(each.start, each.allocation.size_bytes) for each in lifetimes]
    changes += [(each.end, -each.allocation.size_bytes) for each in lifetimes]
    return max(accumulate((change for _, change in sorted(changes)), initial=0))
