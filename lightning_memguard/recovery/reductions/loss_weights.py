"""Gives each micro-batch's loss the weight that it has in the whole batch's loss."""

import math
from collections.abc import Sequence

from lightning_memguard.recovery.options import LossWeight
from lightning_memguard.recovery.reductions.rules import Kind, Rule, Sample
from lightning_memguard.recovery.result import Caveat, Level, Weighting

_TOLERANCE = 1e-4
LOSS_WEIGHT_REMEDY = "If the loss is a mean over something, pass its count as loss_weight."


def loss_kinds(given: LossWeight | None) -> list[Kind]:
    """The rules that a loss may follow, the likeliest first."""
    if given is None:
        return ["counted", "sum", "rows"]
    return ["given" if callable(given) else "rows" if given == "mean" else "sum"]


def count_of(rule: Rule, loss: Sample) -> float | None:
    """A micro-batch's rows, targets or ``loss_weight``. ``None`` if its terms do not fit."""
    counts = [1.0] if rule.kind == "sum" else rule.counts(loss)
    return next(filter(None, counts), 0.0) if counts else None


def shares(rule: Rule, losses: Sequence[Sample]) -> list[float]:
    """Each micro-batch's weight. If a count is unknown, rows stand in for all."""
    if rule.kind == "sum":
        return [float(not loss.is_blank) for loss in losses]
    found = [count_of(rule, loss) for loss in losses]
    counts = [loss.size for loss in losses] if None in found else [c or 0.0 for c in found]
    return [count / (sum(counts) or 1) for count in counts]


def weighting(rule: Rule, losses: Sequence[Sample]) -> Weighting:
    """How the losses were weighted, for the user."""
    if rule.kind == "sum" or rule.kind == "given":
        return rule.kind
    by_rows = shares(Rule("rows"), losses)
    return "rows" if are_close(shares(rule, losses), by_rows) else "counted"


def are_close(a: Sequence[float], b: Sequence[float]) -> bool:
    """Whether two sets of weights differ by rounding alone."""
    return all(math.isclose(x, y, rel_tol=1e-12) for x, y in zip(a, b, strict=True))


def why_no_weights_serve(rule: Rule, losses: Sequence[Sample]) -> Caveat | None:
    """What the losses' terms show, whatever their values, against one weight a micro-batch."""
    counts = [count_of(rule, loss) for loss in losses]
    counted = [(count, loss) for count, loss in zip(counts, losses, strict=True) if count]
    if None in counts:
        reason = "the loss is computed in different ways on different micro-batches"
    elif any(term.is_floored for _, loss in counted for term in loss.terms):
        reason = "the loss divides by a count that is zero on some micro-batches"
    elif any(not _is_linear(rule, loss) for _, loss in counted):
        reason = "the loss is not linear in a statistic of the whole batch, as with a Dice loss"
    elif any(_mixes_counts(rule, counted[0], other) for other in counted[1:]):
        reason = "the loss adds terms that are averaged over different things"
    else:
        return None
    return Caveat(Level.INEXACT, reason, LOSS_WEIGHT_REMEDY)


def _is_linear(rule: Rule, loss: Sample) -> bool:
    return rule.length != len(loss.terms) or all(loss.terms[i].is_linear for i in rule.terms)


def _mixes_counts(rule: Rule, first: tuple[float, Sample], other: tuple[float, Sample]) -> bool:
    """One weight serves only if each term's denominator follows the count, or is constant."""
    (first_count, first_loss), (count, loss) = first, other
    if len(first_loss.terms) != len(loss.terms) or (rule.kind == "counted" and not rule.length):
        return False
    for index, (earlier, term) in enumerate(zip(first_loss.terms, loss.terms, strict=True)):
        now, then = term.denominator, earlier.denominator
        follows = math.isclose(now / count, then / first_count, rel_tol=_TOLERANCE)
        is_constant = math.isclose(now, then, rel_tol=_TOLERANCE)
        if not (follows or (is_constant and index not in rule.terms)):
            return True
    return False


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
            self.counts.append(float(not loss.is_blank))
            return 1.0, 1.0
        count = count_of(rule, loss)
        self.counts.append(count := loss.size if count is None else count)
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

    def shares(self) -> list[float]:
        """The weights that the micro-batches have had in the end."""
        return [count / sum(self.counts) if self._estimate else count for count in self.counts]
