"""Gives a zero gradient to the parameters that only micro-batches without targets reach.

The whole batch would give them one, and the optimizer skips a parameter that has none: its weight
decay and its momentum would stand still.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node

from lightning_memguard._compat.tensors import has_sparse_gradient
from lightning_memguard.recovery.gradients.ledgers import Counts, accumulated_by, nodes_behind
from lightning_memguard.recovery.result import Caveat, Level


class WithoutTargets:
    """Notes what each micro-batch of one batch reaches. Parameters are named by their position.

    A loss is *blank* if it is a plain zero, as a step with nothing to count returns early.

    Args:
        parameters: Those that get the gradient, which starts empty.
        received: The additions that they have had from a failed attempt.
    """

    def __init__(self, parameters: Sequence[Tensor], received: Counts) -> None:
        self._parameters, self._received = parameters, set(received)
        self._has_loose_zero = False
        self._seen: set[tuple[int, bool, bool]] = set()
        self._with_backward: set[int] = set()
        self._by_real_loss: set[int] = set()
        self._by_blank_loss: set[int] = set()
        self._without_backward: set[int] = set()
        self._sparse: set[int] = set()

    def note(self, loss: Tensor, path: int, *, is_blank: bool, has_weight: bool) -> set[Node]:
        """Follow a micro-batch's graph before backward frees it, and return its nodes.

        Walking a graph is slow, so that is done once for each ``path`` through the step.
        """
        if (key := (path, is_blank, has_weight)) in self._seen:
            return set()
        self._seen.add(key)
        nodes = nodes_behind([loss])
        reached = accumulated_by(nodes, self._parameters)
        (self._by_blank_loss if is_blank else self._by_real_loss).update(reached)
        (self._with_backward if has_weight else self._without_backward).update(reached)
        self._has_loose_zero |= is_blank and not reached
        if not has_weight:
            tables = {node.next_functions[0][0] for node in nodes if has_sparse_gradient(node)}
            self._sparse |= accumulated_by(set(filter(None, tables)), self._parameters)
        return nodes

    def finish(self, module: nn.Module) -> list[Caveat]:
        """Add the zero gradients, and say where the whole batch's cannot be known."""
        # The whole batch does not return early if any micro-batch does not.
        reached = self._without_backward & (self._by_real_loss or self._by_blank_loss)
        missing = reached - self._with_backward
        for index in missing - self._sparse - self._received:
            self._parameters[index].grad = torch.zeros_like(self._parameters[index])
        if sparse := missing & self._sparse:
            reason = f"only rows without targets reach the sparse {self._name(module, sparse)}"
            return [Caveat(Level.INEXACT, reason)]
        unsure = self._by_blank_loss - self._by_real_loss
        if self._has_loose_zero:
            trainable = {i for i, p in enumerate(self._parameters) if p.requires_grad}
            unsure |= trainable - self._with_gradient()
        if not (unsure and self._by_real_loss):
            return []
        reason = (
            "the step returns zero early on some micro-batches, which hides whether the whole "
            f"batch gives {self._name(module, unsure)} a gradient, and with it weight decay"
        )
        return [Caveat(Level.UNVERIFIED, reason)]

    def _with_gradient(self) -> set[int]:
        return self._received | {i for i, p in enumerate(self._parameters) if p.grad is not None}

    def _name(self, module: nn.Module, indices: set[int]) -> str:
        first = self._parameters[min(indices)]
        return next((name for name, p in module.named_parameters() if p is first), "a parameter")
