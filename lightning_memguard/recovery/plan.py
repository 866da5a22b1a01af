"""How one attempt runs a batch."""

import math
from dataclasses import dataclass, replace
from typing import Any


@dataclass(frozen=True)
class Plan:
    """The default runs the batch as the loop would without recovery. Fallbacks propose others.

    Attributes:
        enabled: The names of the fallbacks that are switched on.
        max_cost: The most elements that a micro-batch may have.
        allows_inexact: Whether a split may stand although its check fails or cannot be made.
        trims_padding: Whether each micro-batch is cut down to its own longest row.
        keeps_compile: Whether micro-batches run what ``torch.compile`` has made.
        parks_gradients: Whether earlier batches' gradients wait in host memory or a file.
        keeps_last_state: Whether tensors that the step stores on the module are left unmerged.
        loss_scale: The factor that keeps float16 gradients from underflowing.
        skips: Whether the batch is left out.
    """

    enabled: frozenset[str] = frozenset()
    max_cost: float = math.inf
    allows_inexact: bool = False
    trims_padding: bool = False
    keeps_compile: bool = False
    parks_gradients: bool = False
    keeps_last_state: bool = False
    loss_scale: float = 1.0
    skips: bool = False

    @property
    def is_split(self) -> bool:
        """Whether the batch runs as micro-batches."""
        return self.max_cost < math.inf

    def enabling(self, fallback: str, **changes: Any) -> "Plan":
        """This plan with one more fallback, which gets its first try on the whole batch."""
        return replace(self, enabled=self.enabled | {fallback}, max_cost=math.inf, **changes)

    def disabling(self, fallback: str) -> "Plan":
        """This plan without a fallback."""
        return replace(self, enabled=self.enabled - {fallback})
