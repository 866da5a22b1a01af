"""Traces what each value of a step was averaged over.

Values cannot show this: a mean over tokens equals a mean over rows until a row is padded.
"""

import math
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from lightning_memguard._compat.dispatch import unobserved
from lightning_memguard._compat.tensors import is_transformed

# These give the same number in another type or shape.
CONVERSIONS = frozenset(
    {"to", "type", "type_as", "float", "double", "half", "bfloat16", "long", "int", "cpu", "cuda"}
    | {"clone", "detach", "contiguous", "squeeze", "unsqueeze", "view", "reshape", "flatten"}
    | {"tensor", "as_tensor", "item", "__float__", "__int__", "__get__", "requires_grad_"}
)
_SUMS = frozenset({"sum", "nansum", "count_nonzero"})
_LINEAR = CONVERSIONS | _SUMS | {"mean", "neg", "stack", "cat", "getitem"}
_LINEAR |= {"add", "radd", "iadd", "sub", "rsub", "isub"}
_DIVISIONS = frozenset({"div", "divide", "true_divide", "truediv", "itruediv"})
_PRODUCTS = frozenset({"mul", "multiply", "rmul", "imul"})
_RECIPROCALS = frozenset({"reciprocal", "rtruediv", "rdiv"})
# These leave a number as it is, until it passes a bound.
_CLAMPS = frozenset(
    {"clamp", "clamp_min", "clamp_max", "clip", "maximum", "minimum", "max", "relu"}
)
_MOST_TERMS = 256


@dataclass(frozen=True, eq=False)
class Term:
    """One reduction to a single number, from which a value was computed.

    Attributes:
        total: The reduction's result as a sum.
        denominator: What that sum has been divided by since.
        is_mean: Whether it was divided at all, and not only scaled.
        is_linear: Whether the value changes in proportion to it. If not, and it runs over the
            rows, each row's gradient depends on the others.
        is_clamped: Whether it went through a clamp. A mean passes it if each part's does.
        is_of_terms: Whether it reduces a stack of other terms' results.
        is_divisor: Whether it is only a count, by which a sum that is still to come is divided.
    """

    total: float
    denominator: float = 1.0
    is_mean: bool = False
    is_linear: bool = True
    is_clamped: bool = False
    is_divisor: bool = False
    is_of_terms: bool = False

    @property
    def value(self) -> float:
        """Its part of the value, up to a sign."""
        return self.total / self.denominator if self.denominator else 0.0


Terms = tuple[Term, ...]


class Denominators:
    """Follows each reduction through the arithmetic after it.

    Attributes:
        divisions: How many of the operators that divide one number by another it has followed.
    """

    def __init__(self) -> None:
        self.divisions = 0
        self._tensors: dict[int, tuple[weakref.ref[Tensor], Terms]] = {}
        # Results of `.item()`. Holding each number keeps its id from being reused.
        self._numbers: dict[int, tuple[float, Terms]] = {}
        self._has_zero_count = False
        # The latest results of `torch.stack` and of `x != 0`.
        self._stack: Callable[[], Tensor | None] = lambda: None
        self._nonzero: Callable[[], Tensor | None] = lambda: None

    def terms(self, value: Any) -> Terms:
        """The reductions behind a tensor, or behind a float that came from ``.item()``."""
        if (found := self._tensors.get(id(value))) is not None and found[0]() is value:
            return found[1]
        return self._numbers.get(id(value), (0.0, ()))[1]

    def note(self, name: str, args: Sequence[Any], kwargs: dict[str, Any], result: Any) -> None:
        """Take in one call of a torch function."""
        is_number = isinstance(result, Tensor) and result.ndim < 2 and result.numel() == 1
        self._has_zero_count |= name == "__getitem__" and not result.numel()  # By a mask.
        if is_number and not result.ndim:
            divides = name.strip("_") in _DIVISIONS and isinstance(args[-1], Tensor)
            self.divisions += divides or name == "nanmean" or bool(kwargs.get("label_smoothing"))
        if not (self._tensors or is_number):
            return  # Most of a step comes before its first reduction.
        arguments = flat((*args, *kwargs.values()))
        inherited = tuple(dict.fromkeys(term for each in arguments for term in self.terms(each)))
        if isinstance(result, float) and inherited:
            self._numbers[id(result)] = result, inherited
        if isinstance(result, Tensor) and (inherited or is_number):
            with unobserved():
                terms = self._after(name, args, result, inherited)
                if _is_total(result, args, kwargs) and (own := _reduce(name, args, kwargs, result)):
                    self._has_zero_count |= not own.total and not result.requires_grad
                    own = replace(own, is_of_terms=bool(terms) and args[0] is self._stack())
                    terms = _with_divisors((*terms, own), in_total=True)
            if name == "stack" and result.ndim == 1:
                self._stack = weakref.ref(result)
            if name.strip("_") == "ne" and type(args[-1]) in (int, float) and not args[-1]:
                self._nonzero = weakref.ref(result)
            if terms or inherited:
                self._tensors[id(result)] = weakref.ref(result), terms[-_MOST_TERMS:]

    def _after(self, name: str, args: Sequence[Any], result: Tensor, inherited: Terms) -> Terms:
        """What a function makes of its arguments' terms."""
        operation = name.strip("_")
        if not inherited or name.startswith("new_") or name.endswith("_like"):
            return ()
        if name in _LINEAR or operation in _LINEAR:
            return inherited
        if operation in _DIVISIONS and len(args) == 2:
            return self._divided(args[0], args[1]) or _nonlinear(inherited)
        if operation in _RECIPROCALS:
            return self._divided(None, args[0]) or _nonlinear(inherited)
        if operation in _PRODUCTS and len(args) == 2:
            factor = args[1] if self.terms(args[0]) else args[0]
            if not self.terms(factor):
                return _scaled(inherited, _number(factor))
            if any(all(term.is_divisor for term in self.terms(side)) for side in args):
                return _with_divisors(inherited, in_total=False)
        if name == "where" and len(args) == 3 and args[0] is self._nonzero() and _number(args[0]):
            # It guards a division. What is not zero in any part is not in the whole batch.
            return tuple(replace(term, is_clamped=True) for term in self.terms(args[1]))
        if operation in _CLAMPS:
            is_idle = _number(result) is not None and _number(result) == _number(args[0])
            terms = inherited if is_idle else _nonlinear(inherited)
            return tuple(replace(term, is_clamped=True) for term in terms)
        return _nonlinear(inherited)

    def _divided(self, numerator: Any, divisor: Any) -> Terms | None:
        """``None`` unless the divisor is a constant or a count."""
        terms, counts, by = self.terms(numerator), self.terms(divisor), _number(divisor)
        # A divisor that is itself trained, as in a Dice loss over the batch, is no count.
        if counts and (by is None or getattr(divisor, "requires_grad", False)):
            return None
        if by is None:
            return terms
        total = _number(numerator)
        if self._has_zero_count and total == 0 and by == 1:
            by = 0.0  # It was raised to one, and there is nothing to divide.
        elif any(not count.is_linear for count in counts):
            return None
        # A fused kernel's sum has no term, and is a mean all the same once a count divides it.
        terms = terms or (Term(total or 0.0, is_divisor=total is None),)
        return tuple(replace(t, denominator=t.denominator * abs(by), is_mean=True) for t in terms)


