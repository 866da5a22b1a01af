"""Goes through a loader once for its largest batches, and gives them other numbers of rows."""

import copy
import math
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch
from lightning.fabric.utilities.data import sized_len
from lightning.pytorch import Trainer
from torch import Tensor
from torch.utils import data
from tqdm.auto import tqdm  # type: ignore[import-untyped]

from lightning_memguard._compat.tracking import dense_parts
from lightning_memguard._compat.workers import without_workers
from lightning_memguard.containers import children, rebuild
from lightning_memguard.forecast.state import OneShotIterator
from lightning_memguard.memory.owners import tensors_within

MOST_BATCHES, MOST_SECONDS = 10_000, 60.0
_SAMPLERS_OF_ANY_ROW = (data.RandomSampler, data.WeightedRandomSampler, data.DistributedSampler)


@dataclass(frozen=True)
class Batch:
    """What a loader gave. ``sample`` is its largest, and ``typical`` the next above the mean."""

    value: Any
    rows: int | None
    sample: Any = None
    typical: Any = None
    collate: Callable[[list[Any]], Any] | None = None

    def with_rows(self, rows: int) -> "Batch":
        """A batch of copies of the largest sample."""
        if self.collate is not None:
            return Batch(self.collate([fresh_copy(self.sample) for _ in range(rows)]), rows)
        if self.rows is None:
            return self
        index = [_fullest_row(self.value, self.rows)] * rows
        return Batch(_take(self.value, self.rows, index), rows)

    def __str__(self) -> str:
        largest = max(tensors_within(self.value), key=Tensor.numel, default=None)
        if largest is None or largest.is_nested or not largest.dim():
            return f"{self.rows} rows" if self.rows else f"{elements(self.value):,} elements"
        return " x ".join(map(str, largest.shape))


class Scan(NamedTuple):
    """A loader's batches with the most elements in all and in a row, and its epoch's length."""

    largest: Batch
    longest: Batch
    length: int
    note: str


def scan(loader: Any, stage: str, limit: float, trainer: Trainer) -> Scan:
    """Scan one loader of a stage, whose ``limit`` is as the Trainer's ``limit_train_batches``."""
    if isinstance(loader, Iterator):
        next(OneShotIterator(f"The {stage} loader ({type(loader).__name__})"))
    if not isinstance(loader, Iterable):
        raise TypeError(f"The {stage} loader must be a DataLoader; got {type(loader).__name__}.")
    length = sized_len(loader)
    if isinstance(limit, int):
        length = limit if length is None else min(length, limit)
    elif length:
        length = max(1, int(length * limit))
    twin, regroups = _scannable(loader, is_distributed=trainer.world_size > 1)
    # What one epoch of a shuffled loader leaves out, another can draw.
    total = (sized_len(twin) if regroups else None) or length or math.inf
    bound, deadline = int(min(total, MOST_BATCHES)), time.monotonic() + MOST_SECONDS
    title = f"Scanning {stage} batches (at most {MOST_BATCHES:,}, or {MOST_SECONDS:.0f} s)"
    is_quiet = trainer.progress_bar_callback is None
    best: dict[str, tuple[Batch, tuple[float, float]]] = {}
    seen, collate = 0, getattr(loader, "collate_fn", None)
    for item in tqdm(islice(twin, bound), title, bound, leave=False, disable=is_quiet):
        _keep_best(best, replace(item, collate=collate) if type(item) is Batch else _as_batch(item))
        seen += 1
        if time.monotonic() > deadline:
            bound = seen
            break
    if not seen or length == 0:
        raise ValueError(f"The {stage} loader gave no batch.")
    note = f"Scanned only the first {seen:,} {stage} batches: others may be larger."
    if seen == total or seen < bound:
        note, length = f"Scanned all {seen:,} {stage} batches.", min(seen, length or seen)
    largest, full = best["largest"][0], best["fullest"][0]
    if regroups and full.collate and full.rows:
        samples = [best["sample"][0].sample, *[full.typical] * (full.rows - 1)]
        value = full.collate(list(map(fresh_copy, samples)))
        _keep_best(best, replace(full, value=value, sample=samples[0]))
    if best["largest"][0] is not largest:
        note += f"\nIn another order, the largest {stage} sample can land in a full batch."
    return Scan(best["largest"][0], best["longest"][0], length or seen, note)


