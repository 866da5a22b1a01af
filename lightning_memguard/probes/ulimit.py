"""Reads the limits that ``ulimit`` puts on each process's memory."""

import math
import sys
from dataclasses import dataclass

from lightning_memguard.probes.heap import free_heap_bytes
from lightning_memguard.probes.process import statm_bytes

if sys.platform == "win32":
    _RESOURCES: dict[str, int] = {}
else:
    import resource

    _RESOURCES = {"-v": resource.RLIMIT_AS, "-d": resource.RLIMIT_DATA}

# The field of /proc/self/statm that counts against each limit.
_STATM_FIELDS = {"-v": 0, "-d": 5}


@dataclass(frozen=True)
class Ulimit:
    """``RLIMIT_AS`` (``-v``) or ``RLIMIT_DATA`` (``-d``). At either, an allocation raises.

    ``used_bytes`` are the mappings that count against it, resident or not, less the freed blocks
    that ``malloc`` can hand out again.
    """

    option: str
    used_bytes: int
    limit_bytes: int


def memory_ulimits() -> dict[str, int]:
    """The bytes of each soft limit that is set, by its option: ``-v`` or ``-d``."""
    return {
        option: soft
        for option, name in _RESOURCES.items()
        if (soft := resource.getrlimit(name)[0]) != resource.RLIM_INFINITY
    }


def enforced_ulimits() -> list[Ulimit]:
    """The limits that are set on this process, with their use."""
    return [
        Ulimit(option, max(mapped - (free_heap_bytes() or 0), 0), limit)
        for option, mapped, limit in _mapped_and_limits()
    ]


def free_under_ulimits() -> float:
    """The size of the largest new mapping that the limits allow, or infinity."""
    free = (limit - mapped for _, mapped, limit in _mapped_and_limits())
    return max(0, min(free, default=math.inf))


def _mapped_and_limits() -> list[tuple[str, int, int]]:
    limits = memory_ulimits() if sys.platform == "linux" else {}  # Only Linux enforces them.
    mapped = statm_bytes() if limits else []
    return [(option, mapped[_STATM_FIELDS[option]], limit) for option, limit in limits.items()]
