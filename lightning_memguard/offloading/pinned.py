"""Overflow memory on CUDA: pinned host memory, which kernels address across the bus.

It bypasses torch's allocator. So it works under a memory fraction and with any allocator backend,
and ``memory_stats`` does not count it as the card's. CUDA guarantees atomics only on managed
memory, but oversubscribing that can thrash or hang a GPU. A self-test checks them here instead.
"""

import ctypes
import functools
import os
import platform
import sys
import weakref
from typing import Any

import torch
from torch import UntypedStorage
from typing_extensions import override

from lightning_memguard._compat.dispatch import unobserved
from lightning_memguard._compat.storages import cuda_runtime
from lightning_memguard.offloading.arena import Arena
from lightning_memguard.units import format_bytes
from lightning_memguard.user_text import headline

_PORTABLE_AND_MAPPED = 3


class PinnedMemory(Arena):
    """Torch's own pinned allocator is not used, since it rounds sizes up to a power of two."""

    @override
    def _map(self, nbytes: int) -> memoryview:
        refusal = f"cannot pin {format_bytes(nbytes)} of host memory"
        self._require_host_memory(nbytes, refusal)
        address, size = ctypes.c_void_p(), ctypes.c_size_t(nbytes)
        with torch.cuda.device(self.device):
            code = cuda_runtime("HostAlloc")(ctypes.byref(address), size, _PORTABLE_AND_MAPPED)
        if code or address.value is None:
            cuda_runtime("GetLastError")()  # Or the next kernel's launch would report it.
            raise OSError(f"{refusal}: the driver refused with error {code}")
        memory = (ctypes.c_ubyte * nbytes).from_address(address.value)
        weakref.finalize(memory, _unpin, self.device, address, os.getpid()).atexit = False
        return memoryview(memory).cast("B")

    @override
    def _wrap(self, block: memoryview) -> UntypedStorage:
        return torch.as_tensor(_DeviceArray(block), device=self.device).untyped_storage()


class _DeviceArray:
    def __init__(self, block: memoryview) -> None:
        self._block = block
        address = ctypes.addressof(ctypes.c_ubyte.from_buffer(block))
        self.__cuda_array_interface__: dict[str, Any] = {
            "shape": (len(block),),
            "typestr": "|u1",
            "data": (address, False),
            "version": 2,
        }


def _unpin(device: torch.device, address: ctypes.c_void_p, owner_pid: int) -> None:
    if os.getpid() == owner_pid:
        with torch.cuda.device(device):
            cuda_runtime("FreeHost")(address)  # It waits for running kernels.


def require_usable(device: torch.device) -> None:
    """Raise `OSError`, with the reason in words, unless this device works in host memory."""
    try:
        reason = _why_unusable(device)
    except RuntimeError as error:  # Most likely the card is full. The next call tries again.
        reason = f"a self-test of this GPU on pinned host memory failed with {headline(error)}"
    if reason is not None:
        raise OSError(reason)


@functools.cache
def _why_unusable(device: torch.device) -> str | None:
    if device.type != "cuda":
        return f"{device.type} devices have no overflow memory"
    if sys.platform == "win32" or "microsoft" in platform.release().lower():
        return "on Windows and WSL the driver itself spills to host memory, which is used up too"
    if torch.cuda.get_device_properties(device).is_integrated:
        return "this GPU shares the host's memory"
    with unobserved(), torch.autocast("cuda", enabled=False):
        if not _computes_correctly(PinnedMemory(device)):
            return "a self-test of this GPU on pinned host memory gave wrong values"
    return None


def _computes_correctly(arena: PinnedMemory) -> bool:
    """A matrix product and contended atomic adds, on integers that every float type holds."""

    def place(values: torch.Tensor) -> torch.Tensor:
        tensor = torch.empty(0, dtype=values.dtype, device=arena.device)
        return tensor.set_(arena.allocate(values.nbytes), 0, values.shape, values.stride()).copy_(
            values
        )

    steps = torch.arange(64 * 64, device="cpu")
    matrix, bins = (steps % 7).float().view(64, 64), steps % 3
    sums = torch.zeros(3, dtype=torch.float32, device="cpu")
    on_card = place(matrix)
    product = torch.mm(on_card, on_card, out=place(matrix))
    added = place(sums).index_add_(0, place(bins), on_card.view(-1))
    sums.index_add_(0, bins, matrix.view(-1))
    expected = matrix.long() @ matrix.long()
    return torch.equal(product.cpu(), expected.float()) and torch.equal(added.cpu(), sums)
