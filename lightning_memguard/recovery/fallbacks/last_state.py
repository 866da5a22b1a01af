"""Leaves unmerged the tensors that a step stores on the module, such as its attention maps."""

from typing_extensions import override

from lightning_memguard.recovery.fallbacks.fallback import Fallback, Proposal, Situation


class LastState(Fallback):
    """Merged, they are as large as the whole batch's, so no micro-batch is small enough."""

    name = "keeping only the last micro-batch's stored tensors"

    @override
    def propose(self, situation: Situation) -> Proposal:
        # The sizes that were tried may have failed for this reason alone, so start again.
        plan = situation.first_plan.enabling(self.name, keeps_last_state=True)
        if not self.profile.stores_tensors or self.name in situation.used:
            return None
        return plan
