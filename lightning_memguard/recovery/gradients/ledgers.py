"""Counts what a backward pass added before it failed, and drops as much from the retry.

Neither needs a copy of the gradients. Parameters are named by their position in a list.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.autograd.graph import Node, get_gradient_edge

from lightning_memguard._compat.tensors import gradient_versions, scale_in_place, version_of

Counts = Counter[int]


def accumulator(parameter: Tensor) -> Node:
    """The node that adds to a parameter's gradient."""
    return get_gradient_edge(parameter).node


class Ledger(Protocol):
    """Follows one backward pass."""

    def received(self) -> Counts:
        """How many additions each gradient has had."""

    def visited(self) -> Counts:
        """How often the pass has reached each parameter, with or without a gradient."""

    def take_back(self) -> Counts:
        """Drop the additions that can be dropped, and count the others."""


class VersionLedger:
    """Counts additions by the gradients' version counters, which needs no hook.

    Args:
        parameters: The parameters.
        are_cleared: Whether they are known to have no gradients, which saves looking at each.
    """

    def __init__(self, parameters: Sequence[Tensor], *, are_cleared: bool = False) -> None:
        self._parameters = parameters
        self._before = [None] * len(parameters) if are_cleared else gradient_versions(parameters)

    def received(self) -> Counts:
        counts = Counts()
        for index, (parameter, before) in enumerate(
            zip(self._parameters, self._before, strict=True)
        ):
            if before is None:
                counts[index] = int(parameter.grad is not None)
            else:
                added = (version_of(before[0]) or 0) - before[1]
                counts[index] = added + (parameter.grad is not before[0])
        return +counts

    visited = received

    def take_back(self) -> Counts:
        for parameter, before in zip(self._parameters, self._before, strict=True):
            parameter.grad = None if before is None else before[0]
        return self.received()


class GradientMarks:
    """Which gradients there were before a step that runs its own backward pass.

    It holds none of them, so that the step frees them when it clears them.
    """

    def __init__(self, parameters: Sequence[Tensor]) -> None:
        self._parameters = parameters
        self._marks = [mark and (id(mark[0]), mark[1]) for mark in gradient_versions(parameters)]

    def restore(self) -> bool:
        """Drop the new gradients. Returns whether all the earlier ones are as they were.

        A gradient that the step has cleared counts as restored: it will clear it again.
        """
        is_intact = True
        for parameter, mark in zip(self._parameters, self._marks, strict=True):
            if mark is None or id(parameter.grad) != mark[0]:
                parameter.grad = None
            elif version_of(parameter.grad) != mark[1]:
                is_intact = False
        return is_intact


class HookLedger:
    """Counts additions with a hook on each parameter, which also works for shared storage."""

    def __init__(self, parameters: Sequence[Tensor]) -> None:
        self._received, self._visited = Counts(), Counts()
        # A parameter holds its node weakly, and the hooks live on the node.
        self._nodes = {i: accumulator(p) for i, p in enumerate(parameters) if p.requires_grad}
        self._handles = [
            node.register_hook(partial(_count, self._received, self._visited, index))
            for index, node in self._nodes.items()
        ]

    def received(self) -> Counts:
        return self._received.copy()

    def visited(self) -> Counts:
        return self._visited.copy()

    take_back = received

    def reset(self) -> None:
        """Count from zero."""
        self._received.clear()
        self._visited.clear()

    def close(self) -> None:
        """Remove the hooks."""
        for handle in self._handles:
            handle.remove()


def _count(received: Counts, visited: Counts, index: int, _: Any, incoming: Any) -> None:
    visited[index] += 1
    if incoming[0] is not None:
        received[index] += 1


@contextmanager
def intercepting(
    parameters: Sequence[Tensor], indices: Iterable[int], keep: Callable[[int, Tensor], bool]
) -> Iterator[None]:
    """Ask ``keep(index, gradient)`` before each addition to these parameters' gradients."""

    def ask(index: int, incoming: Any) -> tuple[None] | None:
        return None if incoming[0] is None or keep(index, incoming[0]) else (None,)

    nodes = {i: accumulator(parameters[i]) for i in indices if parameters[i].requires_grad}
    with ExitStack() as stack:
        for index, node in nodes.items():
            stack.callback(node.register_prehook(partial(ask, index)).remove)
        yield


def dropping_first(parameters: Sequence[Tensor], counts: Counts) -> AbstractContextManager[None]:
    """Keep the first ``counts`` additions from reaching each gradient."""
    left = counts.copy()

    def keep(index: int, _: Tensor) -> bool:
        left[index] -= 1
        return left[index] < 0

    return intercepting(parameters, counts, keep)


def nodes_behind(outputs: Sequence[Tensor]) -> set[Node]:
    """The outputs' graph."""
    seen: set[Node] = set()
    stack = [output.grad_fn for output in outputs]
    while stack:
        if (node := stack.pop()) is not None and node not in seen:
            seen.add(node)
            stack.extend(child for child, _ in node.next_functions)
    return seen


def accumulated_by(nodes: Iterable[Node], parameters: Sequence[Tensor]) -> set[int]:
    """The parameters to whose gradients these nodes add."""
    leaves = {id(getattr(node, "variable", None)) for node in nodes}
    return {index for index, parameter in enumerate(parameters) if id(parameter) in leaves}


def rescale(parameters: Sequence[Tensor], factor: float) -> None:
    """Multiply the gradients in place."""
    if factor != 1:
        with torch.no_grad():
            scale_in_place([p.grad for p in parameters if p.grad is not None], factor)
