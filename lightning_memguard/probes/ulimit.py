"""Reads the limits that ``ulimit`` puts on each process's memory."""

import sys


def memory_ulimits() -> dict[str, int]:
    """The bytes of each limit that is set, by its option: ``-v`` or ``-d``."""
    if sys.platform == "win32":
        return {}
    import resource

    names = {"-v": resource.RLIMIT_AS, "-d": resource.RLIMIT_DATA}
    limits = {option: resource.getrlimit(name)[0] for option, name in names.items()}
    return {option: soft for option, soft in limits.items() if soft != resource.RLIM_INFINITY}
