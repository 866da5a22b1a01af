"""Measures a batch, and saves it in case the step edits it and then fails."""

import copy
from collections.abc import Iterator
from contextlib import suppress
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_memguard._compat.tensors import version_of
from lightning_memguard.containers import children, map_leaves
from lightning_memguard.snapshot.values import PLAIN, overwrite

Array = Tensor | np.ndarray

# How far to look into objects of unknown type, such as graphs.
_DEPTH = 8
_LONG_LIST = 32
_NO_DATA = (torch.nn.Module, type, ModuleType, torch.utils.data.Dataset, Iterator)


class SavedBatch:
    """A batch's containers and its tensors' version counters, as they are now.

    Args:
        copy_bytes: The arrays are copied too, if they take no more than this.

    Attributes:
        arrays: All of its tensors and NumPy arrays.
        cost: The element count, by which steps are planned.
        shape: The shape of the largest array, if there is one.
    """

    def __init__(self, batch: Any, copy_bytes: float = 0) -> None:
        arrays: list[Array] = []
        containers: list[tuple[Any, Any]] = []
        cost = largest = 0
        shape: tuple[int, ...] = ()
        pending = [(batch, _DEPTH)]
        seen = set()
        for node, depth in pending:  # It grows meanwhile.
            if isinstance(node, (Tensor, np.ndarray)):
                arrays.append(node)
                size = node.numel() if isinstance(node, Tensor) else node.size
                cost += size
                if size > largest and not getattr(node, "is_nested", False):
                    largest, shape = size, node.shape
            elif type(node) in PLAIN:
                cost += len(node) if isinstance(node, (str, bytes)) else node is not None
            elif isinstance(node, (list, tuple, dict)):
                values = node.values() if isinstance(node, dict) else node
                if not isinstance(node, tuple):
                    containers.append((node, dict(node) if values is not node else list(node)))
                if len(node) > _LONG_LIST and type(next(iter(values))) in (int, float):
                    cost += len(node)
                elif depth > 0:
                    pending += [(value, depth - 1) for value in values]
            elif id(node) not in seen and not isinstance(node, _NO_DATA):
                seen.add(id(node))
                pending.append((getattr(node, "__dict__", None) or children(node), depth - 1))
        self.arrays, self.cost, self.shape = arrays, cost or 1, shape
        self._containers, self._versions = containers, list(map(version_of, arrays))
        self._copies: list[Any] | None = None
        if copy_bytes:
            with suppress(RuntimeError, MemoryError):  # That must not end a run that fits.
                if sum(array.nbytes for array in arrays) <= copy_bytes:
                    self._copies = [_copy(array) for array in arrays]

    def was_edited(self) -> bool:
        """Whether a tensor or a container differs. Taking an entry out of a dict does not count."""
        return self._versions != list(map(version_of, self.arrays)) or any(
            any(before.get(key, self) is not value for key, value in now.items())
            if isinstance(now, dict)
            else list(map(id, now)) != list(map(id, before))
            for now, before in self._containers
        )

    def restore(self, *, has_old_values: bool = False) -> bool:
        """Undo the step's edits. Returns False if it has edited a tensor that has no copy."""
        for container, before in self._containers:
            if isinstance(container, list):
                container[:] = before
            elif list(map(id, container.values())) != list(map(id, before.values())):
                container.clear()
                container.update(before)
        for array, saved in zip(self.arrays, self._copies or (), strict=False):
            overwrite(array, saved) if isinstance(array, Tensor) else np.copyto(array, saved)
        before, self._versions = self._versions, list(map(version_of, self.arrays))
        return has_old_values or self._copies is not None or before == self._versions


def cost_of(batch: Any) -> int:
    """A batch's element count."""
    return SavedBatch(batch).cost


def holds_tensors(leaf: Any) -> bool:
    """Whether an object of unknown type is data, such as a graph, rather than metadata."""
    return any(isinstance(array, Tensor) for array in SavedBatch(leaf).arrays)


def fresh_copy(batch: Any) -> Any:
    """A batch that a step may edit as it likes."""
    return map_leaves(_copy, batch)


def _copy(leaf: Any) -> Any:
    if isinstance(leaf, torch.nn.Parameter):
        return leaf
    if isinstance(leaf, Tensor):
        is_input = leaf.is_leaf and leaf.requires_grad
        return leaf.detach().clone().requires_grad_() if is_input else leaf.clone()
    if isinstance(leaf, np.ndarray):
        return leaf.copy()
    if type(leaf) in PLAIN or not holds_tensors(leaf):
        return leaf
    return copy.deepcopy(leaf, {id(array): _copy(array) for array in SavedBatch(leaf).arrays})
