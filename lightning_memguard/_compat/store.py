"""Lets ranks leave word for each other in the process group's key-value store.

A collective would hang if one rank never came, and would need device memory under NCCL. The store
works from one rank alone, and while the others hang.
"""

import contextlib
import pickle
import time
from collections.abc import Iterator
from typing import Any, TypeVar

import torch.distributed as dist
from lightning.pytorch import Trainer

from lightning_memguard._compat.workers import is_worker_death

T = TypeVar("T")

PATIENCE_SECONDS = 30.0


def from_rank_zero(trainer: Trainer, topic: str, text: str) -> str:
    """Rank 0's text, or ``""`` if it does not come."""
    if trainer.world_size == 1 or (store := _store()) is None:
        return trainer.strategy.broadcast(text)
    key = _visit(store, topic, trainer.global_rank)
    if trainer.is_global_zero:
        store.set(key, text)
        return text
    arrived = _arrives(store, key, time.monotonic() + PATIENCE_SECONDS)
    return store.get(key).decode() if arrived else ""


def gather_on_rank_zero(topic: str, value: T, rank: int, world_size: int) -> dict[int, T]:
    """Give rank 0 every rank's value that arrives in time. The others get their own, at once."""
    values = {rank: value}
    if world_size == 1 or (store := _store()) is None:
        return values
    prefix = _visit(store, topic, rank)
    if rank != 0:
        store.set(f"{prefix}/{rank}", pickle.dumps(value))
        return values
    deadline = time.monotonic() + PATIENCE_SECONDS
    for other in range(1, world_size):
        if _arrives(store, key := f"{prefix}/{other}", deadline):
            values[other] = pickle.loads(store.get(key))
            store.set(key, "")
    return values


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


def _store() -> Any:
    if not dist.is_available() or not dist.is_initialized():
        return None
    return dist.distributed_c10d._get_default_store()


def _visit(store: Any, topic: str, rank: int) -> str:
    """The key of this exchange. A process group outlives a fit, so each rank counts its visits."""
    visit = store.add(f"memguard/{topic}/visits/{rank}", 1)
    return f"memguard/{topic}/{visit}"


def _arrives(store: Any, key: str, deadline: float) -> bool:
    while not (arrived := store.check([key])) and time.monotonic() < deadline:
        time.sleep(0.01)
    return bool(arrived)


@contextlib.contextmanager
def _unless_gone() -> Iterator[None]:
    """The store ends with rank 0, which may be first to finish."""
    try:
        yield
    except RuntimeError as error:
        if is_worker_death(error):
            raise
