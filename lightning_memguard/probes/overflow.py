"""Counts the tensors that live in overflow memory: a mapped file, or host memory for a GPU.

No allocator of torch knows this memory, so ``memory_allocated`` and its like leave it out.
"""

import torch

from lightning_memguard._compat.storages import address_of

# The size of each block in use, by device and address. `offloading.arena` keeps it.
blocks: dict[torch.device, dict[int, int]] = {}


def overflow_bytes(device: torch.device | None = None) -> int:
    """The bytes that live tensors of one device, or of all, have in overflow memory."""
    return sum(
        sum(sizes.copy().values())
        for owner, sizes in blocks.copy().items()
        if device in (None, owner, torch.device(owner.type))
    )


def is_in_overflow(storage: torch.UntypedStorage) -> bool:
    """Whether a storage is in overflow memory now."""
    sizes = blocks.get(storage.device)
    return sizes is not None and address_of(storage) in sizes
