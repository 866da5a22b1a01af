"""Ends the ranks that Lightning has launched, once rank 0 has given up.

Lightning ends every rank when a child process dies, but not when rank 0, their parent, does. Under
NCCL the children would then hold their GPUs until their collective times out, 30 minutes later.
"""

import atexit
import subprocess
import time
from collections.abc import Sequence
from contextlib import suppress

from lightning.pytorch import Trainer

from lightning_memguard._compat.spawn import launched_ranks

# Ranks that have failed too get this long to save their checkpoints and print their errors.
GRACE_S = 20.0


def end_other_ranks_at_exit(trainer: Trainer) -> None:
    """Not at once, since a script may catch the error on every rank and go on."""
    if ranks := launched_ranks(trainer):
        atexit.register(_end, ranks)


def spare_other_ranks() -> None:
    """Call it when another run begins: the ranks have got over the error."""
    atexit.unregister(_end)


def _end(ranks: Sequence["subprocess.Popen[bytes]"]) -> None:
    deadline = time.monotonic() + GRACE_S
    for rank in ranks:
        with suppress(subprocess.TimeoutExpired):
            rank.wait(max(0.0, deadline - time.monotonic()))
    for rank in ranks:
        rank.kill()  # A process that waits in a collective does not act on SIGTERM.
