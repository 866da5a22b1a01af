"""Lets ranks leave word for each other in the process group's key-value store.

That takes no collective, so it works from one rank alone and while the others hang.
"""

import contextlib

import torch.distributed as dist


def _store() -> "dist.Store | None":
    if not dist.is_available() or not dist.is_initialized():
        return None
    return dist.distributed_c10d._get_default_store()


def post(topic: str, rank: int, text: str) -> None:
    """Replace this rank's word on a topic. The store may be gone, as it ends with rank 0."""
    with contextlib.suppress(RuntimeError):
        if store := _store():
            store.set(f"memguard/{topic}/{rank}", text)


def read_posts(topic: str, world_size: int) -> list[str]:
    """Every rank's word on a topic, by rank, or nothing unless all have posted."""
    keys = [f"memguard/{topic}/{rank}" for rank in range(world_size)]
    with contextlib.suppress(RuntimeError):
        if (store := _store()) and store.check(keys):
            return [value.decode() for value in store.multi_get(keys)]
    return []


def claim(task: str) -> bool:
    """Whether this rank is the first to ask for a task. In doubt it is."""
    with contextlib.suppress(RuntimeError):
        if store := _store():
            return store.add(f"memguard/{task}", 1) == 1
    return True


def release(task: str) -> None:
    """Let a task be claimed again."""
    with contextlib.suppress(RuntimeError):
        if store := _store():
            store.delete_key(f"memguard/{task}")
