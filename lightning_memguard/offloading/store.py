"""Keeps copies of tensors in host memory, or in a file when the host is short of it."""

import ctypes
import errno
import os
import threading
from collections import Counter
from collections.abc import Iterator

import torch
from torch import Tensor

from lightning_memguard._compat.dispatch import without_modes
from lightning_memguard.diagnosis.classify import classify
from lightning_memguard.offloading.spill_file import Extent, SpillFile
from lightning_memguard.probes.host import HostProbe
from lightning_memguard.units import MIB, format_bytes

# Passing a limit on host memory is a SIGKILL, and loaders and other ranks grow meanwhile.
_HOST_SHARE = 0.8
# Between a device and the file, data passes through a host buffer of this size.
_STAGING_BYTES = 4 * MIB


class Stored:
    """A copy of a tensor. Dropping it gives its space back."""

    def __init__(self, tensor: Tensor, copy: Tensor | Extent) -> None:
        self._copy = copy
        self._shape, self._stride = tensor.shape, tensor.stride()
        self._dtype, self._device = tensor.dtype, tensor.device

    def load(self) -> Tensor:
        """A new tensor with the values, the strides and the device of the original."""
        tensor = torch.empty_strided(
            self._shape, self._stride, dtype=self._dtype, device=self._device
        )
        with without_modes():
            data = _bytes_of(tensor)
            if isinstance(self._copy, Tensor):
                data.copy_(self._copy)
            elif data.is_cpu:
                self._copy.read(0, _buffer(data))
            else:
                for start, part, staging in _staged(data):
                    self._copy.read(start, _buffer(staging))
                    part.copy_(staging)
        return tensor


class Store:
    """Takes copies of dense tensors. The file is made on first use, and has no name.

    Args:
        directory: The folder of the file. The default is the system's temporary folder.
        host_limit_bytes: A limit on host memory beside the machine's and the cgroup's.
    """

    def __init__(
        self,
        directory: str | os.PathLike[str] | None = None,
        *,
        host_limit_bytes: int | None = None,
    ) -> None:
        self._directory = directory
        self._host = HostProbe(host_limit_bytes)
        self._credit_bytes: Counter[bool] = Counter()
        self._file: SpillFile | None = None
        self._lock = threading.Lock()

    def put(self, tensor: Tensor) -> Stored:
        """Copy a tensor. Raises `OSError`, with the reason in words, if there is no place."""
        with self._lock, without_modes():
            tensor = tensor.detach().resolve_conj().resolve_neg()
            data = _bytes_of(tensor)
            try:
                copy = None if data.is_cpu else self._to_host(data)
                return Stored(tensor, self._to_file(data) if copy is None else copy)
            except (RuntimeError, MemoryError) as error:
                if classify(error) is None:
                    raise
        raise OSError(errno.ENOMEM, "too little host memory is left to write to a file")

    def close(self) -> None:
        """Close the file. What was written to it cannot be loaded afterwards."""
        if self._file is not None:
            self._file.close()
            self._file = None

    def _to_host(self, data: Tensor) -> Tensor | None:
        if not self._claim_host(len(data), in_process=True):
            return None
        try:
            return data.cpu()
        except (RuntimeError, MemoryError) as error:
            if classify(error) is None:
                raise
            return None

    def _to_file(self, data: Tensor) -> Extent:
        if self._file is None:
            self._file = SpillFile(self._directory)
        # What is written stays in the host's memory: on a tmpfs for good, else until it is flushed.
        host_has_room = self._claim_host(len(data), in_process=False)
        if self._file.is_in_memory and not host_has_room:
            raise OSError(
                errno.ENOMEM,
                f"too little host memory is left for {format_bytes(len(data))} more, "
                f"and {self._file.directory} is in memory (tmpfs), not on a disk",
            )
        extent = self._file.reserve(len(data))
        if data.is_cpu and host_has_room:
            extent.write(0, _buffer(data))
            return extent
        for start, part, staging in _staged(data):
            extent.write(start, _buffer(part if part is staging else staging.copy_(part)))
            if not host_has_room:
                self._file.flush()
        return extent

    def _claim_host(self, size: int, *, in_process: bool) -> bool:
        """Whether the host has room for this much more, which then counts as taken.

        A file's pages are not the process's own, so ``ulimit`` does not count them.
        """
        if size > self._credit_bytes[in_process]:
            limits = [
                one for one in self._host.read().limits if in_process or one.source != "ulimit"
            ]
            room = min(int(_HOST_SHARE * one.limit_bytes) - one.used_bytes for one in limits)
            if size > room:
                return False
            # A reading is slow, but the other ranks of this machine share the same room.
            self._credit_bytes[in_process] = max(size, room // 16)
        self._credit_bytes[in_process] -= size
        return True


def _bytes_of(tensor: Tensor) -> Tensor:
    """The memory from a tensor's first element to its last, without a copy."""
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    span = 1 + sum((size - 1) * stride for size, stride in steps) if tensor.numel() else 0
    return tensor.as_strided((span,), (1,)).view(torch.uint8)


def _buffer(data: Tensor) -> memoryview:
    # `numpy()` would mark the storage as not resizable, for good.
    return memoryview((ctypes.c_char * len(data)).from_address(data.data_ptr()))


def _staged(data: Tensor) -> Iterator[tuple[int, Tensor, Tensor]]:
    """Each part's position, the part, and host memory of its size: on the host, the part itself."""
    size = 0 if data.is_cpu else min(len(data), _STAGING_BYTES)
    staging = torch.empty(size, dtype=torch.uint8, device="cpu")
    for start in range(0, len(data), _STAGING_BYTES):
        part = data[start : start + _STAGING_BYTES]
        yield start, part, part if data.is_cpu else staging[: len(part)]
