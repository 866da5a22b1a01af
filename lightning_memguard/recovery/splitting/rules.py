"""How a number of the whole batch follows from the micro-batches': joined, summed or averaged."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from lightning_memguard.recovery.splitting.denominators import Terms

RuleKind = Literal["same", "concat", "sum", "rows", "counted", "given"]

# The relative error by which a row's result may depend on the size of its batch.
TOLERANCES = {torch.float64: 1e-10, torch.float32: 2e-5}
HALF_TOLERANCE = 2e-2
# A value near zero may be a difference of larger ones, and carries their rounding.
_SMALLEST_SCALE = 0.01
_COUNT_TOLERANCE = 1e-5


@dataclass(frozen=True)
class Sample:
    """One value from one pass.

    Attributes:
        terms: The reductions that it came from.
        size: The micro-batch's rows.
        given: The micro-batch's weight by the user's ``loss_weight``.
    """

    value: Any
    terms: Terms
    size: float
    given: float | None

    @property
    def is_blank(self) -> bool:
        """Whether it is a plain zero, as a step with nothing to count returns early."""
        return not any(term.is_mean for term in self.terms) and not as_tensor(self.value).any()


@dataclass(frozen=True)
class Rule:
    """One way to merge values. ``rows``, ``counted`` and ``given`` are weighted means.

    Attributes:
        terms: For ``counted``, the positions, from the end, of terms whose denominators add up.
        dim: For ``concat``, the dimension that holds the rows.
        is_aligned: False if a loop over the rows makes a term for each.
    """

    kind: RuleKind
    terms: tuple[int, ...] = ()
    dim: int = 0
    is_aligned: bool = True

    def count(self, sample: Sample) -> float:
        """A micro-batch's weight, before the weights of a mean are made to add up to one."""
        if self.kind == "counted":
            is_counted = len(sample.terms) >= -min(self.terms) and not sample.is_blank
            return sample.terms[self.terms[0]].denominator if is_counted else 0.0
        return {"given": sample.given or 0.0, "sum": 1.0}.get(self.kind, sample.size)

    def shares(self, samples: Sequence[Sample]) -> list[float]:
        """Each micro-batch's weight."""
        counts = [self.count(sample) for sample in samples]
        return counts if self.kind == "sum" else [count / (sum(counts) or 1) for count in counts]

    def serves(self, samples: Sequence[Sample]) -> bool:
        """Whether these values have the shapes and the terms that the rule needs."""
        values = [as_tensor(sample.value) for sample in samples]
        if self.kind == "concat":
            others = {(v.shape[: self.dim], v.shape[self.dim + 1 :]) for v in self._rows(values)}
            return len(others) == 1
        if self.kind == "same":
            return all(gap(value, values[0]) == 0 for value in values)
        if len({value.shape for value in values}) > 1:
            return False
        shares = self.shares(samples)
        pairs = list(zip(shares, samples, strict=True))
        if not all(share or self._is_empty(sample) for share, sample in pairs):
            return False
        weights, terms = [w for w, _ in pairs if w], [sample.terms for w, sample in pairs if w]
        if not self.is_aligned or len(set(map(len, terms))) > 1:
            return all(term.is_linear for each in terms for term in each)
        is_by_rows = self.kind == "sum" or are_close(shares, Rule("rows").shares(samples))
        columns = list(zip(*terms, strict=True))
        return all(
            self._serves_term(index, column, weights, is_by_rows=is_by_rows)
            for index, column in enumerate(columns, -len(columns))
        )

    def _serves_term(
        self, index: int, terms: Terms, weights: Sequence[float], *, is_by_rows: bool
    ) -> bool:
        """One weight serves a term whose denominator follows it, or that is constant."""
        is_constant = _are_alike([term.value for term in terms])
        if any(not t.is_linear or (t.is_clamped and self.kind == "sum") for t in terms):
            return is_constant and self.kind != "sum"
        follows = _are_alike([t.denominator / w for t, w in zip(terms, weights, strict=True)])
        if index in self.terms or (follows and self.kind == "given"):
            return follows
        if terms[0].is_of_terms:
            return _are_alike([term.denominator for term in terms])
        return is_constant or (is_by_rows and _are_alike([term.denominator for term in terms]))

    def _is_empty(self, sample: Sample) -> bool:
        """Whether a micro-batch without weight has nothing to add to any other mean either."""
        if self.kind != "counted" or sample.is_blank:
            return True
        return all(not sample.terms[i].total for i in self.terms if -i <= len(sample.terms))

    def merge(self, samples: Sequence[Sample]) -> Tensor:
        """The whole batch's value, if the rule serves."""
        values = [as_tensor(sample.value) for sample in samples]
        if self.kind == "concat":
            return torch.cat(self._rows(values), self.dim)
        shares = self.shares(samples)
        if self.kind == "same" or not any(shares):
            return values[-1]
        # An early zero may be a number, or on the CPU, where the other values are on a device.
        device = next((v.device for v in values if v.device.type != "cpu"), values[0].device)
        if self.kind == "sum":
            return torch.stack([value.to(device) for value in values]).sum(0)
        # A micro-batch with nothing to count has the value NaN.
        parts = [value.to(device) * w for value, w in zip(values, shares, strict=True) if w]
        return torch.stack(parts).sum(0)

    def _rows(self, values: Sequence[Tensor]) -> list[Tensor]:
        """``squeeze`` drops the batch dimension of a micro-batch of one row."""
        ndim = max(self.dim + 1, *(value.ndim for value in values))
        return [v if v.ndim != ndim - 1 else v.unsqueeze(self.dim) for v in values]

    def gives(self, whole: Sample, parts: Sequence[Sample], tolerance: float) -> bool:
        """Whether it makes the whole batch's value, and each of its terms however small."""
        target = as_tensor(whole.value)
        if not target.is_floating_point():
            tolerance = 0
        elif target.dtype != torch.float64:
            tolerance = max(tolerance, TOLERANCES.get(target.dtype, HALF_TOLERANCE))
        if self.kind == "concat":
            return gap(self.merge(parts), target) <= 10 * tolerance
        if gap(self.merge(parts), target) > tolerance:
            return False
        weighted = [(w, part) for w, part in zip(self.shares(parts), parts, strict=True) if w]
        if self.kind == "same" or any(len(p.terms) != len(whole.terms) for _, p in weighted):
            return True
        for index, term in enumerate(whole.terms):
            values = [part.terms[index].value for _, part in weighted]
            merged = sum(w * value for (w, _), value in zip(weighted, values, strict=True))
            scale = max(map(abs, [term.value, *values]))
            if abs(merged - term.value) > 5 * max(tolerance, 1e-10) * max(scale, 1e-9):
                return False
        return True


