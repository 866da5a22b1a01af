"""Tells the other ranks a value through the process group's key-value store."""

import time

import torch.distributed as dist
from lightning.pytorch import Trainer

from lightning_memguard._compat.store import PATIENCE_SECONDS


def from_rank_zero(trainer: Trainer, topic: str, text: str) -> str:
    """Rank 0's text, or ``""`` if it does not come.

    A broadcast would hang the job of someone who adds a logging callback on rank 0 alone.
    """
    if trainer.world_size == 1 or not dist.is_available() or not dist.is_initialized():
        return trainer.strategy.broadcast(text)
    store = dist.distributed_c10d._get_default_store()
    # A process group outlives a fit, so each rank counts its visits.
    visit = store.add(f"memguard/{topic}/visits/{trainer.global_rank}", 1)
    key = f"memguard/{topic}/{visit}"
    if trainer.is_global_zero:
        store.set(key, text)
        return text
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not (arrived := store.check([key])) and time.monotonic() < deadline:
        time.sleep(0.01)
    return store.get(key).decode() if arrived else ""
