"""Decides whether a timeline fits a limit. On CUDA the limit must hold the allocator's segments."""

import math
from bisect import bisect_left, insort
from collections.abc import Callable
from typing import NamedTuple

from lightning_memguard.memory.timeline import ByteCounts, Timeline
from lightning_memguard.units import MIB

_MOST_ROWS = 2**30
# A long run fragments more than two steps do, and Python needs some memory too.
_USABLE_SHARE = 0.95


class Capacity(NamedTuple):
    """A limit, and whether torch's caching allocator cuts it into fixed segments."""

    limit_bytes: int
    has_segments: bool = False

    def holds(self, timeline: Timeline, sizes: ByteCounts, share: float = 1.0) -> bool:
        """Whether every allocation succeeds within a share of the limit."""
        limit_bytes = share * self.limit_bytes
        if timeline.live_bytes(sizes).max() > limit_bytes:
            return False
        return not self.has_segments or _replay(timeline, sizes, _CachingAllocator(limit_bytes))

    def most_rows(self, timeline: Timeline, sizes_at: Callable[[int], ByteCounts]) -> int:
        """The largest number of rows that fits with some memory to spare."""

        def fails(rows: int) -> bool:
            # Fragmentation is erratic: what fits a smaller limit need not fit a larger one.
            sizes = sizes_at(rows)
            return not all(self.holds(timeline, sizes, share) for share in (_USABLE_SHARE, 1))

        return bisect_left(range(1, _MOST_ROWS), True, key=fails)


class _CachingAllocator:
    """The rules of torch's CUDA allocator under its default settings, on one stream."""

    def __init__(self, limit_bytes: float) -> None:
        self._limit_bytes = limit_bytes
        self._segments: dict[int, int] = {}  # ByteCounts by address.
        self._blocks: dict[int, tuple[bool, int]] = {}  # Those in use: is it small, and its size.
        # The free blocks as (is it small, size, address), in order and by their two ends.
        self._free: list[tuple[bool, int, int]] = []
        self._starts: dict[int, tuple[bool, int, int]] = {}
        self._ends: dict[int, tuple[bool, int, int]] = {}
        self._next_address = 0

    def allocate(self, size: int) -> int | None:
        """The address of a new block, or ``None`` if that would be an out-of-memory error."""
        size = _round_up(size, 512)
        is_small = size <= MIB
        best = bisect_left(self._free, (is_small, size, 0))
        if best < len(self._free) and self._free[best][0] == is_small:
            length, address = self._take(self._free[best])
        else:
            length = 20 * MIB if MIB < size < 10 * MIB else _round_up(size, 2 * MIB)
            if not self._can_reserve(length):
                return None
            address, self._next_address = self._next_address, self._next_address + length + 1
            self._segments[address] = length
        if length - size > (0 if is_small else MIB):
            self._put((is_small, length - size, address + size))
            length = size
        self._blocks[address] = is_small, length
        return address

    def free(self, address: int) -> None:
        is_small, length = self._blocks.pop(address)
        if after := self._starts.get(address + length):
            length += self._take(after)[0]
        if before := self._ends.get(address):
            length, address = length + before[1], self._take(before)[1]
        self._put((is_small, length, address))

    def _can_reserve(self, length: int) -> bool:
        if sum(self._segments.values()) + length > self._limit_bytes:
            for unused in [each for each in self._free if self._segments.get(each[2]) == each[1]]:
                del self._segments[self._take(unused)[1]]
        return sum(self._segments.values()) + length <= self._limit_bytes

    def _put(self, block: tuple[bool, int, int]) -> None:
        insort(self._free, block)
        self._starts[block[2]] = self._ends[block[2] + block[1]] = block

    def _take(self, block: tuple[bool, int, int]) -> tuple[int, int]:
        _, length, address = self._free.pop(bisect_left(self._free, block))
        del self._starts[address], self._ends[address + length]
        return length, address


def _replay(timeline: Timeline, sizes: ByteCounts, allocator: _CachingAllocator) -> bool:
    used = [(i, each) for i, each in enumerate(timeline.lifetimes) if each.start < each.end]
    # Before each operator the frees come first.
    events = [(each.start, True, i) for i, each in used] + [
        (each.end, False, i) for i, each in used
    ]
    addresses: dict[int, int] = {}
    for _, is_new, index in sorted(event for event in events if sizes[event[2]]):
        if not is_new:
            allocator.free(addresses.pop(index))
        elif (address := allocator.allocate(int(sizes[index]))) is None:
            return False
        else:
            addresses[index] = address
    return True


def _round_up(size: int, unit: int) -> int:
    return math.ceil(size / unit) * unit
