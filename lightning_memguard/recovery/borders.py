"""Checks the loss's rule where neighbouring pieces have taken different ways through the step.

A probe of a few like rows cannot show what a branch does: an early zero, a floor on a count, a task
of its own. Running two unlike pieces together and apart does.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from itertools import pairwise

from lightning_memguard.recovery.batches.micro_batch import MicroBatch, RowRange
from lightning_memguard.recovery.reductions.rules import Rule, Sample, as_tensor, relative_error

# Of some pieces, their losses without gradients and the error that rounding explains.
LossProbe = Callable[[list[MicroBatch]], tuple[list[Sample], float] | None]

BRANCHES = (
    "the loss takes another way on some pieces, as with an early return, a floor on a count or "
    "rows of another task, and they do not add up to the loss of their rows together"
)
_FIRST_CHECKS, _SPACING = 8, 16


def _way(loss: Sample) -> Hashable:
    """Where a loss was computed, and which of its counts may have been replaced."""
    is_finite = bool(as_tensor(loss.value).isfinite().all())
    return loss.is_zero, frozenset(
        (term.origin, term.may_be_floor or (is_finite and not term.denominator))
        for term in loss.terms
    )


class Borders:
    """What the checks of one stage have found, for each pair of ways."""

    def __init__(self) -> None:
        self._met: Counter[Hashable] = Counter()
        self._holds: dict[Hashable, bool] = {}

    def check(
        self,
        rule: Rule,
        batch: MicroBatch,
        losses: Sequence[tuple[MicroBatch, Sample]],
        probe: LossProbe,
    ) -> bool | None:
        """Whether the rule holds between all of a batch's pieces. ``None`` if that is unknown."""
        pairs = {}
        for (left, left_loss), (right, right_loss) in pairwise(losses):
            ways = frozenset({_way(left_loss), _way(right_loss)})
            # One entry serves all sets of parameters, of which experts make very many.
            if len(ways) > 1 or left_loss.reads != right_loss.reads:
                pairs[rule, ways] = left, right
        for key, (left, right) in pairs.items():
            self._met[key] += 1
            is_due = self._met[key] <= _FIRST_CHECKS or self._met[key] % _SPACING == 0
            if is_due and self._holds.get(key, True):
                if isinstance(left, RowRange) and isinstance(right, RowRange):
                    holds = _holds_across(rule, left, right, probe)
                else:
                    holds = _judge(rule, probe([batch, *(piece for piece, _ in losses)]))
                if holds is not None:
                    self._holds[key] = holds
        verdicts = {self._holds.get(key) for key in pairs}
        return False if False in verdicts else None if None in verdicts else True


def _holds_across(rule: Rule, left: RowRange, right: RowRange, probe: LossProbe) -> bool | None:
    """Try as many rows on either side of the border as fit."""
    while (found := probe([left.up_to(right), left, right])) is None:
        nearer = left.split(2)[-1], right.split(2)[0]
        if (nearer[0].rows, nearer[1].rows) == (left.rows, right.rows):
            return None
        left, right = nearer
    return _judge(rule, found)


def _judge(rule: Rule, found: tuple[list[Sample], float] | None) -> bool | None:
    if found is None:
        return None
    (whole, *parts), tolerance = found
    if relative_error(rule, as_tensor(whole.value), parts) > tolerance:
        return False
    are_unlike = len({(_way(part), part.reads) for part in parts}) > 1
    has_floor = any(term.may_be_floor for part in parts for term in part.terms)
    return True if (are_unlike or has_floor) and not whole.is_zero else None
