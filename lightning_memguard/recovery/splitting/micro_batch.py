"""Cuts a batch into micro-batches, by its rows or with the user's ``split_batch``."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

from typing_extensions import override

from lightning_memguard._compat.modules import uses_batch_statistics
from lightning_memguard.recovery.batch import cost_of
from lightning_memguard.recovery.options import Options, SplitBatch
from lightning_memguard.recovery.splitting.rows import Rows, find_rows
from lightning_memguard.recovery.step import Step

# Costs are shares of the batch's, so equal ones can differ in their last digit.
_ROUNDING = 1 + 1e-9


@dataclass(frozen=True, eq=False)
class MicroBatch(ABC):
    """A part of a batch, or all of it.

    Attributes:
        cost: Its share of the batch's element count.
    """

    cost: float

    @property
    def rows(self) -> int | None:
        """How many rows it has, if that is known."""
        return None

    @property
    def size(self) -> float:
        """Its weight in a mean over rows."""
        return self.rows or self.cost

    @abstractmethod
    def data(self) -> Any:
        """It as a batch. It shares its tensors with the whole."""

    @abstractmethod
    def split(self, count: int) -> Sequence["MicroBatch"]:
        """About ``count`` micro-batches, in order; only itself if it cannot get smaller."""

    def within(self, max_cost: float) -> list["MicroBatch"]:
        """The fewest micro-batches that cost at most ``max_cost`` each, or else the smallest."""
        if self.cost <= max_cost * _ROUNDING:
            return [self]
        parts = self.split(self._count_for(max_cost))
        if len(parts) == 1:
            return list(parts)
        return [part for each in parts for part in each.within(max_cost)]

    def _count_for(self, max_cost: float) -> int:
        return int(-(-self.cost // max(max_cost, 1)))

    def head(self, rows: int) -> "MicroBatch":
        """Its first part of about ``rows`` rows, for a dry run."""
        head: MicroBatch = self
        while len(halves := head.split(2)) > 1 and len(halves[0].split(rows)) >= rows:
            head = halves[0]
        return head


@dataclass(frozen=True, eq=False)
class RowRange(MicroBatch):
    """Consecutive rows of a batch. No micro-batch of it has fewer than ``min_rows``.

    In a dry run, where BatchNorm uses its running statistics, the least is ``min_dry_rows``.
    """

    batch: Any
    layout: Rows
    start: int
    stop: int
    min_rows: int
    min_dry_rows: int

    @property
    @override
    def rows(self) -> int:
        return self.stop - self.start

    @override
    def data(self) -> Any:
        return self.layout.take(self.batch, self.start, self.stop)

    @override
    def split(self, count: int) -> list["RowRange"]:
        count = max(1, min(count, self.rows // self.min_rows))
        # The larger micro-batches come first, so that a failure comes early.
        each, extra = divmod(self.rows, count)
        edges = [self.start + index * each + min(index, extra) for index in range(count + 1)]
        return [self._part(start, stop) for start, stop in pairwise(edges)]

    @override
    def _count_for(self, max_cost: float) -> int:
        rows_each = max(1, int(max_cost * self.rows / self.cost + 1e-6))
        return -(-self.rows // rows_each)

    @override
    def head(self, rows: int) -> MicroBatch:
        stop = min(self.stop, self.start + max(rows, 2 * self.min_dry_rows))
        return replace(self._part(self.start, stop), min_rows=self.min_dry_rows)

    def _part(self, start: int, stop: int) -> "RowRange":
        return replace(self, cost=self.cost * (stop - start) / self.rows, start=start, stop=stop)


@dataclass(frozen=True, eq=False)
class UserMicroBatch(MicroBatch):
    """A batch that the user's function splits."""

    batch: Any
    split_batch: SplitBatch

    @override
    def data(self) -> Any:
        return self.batch

    @override
    def split(self, count: int) -> list[MicroBatch]:
        parts = self.split_batch(self.batch, count)
        if not isinstance(parts, list | tuple):
            raise TypeError(
                f"split_batch must return a list of batches; got {type(parts).__name__}"
            )
        costs = [cost_of(part) for part in parts]
        # A part as large as the whole would be split for ever.
        if len(parts) < 2 or max(costs) >= cost_of(self.batch) > 1:
            return [self]
        return [
            UserMicroBatch(self.cost * cost / sum(costs), part, self.split_batch)
            for part, cost in zip(parts, costs, strict=True)
        ]


def whole_batch(step: Step, options: Options, batch: Any, cost: int) -> MicroBatch:
    """All of a batch, ready to be cut.

    Raises:
        UnsplittableError: If its rows cannot be found.
    """
    if options.split_batch is not None:
        return UserMicroBatch(cost, batch, options.split_batch)
    rows = find_rows(batch, step.loader_batch_size(), is_collated=step.is_default_collated())
    has_batch_norm = any(map(uses_batch_statistics, step.module.modules()))
    fewest = max(options.min_micro_batch, 2 if has_batch_norm else 1)
    return RowRange(cost, batch, rows, 0, rows.count, fewest, options.min_micro_batch)
