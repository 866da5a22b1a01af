"""Acts on a CUDA allocator whose free memory is in the wrong places."""

import sys

import torch
from typing_extensions import override

from lightning_memguard._compat.allocator_settings import allocator_settings, set_allocator_settings
from lightning_memguard.diagnosis.explain import explain
from lightning_memguard.recovery.errors import can_retry, describe
from lightning_memguard.recovery.fallbacks.fallback import Fallback, Proposal, Situation
from lightning_memguard.recovery.result import Unavailable

_SETTING = "expandable_segments"
# Larger than any block that the allocator keeps in its pool of small ones.
_TRIAL_BYTES = 32 << 20


class ExpandableSegments(Fallback):
    """Tries the same plan again, if unused memory would have covered the request."""

    name = "switching on the allocator's expandable segments"

    @override
    def propose(self, situation: Situation) -> Proposal:
        found = explain(situation.failure.error) if situation.failure.error else None
        if found is None or found.device != "cuda" or sys.platform != "linux":
            return None
        if found.requested is None or found.reserved is None or found.allocated is None:
            return None
        settings = allocator_settings()
        # The user has decided, or the backend has no such setting.
        if _SETTING in settings or "cudaMallocAsync" in settings or self.name in situation.used:
            return None
        if found.reserved - found.allocated < found.requested:
            return None
        others = [part for part in settings.split(",") if part.strip()]
        set_allocator_settings(",".join([*others, f"{_SETTING}:True"]))
        try:
            torch.empty(_TRIAL_BYTES, dtype=torch.uint8, device=self.step.device)
        except RuntimeError as error:
            if not can_retry(error):  # Some drivers lack them, as under WSL2 and on virtual GPUs.
                set_allocator_settings(",".join([*others, f"{_SETTING}:False"]))
                return Unavailable(f"expandable segments do not work here ({describe(error)})")
        return situation.plan
