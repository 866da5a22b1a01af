"""What offloading has done for a block of code."""

from dataclasses import dataclass
from typing import NamedTuple

import torch


class FailedOperator(NamedTuple):
    """An operator for which no memory was found, and the tensor that it wanted, if known."""

    name: str
    shape: tuple[int, ...] | None
    dtype: torch.dtype | None
    nbytes: int | None


@dataclass(eq=False)
class Usage:
    """What happened within one ``watch()``.

    Attributes:
        failures: How many operators ran out of memory.
        operators: How many it saw. This and the next are set at the end.
        allocated_bytes: All that they have returned, in tensors of a KiB or more.
        offloaded_bytes: All that was moved to overflow memory, or made there.
        overflow_bytes: The most that was there at once, with what earlier steps have left.
        problem: Why overflow memory was refused, in words for the user.
        failed_operator: The last one whose error was raised.
    """

    failures: int = 0
    operators: int = 0
    allocated_bytes: int = 0
    offloaded_bytes: int = 0
    overflow_bytes: int = 0
    problem: str | None = None
    failed_operator: FailedOperator | None = None
