"""A batch that is not known to fit: what has been tried on it, and what is expected."""

import math
import time
from dataclasses import replace

from lightning_memguard.recovery.attempts import Attempts, StepContext
from lightning_memguard.recovery.plan import AS_USUAL, Plan
from lightning_memguard.recovery.result import Failure, Switch
from lightning_memguard.recovery.sizes import SizeSearch


class Situation:
    """The engine adds the failures, and the fallbacks add what they have to say.

    Attributes:
        usual: How the batch would run with enough memory.
        was_expected: Whether a batch of this size has failed before.
        should_observe: Whether a whole run could show something new about the step.
        notes: Why fallbacks could not help.
    """

    def __init__(self, context: StepContext, attempts: Attempts, started: float) -> None:
        self.context, self.attempts, self.cost = context, attempts, attempts.rollback.batch.cost
        self.started = self.attempt_started = started
        state, self.usual = context.state, AS_USUAL
        if state.amp is not None and context.step.runs_backward:
            self.usual = Plan(
                amp=state.amp, loss_scale=state.loss_scale if state.amp == "fp16" else 1
            )
        self.was_expected = self.cost >= self.search(self.usual).fails
        self.should_observe = False
        self.failures: list[Failure] = []
        self.notes: list[str] = []
        self.switched_on: list[Switch] = []
        self._max_costs: dict[str, float] = {}

    @property
    def has_failed(self) -> bool:
        """Whether an attempt has really run out of memory, and was not only expected to."""
        return any(failure.error is not None for failure in self.failures)

    @property
    def is_untried_size(self) -> bool:
        """Whether some batch has failed, and none as large as this one has fitted since."""
        search = self.search(self.usual)
        return search.fits < self.cost and search.fails < math.inf

    def search(self, plan: Plan) -> SizeSearch:
        """What is known to fit under a plan's fallbacks."""
        return self.context.state.search(self.context.step.stage + plan.key)

    def max_cost(self, plan: Plan) -> float:
        """The most that is worth trying at once under a plan's fallbacks."""
        if plan.key not in self._max_costs:
            # Where splits pass, one is cheaper than the risk of a failure.
            is_cheap = plan.key == self.usual.key and self.context.profile.has_split
            most = self.search(plan).max_cost(self.cost, whole_or_nothing=not is_cheap)
            self._max_costs[plan.key] = most
        return self._max_costs[plan.key]

    def expects_failure(self, plan: Plan) -> bool:
        """Whether the whole batch is not worth a try under a plan."""
        return self.cost > self.max_cost(plan) or self.has_failed_at(plan, self.cost)

    def has_failed_at(self, plan: Plan, cost: float) -> bool:
        """Whether that much at once, or less, has run out of memory with as much help."""
        keys = plan.key, replace(plan, offload=True).key
        failed = (each.plan for each in self.failures if each.error is not None)
        return any(min(each.max_cost, self.cost) <= cost for each in failed if each.key in keys)

    def add(self, failure: Failure) -> None:
        """Note an attempt that has not finished the batch."""
        self.failures.append(failure)
        self.attempt_started = time.perf_counter()
        if failure.usage is not None and failure.usage.problem is not None:
            self.notes.insert(0, f"overflow memory cannot be used: {failure.usage.problem}")
        if failure.error is not None:
            for plan in {failure.plan, replace(failure.plan, offload=False)}:
                self.note_failed_size(plan)

    def note_failed_size(self, plan: Plan) -> None:
        """Remember it for the next batches."""
        self.max_cost(plan)  # This batch goes by what was known before it.
        self.search(plan).failed(min(plan.max_cost, self.cost))
