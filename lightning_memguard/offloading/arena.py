"""Hands out overflow memory as storages, from segments that are mapped once and used again."""

import bisect
import errno
import mmap
import os
import threading
import weakref
from abc import ABC, abstractmethod
from collections import deque
from dataclasses import dataclass, field

import torch
from torch import UntypedStorage

from lightning_memguard._compat.dispatch import unobserved
from lightning_memguard.probes import overflow
from lightning_memguard.probes.free_memory import free_host_bytes
from lightning_memguard.units import GIB, MIB, format_bytes

# As torch's CUDA allocator. Kernels choose their code, and so their rounding, by alignment.
_ALIGNMENT = 512
_SMALLEST_SEGMENT = 2 * MIB
# Passing a limit on host memory is a SIGKILL, and loaders and other ranks grow meanwhile.
_HOST_SHARE = 0.8


@dataclass(eq=False)
class Segment:
    """One mapping, with the start and end of each unused stretch in order."""

    memory: memoryview
    holes: list[tuple[int, int]] = field(default_factory=list)
    blocks: int = 0

    def add_hole(self, start: int, end: int) -> None:
        first = last = bisect.bisect(self.holes, (start, end))
        if first and self.holes[first - 1][1] == start:
            first -= 1
            start = self.holes[first][0]
        if last < len(self.holes) and self.holes[last][0] == end:
            end = self.holes[last][1]
            last += 1
        self.holes[first:last] = [(start, end)]


class Arena(ABC):
    """Overflow memory for one device. A block is free again when its storage dies."""

    # How often this process has forked. The child sees the parent's writes to a shared mapping.
    _forks = 0

    def __init__(self, device: torch.device, host_limit_bytes: int | None = None) -> None:
        self.device, self.host_limit_bytes = device, host_limit_bytes
        self._segments: list[Segment] = []
        # A finalizer can run in the middle of `allocate`, so it only appends here.
        self._freed: deque[tuple[Segment, int, int, int]] = deque()
        self._lock = threading.RLock()
        self._used_bytes = 0

    @abstractmethod
    def _map(self, nbytes: int) -> memoryview:
        """A new segment. Raises `OSError`, with the reason in words, if there is none to have."""

    @abstractmethod
    def _wrap(self, block: memoryview) -> UntypedStorage:
        """A storage on the device, which keeps ``block`` alive."""

    @property
    def used_bytes(self) -> int:
        """What live storages take."""
        return self._used_bytes - sum(end - start for _, start, end, _ in self._freed.copy())

    def allocate(self, nbytes: int) -> UntypedStorage:
        """A storage with arbitrary content. Raises `OSError` with the reason if there is none."""
        size = _round_up(nbytes, _ALIGNMENT)
        with self._lock, unobserved():
            self._reclaim()
            segment, index = self._best_hole(size) or (self._grow(size), 0)
            start, end = segment.holes[index]
            block = segment.memory[start : start + nbytes]
            storage = self._wrap(block)
            segment.holes[index : index + 1] = [(start + size, end)] if start + size < end else []
            segment.blocks += 1
            self._used_bytes += size
        overflow.blocks.setdefault(self.device, {})[storage.data_ptr()] = nbytes
        extent = segment, start, start + size, Arena._forks
        weakref.finalize(block, self._free, storage.data_ptr(), extent).atexit = False
        return storage

    def trim(self) -> None:
        """Give the segments that hold nothing back to the system."""
        with self._lock:
            self._reclaim()
            self._segments = [segment for segment in self._segments if segment.blocks]

    def _free(self, address: int, extent: tuple[Segment, int, int, int]) -> None:
        del overflow.blocks[self.device][address]
        self._freed.append(extent)

    def _reclaim(self) -> None:
        if (count := len(self._freed)) and self.device.type == "cuda":
            torch.cuda.synchronize(self.device)  # A kernel on any stream may still use the blocks.
        for _ in range(count):
            segment, start, end, forks = self._freed.popleft()
            segment.blocks -= 1
            self._used_bytes -= end - start
            # A DataLoader worker that was forked meanwhile may still read the block.
            if forks == Arena._forks:
                segment.add_hole(start, end)

    def _best_hole(self, size: int) -> tuple[Segment, int] | None:
        fitting = (
            (end - start, segment, index)
            for segment in self._segments
            for index, (start, end) in enumerate(segment.holes)
            if end - start >= size
        )
        best = min(fitting, key=lambda hole: hole[0], default=None)
        return best and best[1:]

    def _grow(self, size: int) -> Segment:
        # Each segment of a file takes a descriptor, so they get larger as they get more.
        generous = max(size, min(self._used_bytes // 8, GIB))
        self.trim()
        try:
            memory = self._map(_round_up(generous, _SMALLEST_SEGMENT))
        except OSError:
            memory = self._map(_round_up(size, mmap.PAGESIZE))
        self._segments.append(Segment(memory, [(0, len(memory))]))
        return self._segments[-1]

    def _require_host_memory(self, nbytes: int, refusal: str) -> None:
        free = free_host_bytes(self.host_limit_bytes, share=_HOST_SHARE, with_ulimits=False)
        if nbytes > free:
            raise OSError(errno.ENOMEM, f"{refusal}: the host can spare only {format_bytes(free)}")


def _round_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit


def _count_fork() -> None:
    Arena._forks += 1


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_count_fork)
