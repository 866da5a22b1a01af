"""A dispatch mode that leaves ``torch.compile`` on, and what an operator's schema says."""

import contextlib
import functools
import itertools
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, TypeVar, cast

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode

F = TypeVar("F", bound=Callable[..., Any])
Handler = Callable[[Any, Sequence[Any], dict[str, Any]], Any]

# Within this, no dispatch mode sees an operator.
without_modes: Callable[[], AbstractContextManager[Any]] = torch._C._DisableTorchDispatch
# The public flag cannot be set after `disable_global_flags`, and `flags()` resets other settings.
set_mkldnn_enabled = torch._C._set_mkldnn_enabled

_exclude_key = torch._C._dispatch_tls_set_dispatch_key_excluded
_CONJUGATE, _NEGATIVE = torch._C.DispatchKey.Conjugate, torch._C.DispatchKey.Negative
_DETACH = torch.ops.aten.detach.default
_DETACH_KERNEL = _DETACH._op
_NO_DISPATCH = Tensor.__torch_dispatch__
_has_storage = torch._C._has_storage


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """Within this, no mode, subclass or ``torch.func`` transform sees or changes an operator."""
    with without_modes(), torch._C.DisableTorchFunction(), torch._C._DisableFuncTorch():
        yield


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
    """Sends each operator on plain tensors through ``handler``, compiled code staying compiled.

    The classes in ``also`` count as plain, although they have a ``__torch_dispatch__``.
    """

    supports_higher_order_operators = True

    def __init__(self, handler: Handler, *, also: tuple[type, ...] = ()) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._handler, self._also = handler, also
        self._raised: BaseException | None = None
        if not hasattr(TorchDispatchMode, "supports_higher_order_operators"):
            _register_with_higher_order_operators(type(self))

    def __exit__(self, kind: Any, error: Any, traceback: Any) -> None:
        super().__exit__(kind, error, traceback)  # type: ignore[no-untyped-call]
        raised, self._raised = self._raised, None
        # TorchScript replaces an error that has passed through Python by one without its text.
        if raised is not None and kind is RuntimeError and "TorchScript interp" in str(error):
            raise raised.with_traceback(traceback) from None

    @staticmethod
    def is_innermost(handler: Handler) -> bool:
        """Whether the first mode to see this thread's operators has that handler."""
        mode = _get_current_dispatch_mode()
        return isinstance(mode, OperatorMode) and mode._handler == handler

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
        is_plain = not types or types == (Tensor,)
        if not is_plain:
            is_plain = all(is_ordinary(kind) or kind in self._also for kind in types)
        # Autograd sends one for each saved tensor, and it allocates nothing.
        if func is _DETACH and is_plain:
            return _DETACH_KERNEL(*args)
        # Torch switches these off under a mode, and a kernel that conjugates lazily, as that of
        # a complex `pinv` does, then gives wrong values. It puts its own settings back afterwards.
        _exclude_key(_CONJUGATE, False)
        _exclude_key(_NEGATIVE, False)
        if is_plain:
            self._raised = None
            try:
                return self._handler(func, args, kwargs or {})
            except BaseException as error:
                self._raised = error
                raise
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


class Schema:
    """What an operator declares. ``call`` is the quickest way to call it."""

    def __init__(self, operator: Any) -> None:
        declared: Any
        if isinstance(operator, torch._ops.HigherOrderOperator):
            declared = torch._C.parse_schema(f"higher_order::{operator.__name__}(Tensor x)->Tensor")
        else:
            declared = operator._schema
        tags = getattr(operator, "tags", ())
        self.call = operator._op if type(operator) is torch._ops.OpOverload else operator
        self.namespace, _, self.name = str(declared.name).partition("::")
        self.arguments: tuple[str, ...] = tuple(one.name for one in declared.arguments)
        written = [one for one in declared.arguments if one.alias_info and one.alias_info.is_write]
        self.written: tuple[str, ...] = tuple(one.name for one in written)
        # Batch norm edits its statistics, and most of its schemas do not say so.
        self.may_edit = bool(written) or "running_mean" in self.arguments
        self.outputs: tuple[str, ...] = tuple(one.name for one in written if one.kwarg_only)
        # It is called for its effect, and not for a new result.
        self.is_in_place = self.name.endswith("_") or bool(self.outputs) or not declared.returns
        self.takes_tensors = any("Tensor" in str(one.type) for one in declared.arguments)
        self.is_random = torch.Tag.nondeterministic_seeded in tags
        self.is_pointwise = torch.Tag.pointwise in tags
        # Its author vouches for the schema, as `torch.library.custom_op` requires.
        self.is_verified = torch.Tag.pt2_compliant_tag in tags
        results = [one.alias_info for one in declared.returns if "Tensor" in str(one.type)]
        self.may_alias = any(alias and not alias.is_write for alias in results)
        # Under inference mode, an operator that may also copy, as `reshape`, arrives whole.
        makes_view = self.may_alias and not has_kernel(operator, "CompositeImplicitAutograd")
        self.is_view = makes_view or (torch.Tag.inplace_view in tags and "resize" not in self.name)
        self.allocates = not self.is_view and (self.may_alias or None in results)


