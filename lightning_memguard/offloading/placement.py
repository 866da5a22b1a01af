"""Moves storages to overflow memory and back. A storage stays the same object, so views follow."""

import contextlib
import os
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage

from lightning_memguard._compat.dispatch import storages_in, storages_of, tensors_in, unobserved
from lightning_memguard._compat.storages import has_plain_memory, swap_memory
from lightning_memguard.offloading import pinned
from lightning_memguard.offloading.arena import Arena
from lightning_memguard.offloading.operators import Call, is_capturing, unless_out_of_memory
from lightning_memguard.offloading.spill_file import SpillFile
from lightning_memguard.probes.overflow import is_in_overflow
from lightning_memguard.units import KIB, MIB

# Keeping track of a smaller one takes more memory than moving it frees.
_SMALLEST_BYTES = KIB
_Storages = dict[int, "weakref.ref[UntypedStorage]"]
# Those whose address a collective or another library has, by identity.
_fixed: "weakref.WeakValueDictionary[int, UntypedStorage]" = weakref.WeakValueDictionary()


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


class Placement:
    """Knows which storages can move, and which have. It keeps none of them alive.

    Attributes:
        usages: Those of the open watches. Each hears of what moves, and of any refusal.
        noted_bytes: All that was ever given to ``note``.
        offloaded_bytes: All that was ever placed in overflow memory.
        is_short: Whether memory has run out since everything last came back.
    """

    def __init__(
        self,
        directory: str | os.PathLike[str] | None,
        host_limit_bytes: int | None,
        long_lived: Callable[[], Iterable[Tensor]],
    ) -> None:
        self.usages: list[Usage] = []
        self.noted_bytes = self.offloaded_bytes = 0
        self.is_short = False
        self._pid = os.getpid()
        # Backward runs on one thread a device.
        self._lock = threading.RLock()
        self._file = SpillFile(directory, host_limit_bytes)
        self._long_lived, self._knows_long_lived = long_lived, False
        self._has_graphs: bool | None = None
        self._arenas: dict[torch.device, Arena] = {self._file.device: self._file}
        # Oldest first, which is what backward needs last.
        self._recent: _Storages = {}
        self._earlier: _Storages = {}
        self._outside: _Storages = {}
        self._prune_at = 0

    @property
    def overflow_bytes(self) -> int:
        return self.offloaded_bytes and sum(arena.used_bytes for arena in self._arenas.values())

    def note(self, result: Any) -> None:
        """Take an operator's tensors as candidates to move."""
        recent = self._recent
        for storage in worth_moving(result):
            self.noted_bytes += storage.nbytes()
            recent.pop(id(storage), None)
            recent[id(storage)] = weakref.ref(storage)
        if len(recent) > self._prune_at:
            _forget_dead(recent, self._outside)
            self._prune_at = 2 * len(recent) + 1024

    def fix(self, tensors: Any) -> None:
        """Never move these."""
        _fixed.update({id(storage): storage for storage in storages_in(tensors)})

    def run_collective(self, call: Call) -> Any:
        """Another thread may use its tensors after it has returned."""
        self.fix((call.tensors, result := call()))
        return result

    def end_step(self) -> None:
        """What has survived a step is likely to be needed in each, and so moves later."""
        _forget_dead(self._recent, self._outside)
        if self._recent:
            _forget_dead(self._earlier)
            self._earlier.update(self._recent)
        self._recent.clear()
        self._knows_long_lived, self._has_graphs = False, None

    def can_serve(self, device: torch.device) -> bool:
        """A DataLoader worker that is forked during a step inherits the mode and the mappings."""
        return os.getpid() == self._pid and not is_capturing(device)

    def free(
        self, device: torch.device, nbytes: float, in_use: Any = (), *, or_less: bool = True
    ) -> bool:
        """Move idle storages out, until ``nbytes`` are free. Returns whether any have moved."""
        with self._lock:
            chosen, skipped = [], {id(storage) for storage in storages_in(in_use)}
            for storage in self._candidates():
                if id(storage) in skipped or storage.device != device or not self.can_move(storage):
                    continue
                chosen.append(storage)
                skipped.add(id(storage))
                if (nbytes := nbytes - storage.nbytes()) <= 0:
                    break
            return (or_less or nbytes <= 0) and self.move_out(chosen)

    def outside(self) -> list[UntypedStorage]:
        """The storages that can come back."""
        found = (storage for ref in self._outside.values() if (storage := ref()) is not None)
        return [storage for storage in found if is_in_overflow(storage) and self.can_move(storage)]

    def can_move(self, storage: UntypedStorage) -> bool:
        """Whether torch owns the memory, and nothing else is known to have its address."""
        if id(storage) in _fixed or not storage.resizable():
            return False
        if storage.device.type == "cuda" and self._has_graphs is None:
            self._has_graphs = _has_private_pools()
        is_recorded = self._has_graphs and storage.device.type == "cuda"
        return not is_recorded and (has_plain_memory(storage) or is_in_overflow(storage))

    def move_out(self, storages: list[UntypedStorage]) -> bool:
        """Returns whether there were any, and all have found a place."""
        unique = {id(one): one for one in storages if not is_in_overflow(one)}
        if not (storages := list(filter(self.can_move, unique.values()))):
            return False
        self.is_short = True
        with self._while_idle(storages[0].device):
            return all(self.resize_outside(storage, storage.nbytes()) for storage in storages)

    def move_back(self, storages: list[UntypedStorage]) -> None:
        """Stops at the first one that does not fit."""
        with self._while_idle(device := storages[0].device), unless_out_of_memory():
            for storage in storages:
                memory = torch.empty(storage.nbytes(), dtype=torch.uint8, device=device)
                if device.type == "cuda":
                    # The allocator knows only the current stream, which may be a side stream.
                    memory.record_stream(torch.cuda.default_stream(device))
                _replace_memory(storage, memory.untyped_storage())
                self._outside.pop(id(storage), None)
                self._recent[id(storage)] = weakref.ref(storage)

    def resize_outside(self, storage: UntypedStorage, nbytes: int) -> bool:
        """As ``storage.resize_``, into overflow memory. Returns whether there was any."""
        with self._lock:
            try:
                _replace_memory(storage, self._arena(storage.device).allocate(nbytes))
            except OSError as error:
                for usage in self.usages:
                    usage.problem = error.strerror or str(error)
                return False
            self._outside[id(storage)] = weakref.ref(storage)
            self.offloaded_bytes += nbytes
            for usage in self.usages:
                usage.offloaded_bytes += nbytes
                usage.overflow_bytes = max(usage.overflow_bytes, self.overflow_bytes)
            return True

    def trim(self) -> None:
        """Release the overflow memory that holds nothing."""
        for arena in self._arenas.values():
            arena.trim()

    @contextlib.contextmanager
    def _while_idle(self, device: torch.device) -> Iterator[None]:
        """Another stream may still write what is to be copied, or use the memory that is freed."""
        wait = torch.cuda.synchronize if device.type == "cuda" else torch.cpu.synchronize
        with self._lock:
            wait(device)
            try:
                yield
            finally:
                wait(device)

    def _candidates(self) -> Iterator[UntypedStorage]:
        yield from _in_place(self._recent)
        if not self._knows_long_lived:
            self._knows_long_lived = True
            with contextlib.suppress(MemoryError):
                # The optimizer's state, which comes last, is needed least often.
                known = worth_moving(list(self._long_lived()))
                first = {id(storage): weakref.ref(storage) for storage in reversed(known)}
                self._file.checkpoint_bytes = sum(map(len, known))
                _forget_dead(self._earlier)
                self._earlier = first | self._earlier
        yield from _in_place(self._earlier)

    def _arena(self, device: torch.device) -> Arena:
        if device not in self._arenas:
            pinned.require_usable(device)
            self._arenas[device] = pinned.PinnedMemory(device, self._file.host_limit_bytes)
        return self._arenas[device]