def _keep_best(best: dict[str, tuple[Batch, tuple[float, float]]], batch: Batch) -> None:
    size, rows = elements(batch.value), batch.rows or 1
    scores = {"largest": (size, size / rows), "longest": (size / rows, size)}
    scores |= {"fullest": (rows, size), "sample": (elements(batch.sample), 0)}
    for kind, score in scores.items():
        if kind not in best or score > best[kind][1]:
            best[kind] = batch, score


def elements(value: Any) -> int:
    """The size by which batches are compared: elements of tensors and arrays, and characters."""
    if isinstance(value, np.ndarray):
        return value.size
    if isinstance(value, str | bytes):
        return len(value)
    if (items := children(value)) is not None:
        return sum(map(elements, items.values()))
    return sum(part.numel() for each in tensors_within(value) for part in dense_parts(each)) or 1


def fresh_copy(value: Any) -> Any:
    """A copy that a step may edit. A tensor that is a view of a dataset is copied without it."""
    tensors = tensors_within(value)
    memo = {id(each): each.detach().clone().requires_grad_(each.requires_grad) for each in tensors}
    return copy.deepcopy(value, memo)


def _scannable(loader: Iterable[Any], *, is_distributed: bool) -> tuple[Iterable[Any], bool]:
    """A copy of a loader to scan, and whether the run can group its samples differently."""
    if not isinstance(loader, data.DataLoader):
        return loader, False
    twin, batcher = without_workers(loader), loader.batch_sampler
    # A subclass with its own `__iter__` may do more to a batch than `collate_fn` does.
    if batcher is None or type(loader).__iter__ is not data.DataLoader.__iter__:
        return twin, False
    vars(twin).update(collate_fn=partial(_with_samples, loader.collate_fn), pin_memory=False)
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


def _with_samples(collate: Callable[[Any], Any], samples: Any) -> Any:
    if not isinstance(samples, list):  # The dataset's `__getitems__` has batched them.
        return collate(samples)
    sizes = list(map(elements, samples))
    mean = sum(sizes) / len(sizes)
    wanted = max(sizes), min(size for size in sizes if size >= mean)
    # Copied first, since a collator may edit its samples.
    largest, typical = fresh_copy([samples[sizes.index(size)] for size in wanted])
    return Batch(collate(samples), len(sizes), largest, typical)


def _as_batch(value: Any) -> Batch:
    """Its rows are the first dimension that most tensors share, if the largest has it too."""
    tensors = [each for each in tensors_within(value) if each.dim() and not each.is_nested]
    if not tensors or not (isinstance(value, Tensor) or children(value)):
        return Batch(value, None)
    rows, count = Counter(map(len, tensors)).most_common(1)[0]
    is_clear = 2 * count > len(tensors) and len(max(tensors, key=Tensor.numel)) == rows
    return Batch(value, rows if is_clear and rows else None)


def _fullest_row(batch: Any, rows: int) -> int:
    """The row with the least padding. Steps often take the longest length for the padded width."""
    filled = torch.zeros(rows)
    for tensor in tensors_within(batch):
        if tensor.layout == torch.strided and tensor.dim() > 1 and len(tensor) == rows:
            filled += tensor.flatten(1).count_nonzero(1).cpu()
    lengths = (each for each in tensors_within(batch) if each.shape == (rows,))
    ties = next((each.tolist() for each in lengths if each.dtype == torch.long), [0] * rows)
    return max(range(rows), key=lambda row: (float(filled[row]), ties[row]))


def _take(value: Any, rows: int, index: list[int]) -> Any:
    if isinstance(value, Tensor | np.ndarray):
        return value[index] if value.ndim and len(value) == rows else value
    if (items := children(value)) is None:
        return value
    has_batched = any(each.dim() and len(each) == rows for each in tensors_within(value))
    if isinstance(value, list | tuple) and len(value) == rows and not has_batched:
        return rebuild(value, dict(enumerate(value[row] for row in index)))
    return rebuild(value, {key: _take(item, rows, index) for key, item in items.items()})
