"""Gives each piece's loss the weight that it has in the whole batch's loss."""

import math

from lightning_memguard.recovery.reductions.denominators import Terms
from lightning_memguard.recovery.reductions.rules import Rule, Sample

_TOLERANCE = 1e-4
_MIXED = "the loss adds terms that are averaged over different things"


def structural_flaw(rule: Rule, loss: Sample) -> str | None:
    """Why one piece's loss shows, whatever its value, that the rows depend on each other."""
    if any(term.is_floored for term in loss.terms):
        return "the loss divides by a count that is zero on some pieces"
    if rule.length == len(loss.terms) and not all(loss.terms[i].is_linear for i in rule.terms):
        return "the loss is not linear in a statistic of the whole batch, as with a Dice loss"
    return None


def lacks_only_labels(loss: Sample | None) -> bool:
    """Whether a loss is NaN for want of class labels, which leaves its gradient finite."""
    empty = [term for term in (loss.terms if loss else ()) if not term.denominator]
    return bool(empty) and all(term.labels == 0 for term in empty)


class LossWeights:
    """The weights of one batch's pieces.

    The weight in a mean is a piece's count over the batch's. If the batch's count is not known
    ahead, an estimate stands in, and the gradients are rescaled as it improves. That is right only
    if they hold nothing from earlier batches.

    Args:
        rule: How the pieces' losses merge.
        size: The batch's rows.
        total: The batch's count, if it is known.

    Attributes:
        flaw: Why the weights were not exact, if they were not.
    """

    def __init__(self, rule: Rule, size: float, total: float | None) -> None:
        self.rule = rule
        self.flaw: str | None = None
        self._size = size
        self._is_known = total is not None
        self._total = total or 0.0
        self._counted = self._rows = 0.0
        self._first: tuple[float, Terms] | None = None
        self._per_row: set[float] = set()

    @property
    def is_by_rows(self) -> bool:
        """Whether the counts have been in proportion to the rows."""
        return self.rule.kind == "counted" and len(self._per_row) == 1

    def count(self, loss: Sample) -> float:
        """A piece's count: its rows, its targets or the user's weight."""
        counts = [1.0] if self.rule.kind == "sum" else self.rule.counts(loss)
        if not counts:
            self.flaw = "the loss is computed in different ways on different pieces"
            return loss.size * (self._total or self._size) / self._size
        count = next(filter(None, counts), 0.0)
        self._per_row.add(float(f"{count / loss.size:.6g}"))
        if count:
            self.flaw = (
                self.flaw or structural_flaw(self.rule, loss) or self._mix(count, loss.terms)
            )
        return count

    def _mix(self, count: float, terms: Terms) -> str | None:
        """One weight serves only if each term's denominator follows the count, or is constant."""
        first_count, first = self._first = self._first or (count, terms)
        if len(first) != len(terms) or (self.rule.kind == "counted" and self.rule.length is None):
            return None
        for index, (term, earlier) in enumerate(zip(terms, first, strict=True)):
            now, then = term.denominator, earlier.denominator
            follows = math.isclose(now / count, then / first_count, rel_tol=_TOLERANCE)
            is_constant = math.isclose(now, then, rel_tol=_TOLERANCE)
            if not (follows or (is_constant and index not in self.rule.terms)):
                return _MIXED
        return None

    def weigh(self, count: float, size: float) -> tuple[float, float]:
        """A piece's weight, and the factor by which to rescale the gradients before it."""
        if self.rule.kind == "sum":
            return 1.0, 1.0
        is_last = math.isclose(self._rows + size, self._size)
        if not count:
            # If the whole batch has nothing to count, its own backward pass would still run.
            return float(is_last and not self._counted), 1.0
        factor = 1.0
        if not self._is_known and self._counted + count > self._total * (1 + 1e-12):
            estimate = (self._counted + count) * self._size / (self._rows + size)
            factor, self._total = (self._total / estimate if self._total else 1.0), estimate
        return count / (self._total or count), factor

    def add(self, count: float, size: float) -> None:
        """Note that a piece is done."""
        self._counted += count
        self._rows += size

    def finish(self) -> float:
        """The last factor by which to rescale the gradients."""
        if self.rule.kind == "sum" or not self._counted:
            return 1.0
        if not self._is_known:
            return self._total / self._counted
        if not math.isclose(self._counted, self._total, rel_tol=1e-6):
            self.flaw = self.flaw or "the pieces' counts did not add up to the count of the batch"
        return 1.0
