"""Measures a batch, and records it in case the step edits it and then fails."""

import copy as copying
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_memguard._compat.tensors import version_of
from lightning_memguard.containers import children, leaves, map_leaves, rebuild
from lightning_memguard.recovery.rollback.changes import overwrite

Array = Tensor | np.ndarray

_SMALL_ELEMENTS = 65_536
_OPAQUE_DEPTH = 3
_LONG_LIST = 32


def arrays_within(leaf: Any, depth: int = _OPAQUE_DEPTH) -> Iterator[Array]:
    """The tensors that an object of unknown type, such as a graph, holds in its attributes."""
    if isinstance(leaf, Array):
        yield leaf
    elif depth and not isinstance(leaf, torch.nn.Module | type):
        items = children(leaf) or getattr(leaf, "__dict__", {})
        for child in items.values():
            yield from arrays_within(child, depth - 1)


def elements(leaf: Any) -> int:
    """How much of a batch's cost one leaf makes up."""
    if isinstance(leaf, Tensor):
        return leaf.numel()
    if isinstance(leaf, np.ndarray):
        return leaf.size
    if isinstance(leaf, str | bytes):
        return len(leaf)
    if isinstance(leaf, int | float):
        return 1
    return sum(map(elements, arrays_within(leaf)))


def cost_of(batch: Any) -> int:
    """A batch's element count, by which steps are planned."""
    return max(1, sum(elements(leaf) for _, leaf in leaves(batch)))


def holds_tensors(leaf: Any) -> bool:
    """Whether an object of unknown type is data, such as a graph, rather than metadata."""
    return any(isinstance(array, Tensor) for array in arrays_within(leaf))


def _copy(leaf: Any) -> Any:
    if isinstance(leaf, torch.nn.Parameter):
        return leaf
    if isinstance(leaf, Tensor):
        is_input = leaf.is_leaf and leaf.requires_grad
        return leaf.detach().clone().requires_grad_() if is_input else leaf.clone()
    if isinstance(leaf, np.ndarray):
        return leaf.copy()
    if not holds_tensors(leaf):
        return leaf
    return copying.deepcopy(leaf, {id(array): _copy(array) for array in arrays_within(leaf)})


def fresh_copy(batch: Any) -> Any:
    """A batch that a step may edit as it likes."""
    return map_leaves(_copy, batch)


def _same_tensors(leaf: Any) -> Any:
    return copying.copy(leaf) if not isinstance(leaf, Array) and holds_tensors(leaf) else leaf


def _plain_width(items: Sequence[Any]) -> int:
    """The mean cost of a list's entries if they are numbers, texts or short lists of numbers."""
    first = items[0]
    if isinstance(first, str):
        return sum([len(item) for item in items if type(item) is str]) // len(items) + 1
    if isinstance(first, list | tuple) and 0 < len(first) <= 4:
        return len(first) if all(isinstance(part, int | float) for part in first) else 0
    return int(first is None or isinstance(first, int | float))


class RecordedBatch:
    """A batch as it was before the step.

    Args:
        batch: The batch that the step is about to get.
        copy: Whether to copy its tensors. Without it they are only watched, except for the small
            ones that have no version counter.
        on_host: Whether the copies go to host memory, which is slower but leaves the device's.

    Attributes:
        original: A copy of the containers, holding the batch's own tensors.
        cost: The element count.
        shape: The shape of the largest tensor, if there is one.
    """

    def __init__(self, batch: Any, *, copy: bool, on_host: bool = False) -> None:
        self._copies, self._on_host = copy, on_host
        self._arrays: list[tuple[Array, int | None, Array | None]] = []
        self.cost = self._largest = 0
        self.shape: tuple[int, ...] = ()
        self.original = self._record(batch)
        self.cost = self.cost or 1

    @classmethod
    def measure(cls, batch: Any) -> "RecordedBatch":
        """The cost and shape alone, for a batch that will not be run twice."""
        arrays = [leaf for _, leaf in leaves(batch) if isinstance(leaf, Tensor)]
        measured = cls(None, copy=False)
        measured.original, measured.cost = batch, cost_of(batch)
        if arrays and not (largest := max(arrays, key=Tensor.numel)).is_nested:
            measured.shape = tuple(largest.shape)
        return measured

    def _record(self, node: Any) -> Any:
        kind = type(node)
        if kind is list or kind is tuple:
            if len(node) < _LONG_LIST or not (width := _plain_width(node)):
                return kind(map(self._record, node))
            self.cost += width * len(node)
            return kind(node)
        if kind is Tensor or isinstance(node, Array):
            self._record_array(node)
            return node
        if (items := children(node)) is not None:
            return rebuild(node, {key: self._record(item) for key, item in items.items()})
        if not holds_tensors(node):
            self.cost += elements(node)
            return node
        for array in {id(array): array for array in arrays_within(node)}.values():
            self._record_array(array)
        return copying.copy(node)

    def _record_array(self, array: Array) -> None:
        size = elements(array)
        self.cost += size
        if size > self._largest and not getattr(array, "is_nested", False):
            self._largest, self.shape = size, tuple(array.shape)
        version = version_of(array)
        saved: Array | None = None
        if self._copies or (version is None and size <= _SMALL_ELEMENTS):
            if isinstance(array, np.ndarray):
                saved = array.copy()
            else:
                to_host = self._copies and self._on_host
                saved = array.detach().to("cpu" if to_host else array.device, copy=True)
        self._arrays.append((array, version, saved))

    def again(self) -> Any:
        """The batch for another whole attempt. It has its own containers, but no new tensors."""
        return map_leaves(_same_tensors, self.original)

    def was_edited(self) -> bool:
        """Whether the step has edited a tensor."""
        return any(
            version_of(live) != version or (self._copies and _differs(live, saved))
            for live, version, saved in self._arrays
        )

    def restore(self) -> bool:
        """Undo the step's edits. Returns ``False`` if it has edited a tensor that has no copy."""
        for index, (live, version, saved) in enumerate(self._arrays):
            if version_of(live) == version and not _differs(live, saved):
                continue
            if saved is None:
                return False
            if isinstance(live, Tensor) and isinstance(saved, Tensor):
                overwrite(live, saved)
            else:
                np.copyto(np.asarray(live), np.asarray(saved))
            self._arrays[index] = live, version_of(live), saved
        return True


def _differs(live: Array, saved: Array | None) -> bool:
    """Compares values, which shows the edits that no version counter sees."""
    if saved is None:
        return False
    if isinstance(live, Tensor) and isinstance(saved, Tensor):
        if live.layout != torch.strided or live.is_nested:
            return False
        now = live.detach().to(saved.device)
        return not torch.equal(now, saved) and not torch.equal(now.nan_to_num(), saved.nan_to_num())
    return live.dtype != object and np.asarray(live).tobytes() != np.asarray(saved).tobytes()