SAME = Rule("same")


class RunningWeights:
    """The weights of one batch's micro-batches, as they run.

    The weight in a mean is a micro-batch's count over the batch's, which is known only at the end.
    So an estimate stands in, and the gradient is rescaled as that improves.

    Args:
        size: The batch's rows.

    Attributes:
        counts: Those of the micro-batches so far.
    """

    def __init__(self, size: float) -> None:
        self._size, self._rows, self._estimate = size, 0.0, 0.0
        self.counts: list[float] = []

    def weigh(self, rule: Rule, loss: Sample) -> tuple[float, float]:
        """A micro-batch's weight, and the factor by which to rescale the gradient before it."""
        self._rows += loss.size
        if rule.kind == "sum":
            self.counts.append(1.0)
            return 1.0, 1.0
        self.counts.append(count := rule.count(loss))
        counted = sum(self.counts)
        if not count:
            # If the whole batch has nothing to count, its own backward pass would still run.
            return float(math.isclose(self._rows, self._size) and not counted), 1.0
        before = self._estimate
        if counted > before * (1 + 1e-12):
            self._estimate = counted * self._size / self._rows
        return count / self._estimate, before / self._estimate if before else 1.0

    def last_factor(self) -> float:
        """The factor that corrects the gradient for the batch's true count."""
        factor = self._estimate / sum(self.counts) if self._estimate else 1.0
        return 1.0 if math.isclose(factor, 1.0, rel_tol=1e-15) else factor


