"""Chooses the dry runs that fit this machine, and extends them to other batch sizes."""

import gc
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain, islice
from typing import Any

import numpy as np

from lightning_memguard.diagnosis.classify import classify
from lightning_memguard.forecast.capacity import fits_in
from lightning_memguard.forecast.dry_run import DryRun, SampleBatches
from lightning_memguard.forecast.scan import Batch, elements
from lightning_memguard.memory.breakdown import Allocation, Kind
from lightning_memguard.memory.timeline import ByteCounts, Timeline
from lightning_memguard.user_text import headline, printable

# The rows of a training and of a validation batch. With 0, validation does not run.
RowCounts = tuple[float, ...]
_Points = dict[RowCounts, Timeline]
# Not 1: BatchNorm refuses a single row, and many kernels treat it specially.
_SMALL_ROWS, _LARGER_ROWS = (2, 4, 3, 5), (32, 20, 16, 10, 6)
# A long run fragments more than two steps do, and Python needs some memory too.
_USABLE_SHARE = 0.95
# A slope must grow by this factor to count as a parabola, rather than as rounding to pages.
_NONLINEAR = 1.3


class Estimate:
    """The memory that some batches need. It works up to them from a few rows.

    ``method`` is ``measured``, ``extrapolated`` from smaller batches, or from ``shapes`` alone.
    """

    def __init__(self, dry_run: DryRun, samples: SampleBatches, available_bytes: float) -> None:
        self._dry_run, self.samples, self._available_bytes = dry_run, samples, available_bytes
        self._size: RowCounts = (1, 1)  # In copies of the largest sample.
        self.obstacle = ""  # Why the step cannot be run at other batch sizes.
        self.method, self.timeline, points = self._measure()
        self.site, self.breakdown = self.timeline.peak()
        self._curve = _Curve(points) if len(points) > 1 else None

    def max_batch_size(self, limit_bytes: int, has_segments: bool, *, fits: bool) -> int | None:
        """The most rows for training. Whether these very batches fit overrules the curve."""
        curve, rows = self._curve, self.samples.train[0].rows
        if curve is None or rows is None:
            return None

        def fails(count: int) -> bool:
            sizes = curve.sizes((count * self._size[0] / rows, 0))
            # Fragmentation is erratic: what fits a smaller limit need not fit a larger one.
            limits = _USABLE_SHARE * limit_bytes, limit_bytes
            return not all(fits_in(limit, curve.largest, sizes, has_segments) for limit in limits)

        most = bisect_left(range(1, 2**30), True, key=fails)
        if fits:
            return max(most, rows)
        return most if self.site.phase == "evaluation" else min(most, rows - 1)

    def _measure(self) -> tuple[str, Timeline, _Points]:
        """The method, the timeline, and the dry runs for the curve."""
        points = small = self._small_points(2, shapes_only=False)
        if len(small) == 2:
            first, second = small.items()
            if not self._should_fit(small, self._size):
                points = dict([first, *islice(chain(self._larger_points(small), [second]), 2)])
            if self._should_fit(points, self._size) and (whole := self._run(self.samples)):
                return "measured", whole, dict([first, [*points.items()][-1], (self._size, whole)])
            return "extrapolated", _Curve(points).timeline(self._size), points
        whole = self._run(self.samples)
        if not self.obstacle:
            points = self._small_points(3, shapes_only=True)
        if whole:
            return "measured", whole, points
        try:
            return "shapes", self._dry_run.measure(self.samples, shapes_only=True), points
        except Exception as error:
            raise RuntimeError(
                "preflight cannot measure this step: no batch fits this machine, and it does not "
                f"run on shapes alone ({printable(headline(error))}). Use a larger device."
            ) from error

    def _small_points(self, count: int, *, shapes_only: bool) -> _Points:
        if any(batch.rows is None for batch in self.samples.train):
            self.obstacle = "the rows of the batch cannot be told apart"
            return {}
        points = {}
        try:
            self._size = tuple(map(_equivalent_rows, self.samples))
            # A curve needs sizes that differ from the whole batch's, which is its third point.
            others = ([n for n in _SMALL_ROWS if abs(n - whole) >= 0.5] for whole in self._size)
            for size in islice(zip(*others, strict=False), count):
                if not (timeline := self._run(self._resized(size), shapes_only)):
                    break
                points[size] = timeline
        except Exception as error:  # If the whole batch raises it too, the user sees it then.
            self.obstacle = f"on another number of rows the step raises {headline(error)}"
            return {}
        return points

    def _larger_points(self, small: _Points) -> Iterator[tuple[RowCounts, Timeline]]:
        """The sizes that fit here, the largest first. Kernels change algorithm as rows grow."""
        for rows in _LARGER_ROWS:
            # The small points can overstate, so a size near the limit is worth a try.
            is_near = self._should_fit(small, (rows / 2, rows / 2))
            is_new = all(abs(rows - whole) >= 1 for whole in self._size)
            if is_near and is_new and (timeline := self._run(self._resized((rows, rows)))):
                yield (rows, rows), timeline

    def _should_fit(self, points: _Points, size: RowCounts) -> bool:
        curve = _Curve(points)
        return fits_in(self._available_bytes, curve.largest, curve.sizes(size), has_segments=False)

    def _resized(self, size: RowCounts) -> SampleBatches:
        return SampleBatches(*map(_with_rows, self.samples, size))

    def _run(self, samples: SampleBatches, shapes_only: bool = False) -> Timeline | None:
        """``None`` if it does not fit this machine."""
        try:
            return self._dry_run.measure(samples, shapes_only=shapes_only)
        except Exception as error:
            if classify(error) is None:
                raise
        gc.collect()  # The failed step's tensors are left in cycles of frames.
        return None


