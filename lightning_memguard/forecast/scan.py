"""Goes through a loader once, for the batches that will need the most memory."""

import copy
import math
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

from lightning.fabric.utilities.data import sized_len
from lightning.pytorch import Trainer
from torch.utils import data
from tqdm.auto import tqdm  # type: ignore[import-untyped]

from lightning_memguard._compat.dry_run import forget_workers
from lightning_memguard.forecast.batches import Batch, count_rows, elements, fresh_copy
from lightning_memguard.forecast.state import OneShotIteratorError

MOST_BATCHES = 10_000
MOST_SECONDS = 60.0
_SAMPLERS_OF_ANY_ROW = (data.RandomSampler, data.WeightedRandomSampler, data.DistributedSampler)


@dataclass(frozen=True)
class Scan:
    """What one pass over a loader showed.

    Attributes:
        largest: The batch with the most elements.
        longest: The batch with the most elements in a row. Attention grows faster than its input.
        length: How many batches the run will draw in an epoch, if that is known.
        is_complete: Whether the scan came to the loader's end before its bound.
        is_worst_case: Whether ``largest`` is a batch that only another order would give.
    """

    loader: Any
    largest: Batch
    longest: Batch
    seen: int
    length: int | None
    is_complete: bool
    is_worst_case: bool


def scan(loader: Iterable[Any], name: str, limit: float, trainer: Trainer) -> Scan:
    """Look at ``MOST_BATCHES`` batches at most, for ``MOST_SECONDS`` at most.

    Args:
        loader: One loader.
        name: ``training`` or ``validation``.
        limit: The Trainer's ``limit_train_batches`` or ``limit_val_batches``.
        trainer: The user's Trainer.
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
    twin, regroups = _scannable(loader, is_distributed=trainer.world_size > 1)
    # What one epoch of a shuffled loader leaves out, another can draw.
    total = (sized_len(twin) if regroups else None) or length
    bound, deadline = min(total or math.inf, MOST_BATCHES), time.monotonic() + MOST_SECONDS
    best: dict[str, tuple[tuple[float, float], Batch]] = {}
    seen = 0
    with tqdm(
        islice(_batches(twin), int(bound)),
        desc=f"Scanning {name} batches (at most {MOST_BATCHES:,}, or {MOST_SECONDS:.0f} s)",
        total=bound,
        leave=False,
        disable=trainer.progress_bar_callback is None,
    ) as batches:
        for batch in batches:
            seen += 1
            _keep_best(best, batch)
            if time.monotonic() > deadline:
                bound = seen
                break
    if not seen or length == 0:
        raise ValueError(f"The {name} loader gave no batch.")
    largest, fullest = best["largest"][1], best["fullest"][1]
    if regroups and fullest.collate is not None:
        _keep_best(best, fullest.with_sample(best["sample"][1].sample))
    if is_complete := seen == total or seen < bound:
        length = min(seen, length or seen)
    worst = best["largest"][1]
    return Scan(loader, worst, best["longest"][1], seen, length, is_complete, worst is not largest)


def _keep_best(best: dict[str, tuple[tuple[float, float], Batch]], batch: Batch) -> None:
    size, rows = elements(batch.value), batch.rows or 1
    scores = {
        "largest": (size, size / rows),
        "longest": (size / rows, size),
        "fullest": (rows, size),
        "sample": (elements(batch.sample), 0),
    }
    for key, score in scores.items():
        if key not in best or score > best[key][0]:
            best[key] = score, batch


def _length(loader: object, limit: float) -> int | None:
    length = sized_len(loader)
    if isinstance(limit, int):
        return limit if length is None else min(length, limit)
    return length and max(1, int(length * limit))


def _scannable(loader: Iterable[Any], *, is_distributed: bool) -> tuple[Iterable[Any], bool]:
    """A copy of a loader to scan, and whether the run can group its samples differently."""
    if not isinstance(loader, data.DataLoader):
        return loader, False
    twin, batcher = copy.copy(loader), loader.batch_sampler
    forget_workers(twin)
    # A subclass with its own `__iter__` may do more to a batch than `collate_fn` does.
    if batcher is None or type(loader).__iter__ is not data.DataLoader.__iter__:
        return twin, False
    vars(twin).update(collate_fn=_WithSamples(loader.collate_fn), pin_memory=False)
    if type(batcher) is not data.BatchSampler:
        return twin, False
    sampler = batcher.sampler
    if isinstance(sampler, data.SequentialSampler) and not is_distributed:
        return twin, False
    if isinstance(sampler, _SAMPLERS_OF_ANY_ROW) and sized_len(loader.dataset):
        sampler = data.RandomSampler(loader.dataset)  # type: ignore[arg-type]
    whole = data.BatchSampler(sampler, batcher.batch_size, drop_last=False)
    vars(twin).update(batch_sampler=whole, drop_last=False)
    return twin, True


def _batches(loader: Iterable[Any]) -> Iterator[Batch]:
    wrapper = getattr(loader, "collate_fn", None)
    for item in loader:
        if not isinstance(wrapper, _WithSamples):
            yield Batch(item, count_rows(item))
        else:
            value, rows, largest, typical = item
            collate = wrapper.collate if rows else None
            yield Batch(value, rows or count_rows(value), largest, typical, collate)


@dataclass(frozen=True)
class _WithSamples:
    """A ``collate_fn`` that also hands over what it takes to make other batches."""

    collate: Callable[[Any], Any]

    def __call__(self, samples: Any) -> tuple[Any, int | None, Any, Any]:
        if not isinstance(samples, list):  # The dataset's `__getitems__` has batched them.
            return self.collate(samples), None, None, None
        ranked = sorted((elements(sample), index) for index, sample in enumerate(samples))
        total = sum(size for size, _ in ranked)
        middle = next(index for size, index in ranked if size * len(ranked) >= total)
        # Copied first, since a collator may edit its samples.
        largest, typical = fresh_copy([samples[ranked[-1][1]], samples[middle]])
        return self.collate(samples), len(ranked), largest, typical
