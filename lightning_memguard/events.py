"""The record of something that a callback saw or did."""

import time
from collections import Counter, deque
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
    """An ``oom_fatal`` event that can be drawn.

    Attributes:
        breakdown: The names and bytes of what held the memory, by section.
    """

    breakdown: Sections = field(default_factory=dict, compare=False, repr=False)


class _Ends:
    """The first and the latest events of one kind on one rank."""

    KEPT = 250

    def __init__(self) -> None:
        self.first: list[Event] = []
        self.latest: deque[Event] = deque(maxlen=self.KEPT)
        self.count = 0

    def add(self, event: Event) -> None:
        self.count += 1
        (self.first if len(self.first) < self.KEPT else self.latest).append(event)

    def kept(self) -> list[Event]:
        return self.first + list(self.latest)


class EventLog:
    """Events in bounded memory, kept by rank and kind so that the frequent spare the rare.

    It has no lock, so that it pickles. Readers work on copies, which are taken atomically.
    """

    def __init__(self) -> None:
        self._groups: dict[tuple[int, EventKind], _Ends] = {}

    def add(self, event: Event) -> None:
        key = event.rank, event.kind
        (self._groups.get(key) or self._groups.setdefault(key, _Ends())).add(event)

    def kept(self) -> list[Event]:
        """The events that were not dropped, oldest first."""
        events = [event for group in list(self._groups.values()) for event in group.kept()]
        return sorted(events, key=lambda event: event.time)

    def like(self, event: Event) -> list[Event]:
        """The kept events of the same kind and rank."""
        group = self._groups.get((event.rank, event.kind))
        return group.kept() if group else []

    def counts(self, rank: int) -> Counter[str]:
        """How many events of each kind a rank had, dropped ones included."""
        groups = self._groups.copy().items()
        return Counter({kind: group.count for (of, kind), group in groups if of == rank})

    def adopt(self, other: "EventLog", rank: int) -> None:
        """Take one rank's events from that rank's own log. Doing so twice adds nothing."""
        self._groups.update({key: ends for key, ends in other._groups.items() if key[0] == rank})
