"""Sends values to rank 0 through the process group's key-value store.

A collective would hang if one rank never came, and would need device memory under NCCL.
"""

import pickle
import time
from typing import TypeVar

import torch.distributed as dist

T = TypeVar("T")

PATIENCE_SECONDS = 30.0


def gather_on_rank_zero(topic: str, value: T, rank: int, world_size: int) -> dict[int, T]:
    """Give rank 0 every rank's value that arrives in time. The others get their own, at once."""
    values = {rank: value}
    if world_size == 1 or not dist.is_available() or not dist.is_initialized():
        return values
    store = dist.distributed_c10d._get_default_store()
    # A process group outlives a fit, so each rank counts its visits.
    visit = store.add(f"memguard/{topic}/visits/{rank}", 1)
    prefix = f"memguard/{topic}/{visit}"
    if rank != 0:
        store.set(f"{prefix}/{rank}", pickle.dumps(value))  # type: ignore[arg-type]
        return values
    deadline = time.monotonic() + PATIENCE_SECONDS
    for other in range(1, world_size):
        key = f"{prefix}/{other}"
        while not (arrived := store.check([key])) and time.monotonic() < deadline:
            time.sleep(0.01)
        if arrived:
            values[other] = pickle.loads(store.get(key))
            store.set(key, "")
    return values
