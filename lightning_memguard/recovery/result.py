"""What became of a batch. Events and the summary come from these values alone."""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import IntEnum
from traceback import StackSummary
from typing import Any, Literal, NamedTuple

from torch import Tensor

from lightning_memguard.offloading.offloader import Usage
from lightning_memguard.recovery.plan import Plan

Switch = Literal["expandable_segments", "recompute_enabled", "offload_enabled", "amp_enabled"]
Weighting = Literal["rows", "counted", "given", "sum"]


class Level(IntEnum):
    """How far a result is from that of a run with enough memory. Worse levels compare greater."""

    OMITTED_LOG = 1
    REPEATED_EFFECT = 2
    DROPOUT = 3
    OTHER_DRAWS = 4
    UNVERIFIED = 5
    LOW_PRECISION = 6
    BATCH_STATISTICS = 7
    DIFFERENT = 8
    SKIPPED = 9


@dataclass(frozen=True)
class Caveat:
    """One way in which a result differs, or may differ. It is made where that is found.

    Attributes:
        reason: What differs, in the user's terms, as a clause.
        remedy: What the user can do about it, as a sentence.
    """

    level: Level
    reason: str
    remedy: str = ""


def worst(caveats: Iterable[Caveat]) -> Caveat | None:
    """The first of the caveats with the worst level."""
    return max(caveats, key=lambda caveat: caveat.level, default=None)


class Refusal(BaseException):
    """Ends an attempt whose result may not be used. A step's ``except Exception`` lets it pass."""

    def __init__(self, reason: str, remedy: str = "") -> None:
        super().__init__(reason)
        self.reason, self.remedy = reason, remedy


class UnknownCode(Refusal):
    """The step was about to run code that has not been seen to be free of side effects."""

    @classmethod
    def stop(cls, place: str) -> None:
        """For ``Tracer.stopping_outside``."""
        raise cls(f"the code at {place} has not been seen to be free of side effects")


@dataclass(frozen=True)
class Failure:
    """An attempt that did not finish the batch. It holds no tensor.

    Attributes:
        error: The out-of-memory error, without its traceback. ``None`` if it failed otherwise.
        stack: That traceback's lines.
        reason: Why it failed, if not for lack of memory.
        obstacle: Why no other attempt can follow.
    """

    plan: Plan
    in_backward: bool = False
    error: BaseException | None = None
    stack: StackSummary | None = None
    reason: str | None = None
    obstacle: str | None = None
    usage: Usage | None = None
    remedy: str = ""

    @property
    def phase(self) -> Literal["forward", "backward"]:
        """Where the error was raised."""
        return "backward" if self.in_backward else "forward"


class Split(NamedTuple):
    """The micro-batches that a batch ran as: their rows where known, and how their losses add."""

    rows: tuple[int | None, ...]
    largest_cost: float
    weighting: Weighting | None


class Completed(NamedTuple):
    """An attempt that has run to its end. Its gradient has yet to be committed.

    Attributes:
        loss: The scaled loss, if a backward pass has run.
    """

    plan: Plan
    output: Any
    loss: Tensor | None = None
    split: Split | None = None
    caveats: tuple[Caveat, ...] = ()
    usage: Usage | None = None

    @property
    def needed_help(self) -> bool:
        """Whether a watched operator has failed, or a tensor has gone to overflow memory."""
        return self.usage is not None and bool(self.usage.failures or self.usage.offloaded_bytes)


class RecoveryResult(NamedTuple):
    """What became of a batch that did not simply run as usual.

    Attributes:
        plan: The plan that finished the batch. ``None`` if none did.
        failures: The attempts that came before, in order.
        notes: Why fallbacks could not help.
        switched_on: The fallbacks that it was the first to use.
        has_recovered: Whether memory ran out where it was not expected to.
        is_news: That, or ``why_whole`` was unknown when the user was last told.
        why_whole: Why it did not run as micro-batches.
        usual_seconds: What it would have taken with enough memory, if that is known.
    """

    plan: Plan | None
    failures: tuple[Failure, ...]
    notes: tuple[str, ...]
    switched_on: tuple[Switch, ...]
    split: Split | None = None
    caveats: tuple[Caveat, ...] = ()
    usage: Usage | None = None
    has_recovered: bool = False
    is_news: bool = False
    why_whole: str | None = None
    seconds: float = 0.0
    lost_seconds: float = 0.0
    usual_seconds: float | None = None

    @property
    def memory_failures(self) -> list[Failure]:
        """The attempts that ran out of memory."""
        return [failure for failure in self.failures if failure.error is not None]

    @property
    def offloaded_bytes(self) -> int:
        """What the last attempt moved to overflow memory, or made there."""
        return self.usage.offloaded_bytes if self.usage else 0
