"""Chooses the dry runs, so that a step too large for this machine has a figure."""

import gc
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from lightning_memguard.diagnosis.classify import classify
from lightning_memguard.forecast.batches import Batch, elements
from lightning_memguard.forecast.capacity import Capacity
from lightning_memguard.forecast.curve import Curve, RowCounts
from lightning_memguard.forecast.dry_run import DryRun, SampleBatches
from lightning_memguard.forecast.state import OneShotIteratorError
from lightning_memguard.memory.breakdown import Breakdown
from lightning_memguard.memory.timeline import Site, Timeline
from lightning_memguard.user_text import headline, printable

EstimateMethod = Literal["measured", "extrapolated", "shapes"]
Point = tuple[RowCounts, Timeline]

# Not 1: BatchNorm refuses a single row, and many kernels treat it specially.
_SMALL_ROWS = (2, 4, 3)
_LARGER_ROWS = (32, 20, 16, 10, 6)


@dataclass(frozen=True)
class Estimate:
    """The memory that some batches need.

    Attributes:
        size: Their size on the curve, where a row is a copy of their largest sample.
        method: ``measured`` on these batches, ``extrapolated`` from smaller ones, or computed from
            ``shapes`` alone.
        site: Where the peak lies.
        curve: The memory at other batch sizes, unless ``obstacle`` says why there is none.
    """

    samples: SampleBatches
    size: RowCounts
    method: EstimateMethod
    timeline: Timeline
    site: Site
    breakdown: Breakdown
    curve: Curve | None
    obstacle: str

    def max_batch_size(self, capacity: Capacity, *, fits: bool) -> int | None:
        """The most rows for training. Whether these very batches fit overrules the curve."""
        curve, rows = self.curve, self.samples.train[0].rows
        if curve is None or rows is None:
            return None
        step = self.size.train / rows
        most = capacity.most_rows(curve.largest, lambda n: curve.sizes(RowCounts(n * step, 0)))
        if fits:
            return max(most, rows)
        return most if self.site.phase == "evaluation" else min(most, rows - 1)


class Estimator:
    """Works up from a few rows, and runs the whole batch only if it should fit this machine."""

    def __init__(self, dry_run: DryRun, samples: SampleBatches, available_bytes: float) -> None:
        self._dry_run, self._samples, self._available_bytes = dry_run, samples, available_bytes
        self._size = RowCounts(1, 1)
        self._obstacle: str | None = None

    def estimate(self) -> Estimate:
        points = self._small_points(shapes_only=False)
        if len(points) == 2 and not self._should_fit(points, self._size):
            points = [points[0], *[*points[1:], *self._larger_points(points)][-2:]]
        whole = None
        if len(points) < 2 or self._should_fit(points, self._size):
            whole = self._run(self._samples)
        if len(points) >= 2 and whole is None:
            curve = Curve(points)
            return self._result("extrapolated", curve.timeline(self._size), curve)
        if len(points) >= 2 and whole is not None:
            points = [*points[:2], (self._size, whole)]
        elif self._obstacle is None:
            points = self._small_points(shapes_only=True, count=3)
        found = Curve(points) if len(points) > 1 else None
        if whole is not None:
            return self._result("measured", whole, found)
        try:
            by_shapes = self._dry_run.measure(self._samples, shapes_only=True)
        except OneShotIteratorError:
            raise
        except Exception as error:
            raise RuntimeError(
                "preflight cannot measure this step: it does not fit on this machine even in a "
                f"small batch, and it does not run on shapes alone ({printable(headline(error))}). "
                "Run preflight on a larger device."
            ) from error
        return self._result("shapes", by_shapes, found)

    def _result(self, method: EstimateMethod, timeline: Timeline, curve: Curve | None) -> Estimate:
        why = self._obstacle or "no other batch size could be run"
        return Estimate(self._samples, self._size, method, timeline, *timeline.peak(), curve, why)

    def _small_points(self, *, shapes_only: bool, count: int = 2) -> list[Point]:
        """Run on a few rows. Fewer than ``count`` points mean that this cannot be done."""
        if any(batch.rows is None for batch in self._samples.train):
            self._obstacle = "the rows of the batch cannot be told apart"
            return []
        points = []
        try:
            self._size = RowCounts(
                *map(_equivalent_rows, (self._samples.train, self._samples.validation))
            )
            # A curve needs sizes that differ from the whole batch's, which is its third point.
            train, validation = (
                [rows for rows in (*_SMALL_ROWS, 5) if abs(rows - whole) >= 0.5][:count]
                for whole in self._size
            )
            for size in map(RowCounts, train, validation):
                if (timeline := self._run(self._resized(size), shapes_only)) is None:
                    break
                points.append((size, timeline))
        except OneShotIteratorError:
            raise
        except Exception as error:  # If the whole batch raises it too, the user sees it then.
            self._obstacle = f"on another number of rows the step raises {headline(error)}"
            return []
        return points

    def _larger_points(self, small: list[Point]) -> list[Point]:
        """Two of the largest sizes that fit here. Kernels choose other algorithms as rows grow."""
        points = []
        for rows in _LARGER_ROWS:
            size = RowCounts(rows, rows)
            # The small points can overstate, so a size near the limit is worth a try.
            is_near = self._should_fit(small, RowCounts(rows / 2, rows / 2))
            is_new = all(abs(rows - whole) >= 1 for whole in self._size)
            if is_near and is_new and (timeline := self._run(self._resized(size))):
                points.append((size, timeline))
            if len(points) == 2:
                break
        return points[::-1]

    def _should_fit(self, points: list[Point], size: RowCounts) -> bool:
        curve = Curve(points)
        return bool(curve.largest.live_bytes(curve.sizes(size)).max() <= self._available_bytes)

    def _resized(self, size: RowCounts) -> SampleBatches:
        return SampleBatches(
            _with_rows(self._samples.train, int(size.train)),
            _with_rows(self._samples.validation, int(size.validation)),
        )

    def _run(self, samples: SampleBatches, shapes_only: bool = False) -> Timeline | None:
        """``None`` if it does not fit this machine."""
        try:
            return self._dry_run.measure(samples, shapes_only=shapes_only)
        except Exception as error:
            if classify(error) is None:
                raise
        gc.collect()  # The failed step's tensors are left in cycles of frames.
        return None


def _with_rows(batches: Sequence[Batch], rows: int) -> tuple[Batch, ...]:
    """Several loaders keep their proportions: the one with the fewest rows gets ``rows``."""
    fewest = min((batch.rows for batch in batches if batch.rows), default=1)
    return tuple(batch.with_rows(rows * round((batch.rows or 0) / fewest)) for batch in batches)


def _equivalent_rows(batches: Sequence[Batch]) -> float:
    """How many copies of the largest sample are as large as the batch.

    That is its row count if it is padded, and less if samples are joined end to end, as graphs are.
    """
    whole, two, four = (
        sum(elements(batch.value) for batch in group)
        for group in (batches, _with_rows(batches, 2), _with_rows(batches, 4))
    )
    return max(1.0, 2 + 2 * (whole - two) / (four - two)) if four > two else 1.0
