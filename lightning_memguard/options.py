"""Checks of constructor options. Each error names the valid values."""

import math

from lightning_memguard.units import KIB, MIB, parse_bytes


def check_choice(name: str, value: object, *choices: object) -> None:
    """Require one of ``choices``. ``1`` does not pass for ``True``."""
    if not any(type(value) is type(choice) and value == choice for choice in choices):
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}; got {value!r}")


def check_count(name: str, value: object, *, least: int = 1) -> None:
    """Require an integer of at least ``least``."""
    if isinstance(value, bool) or not isinstance(value, int) or value < least:
        raise ValueError(f"{name} must be an integer of at least {least}; got {value!r}")


def check_positive(name: str, value: object) -> None:
    """Require a number above 0."""
    if isinstance(value, bool) or not isinstance(value, int | float) or not value > 0:
        raise ValueError(f"{name} must be a number above 0; got {value!r}")


def parse_limit(name: str, value: object) -> int:
    """A memory limit in bytes, from a number or from text such as ``"16GiB"``."""
    size = parse_bytes(value) if isinstance(value, str) else value
    if isinstance(size, bool) or not isinstance(size, int | float) or not 0 < size < math.inf:
        raise ValueError(f"{name} must be None, bytes or a size such as '16GiB'; got {value!r}")
    if size < MIB:
        meant = f"{size:g}{'GiB' if size < KIB else 'MiB'}"
        raise ValueError(
            f"{name}={value!r} is {size:,g} bytes, and a limit must be at least 1 MiB. "
            f"Give its unit, as in {name}={meant!r}."
        )
    return int(size)
