"""Makes sure that a distributed job ends once one of its ranks has given up.

Under NCCL the other ranks wait in a collective, and hold their GPUs until it times out, 30 minutes
later. A launcher ends them when it sees a rank die, but two things hide that: Lightning does not
watch rank 0, which is its launcher, and destroying the process group at exit can wait for the rest.
"""

import atexit
import faulthandler
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress

import torch.distributed as dist
from lightning.pytorch import Trainer

from lightning_memguard._compat.exchange import launched_ranks

# Ranks that have failed too get this long to save their checkpoints and print their errors.
GRACE_S = 20.0
_STDERR = 2


def end_other_ranks_at_exit(trainer: Trainer) -> None:
    """Not at once, since a script may catch the error on every rank and go on."""
    if trainer.world_size > 1:
        atexit.register(_end, launched_ranks(trainer))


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
    if dist.is_available() and dist.is_initialized():
        _destroy_process_group_or_exit()


def _destroy_process_group_or_exit() -> None:
    """Ahead of Lightning's exit handler. Only this has a deadline, so loggers keep their time."""
    with suppress(OSError, ValueError):
        sys.stdout.flush()
    # Its timer needs neither the GIL nor a new Python thread, which cannot start at exit.
    faulthandler.dump_traceback_later(GRACE_S, exit=True, file=_STDERR)
    try:
        dist.destroy_process_group()
    finally:
        faulthandler.cancel_dump_traceback_later()