def candidates(whole: Sample | None, parts: Sequence[Sample]) -> Iterator[Rule]:
    """The rules that a value may follow. Without the whole batch's, only the first is credible."""
    values = [as_tensor(part.value) for part in parts]
    if whole is not None:
        shape, first = as_tensor(whole.value).shape, max((v.shape for v in values), key=len)
        if shape != first:
            sizes = zip(shape, first, strict=False)
            yield Rule("concat", dim=next((d for d, (a, b) in enumerate(sizes) if a != b), 0))
            return
    else:
        pairs = list(zip(values, parts, strict=True))
        for dim in range(values[0].ndim):
            if all(value.shape[dim : dim + 1] == (part.size,) for value, part in pairs):
                yield Rule("concat", dim=dim)
    if values[0].dtype == torch.bool:
        yield Rule("same")
        return
    is_float = any(value.is_floating_point() for value in values)
    if is_float and (counted := _counted_terms(whole, parts)):
        lengths = {len(each.terms) for each in (whole or parts[0], *parts) if not each.is_blank}
        yield Rule("counted", counted, is_aligned=len(lengths) == 1)
        return
    is_count = all(
        v.numel() == 1 and v.item() == p.size for v, p in zip(values, parts, strict=True)
    )
    if is_count or any(part.terms for part in parts):
        yield Rule("sum")
    yield Rule("same")
    if whole is not None:
        yield from [Rule("given")] * (is_float and whole.given is not None)
        yield from [Rule("rows")] * is_float
        yield Rule("sum")


def _counted_terms(whole: Sample | None, parts: Sequence[Sample]) -> tuple[int, ...]:
    """The terms whose denominators add up to the whole batch's, or else the first mean."""
    parts = [part for part in parts if not part.is_blank]
    samples = parts if whole is None else [whole, *parts]
    lengths = {len(sample.terms) for sample in samples}
    if not parts or 0 in lengths:
        return ()
    # A loop over the rows makes a term for each, and the last is divided like all of them.
    positions = list(range(-lengths.pop(), 0)) if len(lengths) == 1 else [-1]
    if whole is None:
        return tuple(index for index in positions if parts[0].terms[index].is_mean)[:1]
    # With one part, a sum's denominator adds up too.
    positions = [index for index in positions if len(parts) > 1 or whole.terms[index].is_mean]
    totals = {index: sum(part.terms[index].denominator for part in parts) for index in positions}
    return tuple(i for i, n in totals.items() if n and _are_alike([n, whole.terms[i].denominator]))


def as_tensor(value: Any) -> Tensor:
    """A number or an array as a tensor, at its full precision."""
    return value if isinstance(value, Tensor) else torch.as_tensor(np.asarray(value))


def is_numeric(value: Any) -> bool:
    """Whether rules can merge a value."""
    if isinstance(value, Tensor):
        return value.layout == torch.strided and not value.is_nested
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype.kind in "biuf"
    return isinstance(value, int | float)


def gap(found: Tensor, expected: Tensor) -> float:
    """The largest difference, relative to the largest value. NaN equals NaN."""
    if found.shape != expected.shape:
        return math.inf
    found = found.to(expected.device)
    agree = (found == expected) | (found.isnan() & expected.isnan())
    if agree.all():
        return 0.0
    if not (expected.is_floating_point() or expected.is_complex()):
        return math.inf
    largest = float(expected.abs().nan_to_num(0, 0, 0).max())
    differences = (found - expected).abs().nan_to_num(math.inf).masked_fill(agree, 0)
    return float(differences.max()) / max(largest, _SMALLEST_SCALE)


def are_close(a: Sequence[float], b: Sequence[float]) -> bool:
    """Whether two sets of weights differ by rounding alone."""
    return all(math.isclose(x, y, rel_tol=1e-12) for x, y in zip(a, b, strict=True))


def _are_alike(numbers: Sequence[float]) -> bool:
    return all(math.isclose(number, numbers[0], rel_tol=_COUNT_TOLERANCE) for number in numbers)
