"""What a fallback is, and what it gets to see."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import ClassVar

from lightning_memguard.recovery.attempts.attempt import Completed
from lightning_memguard.recovery.batches.splitting import Splitter
from lightning_memguard.recovery.options import Options
from lightning_memguard.recovery.plan import Plan
from lightning_memguard.recovery.result import Cause, Effect, Failure, Unavailable
from lightning_memguard.recovery.state import RecoveryState
from lightning_memguard.recovery.step import Step
from lightning_memguard.recovery.step_profile import StepProfile

# A plan to try; the reason why there is none; or ``None`` if there is nothing to say.
Proposal = Plan | Unavailable | None


@dataclass(frozen=True)
class Situation:
    """A batch that has not been finished yet.

    Attributes:
        failure: The latest attempt that ran out of memory, or was expected to.
        failures: All attempts so far, in order.
        first_plan: The plan that the batch began with.
        used: The names of the fallbacks that have proposed a plan for this batch.
        dropped: The names of those that have raised an error of their own.
        splitter: Cuts the batch.
        allowance: The largest micro-batch worth trying under a plan's fallbacks.
    """

    failure: Failure
    failures: tuple[Failure, ...]
    first_plan: Plan
    used: frozenset[str]
    dropped: frozenset[str]
    splitter: Splitter
    allowance: Callable[[Plan], float]

    @property
    def plan(self) -> Plan:
        """The plan to improve on."""
        return self.failure.plan

    @property
    def is_real(self) -> bool:
        """Whether that plan really ran out of memory."""
        return self.failure.cause is Cause.MEMORY

    def has_tried(self, plan: Plan) -> bool:
        """Whether a plan's combination of fallbacks has been tried on this batch, at any size."""
        return any(failure.plan.enabled == plan.enabled for failure in self.failures)


@dataclass
class Fallback:
    """One way to need less memory. The engine makes one of each for every step.

    Only ``propose`` is required. The methods below it are called for the plans that have this
    fallback's ``name`` among their ``enabled``.
    """

    name: ClassVar[str]

    step: Step
    options: Options
    state: RecoveryState
    profile: StepProfile

    def first_plan(self, plan: Plan, cost: int) -> Plan:
        """Change the plan that a batch begins with, before anything has failed."""
        return plan

    def propose(self, situation: Situation) -> Proposal:
        """A plan that needs less memory than ``situation.plan``."""
        raise NotImplementedError

    def describe(self, plan: Plan, splitter: Splitter) -> str:
        """A plan that it has proposed, for the list of what was tried."""
        return self.name

    def around_attempt(self, plan: Plan) -> AbstractContextManager[object]:
        """The context of a whole attempt."""
        return nullcontext()

    def around_forward(self) -> AbstractContextManager[object]:
        """The context of each forward pass."""
        return nullcontext()

    def review(self, plan: Plan, completed: Completed) -> Proposal:
        """Refuse an attempt before its gradient is used, with a better plan or with the reason."""
        return None

    def effect(self, plan: Plan) -> Effect | None:
        """What it has done to a batch that is finished."""
        return None
