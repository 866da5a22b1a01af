"""Gives a zero gradient to the parameters that only pieces with nothing to count reach.

The whole batch would give them one, and the optimizer skips a parameter that has none: its weight
decay and its momentum would stand still.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from lightning_memguard._compat.tensors import has_sparse_gradient
from lightning_memguard.recovery.gradients.ledgers import Counts, accumulated_by, nodes_behind


class WithoutTargets:
    """Notes what each piece of one batch reaches. Parameters are named by their position.

    Attributes:
        missed: After ``finish``, one that needs a sparse gradient, which cannot be made up.
        doubtful: One for which an early zero hides what the whole batch would do.
    """

    def __init__(self) -> None:
        self.missed: str | None = None
        self.doubtful: str | None = None
        self._usual: set[int] = set()
        self._blank: set[int] = set()
        self._sparse: set[int] = set()
        self._passed_over: set[int] = set()
        self._has_loose_zero = False

    def note(
        self, loss: Tensor, parameters: Sequence[Tensor], *, is_blank: bool, has_weight: bool
    ) -> None:
        """Follow a piece's graph, before its backward pass frees it."""
        nodes = nodes_behind([loss])
        reached = accumulated_by(nodes, parameters)
        (self._blank if is_blank else self._usual).update(reached)
        self._has_loose_zero |= is_blank and not reached
        if not has_weight:
            self._passed_over |= reached
            tables = {node.next_functions[0][0] for node in nodes if has_sparse_gradient(node)}
            self._sparse |= accumulated_by(set(filter(None, tables)), parameters)

    def finish(self, module: nn.Module, parameters: Sequence[Tensor], visited: Counts) -> Counts:
        """Add the gradients that the backward passes have not ``visited``, and count them in."""
        # The whole batch does not return early if any piece does not.
        unserved = (self._passed_over & (self._usual or self._blank)) - visited.keys()
        used = unserved - self._sparse
        for index in used:
            if parameters[index].grad is None:
                parameters[index].grad = torch.zeros_like(parameters[index])
        self.missed = _name(module, parameters, unserved & self._sparse)
        unsure = self._blank - self._usual
        if self._has_loose_zero:
            unsure |= {i for i, p in enumerate(parameters) if p.requires_grad and p.grad is None}
        self.doubtful = _name(module, parameters, unsure) if self._usual else None
        return visited + Counts(sorted(used))


def _name(module: nn.Module, parameters: Sequence[Tensor], indices: set[int]) -> str | None:
    if not indices:
        return None
    first = parameters[min(indices)]
    return next((name for name, p in module.named_parameters() if p is first), "a parameter")
