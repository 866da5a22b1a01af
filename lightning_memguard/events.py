"""The record of something that a callback saw or did."""

import time
from collections import Counter
from dataclasses import dataclass, field
from typing import Literal

from lightning_memguard.user_text import plain, shareable

EventKind = Literal[
    "oom_recovered",
    "inexact_split",
    "unverified_split",
    "random_split",
    "recompute_enabled",
    "offload_enabled",
    "amp_enabled",
    "batch_skipped",
    "oom_fatal",
    "allocator_pressure",
    "leak",
    "host_pressure",
    "shared_memory_low",
    "workers_reduced",
    "worker_died",
    "stall",
    "rank_imbalance",
    "notice",
]
RECOVERIES = ("oom_recovered", "recompute_enabled", "offload_enabled")
_KEPT = 250
Sections = dict[str, list[tuple[str, int]]]


@dataclass(frozen=True)
class Event:
    """Something that happened in a run.

    Attributes:
        kind: What sort of thing happened.
        step: Where it happened, on the step axis of ``self.log``.
        message: What happened, what it did to the result and what to do. Complete by itself.
        rank: The global rank of the process in which it happened.
        time: When it happened, in seconds since the epoch.
    """

    kind: EventKind
    step: int
    message: str
    rank: int = 0
    time: float = field(default_factory=time.time, compare=False)

    def __post_init__(self) -> None:
        if (message := plain(self.message)) != self.message:
            vars(self).update(message=message, _shareable=shareable(self.message))

    @property
    def shareable_message(self) -> str:
        """The message as run files and loggers get it: without exception text and dict keys."""
        return str(vars(self).get("_shareable", self.message))


@dataclass(frozen=True)
class FatalEvent(Event):
    """An ``oom_fatal`` event with the names and bytes of what held the memory, by section."""

    breakdown: Sections = field(default_factory=dict, compare=False, repr=False)


def make_event(
    kind: EventKind, step: int, text: str, rank: int, breakdown: Sections | None
) -> Event:
    fields = kind, step, f"step {step}: {text}", rank
    sections = {
        shareable(title): [(shareable(name), size) for name, size in rows]
        for title, rows in (breakdown or {}).items()
    }
    return FatalEvent(*fields, breakdown=sections) if sections else Event(*fields)


class EventLog:
    """The first and the latest events of each rank and kind, so that the frequent spare the rare.

    It has no lock, so that it pickles. Readers work on copies, which are taken atomically.
    """

    def __init__(self) -> None:
        self._groups: dict[tuple[int, EventKind], list[Event]] = {}
        self._counts: dict[tuple[int, EventKind], int] = {}

    def add(self, event: Event) -> None:
        key = event.rank, event.kind
        self._counts[key] = self._counts.get(key, 0) + 1
        self._groups.setdefault(key, []).append(event)
        del self._groups[key][_KEPT:-_KEPT]

    def kept(self) -> list[Event]:
        events = [event for group in list(self._groups.values()) for event in group.copy()]
        return sorted(events, key=lambda event: event.time)

    def like(self, event: Event) -> list[Event]:
        """The kept events of the same kind and rank."""
        return self._groups.get((event.rank, event.kind), []).copy()

    def counts(self, rank: int) -> Counter[str]:
        """How many events of each kind a rank had, dropped ones included."""
        return Counter({kind: n for (of, kind), n in self._counts.copy().items() if of == rank})

    def adopt(self, other: "EventLog", rank: int) -> None:
        """Take one rank's events from that rank's own log. Doing so twice adds nothing."""
        for key in [key for key in other._groups if key[0] == rank]:
            self._groups[key], self._counts[key] = other._groups[key], other._counts[key]