def flat(args: Sequence[Any]) -> list[Any]:
    """The arguments, with lists of tensors unpacked. A generator would be slow under a tracer."""
    found: list[Any] = []
    for arg in args:
        found += arg if isinstance(arg, (list, tuple)) else (arg,)
    return found


def _nonlinear(terms: Terms) -> Terms:
    return tuple(replace(term, is_linear=False) for term in terms)


def _with_divisors(terms: Terms, *, in_total: bool) -> Terms:
    """Apply a count that multiplies as its reciprocal, or is ``in_total`` of the last sum."""
    sums, divisors = ([t for t in terms if t.is_divisor is flag] for flag in (False, True))
    if not sums or not divisors:
        return terms
    by, is_linear = math.prod(t.denominator for t in divisors), all(t.is_linear for t in divisors)
    count = 1 if in_total else len(sums)
    return (
        *sums[:-count],
        *(
            Term(
                t.total * (by if in_total else 1),
                t.denominator * by,
                True,
                t.is_linear and is_linear,
            )
            for t in sums[-count:]
        ),
    )


def _scaled(terms: Terms, factor: float | None) -> Terms:
    if factor is None:
        return terms
    return tuple(replace(t, denominator=t.denominator / abs(factor)) for t in terms if factor)


def _is_total(result: Tensor, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    """A reduction within each row gives one number on a micro-batch of one row, but keeps a dim."""
    return result.ndim == 0 or (result.numel() == 1 and len(args) == 1 and "dim" not in kwargs)


def _number(value: Any) -> float | None:
    if isinstance(value, Tensor):
        is_plain = value.ndim < 2 and value.numel() == 1 and not value.is_complex()
        return float(value.detach()) if is_plain and not is_transformed(value) else None
    return float(value) if isinstance(value, int | float) else None


def _reduce(name: str, args: Sequence[Any], kwargs: dict[str, Any], result: Tensor) -> Term | None:
    source, reduction, value = args[0], kwargs.get("reduction"), _number(result)
    if not isinstance(source, Tensor) or source.ndim == 0 or value is None:
        return None
    if name in _SUMS or reduction == "sum":
        return Term(value)
    count: float
    if name in ("cross_entropy", "nll_loss") and reduction == "mean":
        count = _counted_targets(source, args[1], kwargs)
    elif name == "mean" or reduction in ("mean", "batchmean"):
        count = source.numel()
    elif name == "nanmean":
        count = int((~source.isnan()).sum())
    else:
        return None
    return Term(value * count if count else 0.0, count, is_mean=True)


def _counted_targets(scores: Tensor, target: Tensor, kwargs: dict[str, Any]) -> float:
    if target.is_floating_point():
        return scores.numel()
    is_counted, weight = target != kwargs.get("ignore_index", -100), kwargs.get("weight")
    if weight is None:
        return int(is_counted.sum())
    return float(weight[target[is_counted].long()].cpu().double().sum())
