"""Reads from the live frames of a traceback which layer was running, and what they hold."""

from collections.abc import Iterator, Sequence
from types import FrameType
from typing import Any

from torch import Tensor, nn

from lightning_memguard._compat.graphs import node_of, saved_fields, saved_values
from lightning_memguard.memory.breakdown import Kind
from lightning_memguard.memory.owners import Owned, tensors_within

_MOST_NODES = 100_000


def running_layer(frames: Sequence[FrameType], module: nn.Module) -> str:
    """The name of the innermost layer of a model that has a method among the frames."""
    names = {id(layer): name for name, layer in module.named_modules()}
    found = (names.get(id(frame.f_locals.get("self"))) for frame in reversed(frames))
    return next(filter(None, found), "")


def local_tensors(frames: Sequence[FrameType]) -> Iterator[Owned]:
    """What the graphs of the frames' tensors have saved, and then those tensors themselves."""
    variables = [
        Owned(tensor, Kind.OTHER, source=f"{name} in {frame.f_code.co_name}")
        for frame in frames
        for name, value in list(frame.f_locals.items())
        if name != "self"
        for tensor in tensors_within(value, depth=2)
    ]
    yield from _saved_for([each.tensor for each in variables])
    yield from variables


def _saved_for(tensors: Sequence[Tensor]) -> Iterator[Owned]:
    pending = [node_of(tensor) for tensor in tensors]
    seen: set[Any] = {None}
    fields: dict[type, list[str]] = {}
    while pending and len(seen) < _MOST_NODES:
        if (node := pending.pop()) not in seen:
            seen.add(node)
            pending += [child for child, _ in node.next_functions]
            if type(node) not in fields:
                fields[type(node)] = saved_fields(type(node))
            for saved in saved_values(node, fields[type(node)]):
                if isinstance(saved, Tensor):
                    yield Owned(saved, Kind.ACTIVATIONS, source=f"saved for {node.name()}")
