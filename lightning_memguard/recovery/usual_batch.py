"""Keeps the commonest kind of batch at the least cost: a few tensors of unchanging shapes."""

from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from torch import Size, Tensor

from lightning_memguard._compat.tensors import type_shape_version, version


class UsualBatch:
    """Stands in for a ``RecordedBatch`` as long as batches look like the one that it was made of.

    Attributes:
        original: A copy of the current batch's container, with its tensors.
    """

    def __init__(self, kind: type, looks: list[tuple[type, Size, int]]) -> None:
        self._kind, self._looks = kind, looks
        self._versions = [count for _, _, count in looks]
        self._tensors: Iterable[Tensor] = ()
        self.original: Any = None

    @classmethod
    def like(cls, batch: Any) -> "UsualBatch | None":
        """One for a list, tuple or dict of tensors that have version counters."""
        if (kind := type(batch)) not in (list, tuple, dict):
            return None
        tensors = batch.values() if kind is dict else batch
        if all(type(each) is Tensor for each in tensors):
            with suppress(RuntimeError):
                return cls(kind, [*map(type_shape_version, tensors)])
        return None

    def keep(self, batch: Any) -> bool:
        """Keep a batch, if it is like the first."""
        kind = self._kind
        if type(batch) is not kind:
            return False
        original = kind(batch)
        tensors = original.values() if kind is dict else original
        try:
            if [*map(type_shape_version, tensors)] != self._looks:
                return False
        except Exception:  # An item may be anything, with a `__getattr__` of its own.
            return False
        self.original, self._tensors = original, tensors
        return True

    def release(self) -> bool:
        """Let go of the batch, and say whether the step has edited one of its tensors."""
        tensors, self._tensors, self.original = self._tensors, (), None
        return [*map(version, tensors)] != self._versions
