"""Finds the operators through which one row can affect another, whatever the data.

It compares two traces of the same step on different numbers of rows: a dimension whose size
differs between them holds the rows.
"""

import math
from collections.abc import Iterable
from enum import IntEnum
from typing import NamedTuple

import torch

from lightning_memguard.containers import Path
from lightning_memguard.recovery.splitting.operators import OperatorCall, OperatorTrace, Value

_READS = frozenset({"_local_scalar_dense", "equal", "allclose"})
_SELECTIONS = ("nonzero", "unique", "_unique", "masked_select", "bincount")
_VIEWS = frozenset(
    {"view", "_unsafe_view", "reshape", "expand", "unsqueeze", "squeeze", "t", "transpose"}
    | {"permute", "select", "unbind", "detach", "alias", "clone", "_to_copy", "copy"}
)
_SLICES = frozenset({"slice", "split", "split_with_sizes"})
_INDEXING = frozenset(
    {"index", "index_select", "index_put", "_index_put_impl", "index_add", "index_copy"}
    | {"gather", "scatter", "scatter_add", "scatter_reduce", "embedding"}
)
_SUMS = _VIEWS | _SLICES | {"add", "sub", "rsub", "neg", "sum", "mean", "stack", "cat"}
_PRODUCTS = frozenset({"mul", "div", "mm", "addmm", "mv", "dot", "bmm"})
_ARITHMETIC = frozenset(
    {"mul", "div", "add", "sub", "rsub", "pow", "fill", "full", "scalar_tensor", "lift_fresh"}
)
# Reductions that are a sum or a mean over rows. So is any operator whose name has "loss" in it.
_ADDITIVE = _SUMS | _PRODUCTS | {"nansum", "count_nonzero", "bincount", "any", "all"}


class Certainty(IntEnum):
    """What is known about rows that meet."""

    LOGGED = 1  # A float is read into Python once the loss stands.
    MOVED = 2  # Rows may only be rearranged, as when pairs are stacked or graphs are pooled.
    STEERED = 3  # Python may act on a value of the batch.
    SURE = 4


class Mixing(NamedTuple):
    """One way in which rows meet. ``reason`` is a clause for the user."""

    certainty: Certainty
    reason: str


_UNKNOWN = Mixing(Certainty.MOVED, "the step runs other operators on fewer rows")
_INDEXED = Mixing(Certainty.MOVED, "the step picks rows by index")
_SELECTED = Mixing(Certainty.MOVED, "the size of one of the step's tensors depends on the data")
_REGROUPED = Mixing(Certainty.MOVED, "the step cuts its rows into a fixed number of groups")
_JOINED = Mixing(Certainty.MOVED, "the step puts several copies of its rows end to end")
_FROM_PYTHON = Mixing(Certainty.MOVED, "the step makes a tensor of rows from Python values")
_POSITIONED = Mixing(Certainty.MOVED, "the step computes with each row's position")
_BY_SIZE = Mixing(Certainty.MOVED, "the step computes with the size of its batch")
_PAIRS = Mixing(Certainty.SURE, "each row is compared with the others, as with in-batch negatives")
_STATISTIC = Mixing(Certainty.SURE, "the step uses a statistic of the whole batch")
_SCALED = _STATISTIC._replace(certainty=Certainty.MOVED)
_SHARED_DRAW = Mixing(Certainty.SURE, "the step makes one random draw for the whole batch")
READ = Mixing(Certainty.STEERED, "the step reads a value of the batch into Python")


def find_mixing(
    large: OperatorTrace, small: OperatorTrace, size_ratio: float
) -> dict[Path, Mixing]:
    """How rows meet on the way to each result. The empty path stands for all results.

    Args:
        large: A trace on some rows.
        small: A trace on fewer.
        size_ratio: How many times as many rows the first has.
    """
    if list(map(_signature, large.calls)) != list(map(_signature, small.calls)):
        return {(): _UNKNOWN}
    flow = _Flow(size_ratio, large.results.get(("loss",), math.inf))
    for call, other in zip(large.calls, small.calls, strict=True):
        flow.add(call, other)
    found = {
        path: flow.mixed.get(number) or (_JOINED if number in flow.joined else None)
        for path, number in large.results.items()
    }
    return {path: mixing for path, mixing in {**found, (): flow.read}.items() if mixing}


def is_aligned(mixings: dict[Path, Mixing]) -> bool:
    """Whether the two traces had the same operators."""
    return mixings.get(()) is not _UNKNOWN


