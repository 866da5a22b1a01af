"""What recovery reads from an operator's call, under ``OperatorMode``."""

import sys
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from torch import Tensor
from torch._ops import HigherOrderOperator

from lightning_memguard._compat.dispatch import (
    OperatorMode,
    Schema,
    resume_autocast,
    tensors_in,
)

_STATISTICS = ("running_mean", "running_var")
# By identity, since an operator's hash is slow. Each entry keeps its operator alive.
_schemas: dict[int, tuple[Any, Schema]] = {}


class SchemaHandler(Protocol):
    """Runs one operator, and returns its result."""

    def __call__(
        self,
        schema: Schema,
        run: Callable[..., Any],
        args: Sequence[Any],
        kwargs: dict[str, Any],
        /,
    ) -> Any: ...


def handling_operators(handler: SchemaHandler) -> OperatorMode:
    """A context in which each operator goes through ``handler``."""

    def call(operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if (known := _schemas.get(id(operator))) is None:
            known = _schemas[id(operator)] = operator, Schema(operator)
        if known[1].namespace not in ("aten", "higher_order"):
            resume_autocast()  # A custom operator's own code would otherwise run without it.
        return handler(known[1], operator, args, kwargs)

    return OperatorMode(call)


def with_lost_arguments(function: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """``F.l1_loss`` does not pass its ``weight`` on to a ``TorchFunctionMode``."""
    frame = sys._getframe()
    while frame.f_back is not None and frame.f_code is not getattr(function, "__code__", None):
        frame = frame.f_back
    weight = frame.f_locals.get("weight")
    return kwargs if weight is None else {**kwargs, "weight": weight}


def is_higher_order(function: object) -> bool:
    """Whether an operator takes functions, as ``flex_attention`` does."""
    return isinstance(function, HigherOrderOperator)


def named_arguments(operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    """An operator's arguments under the names of its schema, in order and with their defaults."""
    if is_higher_order(operator):
        return {}
    named = {argument.name: argument.default_value for argument in operator._schema.arguments}
    return {**named, **dict(zip(named, args, strict=False)), **kwargs}


def edited_tensors(schema: Schema, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Tensor]:
    """The arguments whose values a call edits."""
    values = dict(zip(schema.arguments, args, strict=False), **kwargs)
    is_training = values.get("training", values.get("use_input_stats", True))
    is_forward = "backward" not in schema.name and "no_" not in schema.name
    names = (*schema.written, *(_STATISTICS if is_training and is_forward else ()))
    return tensors_in([values.get(name) for name in names])
