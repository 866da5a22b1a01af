"""Reads the limits that ``ulimit`` puts on each process's memory."""

import sys
from dataclasses import dataclass

from lightning_memguard.probes.heap import free_heap_bytes
from lightning_memguard.probes.process import status_bytes

_COUNTED = {"-v": "VmSize", "-d": "VmData"}


@dataclass(frozen=True)
class Ulimit:
    """``RLIMIT_AS`` (``-v``) or ``RLIMIT_DATA`` (``-d``). At either, an allocation raises.

    Attributes:
        option: As ``ulimit`` names it.
        used_bytes: The mappings that count against it, resident or not, less the freed blocks
            that ``malloc`` can hand out again.
        limit_bytes: The soft limit.
    """

    option: str
    used_bytes: int
    limit_bytes: int


def enforced_ulimits() -> list[Ulimit]:
    """The limits that are set on this process, with their use. Only Linux enforces them."""
    limits = memory_ulimits() if sys.platform == "linux" else {}
    return [
        Ulimit(option, max(mapped - (free_heap_bytes() or 0), 0), limit)
        for option, limit in limits.items()
        if (mapped := status_bytes(_COUNTED[option])) is not None
    ]


def memory_ulimits() -> dict[str, int]:
    """The bytes of each limit that is set, by its option: ``-v`` or ``-d``."""
    if sys.platform == "win32":
        return {}
    import resource

    names = {"-v": resource.RLIMIT_AS, "-d": resource.RLIMIT_DATA}
    limits = {option: resource.getrlimit(name)[0] for option, name in names.items()}
    return {option: soft for option, soft in limits.items() if soft != resource.RLIM_INFINITY}
