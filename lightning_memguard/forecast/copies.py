"""Keeps the elements of tensors while a dry run changes them."""

import os
from collections.abc import Callable
from functools import partial
from typing import IO

import torch
from torch import Tensor, nn


class Copies:
    """Copies go to host memory while there is room to spare, and to a file after that.

    Args:
        spare_bytes: How much host memory they may take.
        file: An empty temporary file.
    """

    def __init__(self, spare_bytes: int, file: IO[bytes]) -> None:
        self._spare_bytes, self._file = spare_bytes, file

    def keep(self, tensor: Tensor) -> Callable[[], Tensor]:
        """Copy a tensor, and return what fetches the copy."""
        is_plain = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided
        if not is_plain or tensor.is_quantized or tensor.nbytes <= max(self._spare_bytes, 0):
            copy = tensor.detach().to("cpu", copy=True)
            self._spare_bytes -= tensor.nbytes if is_plain else 0
            return lambda: copy
        position = self._file.seek(0, os.SEEK_END)
        self._file.write(_bytes_of(tensor.detach().cpu().contiguous()))
        return partial(self._read, position, tensor.shape, tensor.dtype)

    def _read(self, position: int, shape: torch.Size, dtype: torch.dtype) -> Tensor:
        tensor = torch.empty(shape, dtype=dtype, device="cpu")
        self._file.seek(position)
        self._file.readinto(_bytes_of(tensor))  # type: ignore[attr-defined]
        return tensor


def _bytes_of(tensor: Tensor) -> memoryview:
    return tensor.view(-1).view(torch.uint8).numpy().data
