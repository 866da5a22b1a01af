"""Finds the tensors that have an owner: the model, an optimizer, the batch or a stack frame."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from types import FrameType, ModuleType
from typing import Any

import torch
from torch import Tensor, UntypedStorage, nn
from torch.optim import Optimizer

from lightning_memguard._compat.graphs import node_of, saved_fields, saved_values, storage_of
from lightning_memguard._compat.modules import BUILT_IN_ATTRIBUTES
from lightning_memguard._compat.tracking import dense_parts
from lightning_memguard.containers import children
from lightning_memguard.memory.breakdown import Allocation, Breakdown, Kind

_DEEPEST, _MOST_NODES = 5, 100_000


@dataclass(frozen=True)
class Owned:
    """A tensor, with the names that it gets in a breakdown."""

    tensor: Tensor
    kind: Kind
    layer: str = ""
    source: str = ""

    def allocations(self, device: torch.device) -> Iterator[tuple[UntypedStorage, Allocation]]:
        """Its storages on a device. A sparse tensor has several, and of a DTensor one is local."""
        for part in () if nn.parameter.is_lazy(self.tensor) else dense_parts(self.tensor):
            if part.device.type == device.type and (found := storage_of(part)) is not None:
                storage, shape = found[1], None if part.is_nested else tuple(part.shape)
                names = self.layer, self.source, shape, str(part.dtype).removeprefix("torch.")
                yield storage, Allocation(self.kind, storage.nbytes(), *names)


def training_state(module: nn.Module, optimizers: Iterable[Optimizer]) -> Iterator[Owned]:
    """Weights with buffers, gradients and the optimizers' state."""
    layers: dict[int, str] = {}
    for path, tensor in (*module.named_parameters(), *module.named_buffers()):
        layer, _, name = path.rpartition(".")
        layers[id(tensor)] = layer
        yield Owned(tensor, Kind.WEIGHTS, layer, name)
        if tensor.is_leaf and tensor.grad is not None:
            yield Owned(tensor.grad, Kind.GRADIENTS, layer, f"{name}.grad")
    for optimizer in optimizers:
        for parameter, state in list(optimizer.state.items()):
            for name, value in state.items() if isinstance(state, Mapping) else [("", state)]:
                for tensor in tensors_within(value):
                    yield Owned(tensor, Kind.OPTIMIZER_STATE, layers.get(id(parameter), ""), name)


def batch_tensors(batch: Any) -> Iterator[Owned]:
    return (Owned(tensor, Kind.BATCH) for tensor in tensors_within(batch))


def kept_tensors(module: nn.Module) -> Iterator[Owned]:
    """The tensors in the plain attributes of a model and its layers, such as a list of outputs."""
    for path, layer in module.named_modules(prefix=type(module).__name__):
        for name, value in list(vars(layer).items()):
            if name not in BUILT_IN_ATTRIBUTES:
                for tensor in tensors_within(value):
                    yield Owned(tensor, Kind.KEPT, f"{path}.{name}")


def breakdown_of(owned: Iterable[Owned], device: torch.device) -> Breakdown:
    """The storages of some tensors, each under the name of the first tensor that has it."""
    found: dict[UntypedStorage, Allocation] = {}
    for each in owned:
        for storage, allocation in each.allocations(device):
            found.setdefault(storage, allocation)
    return Breakdown(tuple(found.values()))


def tensors_within(value: Any, depth: int = _DEEPEST) -> Iterator[Tensor]:
    """The tensors in containers, and in the attributes of objects such as a graph."""
    if isinstance(value, Tensor):
        yield value
    elif depth and not isinstance(value, nn.Module | Optimizer | ModuleType | type):
        items = children(list(value) if isinstance(value, deque) else value)
        for item in list((getattr(value, "__dict__", {}) if items is None else items).values()):
            yield from tensors_within(item, depth - 1)


def running_layer(frames: Sequence[FrameType], module: nn.Module) -> str:
    """The name of the innermost layer of a model that has a method among the frames."""
    names = {id(layer): name for name, layer in module.named_modules()}
    found = (names.get(id(frame.f_locals.get("self"))) for frame in reversed(frames))
    return next(filter(None, found), "")


def local_tensors(frames: Sequence[FrameType]) -> Iterator[Owned]:
    """What the graphs of the frames' tensors have saved, and then those tensors themselves."""
    variables = [
        Owned(tensor, Kind.OTHER, source=f"{name} in {frame.f_code.co_name}{_origin(tensor)}")
        for frame in frames
        for name, value in list(frame.f_locals.items())
        if name != "self"
        for tensor in tensors_within(value, depth=2)
    ]
    yield from _saved_for([each.tensor for each in variables])
    yield from variables


def _origin(tensor: Tensor) -> str:
    """Marks a product of batched matrices, such as attention's scores. ``matmul`` gives a view."""
    node = node_of(tensor)
    if node is not None and node.name().startswith("UnsafeView"):
        node = node.next_functions[0][0]
    return " (from bmm)" if node is not None and "bmm" in node.name().lower() else ""


def _saved_for(tensors: Sequence[Tensor]) -> Iterator[Owned]:
    pending = [node_of(tensor) for tensor in tensors]
    seen: set[Any] = {None}
    fields_of: Callable[[type], list[str]] = cache(saved_fields)
    while pending and len(seen) < _MOST_NODES:
        if (node := pending.pop()) not in seen:
            seen.add(node)
            pending += [child for child, _ in node.next_functions]
            for saved in saved_values(node, fields_of(type(node))):
                if isinstance(saved, Tensor):
                    yield Owned(saved, Kind.ACTIVATIONS, source=f"saved for {node.name()}")
