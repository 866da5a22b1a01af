"""Traces what each value of a step was averaged over.

Values cannot show this: a mean over tokens equals a mean over rows until a row is padded.
"""

import math
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from lightning_memguard._compat.tensors import is_transformed

_DIVISIONS = {"div", "div_", "divide", "true_divide", "__truediv__", "__itruediv__", "__div__"}
_PRODUCTS = {"mul", "mul_", "multiply", "__mul__", "__rmul__", "__imul__"}
_RECIPROCALS = {"reciprocal", "__rtruediv__", "__rdiv__"}
_SUMS = {"sum", "nansum", "count_nonzero"}
# How a count of zero becomes a divisor of one.
_FLOORS = {"clamp", "clamp_", "clamp_min", "clip", "maximum", "max", "item", "__int__", "gt", "lt"}
_KINKS = {"abs", "__abs__", "relu", "clamp", "clamp_min", "clamp_max", "clip", "maximum", "minimum"}
_CURVES = _KINKS | {"sqrt", "rsqrt", "log", "log1p", "log2", "log10", "exp", "sigmoid", "tanh"}
_CURVES |= {"pow", "__pow__", "square"}
_DIFFERENCES = {"sub", "sub_", "subtract", "__sub__", "__isub__"}
_MAX_TERMS = 256


@dataclass(frozen=True, eq=False)
class Term:
    """One reduction that a value was computed from.

    Attributes:
        denominator: What its sum was divided by.
        is_mean: Whether it was divided at all.
        is_linear: Whether the value changes in proportion to it. If not, and it runs over the
            rows, each row's gradient depends on the others.
        is_floored: Whether a count of zero was raised to one to divide a sum that is not zero.
        value: The reduction's own result, before any later factor.
        count: What that result was averaged over; 1 for a sum.
        labels: What it counted, if it is torch's own mean over class labels. With none, that mean
            is NaN, but its gradient is zero.
        is_scaled: Whether it was multiplied by a number.
        may_be_floor: Whether it was scaled by one, or divided by a count that was clamped.
    """

    denominator: float
    is_mean: bool
    is_linear: bool = True
    is_floored: bool = False
    value: Tensor | None = None
    count: float = 1.0
    labels: float | None = None
    is_scaled: bool = False
    may_be_floor: bool = False

    @property
    def is_bare_sum(self) -> bool:
        """Whether it was neither divided nor scaled."""
        return not (self.is_mean or self.is_scaled)


Terms = tuple[Term, ...]


