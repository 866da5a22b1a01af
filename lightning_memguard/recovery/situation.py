"""A batch that has not been finished yet, as the fallbacks see it."""

from dataclasses import dataclass, field

from lightning_memguard.recovery.attempts import Attempts, StepContext
from lightning_memguard.recovery.plan import Plan
from lightning_memguard.recovery.result import Failure, Switch
from lightning_memguard.recovery.sizes import SizeSearch


@dataclass
class Situation:
    """The engine adds the failures, and the fallbacks add what they have to say.

    Attributes:
        usual: How the batch would run with enough memory.
        should_observe: Whether a whole run could show something new about the step.
        notes: Why fallbacks could not help.
    """

    context: StepContext
    attempts: Attempts
    usual: Plan
    failures: list[Failure] = field(default_factory=list)
    should_observe: bool = False
    notes: list[str] = field(default_factory=list)
    switched_on: list[Switch] = field(default_factory=list)
    _max_costs: dict[str, float] = field(default_factory=dict)

    @property
    def cost(self) -> int:
        """The batch's element count."""
        return self.attempts.rollback.batch.cost

    @property
    def has_failed(self) -> bool:
        """Whether an attempt has really run out of memory, and was not only expected to."""
        return any(failure.error is not None for failure in self.failures)

    def search(self, plan: Plan) -> SizeSearch:
        """What is known to fit under a plan's fallbacks."""
        return self.context.state.search(self.context.step.stage + plan.key)

    def max_cost(self, plan: Plan) -> float:
        """The most that is worth trying at once under a plan's fallbacks."""
        if plan.key not in self._max_costs:
            # Where a split is cheap, it is better than the risk of a failure.
            is_cheap = (
                plan == self.usual
                and self.context.step.can_split
                and self.context.profile.has_split
            )
            search = self.search(plan)
            self._max_costs[plan.key] = search.max_cost(self.cost, whole_or_nothing=not is_cheap)
        return self._max_costs[plan.key]

    def expects_failure(self, plan: Plan) -> bool:
        """Whether the whole batch is not worth a try under a plan."""
        return self.cost > self.max_cost(plan)

    def has_tried(self, plan: Plan) -> bool:
        """Whether this very plan has failed."""
        return any(failure.plan == plan for failure in self.failures)

    def has_run(self, plan: Plan, cost: float) -> bool:
        """Whether that much at once, or less, has run out of memory under a plan's fallbacks."""
        return any(
            failure.error is not None and min(failure.plan.max_cost, self.cost) <= cost
            for failure in self.failures
            if failure.plan.key == plan.key
        )
