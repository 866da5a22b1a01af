"""What the steps of one run share."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from lightning.pytorch import Trainer

from lightning_memguard.events import EventKind
from lightning_memguard.recovery.batches.micro_batch import SplitBatch
from lightning_memguard.recovery.fallbacks.expandable_segments import Allocator
from lightning_memguard.recovery.stage import Stage
from lightning_memguard.recovery.state import RecoveryState
from lightning_memguard.trainer.ddp import Ranks

LossWeight = Literal["mean", "sum"] | Callable[[Any], Any]


@dataclass(frozen=True)
class Options:
    """The arguments of ``OOMRecovery``."""

    amp: bool
    recompute: bool
    min_micro_batch: int
    split_batch: SplitBatch | None
    loss_weight: LossWeight | None


@dataclass
class Account:
    """What became of the current batch, for the message if it cannot be finished.

    Attributes:
        stage: ``train``, ``validate``, ``test`` or ``predict``.
        shapes: The batch's shape against the usual one.
        phase: Where the last attempt ran out of memory.
        grad_in_eval: Whether gradients were enabled outside training.
        tried: The rungs that were tried.
        limits: Why the other rungs were not.
    """

    stage: str
    shapes: str
    phase: str
    grad_in_eval: bool
    tried: list[str] = field(default_factory=list)
    limits: list[str] = field(default_factory=list)


class Run:
    """One call of ``fit``, ``validate``, ``test`` or ``predict``, from its first step on.

    Attributes:
        stage: That of the latest step.
        account: Set while a batch is being recovered, and left if that fails.
        no_recompute: Why recomputation cannot be used, once that is known.
    """

    def __init__(
        self,
        trainer: Trainer,
        options: Options,
        state: RecoveryState,
        emit: Callable[[EventKind, str], None],
    ) -> None:
        self.trainer, self.options, self.state, self.emit = trainer, options, state, emit
        self.module = trainer.lightning_module
        self.device = trainer.strategy.root_device
        self.ranks = Ranks(trainer)
        self.allocator = Allocator(self.device)
        self.stage: Stage | None = None
        self.account: Account | None = None
        self.no_recompute = None if options.recompute else "recompute=False"
        self.error_type: type[Exception] = torch.OutOfMemoryError
        self.error_text = "A batch of this size has run out of memory before."
        self._told: set[object] = set()

    def remember(self, error: Exception) -> None:
        """Keep an error's words, for a later batch that is split by plan and cannot be finished."""
        if type(error) in (torch.OutOfMemoryError, RuntimeError, MemoryError):
            self.error_type, self.error_text = type(error), str(error)

    def emit_once(self, topic: object, kind: EventKind, message: str) -> None:
        """Give an event, unless one on this topic has been given in this run."""
        if topic not in self._told:
            self._told.add(topic)
            self.emit(kind, message)