class Denominators:
    """Follows each reduction to a single number through the arithmetic after it."""

    def __init__(self) -> None:
        self._tensors: dict[int, tuple[weakref.ref[Tensor], Terms]] = {}
        # Results of `.item()`. Holding each number keeps its id from being reused.
        self._numbers: dict[int, tuple[float, Terms]] = {}
        self._integers: dict[int, Terms] = {}
        self._floored_zero = False

    def terms(self, value: Any) -> Terms:
        """The reductions behind a tensor, or behind a float that came from ``.item()``."""
        if (found := self._tensors.get(id(value))) is not None and found[0]() is value:
            return found[1]
        return self._numbers.get(id(value), (0.0, ()))[1]

    def terms_of_result(self, value: Any) -> Terms:
        """As ``terms``, and for an integer too, which can be recognised only by its value."""
        return self._integers.get(value, ()) if type(value) is int else self.terms(value)

    def note(self, name: str, args: Sequence[Any], kwargs: dict[str, Any], result: Any) -> None:
        """Take in one call of a torch function."""
        if not self._tensors and not (isinstance(result, Tensor) and result.numel() == 1):
            return  # Most of a step comes before its first reduction.
        inherited = tuple(dict.fromkeys(t for arg in flat(args) for t in self.terms(arg)))
        if inherited and name in _FLOORS and _number(args[0]) == 0:
            self._floored_zero = True
        if isinstance(result, float) and inherited:
            self._numbers[id(result)] = (result, inherited)
        elif type(result) is int and name in ("item", "__int__"):
            self._integers[result] = inherited
        if not isinstance(result, Tensor):
            return
        terms = inherited
        if name in _RECIPROCALS:
            terms = ()
        elif name in _DIVISIONS and len(args) > 1:
            terms = self._divided(args[0], args[1], inherited)
        elif name in _PRODUCTS and len(args) > 1:
            terms = self._multiplied(args[0], args[1], inherited)
        elif inherited and name in _CURVES and result.numel() == 1:
            # A clamp that leaves its input unchanged is the identity, so the term stays linear.
            is_idle = name in _KINKS and _number(result) == _number(args[0])
            terms = inherited if is_idle else _bent(inherited)
        elif name in _DIFFERENCES and result.numel() > 1 and (centre := self._scalar(args[-1])):
            terms = (*self.terms(args[0]), *_bent(centre))
        elif (
            _is_total(result, args, kwargs) and (term := _reduction(name, args, kwargs)) is not None
        ):
            terms = (
                *inherited,
                replace(term, value=result.detach().clone(), count=term.denominator),
            )
        if terms or inherited:
            self._tensors[id(result)] = weakref.ref(result), terms[-_MAX_TERMS:]

    def _divided(self, numerator: Any, divisor: Any, inherited: Terms) -> Terms:
        terms, counted = self.terms(numerator), self.terms(divisor)
        if not (terms or counted) or (by := _number(divisor)) is None:
            return inherited
        may_be_floor = by == 1 or not all(term.is_linear for term in counted)
        is_floored = self._floored_zero and by == 1
        if is_floored and _number(numerator) == 0:
            by, is_floored = 0.0, False
        # A divisor that is itself trained, as in a Dice loss over the batch, is no count.
        is_count = not (counted and divisor.requires_grad if isinstance(divisor, Tensor) else False)
        return tuple(
            replace(
                term,
                denominator=term.denominator * abs(by),
                is_mean=True,
                is_linear=term.is_linear and is_count,
                is_floored=is_floored,
                may_be_floor=term.may_be_floor or may_be_floor,
            )
            for term in terms or (Term(1.0, False),)
        )

    def _multiplied(self, left: Any, right: Any, inherited: Terms) -> Terms:
        if self._scalar(left) and self._scalar(right):
            is_trained = all(getattr(side, "requires_grad", False) for side in (left, right))
            return _bent(inherited) if is_trained else inherited
        if self.terms(right):
            left, right = right, left
        if not inherited or self.terms(right) or (factor := _number(right)) is None:
            return inherited
        if factor == 0:
            return ()
        return tuple(
            replace(
                term,
                denominator=term.denominator / abs(factor),
                is_scaled=True,
                may_be_floor=term.may_be_floor or factor == 1,
            )
            for term in inherited
        )

    def _scalar(self, value: Any) -> Terms:
        """The terms of a single number."""
        return () if isinstance(value, Tensor) and value.numel() > 1 else self.terms(value)


def _is_total(result: Tensor, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    """A reduction within each row gives one number on a micro-batch of one row, but keeps a dim."""
    return result.ndim == 0 or (result.numel() == 1 and len(args) == 1 and "dim" not in kwargs)


def _bent(terms: Terms) -> Terms:
    return tuple(replace(term, is_linear=False) for term in terms)


def flat(args: Sequence[Any]) -> Iterator[Any]:
    """The arguments, with lists of tensors unpacked."""
    for arg in args:
        yield from arg if isinstance(arg, list | tuple) else (arg,)


def _number(value: Any) -> float | None:
    if isinstance(value, Tensor):
        is_plain = value.numel() == 1 and not value.is_complex() and not is_transformed(value)
        return float(value.detach()) if is_plain else None
    return float(value) if isinstance(value, int | float) else None


def _reduction(name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Term | None:
    source, reduction = args[0], kwargs.get("reduction")
    if not isinstance(source, Tensor) or source.ndim == 0 or is_transformed(source):
        return None
    if name in _SUMS or reduction == "sum":
        return Term(1.0, False)
    if name in ("cross_entropy", "nll_loss") and reduction == "mean":
        labels = _counted_targets(source, args[1], kwargs)
        return Term(labels, True, labels=labels)
    if name in ("std", "var"):
        return Term(source.numel(), True, is_linear=False)
    if name == "mean" or reduction in ("mean", "batchmean"):
        return Term(source.numel(), True)
    if name == "nanmean":
        return Term(int((~source.isnan()).sum()), True)
    return None


def _counted_targets(scores: Tensor, target: Tensor, kwargs: dict[str, Any]) -> float:
    if target.is_floating_point():
        return scores.numel()
    counted = target[target != kwargs.get("ignore_index", -100)]
    weight = kwargs.get("weight")
    return counted.numel() if weight is None else math.fsum(weight[counted.long()].tolist())
