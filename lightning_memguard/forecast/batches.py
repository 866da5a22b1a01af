"""A batch that a scan has found, and the same kind of batch with another number of rows."""

import copy
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_memguard._compat.tensor_parts import dense_parts
from lightning_memguard.memory.owners import tensors_within


@dataclass(frozen=True)
class Batch:
    """A batch, and how to make one of another size.

    Attributes:
        value: What the loader gave.
        rows: Its number of samples, or ``None`` if that cannot be told.
        sample: The largest of them, if the loader's ``collate`` is known.
        collate: Makes a batch from a list of samples.
    """

    value: Any
    rows: int | None
    sample: Any = None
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
        """The shape of its largest tensor, as in ``16 x 2048``."""
        largest = max(tensors_within(self.value), key=Tensor.numel, default=None)
        if largest is None or largest.is_nested or not largest.dim():
            return f"{self.rows} rows" if self.rows else f"{elements(self.value):,} elements"
        return " x ".join(map(str, largest.shape))


def elements(value: Any) -> int:
    """The size by which batches are compared: elements of tensors and arrays, and characters."""
    if isinstance(value, Tensor):
        return sum(part.numel() for part in dense_parts(value))
    if isinstance(value, np.ndarray):
        return value.size
    if isinstance(value, str | bytes):
        return len(value)
    if isinstance(value, Mapping):
        return sum(map(elements, value.values()))
    if isinstance(value, list | tuple):
        return sum(map(elements, value))
    return sum(map(elements, tensors_within(value))) or 1


def count_rows(batch: Any) -> int | None:
    """The first dimension that most of a batch's tensors share, if the largest has it too."""
    tensors = [each for each in tensors_within(batch) if each.dim() and not each.is_nested]
    if not tensors or not isinstance(batch, Tensor | Mapping | list | tuple):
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
    if isinstance(value, Mapping):
        taken: Any = copy.copy(value)
        taken.update({key: _take(item, rows, index) for key, item in value.items()})
        return taken
    if not isinstance(value, list | tuple):
        return value
    if len(value) == rows and not any(len(each) == rows for each in _batched(value)):
        items = [value[row] for row in index]
    else:
        items = [_take(item, rows, index) for item in value]
    return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)


def _batched(value: Any) -> list[Tensor]:
    return [each for each in tensors_within(value) if each.dim()]
