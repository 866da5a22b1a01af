"""What a snapshot notes of a tensor and of containers, to tell later whether they have changed."""

from contextlib import suppress
from typing import Any

from torch import Tensor

from lightning_memguard._compat.dispatch import storages_in, unobserved
from lightning_memguard._compat.tensors import storage_identity, version_of
from lightning_memguard.snapshot.changes import Reference, Undo


class TensorRecord:
    """A tensor is edited in place, which needs a copy to undo, or gets other memory as ``data``."""

    def __init__(self, reference: Reference, *, keeps_memory: bool) -> None:
        tensor = reference.value
        self.reference, self.is_edited, self.is_swapped = reference, False, False
        self.version, self.storage = version_of(tensor), storage_key(tensor)
        self.alias = tensor.data if keeps_memory else None
        self.restore_values: Undo | None = None

    def was_edited(self) -> bool:
        return self.is_edited or version_of(self.reference.value) != self.version

    def was_replaced(self) -> bool:
        return storage_key(self.reference.value) != self.storage

    def can_undo(self) -> bool:
        return self.restore_values is not None or (self.alias is not None and not self.was_edited())

    def undo(self) -> None:
        tensor = self.reference.value
        with unobserved():
            if self.alias is not None and self.was_replaced():
                tensor.data = self.alias
            if self.restore_values is not None:
                self.restore_values()
            self.version, self.storage = version_of(tensor), storage_key(tensor)
            self.is_edited = self.is_swapped = False


class Lengths:
    """Containers and their lengths, in lists that can be compared without a loop in Python."""

    def __init__(self) -> None:
        self.references: list[Reference] = []
        self.values: list[Any] = []
        self.before: list[int] = []

    def add(self, reference: Reference) -> None:
        self.before.append(len(reference.value))
        self.references.append(reference)
        self.values.append(reference.value)


def storage_key(tensor: Tensor) -> object:
    """Equal for tensors that share their memory."""
    with suppress(RuntimeError):  # CUDA graphs overwrite their earlier outputs, which then raise.
        return tuple(map(storage_identity, storages_in(tensor))) or id(tensor)
    return id(tensor)
