"""Decides which split batches are compared with their whole batch."""

from collections.abc import Sequence

from lightning_memguard.recovery.reductions.outcomes import Outcome

# While splits are this rare, every one is checked.
_ALWAYS_CHECKED = 4
_SAMPLE_SPACING = 16


class CheckSchedule:
    """For one epoch. A check costs a third of a step, too much under lasting pressure.

    So it is skipped for a batch whose micro-batches all take one way through the step, if that way
    has passed a check and its operators mix no rows. A sample of those is checked all the same.
    """

    def __init__(self) -> None:
        self._splits = 0
        self._checked: set[int] = set()
        self._independent: set[int] = set()

    def is_due(self, outcomes: Sequence[Outcome]) -> bool:
        """Whether a split needs a check. Ask once for each."""
        self._splits += 1
        paths = {outcome.fingerprint.path for outcome in outcomes}
        losses = [loss for outcome in outcomes if (loss := outcome.loss) is not None]
        return (
            self._splits <= _ALWAYS_CHECKED
            or self._splits % _SAMPLE_SPACING == 0
            or len(paths) > 1
            or not paths <= self._independent
            # A floor on a count changes a micro-batch's weight, and no operator.
            or any(term.may_be_floor for loss in losses for term in loss.terms)
        )

    def is_new(self, outcomes: Sequence[Outcome]) -> bool:
        """Whether a micro-batch has taken a way that no check has passed."""
        return any(outcome.fingerprint.path not in self._checked for outcome in outcomes)

    def record(self, outcomes: Sequence[Outcome], *, passed: bool, is_independent: bool) -> None:
        """Take in what a check has found."""
        paths = {outcome.fingerprint.path for outcome in outcomes}
        if not passed:
            self._checked -= paths
            self._independent -= paths
            return
        self._checked |= paths
        if is_independent and len(paths) == 1 and not outcomes[0].fingerprint.leaves_torch:
            self._independent |= paths
