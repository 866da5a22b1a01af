"""Counts what a backward pass added before it failed, and drops as much from the retry.

Neither needs a copy of the gradients. Parameters are named by their position in a list.
"""

from collections import Counter
from collections.abc import Container, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import Node, get_gradient_edge

from lightning_memguard._compat.tensors import gradient_versions, scale_in_place, version_of

Counts = Counter[int]


def accumulator(parameter: Tensor) -> Node:
    """The node that adds to a parameter's gradient."""
    return get_gradient_edge(parameter).node


class VersionLedger:
    """Counts additions by the gradients' version counters, which needs no hook.

    Args:
        parameters: The parameters.
        empty: Count from no gradients at all, rather than from those that they have now.
    """

    def __init__(self, parameters: Sequence[Tensor], *, empty: bool = False) -> None:
        self._parameters = parameters
        self._before = [None] * len(parameters) if empty else gradient_versions(parameters)

    def received(self) -> Counts:
        """How many additions each gradient has had since."""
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

    def take_back(self) -> Counts:
        """Drop the gradients that are new, and count the additions that cannot be dropped."""
        for parameter, before in zip(self._parameters, self._before, strict=True):
            parameter.grad = None if before is None else before[0]
        return self.received()


class HookLedger:
    """Counts additions with a hook on each parameter, which also works for shared storage.

    Attributes:
        received: How many additions each gradient has had.
        visited: How often each parameter's hooks have run, with or without a gradient.
    """

    def __init__(self, parameters: Sequence[Tensor]) -> None:
        self.received, self.visited = Counts(), Counts()
        # A parameter holds its node weakly, and the hooks live on the node.
        self._nodes = {i: accumulator(p) for i, p in enumerate(parameters) if p.requires_grad}
        self._handles = [
            node.register_hook(partial(_count, self.received, self.visited, index))
            for index, node in self._nodes.items()
        ]

    def drop_first(self, counts: Mapping[int, int]) -> None:
        """Keep the next ``counts`` additions from reaching each gradient."""
        left = dict(counts)
        self._handles += [
            self._nodes[index].register_prehook(partial(_drop, left, index))
            for index in counts.keys() & self._nodes.keys()
        ]

    def reset(self) -> None:
        """Count from zero."""
        self.received.clear()
        self.visited.clear()

    def close(self) -> None:
        """Remove the hooks."""
        for handle in self._handles:
            handle.remove()


def _count(received: Counts, visited: Counts, index: int, _: Any, incoming: Any) -> None:
    visited[index] += 1
    if incoming[0] is not None:
        received[index] += 1


def _drop(left: dict[int, int], index: int, incoming: Any) -> tuple[None] | None:
    if left[index] and incoming[0] is not None:
        left[index] -= 1
        return (None,)
    return None


@contextmanager
def forbid_gradients(parameters: Sequence[Tensor], error: Exception) -> Iterator[None]:
    """Raise ``error`` if a backward pass reaches one of the parameters."""

    def refuse(_: Any) -> None:
        raise error

    with ExitStack() as stack:
        for parameter in parameters:
            if parameter.requires_grad:
                stack.callback(accumulator(parameter).register_prehook(refuse).remove)
        yield


def nodes_behind(outputs: Sequence[Tensor]) -> set[Node]:
    """The outputs' graph."""
    seen: set[Node] = set()
    stack = [output.grad_fn for output in outputs]
    while stack:
        if (node := stack.pop()) is not None and node not in seen:
            seen.add(node)
            stack.extend(child for child, _ in node.next_functions)
    return seen


def accumulated_by(nodes: Container[Node], parameters: Sequence[Tensor]) -> set[int]:
    """The parameters to whose gradients these nodes add."""
    return {i for i, p in enumerate(parameters) if p.requires_grad and accumulator(p) in nodes}


def rescale(parameters: Sequence[Tensor], factor: float) -> None:
    """Multiply the gradients in place."""
    if factor != 1:
        with torch.no_grad():
            scale_in_place([p.grad for p in parameters if p.grad is not None], factor)
