"""Leaves out a batch that nothing can fit, if the user has allowed that."""

from typing_extensions import override

from lightning_memguard.recovery.fallbacks.fallback import Fallback, Proposal, Situation
from lightning_memguard.recovery.plan import Plan
from lightning_memguard.recovery.result import Caveat, Effect, Level, Unavailable


class Skip(Fallback):
    """The batch then counts as one whose ``training_step`` has returned ``None``."""

    name = "skipping the batch"

    @override
    def propose(self, situation: Situation) -> Proposal:
        most = self.options.max_skipped_batches
        if self.step.stage != "train":
            return None
        if self.options.strict:
            return Unavailable("strict=True forbids skipping the batch") if most else None
        if not most:
            return Unavailable("to leave such batches out, pass OOMRecovery(max_skipped_batches=1)")
        if self.state.skipped_batches >= most:
            return Unavailable(f"max_skipped_batches={most} is used up")
        if reason := self.step.sync.why_not_skip():
            return Unavailable(f"max_skipped_batches cannot be used here: {reason}")
        return Plan().enabling(self.name, skips=True)

    @override
    def effect(self, plan: Plan) -> Effect:
        self.state.skipped_batches += 1
        # What this batch has shown does not hold for others: it may be one broken sample.
        self.state.forget_sizes()
        most = self.options.max_skipped_batches
        count = f"{self.state.skipped_batches} of max_skipped_batches={most}"
        return Effect(caveat=Caveat(Level.SKIPPED, f"nothing could fit it ({count})"))
