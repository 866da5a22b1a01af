"""Moves storages to overflow memory and back. A storage stays the same object, so views follow."""

import os
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from lightning_memguard._compat.dispatch import storages_in, unobserved
from lightning_memguard._compat.storages import swap_memory
from lightning_memguard.offloading.arena import Arena
from lightning_memguard.offloading.spill_file import SpillFile
from lightning_memguard.probes.overflow import is_in_overflow
from lightning_memguard.units import KIB

# Keeping track of a smaller one takes more memory than moving it frees.
_SMALLEST_BYTES = KIB
_Storages = dict[int, "weakref.ref[UntypedStorage]"]


class Placement:
    """Knows which storages can move, and which have. It keeps none of them alive.

    Attributes:
        offloaded_bytes: All that was ever placed in overflow memory.
    """

    # Those whose address a collective has, by identity. DDP's buckets are used again and again.
    _fixed: "weakref.WeakValueDictionary[int, UntypedStorage]" = weakref.WeakValueDictionary()

    def __init__(
        self,
        directory: str | os.PathLike[str] | None,
        host_limit_bytes: int | None,
        long_lived: Callable[[], Iterable[Tensor]],
    ) -> None:
        self.offloaded_bytes = 0
        self._directory, self._host_limit_bytes = directory, host_limit_bytes
        self._long_lived, self._knows_long_lived = long_lived, False
        self._arenas: dict[torch.device, Arena] = {}
        # Oldest first, which is what backward needs last.
        self._recent: _Storages = {}
        self._earlier: _Storages = {}
        self._outside: _Storages = {}
        self._prune_at = 0

    @property
    def overflow_bytes(self) -> int:
        return sum(arena.used_bytes for arena in self._arenas.values())

    def note(self, result: Any) -> None:
        """Take an operator's new tensors as candidates to move."""
        for storage in storages_in(result):
            if storage.nbytes() >= _SMALLEST_BYTES:
                self._recent.pop(id(storage), None)
                self._recent[id(storage)] = weakref.ref(storage)
        if len(self._recent) > self._prune_at:
            self._recent, self._outside = _alive(self._recent), _alive(self._outside)
            self._prune_at = 2 * len(self._recent) + 4096

    def fix(self, tensors: Any) -> None:
        """Never move these."""
        self._fixed.update({id(storage): storage for storage in storages_in(tensors)})

    def end_step(self) -> None:
        """What has survived a step is likely to be needed in each, and so moves later."""
        if self._recent:
            self._earlier, self._recent = _alive(self._earlier | self._recent), {}
            self._outside = _alive(self._outside)
        self._knows_long_lived = False

    def idle(self, device: torch.device, nbytes: float, in_use: Any = ()) -> list[UntypedStorage]:
        """The storages to move in order to free ``nbytes``, or all that can move."""
        chosen, skipped = [], {id(storage) for storage in storages_in(in_use)}
        for storage in self._candidates():
            if id(storage) not in skipped and storage.device == device and self._can_move(storage):
                chosen.append(storage)
                skipped.add(id(storage))
                if (nbytes := nbytes - storage.nbytes()) <= 0:
                    break
        return chosen

    def move_out(self, storages: Iterable[UntypedStorage]) -> None:
        """Raises `OSError`, with the reason in words, at the first one that finds no place."""
        for storage in storages:
            if self._can_move(storage) and not is_in_overflow(storage):
                self.resize_outside(storage, storage.nbytes())

    def resize_outside(self, storage: UntypedStorage, nbytes: int) -> None:
        """As ``storage.resize_``, with the new memory in overflow memory."""
        block = self._arena(storage.device).allocate(nbytes)
        _replace_memory(storage, block)
        self._outside[id(storage)] = weakref.ref(storage)
        self.offloaded_bytes += nbytes

    def outside(self) -> list[UntypedStorage]:
        """The storages that can come back, the last one to leave first."""
        found = (ref() for ref in reversed(self._outside.values()))
        return [
            one for one in found if one is not None and is_in_overflow(one) and self._can_move(one)
        ]

    def move_back(self, storage: UntypedStorage) -> None:
        """Raises the allocator's error if the storage does not fit."""
        memory = torch.empty(storage.nbytes(), dtype=torch.uint8, device=storage.device)
        _replace_memory(storage, memory.untyped_storage())
        self._outside.pop(id(storage), None)
        self._recent[id(storage)] = weakref.ref(storage)

    def trim(self) -> None:
        """Release the overflow memory that holds nothing."""
        for arena in self._arenas.values():
            arena.trim()

    def _candidates(self) -> Iterator[UntypedStorage]:
        yield from _in_place(self._recent)
        if not self._knows_long_lived:
            # The optimizer's state, which comes last, is needed least often.
            known = reversed(storages_in(list(self._long_lived())))
            first = {id(storage): weakref.ref(storage) for storage in known}
            self._earlier, self._knows_long_lived = first | _alive(self._earlier), True
        yield from _in_place(self._earlier)

    def _can_move(self, storage: UntypedStorage) -> bool:
        """Whether torch owns the memory, and neither NumPy nor another process has its address."""
        if storage.nbytes() < _SMALLEST_BYTES or id(storage) in self._fixed:
            return False
        if storage.device.type != "cpu" or not storage.resizable():
            return storage.resizable()
        with unobserved():
            return not (
                storage.is_shared() or (torch.cuda.is_initialized() and storage.is_pinned())
            )

    def _arena(self, device: torch.device) -> Arena:
        if device not in self._arenas:
            if device.type != "cpu":
                raise OSError(f"there is no overflow memory for {device.type} devices")
            self._arenas[device] = SpillFile(self._directory, self._host_limit_bytes)
        return self._arenas[device]


def _alive(storages: _Storages) -> _Storages:
    return {key: ref for key, ref in storages.items() if ref() is not None}


def _in_place(storages: _Storages) -> Iterator[UntypedStorage]:
    """Those that are alive and not in overflow memory. The others are forgotten."""
    for key in list(storages):
        if (storage := storages[key]()) is None or is_in_overflow(storage):
            del storages[key]
        else:
            yield storage


def _replace_memory(storage: UntypedStorage, new: UntypedStorage) -> None:
    """Give ``storage`` the memory of ``new``, and keep its content. ``new`` gets the old memory."""
    if kept := min(storage.nbytes(), new.nbytes()):
        with unobserved():
            new[:kept].copy_(storage[:kept])
    swap_memory(storage, new)