def surest(found: Iterable[Mixing | None]) -> Mixing | None:
    """The first of those with the highest certainty."""
    return max(filter(None, found), key=lambda mixing: mixing.certainty, default=None)


def _signature(call: OperatorCall) -> tuple[str, list[int]]:
    return call.name, [len(value.shape) for value in (*call.inputs, *call.outputs)]


def _runs_of_rows(call: OperatorCall, other: OperatorCall) -> float:
    """How many runs of all rows an operator puts end to end. A fraction if it takes them apart."""
    if call.name not in ("view", "_unsafe_view", "reshape", "cat", "repeat"):
        return 1
    before, after = call.inputs[0].shape, call.outputs[0].shape
    source = _first_difference(before, other.inputs[0].shape)
    target = _first_difference(after, other.outputs[0].shape)
    if source is None or target is None or 0 in (*before, *after):
        return 1
    if call.name in ("cat", "repeat"):
        return after[target] / before[source]
    return math.prod(before[:source]) / math.prod(after[:target])


def _first_difference(shape: tuple[int, ...], smaller: tuple[int, ...]) -> int | None:
    return next((dim for dim, size in enumerate(shape) if size != smaller[dim]), None)


class _Flow:
    """Labels each value of a trace, operator by operator.

    Attributes:
        mixed: The values in which rows have met.
        joined: Those whose rows come in several runs, one after the other.
        read: Set once a total has been read into Python, where it cannot be followed.
    """

    def __init__(self, size_ratio: float, loss_number: float) -> None:
        self._ratio, self._loss_number, self._latest = size_ratio, loss_number, 0
        self.mixed: dict[int, Mixing] = {}
        self.joined: set[int] = set()
        self.read: Mixing | None = None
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
        # How many runs of all rows have been joined into one dimension, as time steps are.
        self._joined_runs: set[float] = set()

    def add(self, call: OperatorCall, other: OperatorCall) -> None:
        """Take in one operator, as it ran on more rows and on fewer."""
        self._latest = max([self._latest, *(output.number for output in call.outputs)])
        if call.name.startswith("new_") or call.name.endswith("_like"):
            return  # It reads only a shape.
        totals = [value for value in call.inputs if value.number in self._totals]
        has_rows = any(a.shape != b.shape for a, b in zip(call.inputs, other.inputs, strict=True))
        if call.name in _READS:
            self._add_read(call.inputs if has_rows else totals)
            return
        is_masked = call.name == "index" and any(v.dtype == torch.bool for v in call.inputs[1:])
        if has_rows and (is_masked or call.name.startswith(_SELECTIONS)):
            self.read = surest([self.read, _SELECTED])  # Python can read a size unseen.
        if has_rows and call.name == "lift_fresh":
            self.read = surest([self.read, _FROM_PYTHON])
        inherited = [self.mixed.get(value.number) for value in call.inputs]
        is_by_size = call.numbers != other.numbers and call.name in _ARITHMETIC
        own = self._regrouping(call, other) or self._along_rows(call, other) if has_rows else None
        for output, smaller in zip(call.outputs, other.outputs, strict=True):
            if output.shape != smaller.shape:
                found = self._in_two_dims(output, smaller) or self._by_totals(call, totals)
                found = found or (_BY_SIZE if is_by_size else None)
                found = found or self._by_position(call, output, smaller, has_rows=has_rows)
                if has_rows and self._is_joined(call, other):
                    self.joined.add(output.number)
            else:
                found = self._of_totals(call, output, totals, has_rows=has_rows)
                if has_rows or totals or is_by_size:
                    self._totals.add(output.number)
            if mixing := surest([*inherited, own, found]):
                self.mixed[output.number] = mixing
            self._label(call, other, output, totals)

    def _label(
        self, call: OperatorCall, other: OperatorCall, output: Value, totals: list[Value]
    ) -> None:
        if call.name == "sum" and call.inputs[0].dtype == torch.bool and not output.shape:
            sizes = math.prod(call.inputs[0].shape), math.prod(other.inputs[0].shape)
            self._counts[output.number] = sizes
        is_kept = len(totals) == 1 and totals[0].number in self._unanimous
        if is_kept or self._is_any_or_all(call, other):
            self._unanimous.add(output.number)
        if call.name == "arange" or (
            call.name in _VIEWS | _SLICES and call.inputs[0].number in self._positions
        ):
            self._positions.add(output.number)

    def _is_any_or_all(self, call: OperatorCall, other: OperatorCall) -> bool:
        """Also as ``mask.sum() > 0``, or as Hugging Face's ``mask.sum() == mask.numel()``."""
        if call.name in ("eq", "ne", "gt", "lt") and call.inputs[0].number in self._counts:
            return (*call.numbers, *other.numbers) in ((0, 0), self._counts[call.inputs[0].number])
        return call.name in ("any", "all")

    def _by_totals(self, call: OperatorCall, totals: list[Value]) -> Mixing | None:
        """Rows may be divided by their count before they are summed."""
        is_scaling = call.name in ("mul", "div") and all(not value.shape for value in totals)
        return None if not totals else _SCALED if is_scaling else _STATISTIC

    def _by_position(
        self, call: OperatorCall, output: Value, smaller: Value, *, has_rows: bool
    ) -> Mixing | None:
        """A range may index the rows. As a factor, mask or slice it starts anew in each part."""
        is_per_row = bool(self._row_dims(output, smaller)[0])
        if is_per_row and call.name in _SLICES and not has_rows:
            return _POSITIONED
        inputs = () if call.name in _INDEXING else call.inputs
        if call.name in ("arange", "linspace") or any(v.number in self._ranges for v in inputs):
            is_mask = is_per_row and output.dtype == torch.bool and len(call.inputs) == 1
            if output.dtype.is_floating_point or is_mask:
                return _POSITIONED
            if output.dtype != torch.bool:
                self._ranges.add(output.number)
        return None

    def _add_read(self, values: Iterable[Value]) -> None:
        for value in values:
            # Only a branch shows what became of `any` or `all`, and only as a boolean.
            if value.number not in self._unanimous or value.dtype != torch.bool:
                is_logged = value.dtype.is_floating_point and self._latest >= self._loss_number
                certainty = Certainty.LOGGED if is_logged else Certainty.STEERED
                self.read = surest([self.read, READ._replace(certainty=certainty)])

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
        return _PAIRS._replace(certainty=Certainty.MOVED) if len(differing) > 1 else None

    def _is_joined(self, call: OperatorCall, other: OperatorCall) -> bool:
        runs = _runs_of_rows(call, other)
        return runs > 1 or (runs == 1 and any(each.number in self.joined for each in call.inputs))

    def _regrouping(self, call: OperatorCall, other: OperatorCall) -> Mixing | None:
        """``view(2, -1)`` pairs distant rows, unless two runs of them had been joined before."""
        if (runs := _runs_of_rows(call, other)) > 1:
            self._joined_runs.add(runs)
        return _REGROUPED if runs < 1 and round(1 / runs) not in self._joined_runs else None

    def _along_rows(self, call: OperatorCall, other: OperatorCall) -> Mixing | None:
        """Any operator that works along the rows' dimension, and keeps it."""
        main, name = call.inputs[0], call.name
        proportional, differing = self._row_dims(main, other.inputs[0])
        dims = {dim % len(main.shape) for dim in call.dims} if main.shape else set()
        if not dims.intersection(proportional or differing):
            return None
        if name in _INDEXING:
            indices = [v for v in call.inputs[1:] if v.dtype in (torch.int64, torch.int32)]
            return _INDEXED if indices and indices[0].number not in self._positions else None
        if name in _SLICES or name in ("select", "unbind"):
            is_all = all(each.outputs[0].shape == each.inputs[0].shape for each in (call, other))
            return None if is_all else _INDEXED
        if "scaled_dot_product" in name:
            return _PAIRS
        if name in _ADDITIVE:
            return None
        # Sorted lengths or counted offsets only say where each row goes.
        is_sure = main.dtype.is_floating_point and bool(proportional)
        reason = f"{name.strip('_')} runs over the rows of the batch"
        return Mixing(Certainty.SURE if is_sure else Certainty.MOVED, reason)

    def _of_totals(
        self, call: OperatorCall, output: Value, totals: list[Value], *, has_rows: bool
    ) -> Mixing | None:
        """A result that does not grow with the rows. ``Denominators`` follows single numbers."""
        name = call.name
        if call.is_random and not has_rows:
            return _SHARED_DRAW
        if has_rows and not (name in _ADDITIVE or "loss" in name or "cross_entropy" in name):
            is_sure = output.dtype.is_floating_point and name not in _INDEXING
            return _STATISTIC if is_sure else _SCALED
        if name in _SUMS or all(math.prod(value.shape) <= 1 for value in totals):
            return None
        return None if name in _PRODUCTS and len(totals) == 1 else _STATISTIC
