"""Modes that watch or change every operation of a pass."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._ops import HigherOrderOperator

from lightning_memguard._compat.dispatch import OperatorMode, resume_autocast

Operation = Callable[..., Any]


class OperationFilter(OperatorMode):
    """Sends each operation through ``handle``, by its namespace and name."""

    def __init__(self) -> None:
        super().__init__(self._call)

    def handle(
        self, name: str, operation: Operation, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> Any:
        """Run the operation called ``name``, such as ``aten::randn``."""
        raise NotImplementedError

    def _call(self, operation: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if is_higher_order(operation):
            return self.handle(operation.name(), operation, args, kwargs)
        if operation.namespace != "aten":
            resume_autocast()  # A custom operator's own code would otherwise run without it.
        return self.handle(operation._schema.name, operation, args, kwargs)


def is_higher_order(function: object) -> bool:
    """Whether an operator takes functions, as ``flex_attention`` does."""
    return isinstance(function, HigherOrderOperator)


def is_random(operation: Any) -> bool:
    """Whether an operation can draw from a random generator."""
    return torch.Tag.nondeterministic_seeded in getattr(operation, "tags", ())


def named_arguments(operation: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    """An operation's arguments under the names of its schema, in order and with their defaults."""
    named = {argument.name: argument.default_value for argument in operation._schema.arguments}
    return {**named, **dict(zip(named, args, strict=False)), **kwargs}
