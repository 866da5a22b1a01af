"""Decides whether a timeline fits a limit. On CUDA the limit must hold the allocator's segments."""

import itertools
import math
from bisect import bisect_left, insort
from typing import NamedTuple

from lightning_memguard.memory.timeline import ByteCounts, Timeline
from lightning_memguard.units import MIB


def fits_in(limit_bytes: float, timeline: Timeline, sizes: ByteCounts, has_segments: bool) -> bool:
    """Whether every allocation succeeds, if the timeline's lifetimes have these sizes."""
    fits = bool(timeline.live_bytes(sizes).max() <= limit_bytes)
    if not fits or not has_segments:
        return fits
    allocator, events = _CachingAllocator(limit_bytes), []
    for index, each in enumerate(timeline.lifetimes):
        if each.start < each.end and sizes[index]:
            events += [(each.start, True, index), (each.end, False, index)]
    blocks: dict[int, _Block] = {}
    for _, is_new, index in sorted(events):  # Before each operator the frees come first.
        if not is_new:
            allocator.free(blocks.pop(index))
        elif block := allocator.allocate(sizes[index]):
            blocks[index] = block
        else:
            return False
    return True


class _Block(NamedTuple):
    is_small: bool
    size: int
    address: int


class _CachingAllocator:
    """The rules of torch's CUDA allocator under its default settings, on one stream."""

    def __init__(self, limit_bytes: float) -> None:
        self._limit_bytes, self._addresses = limit_bytes, itertools.count(step=2**60)
        self._segments: set[_Block] = set()
        self._free: list[_Block] = []  # In order.
        self._edges: dict[int, _Block] = {}  # The free blocks by their starts and their ends.

    def allocate(self, wanted: float) -> _Block | None:
        """A new block, or ``None`` if that would be an out-of-memory error."""
        size = 512 * math.ceil(wanted / 512)
        is_small = size <= MIB
        best = bisect_left(self._free, _Block(is_small, size, 0))
        if best < len(self._free) and self._free[best].is_small == is_small:
            block = self._take(self._free[best])
        else:
            length = 20 * MIB if MIB < size < 10 * MIB else 2 * MIB * math.ceil(size / (2 * MIB))
            self._segments.add(block := _Block(is_small, length, next(self._addresses)))
            if self._is_over_limit():
                self._segments -= set(map(self._take, self._segments.intersection(self._free)))
            if self._is_over_limit():
                return None
        if block.size - size <= (0 if is_small else MIB):
            return block
        self.free(_Block(is_small, block.size - size, block.address + size))
        return block._replace(size=size)

    def free(self, block: _Block) -> None:
        is_small, size, address = block
        for edge in self._edges.keys() & {address, address + size}:
            neighbour = self._take(self._edges[edge])
            size, address = size + neighbour.size, min(address, neighbour.address)
        insort(self._free, block := _Block(is_small, size, address))
        self._edges[address] = self._edges[address + size] = block

    def _take(self, block: _Block) -> _Block:
        del self._edges[block.address], self._edges[block.address + block.size]
        return self._free.pop(bisect_left(self._free, block))

    def _is_over_limit(self) -> bool:
        return sum(segment.size for segment in self._segments) > self._limit_bytes
