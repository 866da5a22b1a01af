"""The record of something that a callback saw or did."""

import time
from dataclasses import dataclass, field
from typing import Literal

EventKind = Literal[
    "oom_recovered",
    "inexact_split",
    "recompute_enabled",
    "amp_enabled",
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
