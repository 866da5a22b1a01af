"""Exchanges the memory behind a storage, and sees what happens to it outside any operator."""

import contextlib
import ctypes
import functools
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage

from lightning_memguard._compat.dispatch import never_compiled

# A `c10::StorageImpl` opens with a vtable and its reference counts. Its `DataPtr` follows, as an
# address, a deleter with its argument and a device, and then its size.
_HEADER_BYTES = 16
_Memory = ctypes.c_uint64 * 5
# These use an address at once, or only to compare it.
_KEEPS_NO_ADDRESS = ("torch.", "triton.", "lightning")


def tensors_on(storage: UntypedStorage) -> int:
    """How many tensors, in Python or in C++, are views of a storage."""
    if hasattr(torch._C, "_storage_Use_Count"):
        return torch._C._storage_Use_Count(storage._cdata) - 1
    # Older builds without CUDA do not export it. There the count follows the vtable pointer.
    return ctypes.c_uint32.from_address(storage._cdata + ctypes.sizeof(ctypes.c_void_p)).value - 1


def address_of(storage: UntypedStorage) -> int:
    """As ``data_ptr``, which raises for a storage without memory, and ends copy-on-write."""
    return ctypes.c_uint64.from_address(storage._cdata + _HEADER_BYTES).value


def has_plain_memory(storage: UntypedStorage) -> bool:
    """Whether the memory is an allocator's own block, and not shared, pinned or copy-on-write."""
    address, *deleter = _Memory.from_address(storage._cdata + _HEADER_BYTES)[:3]
    return address != 0 and address in deleter


def swap_memory(first: UntypedStorage, second: UntypedStorage) -> None:
    """Exchange the memory of two storages on one device. All their views follow.

    Torch's own ``_swap_data_ptr_`` is recent, and also exchanges the flag that lets a storage be
    resized. That flag must stay: ``resize_`` needs it, and ``numpy()`` clears it to say that the
    address is in use elsewhere.
    """
    one, other = _memory_of(first), _memory_of(second)
    one[:], other[:] = other[:], one[:]


def _memory_of(storage: UntypedStorage) -> Any:
    memory = _Memory.from_address(storage._cdata + _HEADER_BYTES)
    if (storage.data_ptr(), storage.nbytes()) != (memory[0], memory[-1]):
        raise OSError(f"tensors cannot be moved in torch {torch.__version__}")
    return memory


@functools.cache
def cuda_runtime(name: str) -> Callable[..., int]:
    """A function of the CUDA or HIP runtime that torch has loaded, by its name without prefix."""
    full_name = ("hip" if torch.version.hip else "cuda") + name
    try:
        return ctypes.CDLL(torch._C.__file__)[full_name]
    except AttributeError:
        raise OSError(f"this build of torch does not export {full_name}") from None


class StorageHooks(NamedTuple):
    """What no dispatch mode sees.

    Attributes:
        resize: Replaces ``storage.resize_``, with which FSDP allocates.
        on_export: Gets each tensor whose address another library takes.
    """

    resize: Callable[[UntypedStorage, int], Any]
    on_export: Callable[[Tensor], None]


resize_storage: Callable[[UntypedStorage, int], Any] = UntypedStorage.resize_
_data_ptr, _dlpack = Tensor.data_ptr, Tensor.__dlpack__
_installed: list[StorageHooks] = []
_lock = threading.Lock()


@contextlib.contextmanager
def installed(hooks: StorageHooks) -> Iterator[None]:
    """Apply the hooks, in every thread."""
    with _lock:
        _installed.append(hooks)
        UntypedStorage.resize_ = _hooked_resize  # type: ignore[method-assign, assignment]
        Tensor.data_ptr = _hooked_data_ptr  # type: ignore[method-assign, assignment]
        Tensor.__dlpack__ = _hooked_dlpack  # type: ignore[method-assign, assignment]
    try:
        yield
    finally:
        with _lock:
            _installed.remove(hooks)
            if not _installed:
                del UntypedStorage.resize_, Tensor.data_ptr
                Tensor.__dlpack__ = _dlpack  # type: ignore[method-assign]


@functools.wraps(resize_storage)
@never_compiled
def _hooked_resize(storage: UntypedStorage, nbytes: int) -> Any:
    # Autograd's threads inherit dispatch modes. Other threads have none, and are left alone.
    for hooks in _installed[-1:] if torch._C._len_torch_dispatch_stack() else ():
        return hooks.resize(storage, nbytes)
    return resize_storage(storage, nbytes)


@functools.wraps(_data_ptr)
@never_compiled
def _hooked_data_ptr(tensor: Tensor) -> int:
    caller = sys._getframe(1)
    if caller.f_globals.get("__name__") == "torch._dynamo.eval_frame":  # 2.6's `never_compiled`
        caller = caller.f_back or caller
    # Triton's and Inductor's launchers are generated code, which has no module.
    is_torch = caller.f_globals.get("__name__", "triton.").startswith(_KEEPS_NO_ADDRESS)
    if not is_torch or caller.f_code.co_name == "__cuda_array_interface__":
        _export(tensor)
    return _data_ptr(tensor)


@functools.wraps(_dlpack)
@never_compiled
def _hooked_dlpack(tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
    _export(tensor)
    return _dlpack(tensor, *args, **kwargs)


def _export(tensor: Tensor) -> None:
    for hooks in _installed[-1:]:
        hooks.on_export(tensor)
