"""What held the memory at one moment."""

import re
from collections import Counter
from dataclasses import dataclass
from enum import Enum

from lightning_memguard.units import format_bytes

# A number in the middle of a name tells one of several repeated blocks.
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
        kind: What it is held for.
        size_bytes: The size of the storage.
        layer: The layer that owns or made it, or the attribute that keeps it. Empty for neither.
        source: The operator that made it, or its name in its owner, such as ``exp_avg``.
        shape: ``None`` for memory that is not one tensor.
        dtype: As in ``float32``.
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
        """The bytes of some kinds together."""
        return sum(each.size_bytes for each in self.allocations if each.kind in kinds)

    def by_kind(self) -> list[tuple[Kind, int]]:
        """The kinds that hold anything, the largest first."""
        sizes = Counter({kind: self.bytes_of(kind) for kind in Kind})
        return (+sizes).most_common()

    def by_layer(self) -> list[tuple[str, int]]:
        """The largest first. Repeated blocks count together, as in ``blocks.*.attention``."""
        sizes: Counter[str] = Counter()
        for each in self.allocations:
            if each.layer and each.kind is not Kind.KEPT:
                sizes[_BLOCK_NUMBER.sub("*", each.layer)] += each.size_bytes
        return sizes.most_common()

    def by_holder(self) -> list[tuple[str, int]]:
        """The user's objects, the largest first."""
        sizes: Counter[str] = Counter()
        for each in self.allocations:
            if each.kind is Kind.KEPT:
                sizes[each.layer or each.source] += each.size_bytes
        return sizes.most_common()

    def largest(self) -> list[Allocation]:
        """The tensors, the largest first."""
        tensors = (each for each in self.allocations if each.shape is not None)
        return sorted(tensors, key=lambda each: -each.size_bytes)

    def sections(self, most: int = 5) -> dict[str, list[tuple[str, int]]]:
        """Names and bytes of the kinds and of ``most`` of each of the rest, but for trifles."""
        least = _LEAST_SHARE * self.total_bytes
        tensors = [(str(each), each.size_bytes) for each in self.largest()[:most]]
        return {
            "By kind": [(kind.value, size) for kind, size in self.by_kind()],
            "Your objects": [
                (name, size) for name, size in self.by_holder()[:most] if size >= least
            ],
            "By layer": [(name, size) for name, size in self.by_layer()[:most] if size >= least],
            "Largest tensors": [(name, size) for name, size in tensors if size >= least],
        }

    def table(self, most: int = 5) -> list[str]:
        """The sections as lines for a terminal."""
        total, lines = self.total_bytes, []
        for title, rows in self.sections(most).items():
            lines += [f"{title}:"] if rows else []
            lines += [
                f"  {format_bytes(size):>10} {size / total:4.0%}  {name}" for name, size in rows
            ]
        return lines
