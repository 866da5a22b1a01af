"""Decides whether an operator that failed can be run again, and undoes what it has begun."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lightning_memguard._compat.dispatch import Schema, schema_of, tensors_in, without_modes

# In-place operators whose result does not depend on what their target held.
_OVERWRITING = frozenset(
    {"copy_", "fill_", "zero_", "resize_", "resize_as_", "_foreach_copy_", "_foreach_zero_"}
)
# Batch norm edits these, and most of its schemas do not say so.
_STATISTICS = ("running_mean", "running_var")
_COLLECTIVE_NAMESPACES = ("c10d", "symm_mem", "_dtensor")


@dataclass(frozen=True)
class RetryRule:
    """What it takes to run one operator twice.

    Attributes:
        is_opaque: It may talk to other ranks, or run code with effects of its own.
        draws: It may draw random numbers.
        state: The arguments that it edits on the side, which are small enough to copy.
        targets: The arguments that it is called to write to.
        needs_snapshot: Whether anything has to be recorded before it runs.
    """

    schema: Schema
    is_opaque: bool
    draws: bool
    state: tuple[str, ...]
    targets: tuple[str, ...]
    needs_snapshot: bool

    def can_retry(self, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
        """Whether a second call gives what the first would have, however far that got."""
        if self.is_opaque or not self.targets:
            return not self.is_opaque
        schema, values = self.schema, self._by_name(args, kwargs)
        targets = tensors_in([values.pop(name, None) for name in self.targets])
        inputs = tensors_in(values)
        if any(tensor.layout is not torch.strided for tensor in targets + inputs):
            return False
        if schema.outputs or schema.name in _OVERWRITING or schema.is_random:
            written = {id(tensor.untyped_storage()) for tensor in targets}
            return not any(id(tensor.untyped_storage()) in written for tensor in inputs)
        # A pointwise operator allocates only to convert types, before its kernel starts.
        return schema.is_pointwise and any(one.dtype != targets[0].dtype for one in inputs)

    def snapshot(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Callable[[], None]:
        """Record what a failed call may change. Returns the function that puts it back."""
        values = self._by_name(args, kwargs)
        with without_modes():
            state = [values.get(name) for name in self.state]
            copies = [(one, one.clone()) for one in state if isinstance(one, Tensor)]
            generators = _generators(values) if self.draws else []
            draws = [(read, write, read()) for read, write in generators]

        def restore() -> None:
            with without_modes():
                for tensor, copy in copies:
                    tensor.data.copy_(copy)
                for read, write, before in draws:
                    # Setting CUDA's state reseeds the dropout of cuDNN's recurrent layers.
                    if not torch.equal(read(), before):
                        write(before)

        return restore

    def _by_name(self, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
        return dict(zip(self.schema.arguments, args, strict=False), **kwargs)


@functools.cache
def rule_for(operator: Any) -> RetryRule:
    """The rule for an operator, as a dispatch mode receives it."""
    schema = schema_of(operator)
    is_builtin = schema.namespace in ("aten", "prims")
    if schema.namespace == "higher_order":
        is_opaque, draws = not schema.name.startswith("flex_attention"), False
    else:
        is_collective = any(part in schema.namespace for part in _COLLECTIVE_NAMESPACES)
        takes_group = any("group" in name and name != "groups" for name in schema.arguments)
        is_opaque = not is_builtin and (is_collective or takes_group or bool(schema.written))
        # An extension seldom declares that it is random.
        draws = schema.is_random or not (is_builtin or is_opaque or schema.namespace == "profiler")
    is_in_place = schema.name.endswith("_") or bool(schema.outputs)
    targets = schema.written if is_in_place else ()
    state = () if is_in_place else schema.written
    if is_builtin and "backward" not in schema.name:
        state += tuple(n for n in _STATISTICS if n in schema.arguments and n not in state)
    needs_snapshot = not is_opaque and (draws or bool(state))
    return RetryRule(schema, is_opaque, draws, state, targets, needs_snapshot)


def _generators(values: dict[str, Any]) -> list[tuple[Callable[[], Tensor], Callable[..., Any]]]:
    """The getter and the setter of each generator from which a call may draw."""
    if (generator := values.get("generator")) is not None:
        return [(generator.get_state, generator.set_state)]
    found: list[tuple[Callable[[], Tensor], Callable[..., Any]]] = [
        (torch.get_rng_state, torch.set_rng_state)
    ]
    devices = {one.device for one in values.values() if isinstance(one, Tensor)}
    for device in devices | {values.get("device")}:
        if not isinstance(device, torch.device) or device.type not in ("cuda", "xpu", "mps"):
            continue
        if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            continue
        backend = torch.get_device_module(device)
        read = functools.partial(backend.get_rng_state, device)
        found.append((read, functools.partial(backend.set_rng_state, device=device)))
    return found
