"""Gradient accumulation over smaller micro-batches."""

from dataclasses import dataclass, field, replace

from typing_extensions import override

from lightning_memguard._compat.eager import NeedsCompileError
from lightning_memguard.recovery.batches.splitting import Splitter
from lightning_memguard.recovery.fallbacks.fallback import Fallback, Proposal, Situation
from lightning_memguard.recovery.plan import Plan
from lightning_memguard.recovery.result import Cause, Level, Unavailable


class MicroBatches(Fallback):
    """A split that stands only if its check passes."""

    name = "micro-batches"

    @override
    def propose(self, situation: Situation) -> Proposal:
        if not self.step.can_split:
            return None
        if (caveat := self.profile.split_caveat) is not None:
            return Unavailable(f"micro-batches would not be exact: {caveat.reason}", caveat=caveat)
        return _smaller(situation, situation.plan)

    @override
    def describe(self, plan: Plan, splitter: Splitter) -> str:
        return f"micro-batches of {splitter.describe(plan)}"


@dataclass
class AdaptedMicroBatches(Fallback):
    """For a step that raises on plain micro-batches, tries what may mend that.

    An operator such as ``flex_attention`` needs ``torch.compile`` on. A step that takes
    ``lengths.max()`` for its batch's width needs the padding trimmed.
    """

    name = "adapted micro-batches"

    _needs_compile: bool = field(default=False, init=False)

    @override
    def propose(self, situation: Situation) -> Proposal:
        self._needs_compile |= any(
            isinstance(f.error, NeedsCompileError) for f in situation.failures
        )
        if MicroBatches.name not in situation.dropped:
            return None
        if not self._needs_compile and situation.splitter.trimmed is None:
            return Unavailable("if the step needs its batch laid out in some way, pass split_batch")
        plan = replace(
            situation.plan, keeps_compile=self._needs_compile, trims_padding=not self._needs_compile
        )
        return None if self.profile.split_caveat is not None else _smaller(situation, plan)

    @override
    def describe(self, plan: Plan, splitter: Splitter) -> str:
        how = "compiled" if plan.keeps_compile else "with their padding trimmed"
        return f"micro-batches of {splitter.describe(plan)} {how}"


class InexactMicroBatches(Fallback):
    """A split whose check has failed or cannot be made, once no exact fallback is left.

    It keeps the other fallbacks on, so that the micro-batches are as few as can be.
    """

    name = "inexact micro-batches"

    @override
    def propose(self, situation: Situation) -> Proposal:
        caveat = self.profile.split_caveat
        if not self.step.can_split or caveat is None:
            return None
        if self.options.strict:
            return Unavailable("strict=True forbids micro-batches that are not exact")
        for failure in situation.failures:
            if failure.cause is Cause.REJECTED and failure.plan.allows_inexact and failure.caveat:
                return Unavailable(failure.caveat.reason)
        if caveat.level is Level.INEXACT and (doubt := situation.splitter.layout_doubt()):
            return Unavailable(doubt)
        how = self.profile.split_plan
        plan = replace(
            situation.plan, trims_padding=how.trims_padding, keeps_compile=how.keeps_compile
        )
        return _smaller(situation, replace(plan, allows_inexact=True))

    @override
    def describe(self, plan: Plan, splitter: Splitter) -> str:
        return f"micro-batches of {splitter.describe(plan)}"


def _smaller(situation: Situation, plan: Plan) -> Plan | Unavailable:
    """Halve after a real failure. Otherwise go straight to the size that is expected to fit."""
    splitter = situation.splitter
    failed = splitter.largest(plan)
    cost = max(half.cost for half in failed.split(2))
    if not situation.is_real:
        cost = min(situation.allowance(plan), failed.cost)
    smaller = replace(plan, max_cost=cost)
    if splitter.cost(smaller) < failed.cost:
        return smaller
    return Unavailable(splitter.why_no_smaller(plan))
