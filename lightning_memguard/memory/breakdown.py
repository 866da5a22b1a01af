"""What held the memory at one moment."""

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum

from lightning_memguard.units import format_bytes

# Repeated blocks count together, as in `blocks.*.attention`.
_BLOCK_NUMBER = re.compile(r"(?<![^.])\d+(?=\.)")
_LEAST_SHARE = 0.01


class Kind(Enum):
    """What a tensor is held for."""

    WEIGHTS = "weights"
    GRADIENTS = "gradients"
    OPTIMIZER_STATE = "optimizer state"
    ACTIVATIONS = "saved activations"
    BATCH = "batch"
    KEPT = "kept by your objects"
    OTHER = "other"


@dataclass(frozen=True)
class Allocation:
    """One tensor's storage, however many views it has.

    Attributes:
        layer: The layer that owns or made it, or the attribute that keeps it. Empty for neither.
        source: The operator that made it, or its name in its owner, such as ``exp_avg``.
        shape: ``None`` for memory that is not one tensor.
    """

    kind: Kind
    size_bytes: int
    layer: str = ""
    source: str = ""
    shape: tuple[int, ...] | None = None
    dtype: str = ""

    def __str__(self) -> str:
        """As in ``lm_head (mm), 1 x 1024 x 32000 float32``."""
        origin = f"{self.layer} ({self.source})" if self.layer and self.source else None
        origin = origin or self.layer or self.source or self.kind.value
        if self.shape is None:
            return origin
        return f"{origin}, {' x '.join(map(str, self.shape)) or 'scalar'} {self.dtype}"


@dataclass(frozen=True)
class Breakdown:
    """All that was allocated on one device at one moment. It refers to no tensor."""

    allocations: tuple[Allocation, ...]

    @property
    def total_bytes(self) -> int:
        return sum(allocation.size_bytes for allocation in self.allocations)

    def bytes_of(self, *kinds: Kind) -> int:
        return sum(each.size_bytes for each in self.allocations if each.kind in kinds)

    def by_holder(self) -> list[tuple[str, int]]:
        """The user's objects, the largest first."""
        kept = (each for each in self.allocations if each.kind is Kind.KEPT)
        return _totals((each.layer or each.source, each) for each in kept)

    def sections(self, most: int = 5) -> dict[str, list[tuple[str, int]]]:
        """Names and bytes of the kinds and of ``most`` of each of the rest, but for trifles."""
        least, every = _LEAST_SHARE * self.total_bytes, self.allocations
        layers = (each for each in every if each.layer and each.kind is not Kind.KEPT)
        tensors = sorted((e for e in every if e.shape is not None), key=lambda e: -e.size_bytes)
        lists = {
            "Your objects": self.by_holder(),
            "By layer": _totals((_BLOCK_NUMBER.sub("*", each.layer), each) for each in layers),
            "Largest tensors": [(str(each), each.size_bytes) for each in tensors[:most]],
        }
        shown = {
            key: [row for row in rows[:most] if row[1] >= least] for key, rows in lists.items()
        }
        return {"By kind": _totals((each.kind.value, each) for each in every), **shown}

    def table(self, most: int = 5) -> list[str]:
        """The sections as lines for a terminal."""
        total, lines = self.total_bytes, []
        for title, rows in self.sections(most).items():
            lines += [f"{title}:"] if rows else []
            for name, size in rows:
                lines.append(f"  {format_bytes(size):>10} {size / total:4.0%}  {name}")
        return lines


def _totals(named: Iterable[tuple[str, Allocation]]) -> list[tuple[str, int]]:
    sizes: Counter[str] = Counter()
    for name, allocation in named:
        sizes[name] += allocation.size_bytes
    return (+sizes).most_common()
