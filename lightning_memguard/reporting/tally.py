"""Counts a run's steps by how they ran, in bounded memory."""

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Literal

Method = Literal["split", "recomputed", "offloaded", "overflowed", "retried", "amp", "skipped"]


@dataclass(frozen=True, kw_only=True)
class StepRecord:
    """How one step ran. A cost is a batch's number of elements, and unknown values are ``None``.

    Attributes:
        stage: ``train``, ``validate``, ``test`` or ``predict``.
        loader: The ``dataloader_idx``.
        methods: What the attempt that succeeded used. Empty if the step needed no help.
        micro_batches: How many parts the batch ran in.
        micro_batch_rows: The rows of the largest part.
        micro_batch_cost: The cost of the largest part.
        fitting_cost: The largest cost of a whole batch that is known to fit without help.
        splittable: Whether micro-batches are known to give the whole batch's result.
        equal_weights: Whether the loss is a mean over rows, as ``accumulate_grad_batches``
            assumes. False for a sum, or for a mean over tokens whose number varies.
        precision: With ``amp``, the Trainer's name for it, such as ``bf16-mixed``.
        seconds: The whole step's time, failed attempts included.
        lost_seconds: The part of it that went to failed attempts, checks, waits and transfers.
    """

    stage: str
    loader: int = 0
    methods: Collection[Method] = ()
    rows: int | None = None
    cost: float | None = None
    micro_batches: int = 1
    micro_batch_rows: int | None = None
    micro_batch_cost: float | None = None
    fitting_cost: float | None = None
    splittable: bool | None = None
    equal_weights: bool | None = None
    precision: str | None = None
    offloaded_bytes: int = 0
    overflow_bytes: int = 0
    seconds: float = 0.0
    lost_seconds: float = 0.0


@dataclass
class RecoveryTally:
    """Gets exactly one call of ``add_routine`` or ``add`` for each step."""

    steps: Counter[str] = field(default_factory=Counter)
    methods: Counter[tuple[str, str]] = field(default_factory=Counter)
    overflow_bytes: dict[str, int] = field(default_factory=dict)
    lost_seconds: float = 0.0

    def add_routine(self, stage: str) -> None:
        """Count a step that ran as it would have without the guard."""
        self.steps[stage] += 1

    def add(self, step: StepRecord) -> None:
        """Count any other step."""
        self.steps[step.stage] += 1
        self.methods.update((step.stage, method) for method in step.methods)
        self.lost_seconds += step.lost_seconds

    def add_overflow(self, place: str, size_bytes: int, lost_seconds: float = 0.0) -> None:
        """Count work outside a step that needed slower memory.

        Args:
            place: ``optimizer``, ``model``, ``checkpoint`` or the name of a hook.
            size_bytes: The most that was in slower memory.
            lost_seconds: The time that this cost, if it is known.
        """
        self.overflow_bytes[place] = max(size_bytes, self.overflow_bytes.get(place, 0))
        self.lost_seconds += lost_seconds
