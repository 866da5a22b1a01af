"""Counts a run's steps by how they ran, in bounded memory."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field, fields
from typing import Any, Literal

RecoveryMethod = Literal[
    "split", "recomputed", "offloaded", "overflowed", "retried", "amp", "skipped"
]
STAGE_NAMES = {
    "train": "training",
    "validate": "validation",
    "test": "test",
    "predict": "prediction",
}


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
    methods: Collection[RecoveryMethod] = ()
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
class LoaderTally:
    """The recovered steps of one loader. Zero stands for unknown.

    Attributes:
        methods: How many steps used each method.
        batch_size: The loader's own, which a short last batch does not show.
        accumulation: The Trainer's ``accumulate_grad_batches``.
        rows: The most rows of a recovered batch.
        split_only: How many steps needed micro-batches and nothing else.
        fitting_rows: The smallest micro-batch that one of those steps came down to.
        unproven: How many of those were not known to give the whole batch's result.
        unequal: How many of those had a loss that is no mean over rows.
        whole: How many steps needed more than a retry, and are not known to be splittable.
        recomputed_only: How many steps needed activation checkpointing and nothing else.
        moved_bytes: The most that a step kept in slower memory.
    """

    stage: str
    loader: int
    steps: int = 0
    methods: dict[str, int] = field(default_factory=dict)
    batch_size: int = 0
    accumulation: int = 0
    rows: int = 0
    split_only: int = 0
    fitting_rows: int = 0
    unproven: int = 0
    unequal: int = 0
    whole: int = 0
    recomputed_only: int = 0
    moved_bytes: int = 0
    precision: str = ""

    def add(self, step: StepRecord) -> None:
        needed = set(step.methods) - {"retried"}
        one = LoaderTally(
            step.stage,
            step.loader,
            steps=1,
            methods=dict.fromkeys(needed or step.methods, 1),
            rows=step.rows or 0,
            whole=bool(needed) and "split" not in needed and not step.splittable,
            recomputed_only=needed == {"recomputed"},
            moved_bytes=step.offloaded_bytes + step.overflow_bytes,
            precision=step.precision or "",
        )
        if needed == {"split"} and step.rows and step.micro_batch_rows:
            one.split_only, one.fitting_rows = 1, step.micro_batch_rows
            one.unproven, one.unequal = not step.splittable, step.equal_weights is False
        self.merge(one)

    def merge(self, other: "LoaderTally") -> None:
        for name in ("steps", "split_only", "unproven", "unequal", "whole", "recomputed_only"):
            setattr(self, name, getattr(self, name) + getattr(other, name))
        for name in ("batch_size", "accumulation", "rows", "moved_bytes", "precision"):
            setattr(self, name, max(getattr(self, name), getattr(other, name)))
        self.methods = dict(Counter(self.methods) + Counter(other.methods))
        self.fitting_rows = min(filter(None, (self.fitting_rows, other.fitting_rows)), default=0)


@dataclass
class RecoveryTally:
    """Gets exactly one call of ``add_routine`` or ``add`` for each step of one Trainer.

    Attributes:
        steps: By stage, all steps.
        overflow_bytes: By place outside the steps, the most that was in slower memory.
        seconds: The time of the recovered steps.
    """

    steps: dict[str, int] = field(default_factory=lambda: defaultdict(int))
    loaders: list[LoaderTally] = field(default_factory=list)
    overflow_bytes: dict[str, int] = field(default_factory=dict)
    seconds: float = 0.0
    lost_seconds: float = 0.0

    def __post_init__(self) -> None:
        self.on_recovered: Callable[[StepRecord, LoaderTally], None] | None = None
        self.on_routine: Callable[[str], None] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return RecoveryTally, tuple(getattr(self, each.name) for each in fields(self))

    def __bool__(self) -> bool:
        """Whether anything needed recovery."""
        return bool(self.loaders or self.overflow_bytes)

    def add_routine(self, stage: str) -> None:
        """Count a step that ran as it would have without the guard."""
        self.steps[stage] += 1
        if self.on_routine is not None:
            self.on_routine(stage)

    def add(self, step: StepRecord) -> None:
        """Count any other step."""
        self.lost_seconds += step.lost_seconds
        if not step.methods:
            self.add_routine(step.stage)
            return
        self.steps[step.stage] += 1
        self.seconds += step.seconds
        loader = self._loader(step.stage, step.loader)
        loader.add(step)
        if self.on_recovered is not None:
            self.on_recovered(step, loader)

    def add_overflow(self, place: str, size_bytes: int, lost_seconds: float = 0.0) -> None:
        """Count work outside a step that needed slower memory.

        Args:
            place: ``optimizer``, ``model``, ``checkpoint`` or the name of a hook.
            size_bytes: The most that was in slower memory.
            lost_seconds: The time that this cost, if it is known.
        """
        self.overflow_bytes[place] = max(size_bytes, self.overflow_bytes.get(place, 0))
        self.lost_seconds += lost_seconds

    def clear(self) -> None:
        vars(self).update(vars(RecoveryTally()))

    def _loader(self, stage: str, index: int) -> LoaderTally:
        for loader in self.loaders:
            if (loader.stage, loader.loader) == (stage, index):
                return loader
        self.loaders.append(LoaderTally(stage, index))
        return self.loaders[-1]


def merged(tallies: Iterable[RecoveryTally]) -> RecoveryTally:
    """A new tally of several ranks. Steps add up; times do not, since ranks run side by side."""
    total = RecoveryTally()
    for tally in tallies:
        for stage, count in tally.steps.items():
            total.steps[stage] += count
        for loader in tally.loaders:
            total._loader(loader.stage, loader.loader).merge(loader)
        for place, size_bytes in tally.overflow_bytes.items():
            total.add_overflow(place, size_bytes)
        total.seconds = max(total.seconds, tally.seconds)
        total.lost_seconds = max(total.lost_seconds, tally.lost_seconds)
    return total
