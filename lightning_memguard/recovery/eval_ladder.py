"""The ladder for validation, test and prediction, where halving is the only rung."""

from typing_extensions import override

from lightning_memguard.recovery.ladder import Job, Ladder
from lightning_memguard.recovery.reductions.forward_pass import Pass
from lightning_memguard.recovery.reductions.outcomes import Outcome


class EvalLadder(Ladder):
    """Carries one batch through without a backward pass."""

    @override
    def _run_job(self, job: Job, current: Pass) -> Outcome:
        return current.forward(self._step)[1]
