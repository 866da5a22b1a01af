"""A dispatch mode that leaves ``torch.compile`` on, and what an operator's schema says."""

import functools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, TypeVar, cast

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

F = TypeVar("F", bound=Callable[..., Any])
Handler = Callable[[Any, Sequence[Any], dict[str, Any]], Any]

# Within this, no dispatch mode sees an operator.
without_modes: Callable[[], AbstractContextManager[Any]] = torch._C._DisableTorchDispatch

_exclude_key = torch._C._dispatch_tls_set_dispatch_key_excluded
_CONJUGATE, _NEGATIVE = torch._C.DispatchKey.Conjugate, torch._C.DispatchKey.Negative
_DETACH = torch.ops.aten.detach.default
_DETACH_KERNEL = _DETACH._op
_NO_DISPATCH = Tensor.__torch_dispatch__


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
        self._disguise: tuple[int, type, dict[str, Any]] | None = None
        if not hasattr(TorchDispatchMode, "supports_higher_order_operators"):
            _register_with_higher_order_operators(type(self))

    def disguise_next_alias(self, tensor: Tensor, kind: type, attributes: dict[str, Any]) -> None:
        """Give a class and attributes to the alias that autograd makes of an unpacked tensor.

        Without hooks a custom function gets back the very object that it saved.
        """
        self._disguise = id(tensor), kind, attributes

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
        disguise, self._disguise = self._disguise, None
        is_plain = not types or types == (Tensor,) or all(map(is_ordinary, types))
        # Autograd sends one for each saved tensor, and it allocates nothing.
        if func is _DETACH and is_plain:
            alias = _DETACH_KERNEL(*args)
            if disguise is not None and disguise[0] == id(args[0]):
                _, alias.__class__, alias.__dict__ = disguise
            return alias
        # Torch switches these off under a mode, and a kernel that conjugates lazily, as that of
        # a complex `pinv` does, then gives wrong values. It puts its own settings back afterwards.
        _exclude_key(_CONJUGATE, False)
        _exclude_key(_NEGATIVE, False)
        if is_plain:
            return self._handler(func, args, kwargs or {})
        # A wrapper such as DTensor runs first, and its operators on local tensors come back here.
        if any(hasattr(kind, "__tensor_flatten__") for kind in types):
            return NotImplemented
        return func(*args, **(kwargs or {}))


def _register_with_higher_order_operators(kind: type[OperatorMode]) -> None:
    """Older versions of torch want a rule for each such operator and each class of mode."""

    def rule(operator: Any, mode: OperatorMode, /, *args: Any, **kwargs: Any) -> Any:
        return mode.__torch_dispatch__(operator, (), args, kwargs)

    for operator in torch._ops._higher_order_ops.values():
        operator.python_key_table.setdefault(kind, functools.partial(rule, operator))


def is_ordinary(kind: type[Tensor]) -> bool:
    """Whether torch's own kernels run on a class of tensor, and no ``__torch_dispatch__``."""
    return kind.__torch_dispatch__ is _NO_DISPATCH


def resume_autocast() -> None:
    """Within a mode, switch autocast back on if the caller had it on, until the mode returns."""
    with torch.overrides.enable_reentrant_dispatch():
        enabled = [
            kind for kind in ("cpu", "cuda", "xpu", "mps") if torch.is_autocast_enabled(kind)
        ]
    for kind in enabled:
        torch.set_autocast_enabled(kind, True)


@dataclass(frozen=True)
class Schema:
    """What an operator declares.

    Attributes:
        namespace: Such as ``aten``, ``c10d`` or ``higher_order``.
        name: Without the namespace and the overload.
        arguments: The names of all arguments, in order.
        written: Those that it edits.
        outputs: Those of the written ones that are ``out=`` arguments.
        is_in_place: It is called for its effect, and not for a new result.
    """

    namespace: str
    name: str
    arguments: tuple[str, ...] = ()
    written: tuple[str, ...] = ()
    outputs: tuple[str, ...] = ()
    is_in_place: bool = False
    is_random: bool = False
    is_pointwise: bool = False


def schema_of(operator: Any) -> Schema:
    """The schema of an operator, as a dispatch mode receives it."""
    if isinstance(operator, torch._ops.HigherOrderOperator):
        return Schema("higher_order", operator.name())  # type: ignore[no-untyped-call]
    namespace, _, name = operator._schema.name.partition("::")
    arguments = operator._schema.arguments
    written = [one for one in arguments if one.alias_info is not None and one.alias_info.is_write]
    outputs = tuple(one.name for one in written if one.kwarg_only)
    return Schema(
        namespace,
        name,
        arguments=tuple(one.name for one in arguments),
        written=tuple(one.name for one in written),
        outputs=outputs,
        is_in_place=name.endswith("_") or bool(outputs) or not operator._schema.returns,
        is_random=torch.Tag.nondeterministic_seeded in operator.tags,
        is_pointwise=torch.Tag.pointwise in operator.tags,
    )


def kernel_of(operator: Any) -> Callable[..., Any]:
    """The quickest way to call an operator."""
    return operator._op if type(operator) is torch._ops.OpOverload else operator


def tensors_in(values: Any) -> list[Tensor]:
    """The tensors among an operator's arguments, some of which are lists."""
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor)]
