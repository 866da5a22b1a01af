"""How one attempt runs a batch."""

import math
from dataclasses import dataclass
from typing import Literal

Amp = Literal["bf16", "fp16"]


@dataclass(frozen=True)
class Plan:
    """The default runs the batch as the loop would without recovery. Fallbacks propose others.

    Attributes:
        max_cost: The most elements that a micro-batch may have.
        is_last_resort: Whether to split or recompute a step that may have side effects.
        recompute: Whether blocks use activation checkpointing.
        offload: Whether operators are watched, and get overflow memory.
        eager: Whether ``torch.compile`` is off.
        loss_scale: The factor that keeps float16 gradients from underflowing.
        skip: Whether the batch is left out.
    """

    max_cost: float = math.inf
    is_last_resort: bool = False
    recompute: bool = False
    offload: bool = False
    eager: bool = False
    amp: Amp | None = None
    loss_scale: float = 1.0
    skip: bool = False

    @property
    def is_split(self) -> bool:
        """Whether the batch runs as micro-batches."""
        return self.max_cost < math.inf

    @property
    def key(self) -> str:
        """Names the fallbacks that change what fits. Checkpoints store it: never change it."""
        flags = self.recompute, self.offload, self.eager, self.amp
        names = "+recompute", "+offload", "+eager", "+amp"
        return "".join(name for name, flag in zip(names, flags, strict=True) if flag)


AS_USUAL = Plan()
