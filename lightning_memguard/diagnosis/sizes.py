"""Reads the sizes out of a squeezed message. Each is read by itself, since any may be cut off."""

import re
from dataclasses import dataclass
from functools import partial

from lightning_memguard.units import KIB

# Torch means binary units also where it writes GB, as it does on MPS. NumPy writes "728. MiB".
_SIZE = r"(\d{1,24}(?:\.\d{0,4})?)(bytes|[kmgtpezy]i?b)"
_Field = tuple[re.Pattern[str], ...]


def _field(*patterns: str) -> _Field:
    return tuple(re.compile(p.replace(" ", "").replace("SIZE", _SIZE)) for p in patterns)


# A size is pinned by the text before it, so that a stray digit cannot join it unnoticed.
_REQUESTED = _field(
    "to allocate (?:more than)? SIZE",
    "requested:? SIZE",
    "(?:buffer size:|to mmap|allocation of|cuda (?:host|[cm])alloc (?:async)?) SIZE",
    "(?:allocating|to reallocate) SIZE",
    r"to allocate (\d{1,9}\.\d\d)([kmgt])(?=\(|from)",  # TensorFlow's "7.36G"
)
_TOTAL = _field("total capaci?ty of SIZE", "; SIZE total capacity", "device limit:? SIZE")
_FREE = _field("of which SIZE is free", "; SIZE free", r"free \(according to cuda\):? SIZE")
_ALLOCATED = _field(
    "memory SIZE is allocated by", "; SIZE already alloc", "(?:currently|mps) allocated:? SIZE"
)
_RESERVED = _field("; SIZE reserved in total")
_CACHED = _field("and SIZE is reserved by pytorch but", "; SIZE cached")
_ALLOWED = _field(
    "(?:;|use\\.|free\\.) SIZE allowed", "max allowed: SIZE", r"memory fraction\): SIZE"
)
_OWN = _field("this process has SIZE")
_UNTRACKED = _field("other allocations: SIZE")
_WITHOUT_UNIT = re.compile(r"(?:negativenumber:|allocatebuffer:|allocofsize)(\d{1,24})")
(_PROCESS,) = _field(r"process (\d{1,10}) has SIZE")


@dataclass(frozen=True)
class Sizes:
    """What a message says about memory, in bytes. The first five are those of ``Diagnosis``.

    Attributes:
        allowed: The cap on this process.
        own: All that this process holds on the device, in torch or not.
        untracked: What MPS holds for this process outside its tensors.
        processes: The pid and share of each process that the message lists.
        old_layout: Whether the message is from before torch 2.1 and its expandable segments.
        pooled: Whether it is from the async allocator, which does not report its cache.
        is_expandable: Whether it ends without the hint that torch drops under expandable segments.
    """

    requested: int | None = None
    total: int | None = None
    free: int | None = None
    allocated: int | None = None
    reserved: int | None = None
    allowed: int | None = None
    own: int | None = None
    untracked: int | None = None
    processes: tuple[tuple[int, int], ...] = ()
    old_layout: bool = False
    pooled: bool = False
    is_expandable: bool = False


def _to_bytes(number: str, unit: str) -> int:
    if unit == "bytes":
        return int(number.partition(".")[0])
    return round(float(number) * (1 << 10 * "bkmgtpezy".index(unit[0])))


def _read(message: str, patterns: _Field, at_most: int | None = None) -> int | None:
    for pattern in patterns:
        if match := pattern.search(message):
            size = _to_bytes(*match.groups())
            return None if at_most is not None and size > at_most else size
    return None


def read_request(message: str) -> int | None:
    """The size of the allocation that failed."""
    if bare := _WITHOUT_UNIT.search(message):
        return int(bare[1])
    # CuPy groups digits. Old torch rounds down to whole GB, so its zero says nothing.
    return _read(message.replace(",", ""), _REQUESTED) or None


def read_sizes(message: str) -> Sizes:
    """Read a squeezed message of a device allocator, from its opening on."""
    read = partial(_read, message)
    total = read(_TOTAL)
    allocated, reserved, cached = read(_ALLOCATED), read(_RESERVED), read(_CACHED)
    if reserved is None and allocated is not None and cached is not None:
        reserved = allocated + cached
    listed = [
        (int(pid), _to_bytes(number, unit)) for pid, number, unit in _PROCESS.findall(message)
    ]
    # Where the driver does not know a figure, as under WSL, torch prints 2**64 bytes.
    return Sizes(
        requested=read(_REQUESTED),
        total=total,
        free=read(_FREE, at_most=total),
        allocated=allocated,
        reserved=reserved,
        allowed=read(_ALLOWED, at_most=total or KIB**5),
        own=read(_OWN, at_most=total),
        untracked=read(_UNTRACKED),
        processes=tuple(process for process in listed if total is None or process[1] <= total),
        old_layout="totalcapacity;" in message,
        pooled="currentlyallocated" in message,
        is_expandable=re.search(r"butunallocated\.(?!if)", message) is not None,
    )
