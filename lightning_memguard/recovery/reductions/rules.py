"""How a value of the whole batch follows from its values on the micro-batches."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from lightning_memguard.recovery.reductions.denominators import Terms

Kind = Literal["same", "sum", "rows", "counted", "given", "max", "min", "concat"]

# A value near zero may be a difference of larger ones, and carries their rounding.
_SMALLEST_SCALE = 0.01
# Of a larger value, such as logits, only this many elements are compared: memory is short.
_MOST_COMPARED = 4096


@dataclass(frozen=True)
class Sample:
    """One value from one micro-batch.

    Attributes:
        value: A number, tensor or array.
        terms: The reductions that it came from.
        size: The micro-batch's rows.
        given: The micro-batch's weight by the user's ``loss_weight``.
    """

    value: Any
    terms: Terms = ()
    size: float = 1.0
    given: float | None = None

    @property
    def is_zero(self) -> bool:
        """Whether the value is zero throughout."""
        return not as_tensor(self.value).any()

    @property
    def is_blank(self) -> bool:
        """Whether it is a plain zero or an empty sum, as a step with nothing to count returns."""
        return all(term.is_bare_sum for term in self.terms) and self.is_zero


@dataclass(frozen=True)
class Rule:
    """One way to merge values.

    Attributes:
        kind: ``rows``, ``counted`` and ``given`` are means, with weights from ``count``.
        terms: For ``counted``, the positions of the terms whose denominators add up.
        length: For ``counted``, how many terms there were; ``None`` if that varies.
        dim: For ``concat``, the dimension that holds the rows.
    """

    kind: Kind
    terms: tuple[int, ...] = ()
    length: int | None = None
    dim: int = 0

    def counts(self, sample: Sample) -> list[float]:
        """A micro-batch's weight in the mean, by each term. Empty if its terms do not fit."""
        if self.kind == "given":
            return [] if sample.given is None else [sample.given]
        if self.kind != "counted":
            return [sample.size]
        if sample.terms and self.length in (None, len(sample.terms)) and not sample.is_blank:
            return [sample.terms[index].denominator for index in self.terms]
        return [0.0] * len(self.terms) if sample.is_zero else []

    def merge(self, samples: Sequence[Sample]) -> Tensor:
        """The whole batch's value."""
        values = [as_tensor(sample.value) for sample in samples]
        if self.kind == "concat":
            ndim = max(self.dim + 1, *(value.ndim for value in values))
            # `squeeze` drops the batch dimension of a micro-batch of one row.
            values = [v if v.ndim == ndim else v.unsqueeze(self.dim) for v in values]
            return torch.cat(values, self.dim)
        if self.kind == "same":
            return values[-1]
        # An early zero may be a number, or on the CPU, where the other values are on a device.
        device = next((v.device for v in values if v.device.type != "cpu"), values[0].device)
        stacked = torch.stack([value.to(device) for value in values])
        if self.kind == "sum":
            return stacked.sum(0)
        if self.kind in ("max", "min"):
            return stacked.amax(0) if self.kind == "max" else stacked.amin(0)
        counts = [self.counts(sample) for sample in samples]
        weights = [c[0] for c in counts] if all(counts) else [sample.size for sample in samples]
        if not (total := sum(weights)) or bool((stacked == stacked[0]).all()):
            return values[-1]
        wide = stacked if stacked.is_floating_point() else stacked.float()
        # A micro-batch with nothing to count has the value NaN.
        parts = [value * (w / total) for value, w in zip(wide, weights, strict=True) if w]
        return torch.stack(parts).sum(0)


def as_tensor(value: Any) -> Tensor:
    """A number or an array as a tensor, at its full precision."""
    return value if isinstance(value, Tensor) else torch.as_tensor(np.asarray(value))


def like(value: Any, model: Tensor) -> Tensor:
    """A value on the device of ``model``, in a type that this device has."""
    tensor = as_tensor(value)
    if tensor.device == model.device:
        return tensor
    return tensor.to(model.device, model.dtype if model.is_floating_point() else tensor.dtype)


def is_numeric(value: Any) -> bool:
    """Whether rules can merge a value."""
    if isinstance(value, Tensor):
        return value.layout == torch.strided and not value.is_nested
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype.kind in "biuf"
    return isinstance(value, int | float)


def guess(samples: Sequence[Sample], hint: Kind | None = None) -> Rule:
    """The likeliest rule, where no check has tested one."""
    values = [as_tensor(sample.value) for sample in samples]
    if len({value.shape for value in values}) > 1:
        return Rule("concat")
    if hint is not None:
        return Rule(hint)
    if values[0].ndim and all(len(values[0]) == sample.size for sample in samples):
        return Rule("concat")
    if not values[0].is_floating_point():
        is_constant = all(torch.equal(value, values[0]) for value in values)
        is_count = all(sample.terms for sample in samples) or all(
            value.numel() == 1 and value.item() == sample.size
            for value, sample in zip(values, samples, strict=True)
        )
        return Rule("same" if is_constant and not is_count else "sum")
    telling = [sample.terms for sample in samples if not sample.is_zero]
    terms = max(telling or [sample.terms for sample in samples], key=len)
    for index, term in enumerate(terms):
        # A factor that differs between the micro-batches is the reciprocal of a count.
        factors = {other[index].denominator for other in telling if len(other) == len(terms)}
        if term.is_mean or len(factors) > 1:
            return Rule("counted", (index,), len(terms))
    return Rule("sum" if terms else "rows")


