"""A dispatch mode that leaves ``torch.compile`` on, and what an operator's schema says."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, TypeVar, cast

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

F = TypeVar("F", bound=Callable[..., Any])
Handler = Callable[[Any, Sequence[Any], dict[str, Any]], Any]

# Within this, no dispatch mode sees an operator.
without_modes: Callable[[], AbstractContextManager[Any]] = torch._C._DisableTorchDispatch


def never_compiled(function: F) -> F:
    """Keep Dynamo out of a callback that torch may call from within a compiled function."""
    frames = torch._C._dynamo.eval_frame
    if not hasattr(frames, "set_code_exec_strategy"):  # torch 2.6
        return cast(F, torch.compiler.disable(function))  # type: ignore[no-untyped-call]
    # Unlike `torch.compiler.disable`, this costs nothing a call and does not import Dynamo.
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


class OperatorMode(TorchDispatchMode):
    """Sends each operator on plain tensors through ``handler``, compiled code staying compiled."""

    supports_higher_order_operators = True

    def __init__(self, handler: Handler) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._handler = handler

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    @classmethod
    def is_infra_mode(cls) -> bool:
        # Before `ignore_compile_internals` existed, Dynamo tolerated only these.
        return not hasattr(TorchDispatchMode, "ignore_compile_internals")

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    @never_compiled
    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if not types:
            return self._handler(func, args, kwargs or {})
        # A wrapper such as DTensor runs first, and its operators on local tensors come back here.
        if any(hasattr(kind, "__tensor_flatten__") for kind in types):
            return NotImplemented
        if all(kind.__torch_dispatch__ is torch.Tensor.__torch_dispatch__ for kind in types):
            return self._handler(func, args, kwargs or {})
        return func(*args, **(kwargs or {}))


@dataclass(frozen=True)
class Schema:
    """What an operator declares.

    Attributes:
        namespace: Such as ``aten``, ``c10d`` or ``higher_order``.
        name: Without the namespace and the overload.
        arguments: The names of all arguments, in order.
        written: Those that it edits.
        outputs: Those of the written ones that are ``out=`` arguments.
    """

    namespace: str
    name: str
    arguments: tuple[str, ...] = ()
    written: tuple[str, ...] = ()
    outputs: tuple[str, ...] = ()
    is_random: bool = False
    is_pointwise: bool = False


def schema_of(operator: Any) -> Schema:
    """The schema of an operator, as a dispatch mode receives it."""
    if isinstance(operator, torch._ops.HigherOrderOperator):
        return Schema("higher_order", operator.name())  # type: ignore[no-untyped-call]
    namespace, _, name = operator._schema.name.partition("::")
    arguments = operator._schema.arguments
    written = [one for one in arguments if one.alias_info is not None and one.alias_info.is_write]
    return Schema(
        namespace,
        name,
        arguments=tuple(one.name for one in arguments),
        written=tuple(one.name for one in written),
        outputs=tuple(one.name for one in written if one.kwarg_only),
        is_random=torch.Tag.nondeterministic_seeded in operator.tags,
        is_pointwise=torch.Tag.pointwise in operator.tags,
    )


def tensors_in(values: Any) -> list[torch.Tensor]:
    """The tensors among an operator's arguments, some of which are lists."""
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor)]
