"""Gives each micro-batch's loss the weight that it has in the whole batch's loss."""

import math

from lightning_memguard.recovery.splitting.rules import Rule, Sample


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