def worth_moving(values: Any) -> list[UntypedStorage]:
    """The storages of the tensors among ``values``, without the small ones."""
    found = []
    for tensor in (values,) if type(values) is Tensor else tensors_in(values):
        # Torch's own code keeps the address of lengths, as a packed sequence's, across operators.
        if tensor.dtype is not torch.int64 or not tensor.is_cpu or tensor.numel() * 8 >= MIB:
            found += storages_of(tensor)
    return [storage for storage in found if storage.nbytes() >= _SMALLEST_BYTES]


def _forget_dead(*tables: _Storages) -> None:
    """In place, since under a ulimit there may be no memory for a copy."""
    for table in tables:
        for key in list(table):
            if (ref := table.get(key)) is not None and ref() is None:
                table.pop(key, None)


def _in_place(storages: _Storages) -> Iterator[UntypedStorage]:
    """Those that are alive and not in overflow memory. The others are forgotten."""
    for key, ref in list(storages.items()):
        if (storage := ref()) is None or is_in_overflow(storage):
            storages.pop(key, None)
        else:
            yield storage


def _replace_memory(storage: UntypedStorage, new: UntypedStorage) -> None:
    """Give ``storage`` the memory of ``new``, and keep its content. ``new`` gets the old memory."""
    if kept := min(storage.nbytes(), new.nbytes()):
        with unobserved():
            new[:kept].copy_(storage[:kept])
    swap_memory(storage, new)


def _has_private_pools() -> bool:
    """A CUDA graph has such a pool, and replays on the addresses that it has recorded."""
    try:
        segments = torch.cuda.memory_snapshot()  # type: ignore[no-untyped-call]
    except RuntimeError:  # Only the native allocator has snapshots.
        return False
    return any(any(segment["segment_pool_id"]) for segment in segments)
