"""The record of a tracked run: every operator, and every storage's lifetime."""

import math
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from lightning_memguard.memory.breakdown import Allocation, Breakdown, Kind

StepPhase = Literal["forward", "backward", "update", "evaluation"]


class Site(NamedTuple):
    """Where in a run an operator was called. ``batch`` counts the tracked batches."""

    batch: int
    phase: StepPhase
    layer: str
    operator: str


class Moment(NamedTuple):
    """The memory in use while one operator ran.

    Attributes:
        site: The operator.
        tensor_bytes: All live storages, with the operator's results.
        workspace_bytes: What the allocator held beyond them, such as a kernel's temporaries.
    """

    site: Site
    tensor_bytes: int
    workspace_bytes: int = 0


@dataclass
class Lifetime:
    """An allocation that was live from the moment ``start`` until before the moment ``end``."""

    allocation: Allocation
    start: int
    end: float = math.inf


@dataclass
class Timeline:
    """Moments in order, and the lifetimes that refer to them by index."""

    moments: list[Moment] = field(default_factory=list)
    lifetimes: list[Lifetime] = field(default_factory=list)

    def breakdown(self, index: int) -> Breakdown:
        """What was live at a moment. One past the last moment is the present."""
        live = [each.allocation for each in self.lifetimes if each.start <= index < each.end]
        if index < len(self.moments) and (size := self.moments[index].workspace_bytes):
            live.append(workspace(size))
        return Breakdown(tuple(live))

    def peak(self) -> tuple[Site, Breakdown]:
        """Where the most memory was in use, and what held it."""
        totals = [each.tensor_bytes + each.workspace_bytes for each in self.moments]
        index = totals.index(max(totals))
        return self.moments[index].site, self.breakdown(index)

    def add(self, allocation: Allocation, start: int, end: int) -> None:
        """Count memory that the run would hold at some moments, though this one did not."""
        self.lifetimes.append(Lifetime(allocation, start, end))
        self.moments[start:end] = [
            each._replace(tensor_bytes=each.tensor_bytes + allocation.size_bytes)
            for each in self.moments[start:end]
        ]


def workspace(size_bytes: int) -> Allocation:
    """Memory that the allocator has handed out, and that is no tensor of the step."""
    return Allocation(Kind.OTHER, size_bytes, source="workspace")
