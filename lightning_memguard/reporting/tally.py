"""Counts a run's steps by how they ran, in bounded memory."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from typing import Any, Literal

RecoveryMethod = Literal["split", "recomputed", "offloaded", "retried", "amp", "skipped"]
STAGE_NAMES = {
    "train": "training",
    "validate": "validation",
    "test": "test",
    "predict": "prediction",
}


@dataclass(kw_only=True)
class StepRecord:
    """How one step ran. A cost is a batch's number of elements, and unknown values are ``None``."""

    stage: str
    loader: int = 0
    methods: Collection[RecoveryMethod] = ()  # Of the attempt that succeeded. Empty if routine.
    rows: int | None = None
    cost: float | None = None
    micro_batches: int = 1
    micro_batch_rows: int | None = None  # Of the largest.
    fitting_cost: float | None = None  # The largest that is known to fit.
    splittable: bool | None = None  # Micro-batches are known to give the whole batch's result.
    equal_weights: bool | None = None  # The loss is a mean over rows, as accumulation assumes.
    precision: str | None = None  # With `amp`, the Trainer's name for it.
    moved_bytes: int = 0  # The most that was in slower memory.
    seconds: float = 0.0
    lost_seconds: float = 0.0  # In failed attempts, checks, waits and transfers.


@dataclass
class LoaderTally:
    """The recovered steps of one loader. Zero stands for unknown."""

    stage: str
    loader: int
    methods: dict[str, int] = field(default_factory=dict)  # How many steps used each.
    batch_size: int = 0  # The loader's own, which a short last batch does not show.
    accumulation: int = 0
    rows: int = 0
    # Of the steps that fitted as micro-batches, with no slower memory:
    split_steps: int = 0
    fitting_rows: int = 0  # A micro-batch of this size is known to fit in each.
    split_row_cost: float = 0.0
    is_unproven: bool = False  # One was not known to give the whole batch's result.
    is_unequal: bool = False  # One had a loss that is no mean over rows.
    # Of those that ran whole:
    whole_row_cost: float = 0.0
    likely_rows: int = 0  # This many of their rows cost no more than a batch that fitted.
    is_unsplittable: bool = False
    # Of all:
    needs_more: bool = False  # One needed help that micro-batches are not known to replace.
    moved_bytes: int = 0
    precision: str = ""

    def add(self, step: StepRecord) -> None:
        methods = set(step.methods) - {"retried"} or {"retried"}
        one = LoaderTally(step.stage, step.loader, dict.fromkeys(methods, 1), rows=step.rows or 0)
        one.moved_bytes, one.precision = step.moved_bytes, step.precision or ""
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
        """Counts add up. Of the rest, the worse value stays."""
        for name, theirs in vars(other).items():
            ours = getattr(self, name)
            if name == "methods":
                self.methods = dict(Counter(ours) + Counter(theirs))
            elif name in ("fitting_rows", "likely_rows"):
                setattr(self, name, min(ours or theirs, theirs or ours))
            else:
                setattr(self, name, ours + theirs if name == "split_steps" else max(ours, theirs))


@dataclass
class RecoveryTally:
    """Gets one call of ``add_routine`` or ``add`` for each step. True if any needed recovery."""

    steps: dict[str, int] = field(default_factory=dict)  # By stage, all steps.
    loaders: list[LoaderTally] = field(default_factory=list)
    overflow_bytes: dict[str, int] = field(default_factory=dict)  # By place outside the steps.
    seconds: float = 0.0  # Of the recovered steps.
    lost_seconds: float = 0.0

    def __post_init__(self) -> None:
        # Hears of every step from the first recovered one on.
        self.on_step: Callable[[StepRecord], None] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"on_step": None}

    def __bool__(self) -> bool:
        return bool(self.loaders or self.overflow_bytes)

    def add_routine(self, stage: str) -> None:
        """Count a step that ran as it would have without the guard."""
        self.steps[stage] = self.steps.get(stage, 0) + 1
        if self.loaders and self.on_step is not None:
            self.on_step(StepRecord(stage=stage))

    def add(self, step: StepRecord) -> None:
        self.steps[step.stage] = self.steps.get(step.stage, 0) + 1
        self.lost_seconds += step.lost_seconds
        if step.methods:
            self.seconds += step.seconds
            self.loader(step.stage, step.loader).add(step)
        if self.loaders and self.on_step is not None:
            self.on_step(step)

    def add_overflow(self, place: str, size_bytes: int, lost_seconds: float = 0.0) -> None:
        """Count slower memory that ``optimizer``, ``model``, ``checkpoint`` or a hook needed."""
        self.overflow_bytes[place] = max(size_bytes, self.overflow_bytes.get(place, 0))
        self.lost_seconds += lost_seconds

    def loader(self, stage: str, index: int) -> LoaderTally:
        for loader in self.loaders:
            if (loader.stage, loader.loader) == (stage, index):
                return loader
        self.loaders.append(LoaderTally(stage, index))
        return self.loaders[-1]


def merged(tallies: Iterable[RecoveryTally]) -> RecoveryTally:
    """A new tally of several ranks. Steps add up; times do not, since ranks run side by side."""
    total = RecoveryTally()
    for tally in tallies:
        total.steps = dict(Counter(total.steps) + Counter(tally.steps))
        for loader in tally.loaders:
            total.loader(loader.stage, loader.loader).merge(loader)
        for place, size_bytes in tally.overflow_bytes.items():
            total.add_overflow(place, size_bytes)
        total.seconds = max(total.seconds, tally.seconds)
        total.lost_seconds = max(total.lost_seconds, tally.lost_seconds)
    return total
