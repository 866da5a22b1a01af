"""Exchanges the memory behind a storage, and sees allocations that no operator makes."""

import contextlib
import ctypes
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import UntypedStorage

from lightning_memguard._compat.dispatch import never_compiled

# A `c10::StorageImpl` opens with a vtable and its reference counts. Its `DataPtr` follows, as an
# address, a deleter with its argument and a device, and then its size.
_HEADER_BYTES = 16
_Memory = ctypes.c_uint64 * 5
_resize = UntypedStorage.resize_
_resizers: list[Callable[[UntypedStorage, int], Any]] = []
_lock = threading.Lock()


def swap_memory(first: UntypedStorage, second: UntypedStorage) -> None:
    """Exchange the memory of two storages on one device. All their views follow.

    Torch's own ``_swap_data_ptr_`` is recent, and also exchanges the flag that lets a storage be
    resized. That flag must stay: ``resize_`` needs it, and ``numpy()`` clears it to say that the
    address is in use elsewhere.
    """
    one, other = _memory_of(first), _memory_of(second)
    one[:], other[:] = other[:], one[:]


def _memory_of(storage: UntypedStorage) -> "ctypes.Array[ctypes.c_uint64]":
    memory = _Memory.from_address(storage._cdata + _HEADER_BYTES)
    if (storage.data_ptr(), storage.nbytes()) != (memory[0], memory[-1]):
        raise OSError(f"tensors cannot be moved in torch {torch.__version__}")
    return memory


def resize_storage(storage: UntypedStorage, nbytes: int) -> Any:
    """``storage.resize_`` as torch has it."""
    return _resize(storage, nbytes)


@contextlib.contextmanager
def resizing_with(resize: Callable[[UntypedStorage, int], Any]) -> Iterator[None]:
    """Replace ``storage.resize_``, with which FSDP allocates, and which no dispatch mode sees."""
    with _lock:
        _resizers.append(resize)
        UntypedStorage.resize_ = _replaced_resize  # type: ignore[method-assign]
    try:
        yield
    finally:
        with _lock:
            _resizers.remove(resize)
            if not _resizers:
                del UntypedStorage.resize_


@functools.wraps(_resize)
@never_compiled
def _replaced_resize(storage: UntypedStorage, nbytes: int) -> Any:
    # Autograd's threads inherit dispatch modes. Other threads have none, and are left alone.
    is_watched = _resizers and torch._C._len_torch_dispatch_stack()
    return (_resizers[-1] if is_watched else _resize)(storage, nbytes)
