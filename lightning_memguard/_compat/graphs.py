"""Reads tensors and autograd graphs without running a hook or a subclass's code."""

from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any

import torch

# The dicts in which a module keeps what the user reaches as attributes.
MODULE_TABLES = frozenset({"_modules", "_parameters", "_buffers"})

# The sequence number of a node that accumulates into a leaf.
LEAF_AGE = 2**64 - 1


def plain_tensors() -> AbstractContextManager[Any]:
    """Within this, no ``__torch_function__`` of a subclass or a mode runs."""
    return torch._C.DisableTorchFunction()


def storage_of(tensor: torch.Tensor) -> tuple[int, torch.UntypedStorage] | None:
    """A tensor's storage with its identity, or ``None`` if it has none, as when sparse."""
    try:
        storage = torch.Tensor.untyped_storage(tensor)
    except RuntimeError:
        return None
    return storage._cdata, storage


def node_of(tensor: torch.Tensor) -> Any:
    """A tensor's ``grad_fn``."""
    try:
        return torch.Tensor.grad_fn.__get__(tensor)  # type: ignore[union-attr]
    except RuntimeError:  # A view made without gradients, whose base has changed since.
        return None


def sequence_number(node: Any) -> int:
    """Orders nodes by when they were made."""
    return int(node._sequence_nr())


def saved_fields(node_type: type) -> list[str]:
    """The fields through which ``saved_values`` reads a type of node."""
    return [name for name in dir(node_type) if name.startswith("_raw_saved_")]


def saved_values(node: Any, fields: list[str]) -> Iterator[object]:
    """What a node keeps for backward, still packed: unpacking can rerun a checkpointed block.

    A torch whose saved tensors have no ``data`` shows only the leaves.
    """
    if sequence_number(node) == LEAF_AGE:
        yield getattr(node, "variable", None)
    for field in fields:
        try:
            saved = getattr(node, field)
        except RuntimeError:  # Backward has freed it.
            continue
        for one in saved if isinstance(saved, tuple) else (saved,):
            yield getattr(one, "data", None)