def explain_value(
    whole: Sample, parts: Sequence[Sample], tolerance: float, kinds: Sequence[Kind]
) -> tuple[Rule, bool]:
    """Find the rule that gives ``whole`` from ``parts``.

    Args:
        whole: The value on some rows.
        parts: The values on the halves of those rows.
        tolerance: The relative error that rounding explains.
        kinds: The rules to try, the likeliest first.

    Returns:
        The first rule that holds and ``True``, or the nearest and ``False``.
    """
    target = as_tensor(whole.value)
    shapes = [as_tensor(part.value).shape for part in parts]
    if any(shape != target.shape for shape in shapes):
        largest = max(shapes, key=len)
        dim = next((d for d, n in enumerate(largest[: target.ndim]) if n != target.shape[d]), 0)
        rule = Rule("concat", dim=dim)
        # Rounding can flip a predicted class, and sequences may differ in length.
        return rule, not target.is_floating_point() or relative_error(
            rule, target, parts
        ) <= 10 * tolerance
    rules = [rule for kind in kinds for rule in _variants(kind, whole, parts)]
    if any(rule.kind == "counted" for rule in rules) and kinds[0] == "counted":
        # A contrastive loss starts at log(rows), and log(4) is also the sum of log(2) and log(2).
        rules = [rule for rule in rules if rule.kind != "sum"]
    errors = [relative_error(rule, target, parts) for rule in rules]
    for rule, error in zip(rules, errors, strict=True):
        if error <= (tolerance if target.is_floating_point() else 0):
            return rule, True
    return rules[errors.index(min(errors))], False


def _variants(kind: Kind, whole: Sample, parts: Sequence[Sample]) -> list[Rule]:
    if kind != "counted":
        return [Rule(kind)]
    # An early zero counts nothing. But it takes two other parts to tell a mean from a sum.
    if len(telling := [part for part in parts if not part.is_blank]) > 1:
        parts = telling
    if not all(sample.terms for sample in (whole, *parts)):
        return []
    aligned = all(len(part.terms) == len(whole.terms) for part in parts)

    def adds_up(index: int) -> bool:
        total = sum(part.terms[index].denominator for part in parts)
        return total != 0 and abs(total / whole.terms[index].denominator - 1) < 1e-4

    # A loop over the rows makes a term for each, and the last is divided like all of them.
    positions = range(len(whole.terms) - 1, -1, -1) if aligned else [-1]
    counted = tuple(i for i in positions if whole.terms[i].denominator and adds_up(i))
    return [Rule("counted", counted, len(whole.terms) if aligned else None)] if counted else []


def relative_error(rule: Rule, target: Tensor, parts: Sequence[Sample]) -> float:
    """How far the merged parts are from the target, for their size."""
    if not can_merge(rule, parts):
        return math.inf
    values = [as_tensor(part.value) for part in parts]
    if rule.kind == "concat":
        values = [v if v.ndim >= target.ndim else v.unsqueeze(rule.dim) for v in values]
        sizes = [value.shape[rule.dim] for value in values if value.ndim > rule.dim]
        if len(sizes) < len(values) or target.shape[rule.dim : rule.dim + 1] != (sum(sizes),):
            return math.inf
        pairs = list(zip(values, torch.split(target, sizes, rule.dim), strict=True))
    else:
        pairs = [(v, target) for v in (values if rule.kind == "same" else [rule.merge(parts)])]
    if any(found.shape != expected.shape for found, expected in pairs):
        return math.inf
    if not target.numel():
        return 0.0
    largest = [_thinned(value).abs().nan_to_num(0, 0, 0).max() for value in values if value.numel()]
    return max(_gap(*pair) for pair in pairs) / max(_SMALLEST_SCALE, *map(float, largest))


def _gap(found: Tensor, expected: Tensor) -> float:
    if not found.numel():
        return 0.0
    found, expected = _thinned(found), _thinned(expected)
    agree = (found == expected) | (found.isnan() & expected.isnan())
    return float((found - expected).abs().nan_to_num(math.inf).masked_fill(agree, 0).max())


def _thinned(value: Tensor) -> Tensor:
    """Evenly spread elements, in float64 on the CPU."""
    value = value.detach()
    while value.numel() > _MOST_COMPARED:
        # The first dimension is thinned last, so that every row keeps a part.
        dim = max(range(value.ndim), key=lambda d: (value.shape[d] > 1 and d > 0, value.shape[d]))
        value = value[(slice(None),) * dim + (slice(None, None, 2),)]
    return (value.real if value.is_complex() else value).cpu().double()


def can_merge(rule: Rule, samples: Sequence[Sample]) -> bool:
    """Whether the values' shapes allow a rule."""
    shapes = [list(as_tensor(sample.value).shape) for sample in samples]
    if rule.kind == "concat":
        ndim = max(rule.dim + 1, *map(len, shapes))
        shapes = [s[: rule.dim] + s[rule.dim + 1 :] if len(s) == ndim else s for s in shapes]
    return all(shape == shapes[0] for shape in shapes)
