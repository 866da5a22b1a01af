"""Saves before each step only the state that earlier steps have been seen to change."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from itertools import repeat
from operator import attrgetter, is_
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lightning_memguard._compat.dispatch import is_dense, unobserved
from lightning_memguard._compat.tensors import copy_all
from lightning_memguard.containers import leaves
from lightning_memguard.snapshot.changes import Change
from lightning_memguard.snapshot.values import (
    ABSENT,
    CONTAINERS,
    GENERATORS,
    Location,
    Saved,
    bind,
    overwrite,
    save,
)
from lightning_memguard.units import MIB

# More would slow every step down, or could be what makes it run out of memory.
_MOST_BYTES = 4 * MIB
_LONGEST_COPIED = 4096
_training, _requires_grad = attrgetter("training"), attrgetter("requires_grad")


def is_model_state(change: Change) -> bool:
    """Whether it is a tensor, a metric or a generator, and so no note that a person keeps."""
    is_value = isinstance(change.old, (Tensor, np.ndarray, *GENERATORS))
    return is_value or change.owner in ("metric", "statistics")


class KnownState:
    """What one step changes, and its values before the latest batch.

    Attributes:
        is_complete: Whether all that the step is known to change is small enough to be saved.
    """

    def __init__(self) -> None:
        self.is_complete = True
        self._bytes = 0
        # Each value says whether the state is restored after an error that was raised by hand.
        self._known: dict[object, bool] = {}
        self._attributes: list[tuple[object, Location]] = []
        # Each flag says whether it is a list that has only ever grown.
        self._objects: dict[object, tuple[Location, bool]] = {}
        self._tensors: dict[object, _TensorGroup] = {}
        self._swapped: dict[object, Location] = {}
        self._saved: list[tuple[object, Callable[[], bool | None]]] = []

    def learn(self, changes: Iterable[Change], *, is_seen: bool = True) -> None:
        """Save these from now on. Without ``is_seen``, only code that has yet to run names them."""
        for change in changes:
            key, location = change.key, change.location
            is_own = is_seen and (change.owner == "module" or is_model_state(change))
            if change.is_swap:
                self._swapped[key] = location
            if key in self._known:
                self._known[key] |= is_own
                if is_seen and key in self._objects and not change.is_append:
                    self._objects[key] = location, False
                continue
            value = location.resolve()
            size = _bytes_of(value)
            is_edit = isinstance(value, Tensor) and not change.is_rebinding
            if self._bytes + size > _MOST_BYTES or (is_edit and not _can_overwrite(value)):
                self.is_complete &= not is_seen
                continue
            self._known[key], self._bytes = is_own, self._bytes + size
            if change.is_rebinding:
                self._attributes.append((key, location))
            elif isinstance(value, Tensor):
                kind = value.dtype, value.device, len(value) if value.ndim == 1 else 0
                self._tensors.setdefault(kind, _TensorGroup(kind[2])).locations.append(location)
            else:
                self._objects[key] = location, change.is_append

    def covers(self, change: Change, *, by_hand: bool) -> bool:
        """Whether ``restore`` undoes a change."""
        return self._known.get(change.key, False) if by_hand else change.key in self._known

    def save(self, *, whole_lists: bool = False) -> None:
        """Call it before each batch, and ``release`` after it."""
        saved = self._saved = []
        for key, location in self._attributes:
            holder = Location(location.anchor, location.keys[:-1]).resolve()
            if holder is not ABSENT:
                saved.append((key, partial(_rebind, holder, location.keys[-1], location.resolve())))
        for key, (location, is_append) in self._objects.items():
            value = location.resolve()
            is_long = isinstance(value, CONTAINERS) and len(value) > _LONGEST_COPIED
            if is_long and is_append and isinstance(value, list) and not whole_lists:
                saved.append((key, partial(_truncate, value, len(value), value[-1])))
            elif is_long and not isinstance(value, list) and not whole_lists:
                self.is_complete &= not self._known[key]
            elif isinstance(value, (*CONTAINERS, *GENERATORS, np.ndarray)):
                saved.append((key, partial(_restore_if_changed, save(value))))
        for key, location in self._swapped.items():
            if key in self._known and isinstance(tensor := location.resolve(), Tensor):
                with unobserved():
                    saved.append((key, partial(_give_data, tensor, tensor.data)))
        for group in self._tensors.values():
            group.save()

    def restore(self, *, by_hand: bool = False) -> set[object]:
        """Put it back, and return the keys of the changes that are undone.

        ``by_hand`` spares what may decide whether the step raises again.
        """
        restored = set()
        for key, restore in self._saved:
            if (not by_hand or self._known[key]) and restore() is not False:
                restored.add(key)
        for group in self._tensors.values():
            restored |= group.restore()
        return restored

    def release(self) -> None:
        """Let go of the old values."""
        self._saved = []

    def saved_copy(self) -> "KnownState":
        """The same state as it is now, to return to after ``restore``."""
        other = KnownState()
        other._known, other._attributes = self._known, self._attributes
        other._objects, other._swapped = self._objects, self._swapped
        for kind, group in self._tensors.items():
            other._tensors[kind] = _TensorGroup(group.length)
            other._tensors[kind].locations = group.locations
        other.save(whole_lists=True)
        return other


class _TensorGroup:
    """Tensors of one type and device, which are copied in one call.

    Args:
        length: If they are vectors, such as norm layers' statistics, the length of each. Those are
            joined, which on a CPU is four times as fast as copying them.
    """

    def __init__(self, length: int) -> None:
        self.length = length
        self._joined: Tensor | None = None
        self.locations: list[Location] = []
        self._tensors: list[Tensor] = []
        self._copies: list[Tensor] = []
        self._count = 0

    def save(self) -> None:
        found = [
            anchor.get(keys[0]) if len(keys) == 1 and type(anchor) is dict else at.resolve()
            for at in self.locations
            for anchor, keys in (at,)
        ]
        with unobserved():
            self._count, self._joined = len(found), None
            if len(found) == len(self._tensors) and all(map(is_, found, self._tensors)):
                try:
                    if not self.length:
                        return copy_all(self._copies, self._tensors)
                    if (joined := torch.cat(self._tensors)).shape == (self.length * len(found),):
                        self._joined = joined.detach()
                        return None
                except RuntimeError:  # One has another shape now, or another inference mode.
                    pass
            tensors = [each for each in found if isinstance(each, Tensor) and _can_overwrite(each)]
            try:
                self._tensors, self._copies = tensors, [each.detach().clone() for each in tensors]
            except RuntimeError:  # A lack of memory for the copies must not end a run that fits.
                self._tensors, self._copies, self._count = [], [], 0

    def restore(self) -> set[object]:
        copies = self._copies if self._joined is None else self._joined.view(-1, self.length)
        for tensor, copy in zip(self._tensors, copies, strict=True):
            overwrite(tensor, copy)
        return {(location.identity, False) for location in self.locations[: self._count]}


def _give_data(tensor: Tensor, data: Tensor) -> None:
    with unobserved(), suppress(RuntimeError):  # A CUDA graph may have overwritten it.
        tensor.data = data


def _can_overwrite(tensor: Tensor) -> bool:
    """An expanded tensor has several elements at one address."""
    return is_dense(tensor) and all(tensor.stride())


def _rebind(holder: Any, key: Any, value: Any) -> None:
    """Only if it has changed. Writing to a frozen configuration, say, would raise."""
    if Location(holder, (key,)).resolve() is not value:
        bind(holder, key, value)


def _restore_if_changed(saved: Saved) -> None:
    if saved.has_changed():
        saved.restore()


def _truncate(items: list[Any], length: int, last: Any) -> bool:
    """Returns False if the list has done more than grow."""
    if has_grown := len(items) >= length and items[length - 1] is last:
        del items[length:]
    return has_grown


def _bytes_of(value: Any) -> int:
    """What saving a value keeps alive or copies. A container's entries live on anyway."""
    parts = [leaf for _, leaf in leaves(value)] if isinstance(value, tuple) else [value]
    dense = [p for p in parts if getattr(p, "layout", torch.strided) is torch.strided]
    return sum(part.nbytes for part in dense if isinstance(part, Tensor | np.ndarray))


class ModeFlags:
    """Each module's ``training`` and each parameter's ``requires_grad``.

    A step may switch them for a moment, and fail before it switches them back.
    """

    def __init__(self, root: nn.Module) -> None:
        self._modules, self._parameters = list(root.modules()), list(root.parameters())
        self.save()

    def save(self) -> list[bool]:
        """Returns them."""
        self._flags = [*map(_training, self._modules), *map(_requires_grad, self._parameters)]
        return self._flags

    def restore(self) -> None:
        """Put back those that differ."""
        owners: list[Any] = [*self._modules, *self._parameters]
        names = [*repeat("training", len(self._modules))]
        names += repeat("requires_grad", len(self._parameters))
        for owner, name, flag in zip(owners, names, self._flags, strict=True):
            if getattr(owner, name) != flag:
                setattr(owner, name, flag)
