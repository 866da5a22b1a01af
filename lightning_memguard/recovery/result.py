"""What became of a batch. Events, and through them the summary, come from these values alone."""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum, IntEnum
from traceback import StackSummary
from typing import Any, Literal, NamedTuple

from lightning_memguard.events import EventKind
from lightning_memguard.recovery.plan import Plan

Phase = Literal["forward", "backward"]
Weighting = Literal["rows", "counted", "given", "sum"]


class Level(IntEnum):
    """How far a result is from that of a run with enough memory. Worse levels compare greater."""

    ESTIMATE = 1  # Only a logged or returned value differs, and the weights do not.
    RANDOM = 2
    UNVERIFIED = 3
    LOW_PRECISION = 4
    INEXACT = 5
    SKIPPED = 6


@dataclass(frozen=True)
class Caveat:
    """One way in which a result differs, or may differ. It is made where that is found.

    Attributes:
        level: How bad it is.
        reason: What differs, in the user's terms, as a clause.
        remedy: What the user can do about it, as a sentence.
    """

    level: Level
    reason: str
    remedy: str = ""


def worst(caveats: Iterable[Caveat]) -> Caveat | None:
    """The first of the caveats with the worst level."""
    return max(caveats, key=lambda caveat: caveat.level, default=None)


class Cause(Enum):
    """Why an attempt did not finish the batch."""

    MEMORY = "it ran out of memory"
    EXPECTED = "it was not run, since that size has run out of memory before"
    REJECTED = "its result was not good enough to use"
    ERROR = "it raised an error that is not about memory"


@dataclass(frozen=True)
class Failure:
    """An attempt that did not finish the batch. It holds no tensor.

    Attributes:
        plan: How the batch was to run.
        cause: Why it did not.
        phase: Where the error struck.
        error: The exception, without its traceback.
        stack: That traceback's lines.
        caveat: Why the result was rejected.
        obstacle: Why no other attempt can follow.
    """

    plan: Plan
    cause: Cause
    phase: Phase = "forward"
    error: Exception | None = None
    stack: StackSummary | None = None
    caveat: Caveat | None = None
    obstacle: str | None = None


@dataclass(frozen=True)
class Unavailable:
    """Why a fallback cannot help.

    Attributes:
        reason: A clause for the user.
        is_notable: Whether to tell the user even if another fallback finishes the batch.
        caveat: The caveat that it would have had, if that is the reason.
    """

    reason: str
    is_notable: bool = False
    caveat: Caveat | None = None


@dataclass(frozen=True)
class Effect:
    """What one fallback did to a batch that has finished.

    Attributes:
        words: How the batch ran, such as ``with activation checkpointing``.
        caveat: What that did to the result.
        announcement: The event that says that the fallback is now in use, the first time.
        has_recovered: Whether it met and survived an out-of-memory error within the attempt.
        offloaded_bytes: How much it moved out of memory.
    """

    words: str = ""
    caveat: Caveat | None = None
    announcement: tuple[EventKind, str] | None = None
    has_recovered: bool = False
    offloaded_bytes: int = 0


class Split(NamedTuple):
    """The micro-batches that a batch ran as: their rows where known, and how their losses add."""

    rows: tuple[int | None, ...]
    weighting: Weighting | None


class RecoveryResult(NamedTuple):
    """What became of one batch.

    Attributes:
        output: What the step returned, as if it had run on the whole batch.
        plan: The plan that finished the batch. ``None`` if none did.
        split: Its micro-batches, if it had any.
        effects: What the plan's fallbacks did.
        caveats: How the result differs from that of a run with enough memory.
        failures: The attempts that came before, in order.
        tried: Their fallbacks, in the user's words.
        unavailable: Why other fallbacks could not help.
    """

    output: Any
    plan: Plan | None
    split: Split | None = None
    effects: tuple[Effect, ...] = ()
    caveats: tuple[Caveat, ...] = ()
    failures: tuple[Failure, ...] = ()
    tried: tuple[str, ...] = ()
    unavailable: tuple[Unavailable, ...] = ()

    @property
    def is_routine(self) -> bool:
        """Whether the batch ran just as it would have without recovery."""
        return not (self.failures or self.effects or self.caveats or self.unavailable)

    @property
    def memory_failures(self) -> list[Failure]:
        """The attempts that really ran out of memory."""
        return [failure for failure in self.failures if failure.cause is Cause.MEMORY]

    @property
    def has_recovered(self) -> bool:
        """Whether memory ran out, and the batch was completed all the same."""
        if self.plan is None or self.plan.skips:
            return False
        return bool(self.memory_failures) or any(effect.has_recovered for effect in self.effects)
