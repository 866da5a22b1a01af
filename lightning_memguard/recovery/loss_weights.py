"""Gives each piece's loss the weight that it has in the whole batch's loss."""

import math

from lightning_memguard.recovery.rules import Rule, Sample

_TOLERANCE = 1e-4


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
        self._ratios: list[float] | None = None

    def count(self, loss: Sample) -> float:
        """A piece's count: its rows, its targets or the user's weight."""
        if self.rule.kind == "sum":
            return 1.0
        counts = self.rule.counts(loss)
        if not counts:
            self.flaw = "the loss is computed in different ways on different pieces"
            return loss.size * (self._total or self._size) / self._size
        if any(counts):
            shares = [count / math.fsum(counts) for count in counts]
            self._ratios = self._ratios or shares
            if any(
                abs(a - b) > _TOLERANCE * max(a, b)
                for a, b in zip(shares, self._ratios, strict=True)
            ):
                self.flaw = "the loss adds terms that are averaged over different things"
        return next(filter(None, counts), 0.0)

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
