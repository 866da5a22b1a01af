"""Runs an operator so that what it allocates, results and workspaces alike, can overflow.

A kernel gets its memory by calling other operators, in the end ``empty``, ``empty_strided`` and
``resize_``. Normally a dispatch mode sees none of these. Here the kernel is called directly with a
mode in force, which serves them. It is the kernel that would have run anyway, so it gives the same
bits, and shapes that depend on the data need no special case.
"""

import itertools
import math
import threading
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lightning_memguard._compat.dispatch import (
    OperatorMode,
    is_dense,
    open_kernel,
    set_mkldnn_enabled,
    unobserved,
    with_numbers_wrapped,
)
from lightning_memguard.offloading.operators import Call, rule_for, shortage_of
from lightning_memguard.offloading.placement import Placement

_aten = torch.ops.aten
_EMPTY, _EMPTY_STRIDED = _aten.empty.memory_format, _aten.empty_strided.default
_RESIZE = _aten.resize_.default
_CONV_BACKWARD = _aten._slow_conv2d_backward.output_mask
# These use their scalar result for the terms first, and warn unless it is empty.
_RESIZING_LOSSES = (_aten.mse_loss.out, _aten.smooth_l1_loss.out)


class _Thread(threading.local):
    # Meanwhile a kernel holds raw pointers, so no storage may move.
    is_in_kernel = False


thread = _Thread()


class KernelRun:
    """An allocation of ``threshold_bytes`` or more on ``device`` goes straight to overflow memory.

    A smaller one does if it fails. ``largest`` has the bytes, shape and dtype of the largest.
    """

    def __init__(self, placement: Placement, device: torch.device, threshold_bytes: float) -> None:
        self._placement, self._device, self._threshold_bytes = placement, device, threshold_bytes
        self.largest: tuple[int, tuple[int, ...] | None, torch.dtype | None] = 0, None, None

    def __call__(self, call: Call) -> Any:
        was_in_kernel, thread.is_in_kernel = thread.is_in_kernel, True
        had_mkldnn = bool(torch.backends.mkldnn.enabled)
        # Mkldnn's convolutions allocate unseen. Torch's own round differently, so they come last.
        if self._threshold_bytes == 1 and "conv" in call.rule.schema.name:
            set_mkldnn_enabled(False)
        try:
            return self._open(call)
        finally:
            thread.is_in_kernel = was_in_kernel
            set_mkldnn_enabled(had_mkldnn)

    def _open(self, call: Call) -> Any:
        if extent := self._extent(call):
            return self._allocate(call, *extent)
        kernel = open_kernel(call.rule.operator, call.device, call.tensors)
        if kernel is None or call.kwargs.get("layout") not in (None, torch.strided):
            return call()
        with OperatorMode(self._run_inner):
            try:
                return kernel(*call.args, **call.kwargs)
            except MemoryError:
                if call.rule.operator is not _CONV_BACKWARD or not call.args[-1][0]:
                    raise
            return _conv_backward(*call.args)

    def _run_inner(self, operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        call = Call(rule_for(operator), with_numbers_wrapped(operator, args), kwargs)
        if call.rule.is_collective:
            return self._placement.run_collective(call)
        if operator in _RESIZING_LOSSES:
            kwargs["out"].resize_(0)
            return self._open(call)
        is_large = (extent := self._extent(call)) and extent[0] >= self._threshold_bytes
        if not (is_large or call.needs_memory_ahead()):
            try:
                return call()
            except (RuntimeError, MemoryError) as error:
                if not ((found := shortage_of(error)) and found.retry_safe and call.can_retry()):
                    raise
            call.undo()
        return self._open(call)

    def _extent(self, call: Call) -> tuple[int, tuple[int, ...], torch.dtype] | None:
        """The storage's bytes, the shape and the dtype, if the call is an allocation to serve."""
        operator, args, kwargs = call.rule.operator, call.args, call.kwargs
        if operator is _RESIZE and is_dense(args[0]) and args[0].untyped_storage().resizable():
            shape, dtype, offset = args[1], args[0].dtype, args[0].storage_offset()
        elif operator is _EMPTY or operator is _EMPTY_STRIDED:
            shape, dtype, offset = args[0], kwargs.get("dtype") or torch.get_default_dtype(), 0
        else:
            return None
        is_plain = kwargs.get("layout") in (None, torch.strided) and not kwargs.get("pin_memory")
        is_here = call.device == self._device and kwargs.get("device") != torch.device("meta")
        if not (is_plain and is_here and (count := math.prod(shape))):
            return None
        if operator is _EMPTY_STRIDED:
            count = 1 + sum((size - 1) * stride for size, stride in zip(*args, strict=True))
        return (offset + count) * dtype.itemsize, tuple(shape), dtype

    def _allocate(self, call: Call, nbytes: int, shape: tuple[int, ...], dtype: torch.dtype) -> Any:
        if nbytes > self.largest[0]:
            self.largest = nbytes, shape, dtype
        with unobserved():
            is_new = call.rule.operator is not _RESIZE
            tensor = torch.empty(0, dtype=dtype, device=self._device) if is_new else call.args[0]
            storage = tensor.untyped_storage()
            if nbytes <= storage.nbytes() or self._placement.resize_outside(storage, nbytes):
                if call.rule.operator is _EMPTY_STRIDED:
                    return tensor.set_(storage, 0, *call.args)
                return _RESIZE(tensor, shape, memory_format=call.kwargs.get("memory_format"))
        return call()


def _conv_backward(*args: Any) -> tuple[Tensor, Tensor, Tensor]:
    """The product and sums of the CPU's kernel, which gets its large workspace with ``new``."""
    gradient, images, weight, size, stride, (top, left), (_, *wanted) = args
    _, for_weight, for_bias = _CONV_BACKWARD(*args[:-1], [False, *wanted])
    for_images, (height, width) = torch.empty_like(images), images.shape[2:]
    offsets = list(itertools.product(*map(range, size)))
    is_channels_last = not (images.is_contiguous() and weight.is_contiguous())
    for target, source in zip(for_images, gradient, strict=True):
        if is_channels_last:
            columns = source.flatten(1).T.contiguous() @ weight.permute(0, 2, 3, 1).flatten(1)
            columns = columns.view(*source.shape[1:], *size, -1).permute(4, 2, 3, 0, 1)
        else:
            columns = weight.flatten(1).T @ source.flatten(1).contiguous()
            columns = columns.view(-1, *size, *source.shape[1:])
        padded = target.new_zeros(len(target), height + 2 * top, width + 2 * left)
        for y, x in reversed(offsets) if is_channels_last else offsets:
            window = padded[:, y :: stride[0], x :: stride[1]]
            window[:, : source.shape[1], : source.shape[2]].add_(columns[:, y, x])
        target.copy_(padded[:, top : top + height, left : left + width])
    return for_images, for_weight, for_bias
