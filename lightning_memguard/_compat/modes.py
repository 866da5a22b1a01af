"""Modes that watch or change every operation of a pass."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._ops import HigherOrderOperator
from torch.utils._python_dispatch import TorchDispatchMode

Operation = Callable[..., Any]


class OperationFilter(TorchDispatchMode):
    """Sends each operation through ``handle``, by its namespace and name."""

    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Otherwise ``torch.compile`` skips each frame that it meets, and does so for good."""
        return True

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()  # type: ignore[no-untyped-call]

    def handle(
        self, name: str, operation: Operation, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> Any:
        """Run the operation called ``name``, such as ``aten::randn``."""
        raise NotImplementedError

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name = func.name() if is_higher_order(func) else func._schema.name
        return self.handle(name, func, args, kwargs or {})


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
