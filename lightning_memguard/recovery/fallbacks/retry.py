"""The same plan once more, before anything that changes the result."""

import math
import time
from dataclasses import replace

from typing_extensions import override

from lightning_memguard.recovery.fallbacks.fallback import Fallback, Proposal, Situation
from lightning_memguard.recovery.result import Cause

WAIT_S = 0.5


class WaitAndRetry(Fallback):
    """Another process may have held the memory for a moment."""

    name = "a short wait"

    @override
    def propose(self, situation: Situation) -> Proposal:
        has_failed = any(failure.cause is Cause.MEMORY for failure in situation.failures)
        if self.name in situation.used or not has_failed:
            return None
        time.sleep(WAIT_S)
        if self.profile.split_caveat is not None:
            return replace(situation.plan, max_cost=math.inf)
        return situation.plan


class ConfirmFailure(Fallback):
    """A failure that was only expected is no ground for mixed precision, a skip or giving up."""

    name = "the size that failed before"

    @override
    def propose(self, situation: Situation) -> Proposal:
        is_latest = situation.failure is situation.failures[-1] or self.name not in situation.used
        return situation.plan if is_latest and not situation.is_real else None