def has_kernel(operator: Any, key: str) -> bool:
    """Whether a kernel is registered for that very dispatch key."""
    is_known = torch._C._dispatch_has_kernel(name := operator.name())
    return is_known and torch._C._dispatch_has_kernel_for_dispatch_key(name, key)


def is_dense(tensor: Tensor) -> bool:
    """Whether a tensor is no more than a storage and strides."""
    is_special = tensor.is_nested or tensor.is_quantized or tensor.is_meta
    return tensor.layout is torch.strided and not is_special


def open_kernel(operator: Any, device: torch.device, tensors: list[Tensor]) -> Any:
    """The kernel that a call would reach, or None. The modes in force see what it calls."""
    layouts = {tensor.layout for tensor in tensors if not is_dense(tensor)}
    if not isinstance(operator, torch._ops.OpOverload):
        return None
    backend = torch._C._dispatch_key_for_device(device.type)
    if not layouts:
        # A structured kernel allocates its results unseen. Its generic twin asks the dispatcher
        # for them, and then calls the same code through the `out=` overload.
        keys = ["CompositeExplicitAutogradNonFunctional", backend]
    elif layouts in ({torch.sparse_coo}, {torch.sparse_csr}):
        keys = [("Sparse" if torch.sparse_coo in layouts else "SparseCsr") + backend]
    elif layouts == {torch.strided} and any(tensor.is_nested for tensor in tensors):
        keys = ["NestedTensor" + backend]
    else:
        return None
    for key in (*keys, "CompositeExplicitAutograd", "CompositeImplicitAutograd"):
        if has_kernel(operator, key):
            return functools.partial(operator._op_dk, getattr(torch._C.DispatchKey, key))
    return None


def with_numbers_wrapped(operator: Any, args: Sequence[Any]) -> Sequence[Any]:
    """A mode gets a kernel's wrapped scalar as a Python number, which few operators take back."""
    is_overload = isinstance(operator, torch._ops.OpOverload)
    if not is_overload or torch._C._should_allow_numbers_as_tensors(operator._opname):
        return args
    wrapped = list(args)
    for index, (value, declared) in enumerate(zip(args, operator._schema.arguments, strict=False)):
        if isinstance(value, int | float | complex) and isinstance(declared.type, torch.TensorType):
            other = next(iter(tensors_in(args)), value)
            with unobserved():
                dtype = torch.result_type(other, value)
                wrapped[index] = torch.tensor(value, dtype=dtype, device="cpu")
    return wrapped


def is_called_by_inductor() -> bool:
    """From a mode's handler: whether compiled code has called the operator."""
    frames = itertools.islice(traceback.walk_stack(sys._getframe(1)), 6)
    return any("extern_kernels" in frame.f_globals for frame, _ in frames)


def tensors_in(values: Any) -> list[Tensor]:
    """The tensors among an operator's arguments, some of which are lists."""
    if isinstance(values, Tensor):
        return [values]
    found: list[Tensor] = []
    if isinstance(values, (list, tuple, dict)):
        for value in values.values() if isinstance(values, dict) else values:
            found += [value] if isinstance(value, Tensor) else tensors_in(value)
    return found


def storages_in(values: Any) -> list[torch.UntypedStorage]:
    """The storages of all tensors among them."""
    return [storage for tensor in tensors_in(values) for storage in storages_of(tensor)]


def storages_of(tensor: Tensor) -> list[torch.UntypedStorage]:
    """A dense tensor's storage, or those inside a wrapper such as DTensor."""
    if type(tensor) is Tensor:
        return [tensor.untyped_storage()] if _has_storage(tensor) else []
    if is_ordinary(type(tensor)):
        with torch._C.DisableTorchFunction():
            return [tensor.untyped_storage()] if _has_storage(tensor) else []
    names = tensor.__tensor_flatten__()[0] if hasattr(tensor, "__tensor_flatten__") else ()
    return storages_in([getattr(tensor, name) for name in names])
