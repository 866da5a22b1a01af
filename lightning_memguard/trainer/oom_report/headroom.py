"""Lets the OOM report be built in a process that has reached its memory ulimits."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from lightning_memguard.units import MIB

_HEADROOM_BYTES = 64 * MIB


@contextmanager
def ulimit_headroom() -> Iterator[None]:
    """Raise the soft limits on data and address space a little, as far as the hard ones allow."""
    with ExitStack() as undo:
        if sys.platform == "linux":
            import resource

            for name in (resource.RLIMIT_DATA, resource.RLIMIT_AS):
                soft, hard = resource.getrlimit(name)
                if soft != resource.RLIM_INFINITY:
                    raised = soft + _HEADROOM_BYTES
                    raised = raised if hard == resource.RLIM_INFINITY else min(raised, hard)
                    resource.setrlimit(name, (raised, hard))
                    undo.callback(resource.setrlimit, name, (soft, hard))
        yield
