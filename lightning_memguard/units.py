"""Sizes in bytes, to and from text."""

import re

KIB, MIB, GIB = 2**10, 2**20, 2**30

_PREFIXES = "KMGTPE"
_SIZE = re.compile(rf"(\d+(?:\.\d+)?) *(?:([{_PREFIXES}])(i?)B|B?)", re.IGNORECASE)


def format_bytes(size: float) -> str:
    """Write a size in binary units, such as ``1.5 GiB``."""
    unit = "bytes"
    for prefix in _PREFIXES:
        if abs(size) < KIB:
            break
        size, unit = size / KIB, f"{prefix}iB"
    return f"{size:.0f} {unit}" if abs(size) >= 100 else f"{size:.3g} {unit}"


def format_mib(mib: float) -> str:
    return format_bytes(mib * MIB)


def parse_bytes(text: str) -> int:
    """Read a size such as ``16GiB`` (binary), ``16GB`` (decimal) or ``1024``."""
    match = _SIZE.fullmatch(text.strip())
    if match is None:
        raise ValueError(f"{text!r} is not a size: write bytes, or '512MiB', '16GiB' or '16GB'")
    number, prefix, binary = match.groups()
    power = _PREFIXES.index(prefix.upper()) + 1 if prefix else 0
    return int(float(number) * (KIB if binary else 1000) ** power)
