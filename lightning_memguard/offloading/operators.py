"""Decides whether an operator that failed can be run again, and undoes what it has begun."""

import functools
import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lightning_memguard._compat.dispatch import (
    Schema,
    kernel_of,
    schema_of,
    tensors_in,
    without_modes,
)

# In-place operators whose result does not depend on what their target held.
_OVERWRITING = re.compile(
    "(_foreach_)?(copy|fill|zero|resize|resize_as"
    "|bernoulli|cauchy|exponential|geometric|log_normal|normal|random|uniform)_"
)
# In-place operators that may sort or expand their indices.
_EDITS_BY_INDEX = re.compile("(index|scatter|put).*_$")
# Batch norm edits these, and most of its schemas do not say so.
_STATISTICS = frozenset({"running_mean", "running_var"})
_COLLECTIVE_NAMESPACES = ("c10d", "symm_mem", "_dtensor")


@dataclass(frozen=True)
class RetryRule:
    """What it takes to run one operator twice.

    Attributes:
        is_extension: It is not one of torch's own, and may be written in terms of others.
        is_opaque: It may talk to other ranks, or run code with effects of its own.
        draws: It may draw random numbers.
        state: The arguments that it edits on the side, which are small enough to copy.
        needs_room: It may allocate but cannot be run again, so room is made before it runs.
        needs_snapshot: Whether anything has to be recorded before it runs.
    """

    call: Callable[..., Any]
    schema: Schema
    is_extension: bool
    is_opaque: bool
    draws: bool
    state: tuple[str, ...]
    needs_room: bool
    needs_snapshot: bool

    def can_retry(self, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
        """Whether a second call gives what the first would have, however far that got."""
        if self.is_opaque or not (self.schema.is_in_place and self.schema.written):
            return not self.is_opaque
        schema, values = self.schema, self._by_name(args, kwargs)
        targets = tensors_in([values.pop(name, None) for name in schema.written])
        inputs = tensors_in(values)
        if any(tensor.layout is not torch.strided for tensor in targets + inputs):
            return False
        if schema.outputs or _OVERWRITING.fullmatch(schema.name):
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


# By identity, since an operator's hash is slow. Each entry keeps its operator alive.
_rules: dict[int, tuple[Any, RetryRule]] = {}


def rule_for(operator: Any) -> RetryRule:
    """The rule for an operator, as a dispatch mode receives it."""
    if (known := _rules.get(id(operator))) is None:
        known = _rules[id(operator)] = operator, _make_rule(operator)
    return known[1]


def _make_rule(operator: Any) -> RetryRule:
    schema = schema_of(operator)
    is_extension = schema.namespace not in ("aten", "prims", "higher_order")
    if is_extension:
        is_opaque = schema.is_in_place or bool(schema.written) or _is_collective(schema)
    else:
        is_opaque = schema.namespace == "higher_order" and "flex_attention" not in schema.name
    # An extension seldom declares that it is random.
    draws = schema.is_random or is_extension
    state = set(() if schema.is_in_place else schema.written)
    if "backward" not in schema.name:
        state |= _STATISTICS.intersection(schema.arguments)
    return RetryRule(
        kernel_of(operator),
        schema,
        is_extension=is_extension,
        is_opaque=is_opaque,
        draws=draws,
        state=tuple(state),
        needs_room=is_opaque or bool(_EDITS_BY_INDEX.search(schema.name)),
        needs_snapshot=not is_opaque and (draws or bool(state)),
    )


def _is_collective(schema: Schema) -> bool:
    takes_group = any("group" in name and name != "groups" for name in schema.arguments)
    return takes_group or any(part in schema.namespace for part in _COLLECTIVE_NAMESPACES)


def scratch_of(args: Sequence[Any], kwargs: dict[str, Any]) -> Counter[torch.device]:
    """A guess at the bytes that a call allocates on each device: one copy of its arguments."""
    scratch: Counter[torch.device] = Counter()
    for tensor in tensors_in((args, kwargs)):
        if tensor.layout is torch.strided:
            scratch[tensor.device] += tensor.nbytes
    return scratch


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
