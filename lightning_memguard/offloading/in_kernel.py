"""Runs an operator so that what it allocates, results and workspaces alike, can overflow.

A kernel gets its memory by calling other operators, in the end ``empty``, ``empty_strided`` and
``resize_``. Normally a dispatch mode sees none of these. Here the kernel is called directly with a
mode in force, which serves them. It is the kernel that would have run anyway, so it gives the same
bits, and shapes that depend on the data need no special case.
"""

import math
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from lightning_memguard._compat.dispatch import OperatorMode, open_kernel, tensors_in, unobserved
from lightning_memguard.offloading.operators import device_of, oom_message, rule_for
from lightning_memguard.offloading.placement import Placement

_aten = torch.ops.aten
_EMPTY, _EMPTY_STRIDED = _aten.empty.memory_format, _aten.empty_strided.default
_RESIZE = _aten.resize_.default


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
        problem: Why overflow memory was refused.
    """

    def __init__(self, placement: Placement, device: torch.device, threshold_bytes: float) -> None:
        self._placement, self._device, self._threshold_bytes = placement, device, threshold_bytes
        self._largest_bytes = 0
        self.largest: tuple[tuple[int, ...], torch.dtype] | None = None
        self.problem: OSError | None = None

    def __call__(self, operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        was_in_kernel, thread.is_in_kernel = thread.is_in_kernel, True
        try:
            return self._open(operator, args, kwargs)
        finally:
            thread.is_in_kernel = was_in_kernel

    def _open(self, operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if self._is_allocation(operator, args, kwargs):
            return self._allocate(operator, args, kwargs)
        kernel: Callable[..., Any] | None = None
        if all(map(_is_dense, tensors_in((args, kwargs)))):
            kernel = open_kernel(operator, device_of(args, kwargs))
        if kernel is None:
            return rule_for(operator).call(*args, **kwargs)
        with OperatorMode(self._run_inner):
            return kernel(*args, **kwargs)

    def _run_inner(self, operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        rule = rule_for(operator)
        if self._is_allocation(operator, args, kwargs):
            if _extent(operator, args, kwargs)[2] >= self._threshold_bytes:
                return self._allocate(operator, args, kwargs)
        elif not rule.is_pure and rule.needs_memory_ahead(args, kwargs):
            return self._open(operator, args, kwargs)
        restore = rule.snapshot(args, kwargs) if rule.draws or rule.state else None
        try:
            return rule.call(*args, **kwargs)
        except (RuntimeError, MemoryError) as error:
            message = oom_message(error)
            if message is None or not (message.format.retry_safe and rule.can_retry(args, kwargs)):
                raise
        if restore is not None:
            restore()
        return self._open(operator, args, kwargs)

    def _is_allocation(self, operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
        if operator is _RESIZE:
            if not (_is_dense(args[0]) and args[0].untyped_storage().resizable()):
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
            try:
                if nbytes > (storage := tensor.untyped_storage()).nbytes():
                    self._placement.resize_outside(storage, nbytes)
            except OSError as error:
                self.problem = error.with_traceback(None)
            else:
                if operator is _EMPTY_STRIDED:
                    return tensor.set_(storage, 0, *args)
                _RESIZE(tensor, shape, memory_format=kwargs.get("memory_format"))
                return tensor
        return operator(*args, **kwargs)  # type: ignore[no-any-return]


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


def _is_dense(tensor: Tensor) -> bool:
    is_special = tensor.is_nested or tensor.is_quantized or tensor.is_meta
    return tensor.layout is torch.strided and not is_special
