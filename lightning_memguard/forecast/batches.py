"""A batch that a scan has found, and the same kind of batch with another number of rows."""

import copy
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_memguard._compat.tracking import dense_parts
from lightning_memguard.containers import children, leaves, rebuild
from lightning_memguard.memory.owners import tensors_within


@dataclass(frozen=True)
class Batch:
    """What a loader gave, and its number of samples if that can be told.

    If the loader's ``collate`` is known, ``sample`` is the largest of those samples, and
    ``typical`` the smallest that is not below their mean.
    """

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

    def with_sample(self, sample: Any) -> "Batch":
        """A batch like this one, into which a shuffle has put a certain sample."""
        assert self.collate is not None
        samples = [sample, *[self.typical] * ((self.rows or 1) - 1)]
        return replace(self, value=self.collate(list(map(fresh_copy, samples))), sample=sample)

    def __str__(self) -> str:
        """The shape of its largest tensor, as in ``16 x 2048``."""
        largest = max(tensors_within(self.value), key=Tensor.numel, default=None)
        if largest is None or largest.is_nested or not largest.dim():
            return f"{self.rows} rows" if self.rows else f"{elements(self.value):,} elements"
        return " x ".join(map(str, largest.shape))


def elements(value: Any) -> int:
    """The size by which batches are compared: elements of tensors and arrays, and characters."""
    return sum(_elements(leaf) for _, leaf in leaves(value))


def _elements(leaf: Any) -> int:
    if isinstance(leaf, np.ndarray):
        return leaf.size
    if isinstance(leaf, str | bytes):
        return len(leaf)
    return sum(part.numel() for each in tensors_within(leaf) for part in dense_parts(each)) or 1


def count_rows(batch: Any) -> int | None:
    """The first dimension that most of a batch's tensors share, if the largest has it too."""
    tensors = [each for each in tensors_within(batch) if each.dim() and not each.is_nested]
    if not tensors or not (isinstance(batch, Tensor) or children(batch)):
        return None
    rows, count = Counter(len(each) for each in tensors).most_common(1)[0]
    is_clear = 2 * count > len(tensors) and len(max(tensors, key=Tensor.numel)) == rows
    return rows if is_clear and rows else None


def fresh_copy(value: Any) -> Any:
    """A copy that a step may edit. A tensor that is a view of a dataset is copied without it."""
    clones = {
        id(each): each.detach().clone().requires_grad_(each.requires_grad)
        for each in tensors_within(value)
    }
    return copy.deepcopy(value, clones)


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
