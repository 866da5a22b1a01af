"""Estimates the memory of the batches that DataLoader workers prepare in advance."""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from lightning_memguard._compat.workers import batches_in_flight
from lightning_memguard.containers import children

# A batch can hold a million Python numbers.
_MOST_LEAVES = 10_000
_DEEPEST = 8


@dataclass(frozen=True)
class Prefetch:
    """The queue of one loader. Its batches wait in shared memory, or in pinned memory."""

    batch_bytes: int
    batches: int
    num_workers: int
    prefetch_factor: int | None

    @property
    def total_bytes(self) -> int:
        return self.batch_bytes * self.batches


def loaders_with_workers(loaders: object) -> list[DataLoader[Any]]:
    """Those DataLoaders in a nest of lists and dicts that have workers, each once."""
    found = (leaf for leaf in _leaves(loaders) if isinstance(leaf, DataLoader))
    return list({id(loader): loader for loader in found if loader.num_workers}.values())


def nth_loader(loaders: object, index: int) -> object:
    """The loader that Lightning means by ``dataloader_idx``."""
    return next(itertools.islice(_leaves(loaders), index, None), None)


def prefetches(loaders: object, batch: Any) -> Iterator[Prefetch]:
    """The queues behind a batch. Several training loaders give a batch nested as they are."""
    if isinstance(loaders, DataLoader):
        if loaders.num_workers:
            # One more is in use while the queue is full.
            batches = batches_in_flight(loaders) + 1
            if not isinstance(loaders.dataset, IterableDataset):
                batches = min(batches, _length(loaders) or batches)
            size = _tensor_bytes(batch)
            yield Prefetch(size, batches, loaders.num_workers, loaders.prefetch_factor)
    elif isinstance(loaders, Mapping) and isinstance(batch, Mapping):
        for key, loader in loaders.items():
            yield from prefetches(loader, batch.get(key))
    elif isinstance(loaders, list | tuple) and isinstance(batch, list | tuple):
        for loader, part in zip(loaders, batch, strict=False):
            yield from prefetches(loader, part)


def _length(loader: DataLoader[Any]) -> int | None:
    # Not len(loader): a custom batch sampler may shuffle to find its length.
    if loader.batch_size is None and loader.batch_sampler is not None:
        return None
    try:
        return -(-len(loader.dataset) // (loader.batch_size or 1))  # type: ignore[arg-type]
    except TypeError:
        return None


def _tensor_bytes(batch: object) -> int:
    """Only tensors travel through shared memory. Everything else is pickled."""
    leaves = itertools.islice(_leaves(batch), _MOST_LEAVES)
    return sum(
        leaf.numel() * leaf.element_size()
        for leaf in leaves
        if isinstance(leaf, torch.Tensor) and leaf.layout == torch.strided
    )


def _leaves(nest: object, depth: int = 0) -> Iterator[object]:
    """Bounded in depth, since a batch's objects may refer to each other."""
    items = children(nest) if depth < _DEEPEST else None
    if items is None:
        yield nest
    else:
        for part in items.values():
            yield from _leaves(part, depth + 1)
