"""Spares a batch the attempts that are known to fail."""

import math
from collections.abc import Sequence

from lightning_memguard.recovery.batches.splitting import Splitter
from lightning_memguard.recovery.plan import Plan
from lightning_memguard.recovery.result import Cause, Failure
from lightning_memguard.recovery.state import RecoveryState
from lightning_memguard.recovery.step import Step
from lightning_memguard.recovery.step_profile import StepProfile


class SizeForecast:
    """Asks the run's ``SizeSearch`` of each combination of fallbacks about one batch."""

    def __init__(
        self, state: RecoveryState, step: Step, profile: StepProfile, splitter: Splitter
    ) -> None:
        self._state, self._step, self._profile, self._splitter = state, step, profile, splitter
        self._allowances: dict[frozenset[str], float] = {}

    def expects_failure(self, plan: Plan) -> bool:
        """Whether to go on to the next fallback without running a plan."""
        step = self._step
        search = self._state.search(step.stage, plan)
        if search.fails == math.inf or plan.skips or not step.can_split:
            return False
        size = self._splitter.cost(plan)
        if size <= search.fits or step.sync.must_run_whole() or size <= self.allowance(plan):
            return False
        # Between what fits and what fails, a split is cheaper than the risk of a failure.
        return size >= search.fails or (not plan.is_split and self._splits_exactly())

    def allowance(self, plan: Plan) -> float:
        """The largest micro-batch worth trying under a plan's fallbacks."""
        if plan.enabled not in self._allowances:
            self._allowances[plan.enabled] = self._state.search(self._step.stage, plan).allowance(
                self._splitter.whole.cost, whole_or_nothing=not self._splits_exactly()
            )
        return self._allowances[plan.enabled]

    def _splits_exactly(self) -> bool:
        profile = self._profile
        has_trouble = profile.split_caveat is not None or bool(profile.dropped)
        return not has_trouble and len(self._splitter.whole.split(2)) > 1

    def learn(self, failures: Sequence[Failure], finished: Plan) -> None:
        """Note the sizes that have failed and the one that has fitted."""
        stage, cost = self._step.stage, self._splitter.cost
        for failure in failures:
            if failure.cause is Cause.MEMORY:
                self._state.search(stage, failure.plan).failed(cost(failure.plan))
        self._state.search(stage, finished).fitted(cost(finished), whole=not finished.is_split)
