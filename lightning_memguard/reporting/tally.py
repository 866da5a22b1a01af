"""Counts a run's steps by how they ran, in bounded memory."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field, fields
from typing import Any, Literal

RecoveryMethod = Literal["split", "recomputed", "offloaded", "retried", "amp", "skipped"]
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
        fitting_cost: The largest cost of a batch or micro-batch that is known to fit.
        splittable: Whether micro-batches are known to give the whole batch's result.
        equal_weights: Whether the loss is a mean over rows, as ``accumulate_grad_batches``
            assumes. False for a sum, or for a mean over tokens whose number varies.
        offloaded_bytes: All that was moved to slower memory.
        overflow_bytes: The most that was there at once.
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
        split_steps: How many steps fitted as micro-batches, with no slower memory.
        fitting_rows: The size of a micro-batch that is known to fit in each of those steps.
        split_row_cost: The highest cost of a row in those steps.
        is_unproven: Whether one of them was not known to give the whole batch's result.
        is_unequal: Whether one of them had a loss that is no mean over rows.
        whole_row_cost: The highest cost of a row in a step that ran whole, with help.
        likely_rows: How many of such rows would cost no more than a batch that fitted.
        is_unsplittable: Whether such a step was found not to be splittable.
        needs_more: Whether a step needed help that micro-batches are not known to replace.
        moved_bytes: The most that a step kept in slower memory.
    """

    stage: str
    loader: int
    methods: dict[str, int] = field(default_factory=dict)
    batch_size: int = 0
    accumulation: int = 0
    rows: int = 0
    split_steps: int = 0
    fitting_rows: int = 0
    split_row_cost: float = 0.0
    is_unproven: bool = False
    is_unequal: bool = False
    whole_row_cost: float = 0.0
    likely_rows: int = 0
    is_unsplittable: bool = False
    needs_more: bool = False
    moved_bytes: int = 0
    precision: str = ""

    def add(self, step: StepRecord) -> None:
        methods = set(step.methods) - {"retried"} or {"retried"}
        one = LoaderTally(step.stage, step.loader, dict.fromkeys(methods, 1), rows=step.rows or 0)
        one.moved_bytes = step.overflow_bytes or step.offloaded_bytes
        one.precision = step.precision or ""
        row_cost = step.cost / step.rows if step.cost and step.rows else 0.0
        is_moved = "offloaded" in methods
        if "split" in methods and step.rows and step.micro_batch_rows and not is_moved:
            one.split_steps, one.split_row_cost = 1, row_cost
            # Recovery may use smaller parts than it needs to, as while it searches for their size.
            still_fits = 0 < self.fitting_rows * row_cost <= (step.fitting_cost or 0)
            if not still_fits or row_cost > self.split_row_cost:
                one.fitting_rows = step.micro_batch_rows
            one.is_unproven, one.is_unequal = not step.splittable, step.equal_weights is False
            one.needs_more = "recomputed" in methods
        elif "split" in methods:
            one.needs_more = True
        elif is_moved or "recomputed" in methods:
            one.whole_row_cost, one.needs_more = row_cost, not row_cost
            one.likely_rows = int((step.fitting_cost or 0) / row_cost) if row_cost else 0
            one.is_unsplittable = step.splittable is False
        self.merge(one)

    def merge(self, other: "LoaderTally") -> None:
        for name, theirs in vars(other).items():
            ours = getattr(self, name)
            if name == "methods":
                self.methods = dict(Counter(ours) + Counter(theirs))
            elif name == "split_steps":
                self.split_steps += theirs
            elif name in ("fitting_rows", "likely_rows"):
                setattr(self, name, min(ours or theirs, theirs or ours))
            else:
                setattr(self, name, max(ours, theirs))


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
