"""Hooks on what autograd saves and on ``storage.resize_``, and who else holds a storage."""

import contextlib
import ctypes
import functools
import sys
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lightning_memguard._compat.dispatch import never_compiled

_autograd: Any = torch._C._autograd
_disable_hooks = _autograd._saved_tensors_hooks_disable
_enable_hooks = _autograd._saved_tensors_hooks_enable
_resize = torch.UntypedStorage.resize_


def storage_key(storage: torch.UntypedStorage) -> int:
    """Identifies a storage for as long as it lives."""
    return int(storage._cdata)


def tensors_on(storage: torch.UntypedStorage) -> int:
    """How many tensors, in Python or in C++, are views of a storage."""
    if hasattr(torch._C, "_storage_Use_Count"):
        return torch._C._storage_Use_Count(storage._cdata) - 1
    # Older builds without CUDA do not export it. There the count follows the vtable pointer.
    return ctypes.c_uint32.from_address(storage._cdata + ctypes.sizeof(ctypes.c_void_p)).value - 1


def is_parameter_view(tensor: Tensor) -> bool:
    """Whether a tensor is a view of a parameter, as the transposed weight of a layer is."""
    # `isinstance` would run the metaclass's Python code.
    return issubclass(type(tensor._base), torch.nn.Parameter)


def compiled_region_that_saves() -> int | None:
    """From a ``pack`` hook itself: a number for the compiled region that calls it, if one does."""
    frame = sys._getframe(1).f_back
    # Before torch 2.14, `Function.apply` has a Python frame of its own.
    if frame is not None and frame.f_globals is vars(torch.autograd.function):
        frame = frame.f_back
    if frame is None or "_aot_autograd" not in frame.f_code.co_filename:
        return None
    return int(_autograd._get_sequence_nr())


@dataclass(frozen=True, eq=False)
class Hooks:
    """Autograd's two hooks, and a function that makes an allocation outside any operator."""

    pack: Callable[[Tensor], Any]
    unpack: Callable[[Any], Tensor]
    allocate: Callable[[Callable[[], Any]], Any]


class _Thread(threading.local):
    hooks: Hooks | None = None
    suspended: Hooks | None = None


_thread = _Thread()
_installed: list[Hooks] = []
_lock = threading.Lock()


@contextlib.contextmanager
def installed(hooks: Hooks) -> Iterator[None]:
    """Apply the hooks, unless others are in force: only the innermost would be called.

    ``torch.func.grad`` and its relatives refuse to run under hooks, so ours step aside for them.
    """
    if not _can_push():
        yield
        return
    with _lock:
        _installed.append(hooks)
        _patch(_disable_around_ours, _enable_and_resume, _resize_with_room)
    _thread.hooks = hooks
    try:
        with torch.autograd.graph.saved_tensors_hooks(hooks.pack, hooks.unpack):
            yield
    finally:
        _thread.hooks = None
        with _lock:
            _installed.remove(hooks)
            if not _installed:
                _patch(_disable_hooks, _enable_hooks, _resize)


def _patch(disable: Any, enable: Any, resize: Any) -> None:
    _autograd._saved_tensors_hooks_disable = disable
    _autograd._saved_tensors_hooks_enable = enable
    torch.UntypedStorage.resize_ = resize  # type: ignore[method-assign]


def _can_push() -> bool:
    if not _autograd._saved_tensors_hooks_is_enabled():
        return False
    try:
        _disable_hooks("")
    except RuntimeError:  # Hooks are in force.
        return False
    finally:
        _enable_hooks()
    return True


def _current() -> Hooks | None:
    if _thread.hooks is None and torch._C._current_graph_task_id() != -1:
        # Autograd's device thread inherits torch's thread-local state, but not Python's.
        return next(reversed(_installed), None)
    return _thread.hooks


@functools.wraps(_disable_hooks)
@never_compiled
def _disable_around_ours(*args: Any, **kwargs: Any) -> None:
    try:
        _disable_hooks(*args, **kwargs)
        return
    except RuntimeError:
        if (hooks := _current()) is None:
            raise
    _autograd._pop_saved_tensors_default_hooks()
    _thread.suspended = hooks
    # This raises again if the user has hooks too, as it would without ours.
    _disable_hooks(*args, **kwargs)


@functools.wraps(_enable_hooks)
@never_compiled
def _enable_and_resume() -> None:
    _enable_hooks()
    if (hooks := _thread.suspended) is not None:
        _thread.suspended = None
        _autograd._push_saved_tensors_default_hooks(hooks.pack, hooks.unpack)


@never_compiled
def _resize_with_room(storage: torch.UntypedStorage, size: int) -> Any:
    """FSDP allocates its unsharded parameters this way, which no dispatch mode sees."""
    resize = functools.partial(_resize, storage, size)
    return resize() if (hooks := _current()) is None else hooks.allocate(resize)