def _with_rows(batches: list[Batch], rows: float) -> list[Batch]:
    """Several loaders keep their proportions: the one with the fewest rows gets ``rows``."""
    fewest = min((batch.rows for batch in batches if batch.rows), default=1)
    return [batch.with_rows(int(rows) * round((batch.rows or 0) / fewest)) for batch in batches]


def _equivalent_rows(batches: list[Batch]) -> float:
    """How many copies of the largest sample are as large: fewer than its rows if none is padded."""
    groups = batches, _with_rows(batches, 2), _with_rows(batches, 4)
    whole, two, four = (sum(elements(batch.value) for batch in group) for group in groups)
    return max(1.0, 2 + 2 * (whole - two) / (four - two)) if four > two else 1.0


class _Curve:
    """Predicts timelines with the operators of ``largest``, the dry run with the most rows.

    The peak is no straight line: it moves from the optimizer to the backward pass as rows grow.
    Each tensor's size is one, or a parabola, so each is extrapolated by itself.
    """

    def __init__(self, points: _Points) -> None:
        self._rows, sites = np.array(sorted(points)).T, points[max(points)].sites
        tables = [_by_origin(points[rows]) for rows in sorted(points)]
        lifetimes = [each for group in tables[-1].values() for each in group.lifetimes]
        self.largest = Timeline(sites, lifetimes)
        self._twins = [row for key in tables[-1] for row in _twins([t[key] for t in tables])]
        self._sizes = np.array([[each.size_bytes for each in twins] for twins in self._twins]).T
        self._stages = [int(sites[each.start].phase == "evaluation") for each in lifetimes]
        # A workspace jumps when its kernel changes algorithm, which is no parabola.
        self._is_tensor = np.array([each.allocation.shape is not None for each in lifetimes])

    def sizes(self, rows: RowCounts) -> ByteCounts:
        """The bytes of each lifetime in ``largest``."""
        train = _extrapolate(self._rows[0], self._sizes, rows[0], self._is_tensor)
        validation = _extrapolate(self._rows[1], self._sizes, rows[1], self._is_tensor)
        return np.where(self._stages, validation if rows[1] else 0, train).round()

    def timeline(self, rows: RowCounts) -> Timeline:
        """The whole prediction, with the tensors' shapes."""
        lifetimes = []
        columns = self.largest.lifetimes, self.sizes(rows), self._twins, self._stages
        for lifetime, size, twins, stage in zip(*columns, strict=True):
            shapes, shape = [each.shape for each in twins], None
            if all(each is not None and len(each) == len(shapes[0] or ()) for each in shapes):
                lengths = _extrapolate(self._rows[stage], shapes, rows[stage], may_curve=True)
                shape = tuple(map(round, lengths))
            allocation = replace(lifetime.allocation, size_bytes=int(size), shape=shape)
            lifetimes.append(replace(lifetime, allocation=allocation))
        return Timeline(self.largest.sites, lifetimes)


def _extrapolate(rows: Any, values: Any, wanted: float, may_curve: Any) -> ByteCounts:
    """Continue quantities that were measured at two or three numbers of rows. None ever shrinks."""
    x, y = np.sort(rows), np.asarray(values, float)[np.argsort(rows)]
    slopes = [np.maximum(y[i + 1] - y[i], 0) / (x[i + 1] - x[i]) for i in range(len(x) - 1)]
    near = 0 if wanted < x[1] else -1
    result = y[near] + slopes[near] * (wanted - x[near])
    if len(x) == 3:  # In-batch negatives grow with the square of the rows.
        square = (slopes[1] - slopes[0]) / (x[2] - x[0]) * (wanted - x[near]) * (wanted - x[1])
        result += square * (may_curve & (slopes[0] > 0) & (slopes[1] > _NONLINEAR * slopes[0]))
    return np.asarray(np.maximum(result, 0))


def _by_origin(timeline: Timeline) -> defaultdict[object, Timeline]:
    """The lifetimes in groups, under names that stay the same at other batch sizes."""
    groups: defaultdict[object, Timeline] = defaultdict(lambda: Timeline(timeline.sites))
    for each in timeline.lifetimes:
        if (made := each.allocation).size_bytes and each.start < min(each.end, len(timeline.sites)):
            origin = timeline.sites[each.start][:2], made.kind, made.layer, made.source
            groups[origin].lifetimes.append(each)
    return groups


def _twins(groups: list[Timeline]) -> list[list[Allocation]]:
    """For each lifetime of the last group, its allocation in every dry run."""
    columns = [[each.allocation for each in group.lifetimes] for group in groups]
    if len(set(map(len, columns))) == 1:
        return list(map(list, zip(*columns, strict=True)))
    # A loop over rows makes more tensors, so each stands for its share of them.
    peaks = [group.peak()[1].total_bytes for group in groups]
    shares = (each.size_bytes / peaks[-1] for each in columns[-1])
    return [[Allocation(Kind.OTHER, round(share * peak)) for peak in peaks] for share in shares]
