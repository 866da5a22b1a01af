"""Gradient accumulation over smaller micro-batches."""

from dataclasses import replace

from typing_extensions import override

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


class TrimmedMicroBatches(Fallback):
    """For a step that raises on micro-batches, since it takes ``lengths.max()`` for their width."""

    name = "trimmed micro-batches"

    @override
    def propose(self, situation: Situation) -> Proposal:
        if MicroBatches.name not in situation.dropped or self.profile.split_caveat is not None:
            return None
        if situation.splitter.trimmed is None:
            return Unavailable("if the step needs its batch laid out in some way, pass split_batch")
        return _smaller(situation, replace(situation.plan, trims_padding=True))

    @override
    def describe(self, plan: Plan, splitter: Splitter) -> str:
        return f"micro-batches of {splitter.describe(plan)} with their padding trimmed"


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
        return _smaller(situation, replace(situation.plan, allows_inexact=True))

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
