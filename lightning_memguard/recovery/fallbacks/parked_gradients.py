"""Under gradient accumulation, moves the earlier batches' gradients out of the way."""

from dataclasses import replace

from typing_extensions import override

from lightning_memguard.recovery.fallbacks.fallback import Fallback, Proposal, Situation
from lightning_memguard.recovery.fallbacks.offloading import Offloading


class ParkedGradients(Fallback):
    """A retry makes its gradient apart from the earlier ones, and both together may not fit."""

    name = "parking earlier gradients"

    @override
    def propose(self, situation: Situation) -> Proposal:
        plan = replace(
            situation.plan.enabling(self.name, parks_gradients=True),
            max_cost=situation.plan.max_cost,
        )
        if not (self.step.runs_backward and self.options.offload) or situation.has_tried(plan):
            return None
        # A window's first batch has no such gradients, but shares what was learnt of the sizes.
        has_helped = self.state.search(self.step.stage, plan).fits > 0
        is_mid_window = self.step.keeps_gradients() and any(
            parameter.grad is not None for parameter in self.step.parameters()
        )
        # A whole batch is first given to offloading, which frees far more.
        is_due = plan.is_split or Offloading.name in plan.enabled
        return plan if is_due and (has_helped or is_mid_window) else None
