"""Finds the operators through which one row can affect another, whatever the data.

It compares two traces of the same step on different numbers of rows: a dimension whose size
differs between them holds the rows.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import torch

from lightning_memguard.recovery.checks.operators import READS, Call, OperatorTrace, Value

_ALONG = frozenset(
    {"sort", "topk", "kthvalue", "cumsum", "cumprod", "cummax", "cummin", "logcumsumexp"}
    | {"flip", "roll", "_softmax", "_safe_softmax", "_log_softmax", "unfold"}
    | {"slice", "split", "split_with_sizes"}
)
_INDEXING = frozenset(
    {"index", "index_select", "index_put", "_index_put_impl", "index_add", "index_copy"}
    | {"gather", "scatter", "scatter_add", "scatter_reduce", "embedding"}
)
_VIEWS = frozenset(
    {"view", "_unsafe_view", "reshape", "expand", "unsqueeze", "squeeze", "t", "transpose"}
    | {"permute", "select", "slice", "unbind", "detach", "alias", "clone", "_to_copy", "to", "copy"}
)
_SUMS = _VIEWS | {"add", "sub", "neg", "sum", "mean", "stack", "cat"}
_PRODUCTS = frozenset({"mul", "div", "mm", "addmm", "mv", "dot", "bmm"})


@dataclass(frozen=True)
class Mixing:
    """One way in which rows meet.

    Attributes:
        is_sure: False where rows may only be moved about, as when they are packed or routed.
        template: What a split changes, for ``describe``.
    """

    is_sure: bool
    template: str

    def describe(self, part_rows: int | None, rows: int | None) -> str:
        """What changes when ``rows`` rows run ``part_rows`` at a time."""
        if part_rows is None or rows is None:
            return self.template.format(rows="a micro-batch", others="its micro-batch")
        return self.template.format(
            rows=f"{part_rows} rows, not {rows}",
            others=f"{part_rows - 1} other rows, such as negatives, not {rows - 1}",
        )


UNKNOWN = Mixing(False, "the step runs other operators on {rows}")
_PAIRS = Mixing(True, "each row now sees {others}")
_STATISTIC = Mixing(True, "a statistic of the batch is now taken over {rows}")
_INDEXED = Mixing(False, "the step picks rows by index, now among {rows}")
_POSITIONED = Mixing(False, "the step computes with each row's position, now among {rows}")
_READ = Mixing(False, "the step reads a statistic into Python, which is now taken over {rows}")


def find_mixing(
    large: OperatorTrace, small: OperatorTrace, size_ratio: float, *, anywhere: bool
) -> Mixing | None:
    """How rows meet on the way to the step's results. ``None`` if they never do.

    Args:
        large: A trace on some rows.
        small: A trace on fewer.
        size_ratio: How many times as many rows the first has.
        anywhere: Also count what does not reach the results, since a backward pass may use it.
    """
    if [call.name for call in large.calls] != [call.name for call in small.calls]:
        return UNKNOWN
    flow = _Flow(size_ratio)
    for call, other in zip(large.calls, small.calls, strict=True):
        if _ranks(call) != _ranks(other):
            return UNKNOWN
        flow.add(call, other, before_result=max(large.results, default=0) > flow.latest)
    reached = flow.mixed.keys() if anywhere else large.results
    return _surest([*map(flow.mixed.get, sorted(reached)), flow.read])


def _ranks(call: Call) -> list[int]:
    return [len(value.shape) for value in (*call.inputs, *call.outputs)]


def _surest(found: Iterable[Mixing | None]) -> Mixing | None:
    return max(filter(None, found), key=lambda mixing: mixing.is_sure, default=None)


class _Flow:
    """Labels each value of a trace, operator by operator.

    Attributes:
        mixed: The values in which rows have met.
        read: Set once a total has been read into Python, where it cannot be followed.
        latest: The number of the latest value.
    """

    def __init__(self, size_ratio: float) -> None:
        self._ratio = size_ratio
        self.mixed: dict[int, Mixing] = {}
        self.read: Mixing | None = None
        self.latest = 0
        # Reductions over the rows, and what is computed from them alone.
        self._totals: set[int] = set()
        # Totals of `any` and `all`: if each micro-batch takes one branch on them, the batch does.
        self._unanimous: set[int] = set()
        # Sums of booleans, and how many booleans went in, on more rows and on fewer.
        self._counts: dict[int, tuple[int, int]] = {}
        # Results of `arange`, with which each row indexes itself.
        self._positions: set[int] = set()
        # What is computed from a range that grows with the rows.
        self._ranges: set[int] = set()

    def add(self, call: Call, other: Call, *, before_result: bool) -> None:
        """Take in one operator, as it ran on more rows and on fewer."""
        self.latest = max([self.latest, *(output.number for output in call.outputs)])
        if call.name.startswith("new_") or call.name.endswith("_like"):
            return  # It reads only a shape.
        totals = [value for value in call.inputs if value.number in self._totals]
        if call.name in READS:
            self._add_read(totals, before_result)
            return
        has_rows = any(a.shape != b.shape for a, b in zip(call.inputs, other.inputs, strict=True))
        inherited = [self.mixed.get(value.number) for value in call.inputs]
        own = self._along_rows(call, other) if has_rows else None
        for output, smaller in zip(call.outputs, other.outputs, strict=True):
            if output.shape != smaller.shape:
                found = _STATISTIC if totals else self._in_two_dims(output, smaller)
                found = found or self._by_position(call, output)
            else:
                found = self._of_totals(call, totals)
                if has_rows or totals:
                    self._totals.add(output.number)
            if mixing := _surest([*inherited, own, found]):
                self.mixed[output.number] = mixing
            self._label(call, other, output, totals)

    def _label(self, call: Call, other: Call, output: Value, totals: list[Value]) -> None:
        if call.name == "sum" and call.inputs[0].dtype == torch.bool and not output.shape:
            sizes = math.prod(call.inputs[0].shape), math.prod(other.inputs[0].shape)
            self._counts[output.number] = sizes
        if self._is_any_or_all(call, other) or (
            totals and {v.number for v in totals} <= self._unanimous
        ):
            self._unanimous.add(output.number)
        if call.name == "arange" or (
            call.name in _VIEWS and call.inputs[0].number in self._positions
        ):
            self._positions.add(output.number)

    def _is_any_or_all(self, call: Call, other: Call) -> bool:
        """Also as ``mask.sum() > 0``, or as Hugging Face's ``mask.sum() == mask.numel()``."""
        if call.name in ("eq", "ne", "gt", "lt") and call.inputs[0].number in self._counts:
            return (call.number, other.number) in ((0, 0), self._counts[call.inputs[0].number])
        return call.name in ("any", "all")

    def _by_position(self, call: Call, output: Value) -> Mixing | None:
        """A range may index the rows, or mask them. As a factor it starts anew in each part."""
        inputs = () if call.name in _INDEXING else call.inputs
        if call.name in ("arange", "linspace") or any(v.number in self._ranges for v in inputs):
            if output.dtype.is_floating_point:
                return _POSITIONED
            if output.dtype != torch.bool:
                self._ranges.add(output.number)
        return None

    def _add_read(self, totals: list[Value], before_result: bool) -> None:
        for value in totals:
            # A float that is read once the results stand is only being logged.
            is_logged = value.dtype.is_floating_point and not before_result
            if value.number not in self._unanimous and not is_logged:
                self.read = _READ

    def _row_dims(self, value: Value, smaller: Value) -> tuple[list[int], list[int]]:
        """The dimensions that grow in proportion to the rows, and all that differ."""
        sizes = list(enumerate(zip(value.shape, smaller.shape, strict=True)))
        differing = [dim for dim, (a, b) in sizes if a != b]
        return [d for d, (a, b) in sizes if a and math.isclose(a, b * self._ratio)], differing

    def _in_two_dims(self, output: Value, smaller: Value) -> Mixing | None:
        proportional, differing = self._row_dims(output, smaller)
        if len(proportional) > 1:
            return _PAIRS
        # The other may be a padded length that is trimmed to the longest row.
        return Mixing(False, _PAIRS.template) if len(differing) > 1 else None

    def _along_rows(self, call: Call, other: Call) -> Mixing | None:
        main = call.inputs[0]
        proportional, differing = self._row_dims(main, other.inputs[0])
        dims = (0,) if call.name == "embedding" else call.dims
        if not main.shape or not {d % len(main.shape) for d in dims} & {
            *(proportional or differing)
        }:
            return None
        if call.name in _INDEXING:
            indices = [v for v in call.inputs[1:] if v.dtype in (torch.int64, torch.int32)]
            return _INDEXED if indices and indices[0].number not in self._positions else None
        if "batch_norm" in call.name:
            return _STATISTIC
        if "scaled_dot_product" in call.name:
            return _PAIRS
        is_all = call.name == "slice" and call.outputs[0].shape == main.shape
        if call.name in _ALONG and not (is_all and other.outputs[0].shape == other.inputs[0].shape):
            # Sorted lengths or counted offsets only say where each row goes.
            is_sure = main.dtype.is_floating_point and bool(proportional)
            return Mixing(is_sure, f"{call.name.strip('_')} now runs over {{rows}}")
        return None

    def _of_totals(self, call: Call, totals: list[Value]) -> Mixing | None:
        """Arithmetic on single numbers is left to ``Denominators``, which sees their values."""
        if call.name in _SUMS or all(math.prod(value.shape) <= 1 for value in totals):
            return None
        return None if call.name in _PRODUCTS and len(totals) == 1 else _STATISTIC
