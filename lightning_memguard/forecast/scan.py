"""Goes through a loader once, for the batches that will need the most memory."""

import copy
import math
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

from lightning.fabric.utilities.data import sized_len
from torch.utils.data import DataLoader
from tqdm.auto import tqdm  # type: ignore[import-untyped]

from lightning_memguard._compat.dry_run import forget_workers
from lightning_memguard.forecast.batches import Batch, count_rows, elements, fresh_copy
from lightning_memguard.forecast.snapshot import OneShotIteratorError

MOST_BATCHES = 10_000
MOST_SECONDS = 60.0


@dataclass(frozen=True)
class Scan:
    """What one pass over a loader showed.

    Attributes:
        loader: The loader.
        largest: The batch with the most elements.
        longest: The batch with the most elements in a row. Attention grows faster than its input.
        seen: How many batches were looked at.
        length: How many the run will draw in an epoch, if that is known.
        is_complete: Whether the scan came to their end before its bound.
    """

    loader: Any
    largest: Batch
    longest: Batch
    seen: int
    length: int | None
    is_complete: bool


def scan(loader: Iterable[Any], name: str, limit: float, *, progress_bar: bool) -> Scan:
    """Look at ``MOST_BATCHES`` batches at most, for ``MOST_SECONDS`` at most.

    Args:
        loader: One loader.
        name: ``training`` or ``validation``.
        limit: The Trainer's ``limit_train_batches`` or ``limit_val_batches``.
        progress_bar: Whether to show one.

    Raises:
        TypeError: If it is not iterable.
        ValueError: If it is empty, or can be gone through only once.
    """
    if isinstance(loader, Iterator):
        raise OneShotIteratorError(
            f"The {name} loader is a one-shot iterator ({type(loader).__name__}): the batches "
            "that preflight scanned would be missing in the fit. Pass a DataLoader, or another "
            "object whose __iter__ starts anew."
        )
    if not isinstance(loader, Iterable):
        raise TypeError(
            f"The {name} loader must be a DataLoader or another iterable; "
            f"got {type(loader).__name__}. A list is taken for a list of loaders, as in fit."
        )
    length = _length(loader, limit)
    bound = min(length or math.inf, MOST_BATCHES)
    deadline = time.monotonic() + MOST_SECONDS
    best: dict[str, tuple[tuple[float, float], Batch]] = {}
    seen = 0
    with tqdm(
        islice(_batches(loader), int(bound)),
        desc=f"Scanning {name} batches (at most {MOST_BATCHES:,}, or {MOST_SECONDS:.0f} s)",
        total=bound,
        leave=False,
        disable=not progress_bar,
    ) as batches:
        for batch in batches:
            seen += 1
            size = elements(batch.value)
            width = size / (batch.rows or 1)
            for key, score in (("largest", (size, width)), ("longest", (width, size))):
                if key not in best or score > best[key][0]:
                    best[key] = score, batch
            if time.monotonic() > deadline:
                bound = seen
                break
    if not seen:
        raise ValueError(f"The {name} loader gave no batch.")
    is_complete = seen == length or seen < bound
    length = seen if is_complete else length
    return Scan(loader, best["largest"][1], best["longest"][1], seen, length, is_complete)


def _length(loader: object, limit: float) -> int | None:
    length = sized_len(loader)
    if isinstance(limit, int):
        return limit if length is None else min(length, limit)
    return None if length is None else max(1, int(length * limit))


def _batches(loader: Iterable[Any]) -> Iterator[Batch]:
    if isinstance(loader, DataLoader):
        loader = copy.copy(loader)
        forget_workers(loader)
        # A subclass with its own `__iter__` may do more to a batch than `collate_fn` does.
        if loader.batch_sampler is not None and type(loader).__iter__ is DataLoader.__iter__:
            collate = loader.collate_fn
            vars(loader).update(collate_fn=_WithLargestSample(collate), pin_memory=False)
            for value, rows, sample in loader:
                yield (
                    Batch(value, rows, sample, collate) if rows else Batch(value, count_rows(value))
                )
            return
    yield from (Batch(value, count_rows(value)) for value in loader)


@dataclass(frozen=True)
class _WithLargestSample:
    """A ``collate_fn`` that also hands over what it takes to make batches of other sizes."""

    collate: Callable[[Any], Any]

    def __call__(self, samples: Any) -> tuple[Any, int | None, Any]:
        if not isinstance(samples, list):  # The dataset's `__getitems__` has batched them.
            return self.collate(samples), None, None
        # Copied first, since a collator may edit its samples.
        rows, largest = len(samples), fresh_copy(max(samples, key=elements))
        return self.collate(samples), rows, largest
