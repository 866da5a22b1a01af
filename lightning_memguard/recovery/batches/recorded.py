"""Measures a batch, and keeps it as it was in case the step edits it and then fails."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_memguard._compat.tensors import version_of
from lightning_memguard.recovery.batches.tree import children, leaves, map_leaves, rebuild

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


def _copy(leaf: Any) -> Any:
    if isinstance(leaf, Tensor):
        if leaf.is_leaf and leaf.requires_grad:
            return (
                leaf
                if isinstance(leaf, torch.nn.Parameter)
                else leaf.detach().clone().requires_grad_()
            )
        return leaf.clone()
    return leaf.copy() if isinstance(leaf, np.ndarray) else leaf


def fresh_copy(batch: Any) -> Any:
    """A batch that a step may edit as it likes."""
    return map_leaves(_copy, batch)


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

    Attributes:
        original: The containers' copy, with the tensors or their copies.
        cost: The element count.
        shape: The shape of the largest tensor, if there is one.
    """

    cost = _largest = 0
    shape: tuple[int, ...] = ()

    def __init__(self, batch: Any, copy: bool) -> None:
        self._copies = copy
        self._arrays: list[tuple[Array, int | None, Array]] = []
        self.original = self._keep(batch)
        self.cost = self.cost or 1

    def _keep(self, node: Any) -> Any:
        kind = type(node)
        if kind is list or kind is tuple:
            if len(node) < _LONG_LIST or not (width := _plain_width(node)):
                return kind(map(self._keep, node))
            self.cost += width * len(node)
            return kind(node)
        if kind is Tensor:
            size = node.numel()
        elif isinstance(node, Array):
            size = elements(node)
        elif (items := children(node)) is not None:
            return rebuild(node, {key: self._keep(item) for key, item in items.items()})
        else:
            self.cost += elements(node)
            self._arrays += [(array, version_of(array), array) for array in arrays_within(node)]
            return node
        self.cost += size
        if size > self._largest and not getattr(node, "is_nested", False):
            self._largest, self.shape = size, node.shape
        version = version_of(node)
        wanted = self._copies or (version is None and size <= _SMALL_ELEMENTS)
        kept = _copy(node) if wanted else node
        self._arrays.append((node, version, kept))
        return kept

    def is_lost(self) -> bool:
        """Whether the step has edited a tensor of which there is no copy."""
        return any(
            kept is live and version_of(live) != version for live, version, kept in self._arrays
        )

    def was_edited(self, compare: bool) -> bool:
        """Whether the step has edited a tensor.

        Args:
            compare: Also compare values, which shows the edits that no version counter sees.
        """
        for live, version, kept in self._arrays:
            if version_of(live) != version or (compare and _differs(live, kept)):
                return True
        return False


def _differs(live: Array, kept: Array) -> bool:
    if live is kept:
        return False
    if isinstance(live, Tensor) and isinstance(kept, Tensor):
        return live.layout == torch.strided and not live.is_nested and not torch.equal(live, kept)
    return live.dtype != object and not np.array_equal(live, kept)
