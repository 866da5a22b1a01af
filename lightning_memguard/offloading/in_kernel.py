"""Runs an operator so that what it allocates, results and workspaces alike, can overflow.

A kernel gets its memory by calling other operators, in the end ``empty``, ``empty_strided`` and
``resize_``. Normally a dispatch mode sees none of these. Here the kernel is called directly with a
mode in force, which serves them. It is the kernel that would have run anyway, so it gives the same
bits, and shapes that depend on the data need no special case.
"""

import contextlib
import itertools
import math
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from lightning_memguard._compat.dispatch import (
    OperatorMode,
    is_dense,
    open_kernel,
    unobserved,
    with_numbers_wrapped,
)
from lightning_memguard.offloading.operators import device_of, rule_for, shortage_of
from lightning_memguard.offloading.placement import Placement

_aten = torch.ops.aten
_EMPTY, _EMPTY_STRIDED = _aten.empty.memory_format, _aten.empty_strided.default
_RESIZE = _aten.resize_.default
_CONV_BACKWARD = _aten._slow_conv2d_backward.output_mask


class _Thread(threading.local):
    # Meanwhile a kernel holds raw pointers, so no storage may move.
    is_in_kernel = False


thread = _Thread()


class KernelRun:
    """One call of an operator on ``device``.

    An allocation of ``threshold_bytes`` or more goes straight to overflow memory, and a smaller one
    only if it fails.

    Attributes:
        largest: The shape and dtype of the largest allocation that was to overflow.
    """

    def __init__(self, placement: Placement, device: torch.device, threshold_bytes: float) -> None:
        self._placement, self._device, self._threshold_bytes = placement, device, threshold_bytes
        self._largest_bytes = 0
        self.largest: tuple[tuple[int, ...], torch.dtype] | None = None

    def __call__(self, operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        was_in_kernel, thread.is_in_kernel = thread.is_in_kernel, True
        try:
            return self._open(operator, args, kwargs)
        finally:
            thread.is_in_kernel = was_in_kernel

    def _open(self, operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if self._is_allocation(operator, args, kwargs):
            return self._allocate(operator, args, kwargs)
        kernel = open_kernel(operator, device_of(args, kwargs), args, kwargs)
        if kernel is None:
            return rule_for(operator).call(*args, **kwargs)
        with OperatorMode(self._run_inner), self._without_mkldnn(operator):
            try:
                return kernel(*args, **kwargs)
            except MemoryError:
                if operator is not _CONV_BACKWARD or not args[-1][0]:
                    raise
            return _conv_backward(*args)

    @contextlib.contextmanager
    def _without_mkldnn(self, operator: Any) -> Iterator[None]:
        """Its convolutions allocate unseen. Torch's own round differently, so they come last."""
        backend: Any = torch.backends.mkldnn
        was_enabled = backend.enabled
        if self._threshold_bytes > 1 or "convolution" not in rule_for(operator).schema.name:
            yield
            return
        backend.enabled = False
        try:
            yield
        finally:
            backend.enabled = was_enabled

    def _run_inner(self, operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        rule, args = rule_for(operator), with_numbers_wrapped(operator, args)
        if self._is_allocation(operator, args, kwargs):
            if _extent(operator, args, kwargs)[2] >= self._threshold_bytes:
                return self._allocate(operator, args, kwargs)
        elif rule.is_collective:
            result = rule.call(*args, **kwargs)
            self._placement.fix((args, kwargs, result))
            return result
        elif rule.needs_memory_ahead(args, kwargs):
            return self._open(operator, args, kwargs)
        restore = rule.snapshot(args, kwargs) if rule.draws or rule.state else None
        try:
            return rule.call(*args, **kwargs)
        except (RuntimeError, MemoryError) as error:
            shortage = shortage_of(error)
            if shortage is None or not (shortage.retry_safe and rule.can_retry(args, kwargs)):
                raise
        if restore is not None:
            restore()
        return self._open(operator, args, kwargs)

    def _is_allocation(self, operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
        if operator is _RESIZE:
            if not (is_dense(args[0]) and args[0].untyped_storage().resizable()):
                return False
        elif operator is not _EMPTY and operator is not _EMPTY_STRIDED:
            return False
        is_plain = kwargs.get("layout") in (None, torch.strided) and not kwargs.get("pin_memory")
        is_real = kwargs.get("device") != torch.device("meta")
        return is_plain and is_real and device_of(args, kwargs) == self._device

    def _allocate(self, operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor:
        shape, dtype, nbytes = _extent(operator, args, kwargs)
        if nbytes > self._largest_bytes:
            self._largest_bytes, self.largest = nbytes, (shape, dtype)
        with unobserved():
            is_new = operator is not _RESIZE
            tensor: Tensor = torch.empty(0, dtype=dtype, device=self._device) if is_new else args[0]
            storage = tensor.untyped_storage()
            if nbytes <= storage.nbytes() or self._placement.resize_outside(storage, nbytes):
                if operator is _EMPTY_STRIDED:
                    return tensor.set_(storage, 0, *args)
                _RESIZE(tensor, shape, memory_format=kwargs.get("memory_format"))
                return tensor
        return operator(*args, **kwargs)  # type: ignore[no-any-return]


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


def _extent(
    operator: Any, args: Sequence[Any], kwargs: dict[str, Any]
) -> tuple[tuple[int, ...], torch.dtype, int]:
    """The shape and dtype that an allocation asks for, and the bytes of its storage."""
    if operator is _RESIZE:
        shape, dtype, offset = args[1], args[0].dtype, args[0].storage_offset()
    else:
        shape, dtype, offset = args[0], kwargs.get("dtype") or torch.get_default_dtype(), 0
    if not (count := math.prod(shape)):
        return tuple(shape), dtype, 0
    if operator is _EMPTY_STRIDED:
        count = 1 + sum((size - 1) * stride for size, stride in zip(*args, strict=True))
    return tuple(shape), dtype, (offset + count) * dtype.itemsize
