"""The record of a tracked run: every operator, and every storage's lifetime."""

import sys
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lightning_memguard.memory.breakdown import Allocation, Breakdown

StepPhase = Literal["forward", "backward", "update", "checkpoint", "evaluation"]
ByteCounts = NDArray[np.float64]


class Site(NamedTuple):
    """Where in a run an operator was called. ``batch`` counts the tracked batches."""

    batch: int
    phase: StepPhase
    layer: str = ""
    operator: str = ""


@dataclass
class Lifetime:
    """An allocation that was live from the operator ``start`` until before the operator ``end``."""

    allocation: Allocation
    start: int
    end: int = sys.maxsize


@dataclass
class Timeline:
    """Operators in order, and the lifetimes that refer to them by index."""

    sites: list[Site] = field(default_factory=list)
    lifetimes: list[Lifetime] = field(default_factory=list)

    def sizes(self) -> ByteCounts:
        """The bytes of each lifetime."""
        return np.array([each.allocation.size_bytes for each in self.lifetimes], float)

    def live_bytes(self, sizes: ByteCounts) -> ByteCounts:
        """What is in use at each operator, if the lifetimes have these sizes."""
        count = len(self.sites)
        starts = np.bincount([each.start for each in self.lifetimes], sizes, count + 1)
        ends = np.bincount([min(each.end, count) for each in self.lifetimes], sizes, count + 1)
        return np.cumsum(starts - ends, dtype=np.float64)[:count]

    def peak(self) -> tuple[Site, Breakdown]:
        """Where the most memory was in use, and what held it."""
        index = int(self.live_bytes(self.sizes()).argmax())
        live = (each.allocation for each in self.lifetimes if each.start <= index < each.end)
        return self.sites[index], Breakdown(tuple(live))
