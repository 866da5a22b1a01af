"""Reads the sizes out of a squeezed message. Each is read by itself, since any may be cut off."""

import re
from typing import NamedTuple

from lightning_memguard.units import KIB

# Torch means binary units also where it writes GB, as it does on MPS. NumPy writes "728. MiB".
_SIZE = r"(\d{1,24}(?:\.\d{0,4})?)(bytes|[kmgtpezy]i?b)"
# A size is pinned by the text before it, so that a stray digit cannot join it unnoticed.
_FIELDS = {
    "requested": [
        r"(?:negative number:|allocate buffer:|alloc of size) (\d{1,24})()",
        "to allocate (?:more than)? SIZE",
        "requested:? SIZE",
        "(?:buffer size:|to mmap|allocation of|cuda (?:host|[cm])alloc (?:async)?) SIZE",
        "(?:allocating|to reallocate) SIZE",
        r"to allocate (\d{1,9}\.\d\d)([kmgt])(?=\(|from)",  # TensorFlow's "7.36G"
    ],
    "total": ["total capaci?ty of SIZE", "; SIZE total capacity", "device limit:? SIZE"],
    "free": ["of which SIZE is free", "; SIZE free", r"free \(according to cuda\):? SIZE"],
    "allocated": ["memory SIZE is alloc", "; SIZE already", "(?:currently|mps) allocated:? SIZE"],
    "reserved": ["; SIZE reserved in total"],
    "cached": ["and SIZE is reserved by pytorch but", "; SIZE cached"],
    "allowed": [r"(?:;|use\.|free\.) SIZE allowed", "max allowed: SIZE", r"fraction\): SIZE"],
    "own": ["this process has SIZE"],
    "untracked": ["other allocations: SIZE"],
}
_PATTERNS = {
    field: [re.compile(each.replace(" ", "").replace("SIZE", _SIZE)) for each in patterns]
    for field, patterns in _FIELDS.items()
}


class Sizes(NamedTuple):
    """What a message says about memory, in bytes. The first five are those of ``Diagnosis``."""

    requested: int | None = None
    total: int | None = None
    allocated: int | None = None
    reserved: int | None = None
    free: int | None = None
    allowed: int | None = None  # The cap on this process.
    own: int | None = None  # All that this process holds on the device, in torch or not.
    untracked: int = 0  # What MPS holds for this process outside its tensors.
    neighbours: tuple[tuple[int, int], ...] = ()  # Each one's bytes and pid, the largest first.
    is_old: bool = False  # From before torch 2.1 and its expandable segments.
    is_async: bool = False  # That allocator does not report its cache.
    is_expandable: bool = False  # Torch then drops its hint about expandable segments.


def read_size(message: str, field: str, at_most: int | None = None) -> int | None:
    """None over ``at_most``: for a figure that the driver lacks, as on WSL, torch prints 2**64."""
    for pattern in _PATTERNS[field]:
        if match := pattern.search(message):
            size = _to_bytes(*match.groups())
            return None if at_most is not None and size > at_most else size
    return None


def read_sizes(message: str) -> Sizes:
    """Read a message of a device allocator, from its opening on."""
    total = read_size(message, "total")
    allocated, reserved = read_size(message, "allocated"), read_size(message, "reserved")
    if allocated is not None and (cached := read_size(message, "cached")) is not None:
        reserved = allocated + cached
    found = re.findall(rf"process(\d{{1,10}})has{_SIZE}", message)
    listed = [(_to_bytes(number, unit), int(pid)) for pid, number, unit in found]
    listed = sorted((each for each in listed if each[0] <= (total or KIB**5)), reverse=True)
    if (own := read_size(message, "own", at_most=total)) is None and reserved is not None:
        # In a container torch lists this process among the others, by a host pid.
        own = min((size for size, _ in listed if size >= reserved), default=None)
        listed = [each for each in listed if each[0] != own]
    return Sizes(
        requested=read_size(message, "requested"),
        total=total,
        allocated=allocated,
        reserved=reserved,
        free=read_size(message, "free", at_most=total),
        allowed=read_size(message, "allowed", at_most=total or KIB**5),
        own=own,
        untracked=read_size(message, "untracked") or 0,
        neighbours=tuple(listed),
        is_old="totalcapacity;" in message,
        is_async="currentlyallocated" in message,
        is_expandable=re.search(r"butunallocated\.(?!if)", message) is not None,
    )


def _to_bytes(number: str, unit: str) -> int:
    if unit in ("bytes", ""):
        return int(number.partition(".")[0])
    return round(float(number) * (1 << 10 * "bkmgtpezy".index(unit[0])))
