"""Tells which layer an operator belongs to, in the forward and in the backward pass."""

import math
from bisect import bisect_right
from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

from lightning_memguard._compat.tracking import next_node_number, running_node_number


class LayerTracker:
    """Follows a model's layers through torch's global module hooks.

    ``torch.utils.module_tracker`` follows the backward pass with hooks on every layer's inputs and
    outputs, which change the graph that is to be measured. Autograd numbers its nodes as it makes
    them, so it is enough to note which numbers each layer used.
    """

    def __init__(self, module: nn.Module) -> None:
        self._names = {id(layer): name for name, layer in module.named_modules()}
        self._open: list[str] = []
        self._leading: tuple[int, ...] = ()
        # From the node `_first_nodes[i]` on, the layer `_layers[i]` was the innermost.
        self._first_nodes, self._layers = [-1], [""]

    @contextmanager
    def following(self) -> Iterator[None]:
        """Follow the layers that run in this block."""
        with (
            register_module_forward_pre_hook(self._enter),
            register_module_forward_hook(self._leave, always_call=True),
        ):
            yield

    def current(self) -> str:
        """The innermost layer that is running, or whose gradient is being computed."""
        if self._open:
            return self._open[-1]
        node = running_node_number()
        return "" if node is None else self._layers[bisect_right(self._first_nodes, node) - 1]

    def unflattened(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """A matrix's shape with the batch and length that the running layer has joined into one."""
        is_joined = len(shape) == 2 and self._leading and shape[0] == math.prod(self._leading)
        return (*self._leading, shape[1]) if is_joined else shape

    def _enter(self, layer: nn.Module, args: tuple[object, ...]) -> None:
        if id(layer) in self._names:
            first = args[0] if args and isinstance(layer, nn.Linear) else None
            self._leading = ()
            if isinstance(first, Tensor) and not first.is_nested:
                self._leading = tuple(first.shape[:-1])
            self._open.append(self._names[id(layer)])
            self._note()

    def _leave(self, layer: nn.Module, *_: object) -> None:
        if self._open and self._open[-1] == self._names.get(id(layer)):
            self._open.pop()
            self._leading = ()
            self._note()

    def _note(self) -> None:
        # A checkpointed block runs again on autograd's thread, which counts nodes by itself.
        if running_node_number() is None:
            self._first_nodes.append(next_node_number())
            self._layers.append(self._open[-1] if self._open else "")
