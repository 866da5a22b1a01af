"""Lets ranks leave word for each other in the process group's key-value store.

That takes no collective, so it works from one rank alone and while the others hang.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch.distributed as dist

from lightning_memguard._compat.worker_errors import is_worker_death


@contextlib.contextmanager
def _unless_gone() -> Iterator[None]:
    """The store ends with rank 0, which may be first to finish."""
    try:
        yield
    except RuntimeError as error:
        if is_worker_death(error):
            raise


def _store() -> Any:
    if not dist.is_available() or not dist.is_initialized():
        return None
    return dist.distributed_c10d._get_default_store()


def post(topic: str, rank: int, text: str) -> None:
    """Replace this rank's word on a topic."""
    with _unless_gone():
        if store := _store():
            store.set(f"memguard/{topic}/{rank}", text)


def read_posts(topic: str, world_size: int) -> list[str]:
    """Every rank's word on a topic, by rank, or nothing unless all have posted."""
    keys = [f"memguard/{topic}/{rank}" for rank in range(world_size)]
    with _unless_gone():
        if (store := _store()) and store.check(keys):
            return [value.decode() for value in store.multi_get(keys)]
    return []


def claim(task: str) -> bool:
    """Whether this rank is the first to ask for a task. In doubt it is."""
    with _unless_gone():
        if store := _store():
            return bool(store.add(f"memguard/{task}", 1) == 1)
    return True


def release(task: str) -> None:
    """Let a task be claimed again."""
    with _unless_gone():
        if store := _store():
            store.delete_key(f"memguard/{task}")
