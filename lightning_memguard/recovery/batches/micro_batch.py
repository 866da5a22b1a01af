"""Cuts a batch into micro-batches, by its rows or with the user's ``split_batch``."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, NamedTuple

from typing_extensions import override

from lightning_memguard.containers import Path
from lightning_memguard.recovery.batches.padding import trim
from lightning_memguard.recovery.batches.recorded import cost_of
from lightning_memguard.recovery.batches.rows import Rows
from lightning_memguard.recovery.options import SplitBatch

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

    def within(self, allowance: float) -> list["MicroBatch"]:
        """The fewest micro-batches that cost at most ``allowance`` each, or else the smallest."""
        if self.cost <= allowance * _ROUNDING:
            return [self]
        parts = self.split(self._count_for(allowance))
        if len(parts) == 1:
            return list(parts)
        return [part for each in parts for part in each.within(allowance)]

    def _count_for(self, allowance: float) -> int:
        return int(-(-self.cost // max(allowance, 1)))

    def sample(self, rows: int) -> "MicroBatch":
        """Its first part of about ``rows`` rows."""
        sample: MicroBatch = self
        while len(halves := sample.split(2)) > 1 and len(halves[0].split(rows)) >= rows:
            sample = halves[0]
        return sample

    def groups_across(self, neighbour: "MicroBatch") -> Iterator["Group"]:
        """Ever smaller groups of rows from around the border with the next micro-batch.

        Where two micro-batches cannot be put together again, the rows come from this one alone.
        """
        group: MicroBatch = self
        while len(halves := group.split(2)) > 1:
            yield Group(group, tuple(halves))
            group = halves[-1]


class Group(NamedTuple):
    """Some rows together, and the same rows apart."""

    together: MicroBatch
    apart: tuple[MicroBatch, ...]


@dataclass(frozen=True, eq=False)
class Whole(MicroBatch):
    """A batch that is not split."""

    batch: Any

    @override
    def data(self) -> Any:
        return self.batch

    @override
    def split(self, count: int) -> list[MicroBatch]:
        return [self]


@dataclass(frozen=True, eq=False)
class RowRange(MicroBatch):
    """Consecutive rows of a batch. No micro-batch of it has fewer than ``min_rows``.

    With ``padded``, those fields are cut down to the longest of these rows.
    """

    batch: Any
    layout: Rows
    start: int
    stop: int
    min_rows: int
    padded: dict[Path, Path] | None = None

    @property
    @override
    def rows(self) -> int:
        return self.stop - self.start

    @override
    def data(self) -> Any:
        rows = self.layout.take(self.batch, self.start, self.stop)
        return trim(rows, self.padded) if self.padded else rows

    @override
    def split(self, count: int) -> list["RowRange"]:
        count = max(1, min(count, self.rows // self.min_rows))
        # The larger micro-batches come first, so that a failure comes early.
        each, extra = divmod(self.rows, count)
        edges = [self.start + index * each + min(index, extra) for index in range(count + 1)]
        return [self._part(start, stop) for start, stop in pairwise(edges)]

    @override
    def _count_for(self, allowance: float) -> int:
        rows_each = max(1, int(allowance * self.rows / self.cost + 1e-6))
        return -(-self.rows // rows_each)

    @override
    def sample(self, rows: int) -> MicroBatch:
        return self._part(self.start, min(self.stop, self.start + rows))

    @override
    def groups_across(self, neighbour: MicroBatch) -> Iterator[Group]:
        before, after, border = self.rows, neighbour.rows or 0, self.stop
        while True:
            start, stop = border - before, border + after
            apart = self._part(start, border), self._part(border, stop)
            yield Group(self._part(start, stop), apart)
            if before == after == 1:
                return
            # Unequal sides tell a mean from other rules, and break up rows that come in pairs.
            before, after = (before + 1) // 2, max(1, after // 2)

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
