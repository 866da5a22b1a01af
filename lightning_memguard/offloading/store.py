"""Keeps copies of tensors in the spill file."""

import os

import torch
from torch import Tensor

from lightning_memguard._compat.dispatch import unobserved
from lightning_memguard.offloading.spill_file import SpillFile


class Stored:
    """A copy of a tensor. Dropping it gives its space back."""

    def __init__(self, tensor: Tensor, file: SpillFile) -> None:
        self._device = tensor.device
        with unobserved():
            strides = torch.empty_like(tensor, device="meta").stride()
            storage = file.allocate(max(1, tensor.nbytes))
            self._copy = torch.empty(0, dtype=tensor.dtype).set_(storage, 0, tensor.shape, strides)
            self._copy.copy_(tensor.detach())

    def load(self) -> Tensor:
        """A new tensor with the values, the strides and the device of the original."""
        return self._copy.to(self._device, copy=True)


class Store:
    """Takes copies of dense tensors."""

    def __init__(
        self,
        directory: str | os.PathLike[str] | None = None,
        *,
        host_limit_bytes: int | None = None,
    ) -> None:
        self._file = SpillFile(directory, host_limit_bytes)

    def put(self, tensor: Tensor) -> Stored:
        """Copy a tensor. Raises `OSError`, with the reason in words, if there is no place."""
        return Stored(tensor, self._file)

    def close(self) -> None:
        """Give back the space that no copy uses."""
        self._file.trim()
