"""Watches operators, and finds memory for any that runs out of it."""

import contextlib
import math
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from lightning_memguard._compat.dispatch import OperatorMode, is_called_by_inductor, resume_autocast
from lightning_memguard._compat.storages import StorageHooks, installed, resize_storage
from lightning_memguard.offloading import in_kernel, pinned
from lightning_memguard.offloading.headroom import CPU, HOST_BYTES, Headroom
from lightning_memguard.offloading.in_kernel import KernelRun
from lightning_memguard.offloading.operators import (
    Call,
    Shortage,
    rule_for,
    shortage_of,
    unless_out_of_memory,
)
from lightning_memguard.offloading.placement import FailedOperator, Placement, Usage, worth_moving
from lightning_memguard.probes.free_memory import free_bytes, own_limits
from lightning_memguard.probes.overflow import is_in_overflow
from lightning_memguard.units import KIB, MIB

__all__ = ["FailedOperator", "Offloader", "Usage"]

_FAILED = object()
_LONGEST_WAIT_STEPS = 64


class Offloader:
    """Lets operators succeed by placing tensors in slower memory. Use one for a whole run.

    Such a tensor stays on its device, and any operator can use it, also outside ``watch()``.

    Args:
        directory: The folder of the spill file. The default is the system's temporary folder.
        host_limit_bytes: A limit on host memory beside the machine's and the cgroup's.
        long_lived: Gives weights, gradients and optimizer state, in that order. They move if the
            step's own tensors are not enough. It is called only when memory is short.
    """

    def __init__(
        self,
        *,
        directory: str | os.PathLike[str] | None = None,
        host_limit_bytes: int | None = None,
        long_lived: Callable[[], Iterable[Tensor]] = tuple,
    ) -> None:
        self._placement = Placement(directory, host_limit_bytes, long_lived)
        self._headroom = Headroom(self._placement)
        self._on_failure: dict[Usage, Callable[[BaseException], None]] = {}
        self._has_ulimit = self._has_gpu = self._has_brought_back = False
        self._operators = self._bytes_at_last_step = self._quiet_steps = self._wait_steps = 0

    @property
    def overflow_bytes(self) -> int:
        """What tensors have in overflow memory now."""
        return self._placement.overflow_bytes

    @contextlib.contextmanager
    def watch(self, on_failure: Callable[[BaseException], None] | None = None) -> Iterator[Usage]:
        """Within this, each operator succeeds if it possibly can, and has its effect once.

        Args:
            on_failure: Gets the error of an operator other than a collective, before anything is
                done about it. It may raise, to leave the block.
        """
        placement, self._has_ulimit = self._placement, bool(own_limits(CPU))
        if not self._has_gpu and torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
            self._test_gpu()
        operators, noted_bytes = self._operators, placement.noted_bytes
        placement.usages.append(usage := Usage(overflow_bytes=placement.overflow_bytes))
        if on_failure is not None:
            self._on_failure[usage] = on_failure
        try:
            if OperatorMode.is_innermost(self._run_operator):
                yield usage
            else:
                hooks = StorageHooks(self._resize_storage, placement.fix)
                with installed(hooks), OperatorMode(self._run_operator):
                    yield usage
        finally:
            usage.operators = self._operators - operators
            usage.allocated_bytes = placement.noted_bytes - noted_bytes
            self._on_failure.pop(usage, None)
            placement.usages.remove(usage)
            if not placement.usages:
                self._headroom.end_step()
                placement.end_step()

    @property
    def is_idle(self) -> bool:
        """Whether nothing has been moved, and memory has not been short of late."""
        return not (self._placement.offloaded_bytes or self._placement.is_short)

    def bring_back(self) -> None:
        """Between steps: return tensors if memory is free again, and release overflow memory.

        If they soon have to leave again, the next return waits twice as many steps.
        """
        placement = self._placement
        if self.is_idle:
            return
        self._quiet_steps += 1
        if placement.offloaded_bytes > self._bytes_at_last_step:
            if self._quiet_steps > 2 * _LONGEST_WAIT_STEPS:
                self._wait_steps = 0
            elif self._has_brought_back:
                self._wait_steps = min(2 * self._wait_steps + 1, _LONGEST_WAIT_STEPS)
            self._bytes_at_last_step, self._quiet_steps = placement.offloaded_bytes, 0
            self._has_brought_back = False
        if self._quiet_steps >= self._wait_steps:
            self._has_brought_back = True
            self.close()
            placement.is_short = not self._quiet_steps or placement.overflow_bytes > 0

    def close(self) -> None:
        """Return what fits. The rest stays usable, and its memory is released when it dies."""
        storages = self._placement.outside()
        for device in {storage.device for storage in storages}:
            own = [storage for storage in storages if storage.device == device]
            # A part would only take the memory that the next step's own tensors need.
            if sum(map(len, own)) + 2 * HOST_BYTES < free_bytes(device):
                self._placement.move_back(own)
        self._placement.trim()

    def _test_gpu(self) -> None:
        """Run the self-test now, since it needs cuBLAS, which cannot start on a full card."""
        device = torch.device("cuda", torch.cuda.current_device())
        if self._placement.can_serve(device):
            self._has_gpu = True
            with contextlib.suppress(OSError):
                pinned.require_usable(device)

    def _run_operator(self, operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        self._operators += 1
        rule = rule_for(operator)
        if rule.schema.is_view or in_kernel.thread.is_in_kernel:
            return rule.schema.call(*args, **kwargs)
        if rule.is_extension:
            resume_autocast()
        call = Call(rule, args, kwargs)
        if self._has_gpu and self._placement.is_short and (rule.rereads or not rule.is_pure):
            self._prepare_on_gpu(call)
        try:
            if call.needs_memory_ahead():
                result = self._run_once(call)
            elif self._headroom.must_overflow(call):
                result = KernelRun(self._placement, CPU, KIB)(call)
            else:
                result = call()
        except (RuntimeError, MemoryError) as error:
            if (shortage := self._count_failure(error)) is None:
                raise
            for on_failure in [] if rule.is_collective else list(self._on_failure.values()):
                on_failure(error)
            if (result := self._recover(call, shortage)) is _FAILED:
                raise
        if rule.schema.allocates:
            self._placement.note(result)
            if self._has_ulimit:
                self._headroom.keep_on_host(rule, result)
        if rule.rereads and (self._has_ulimit or self._has_gpu) and is_called_by_inductor():
            self._headroom.keep_for_compiled_code((args, result))
        return result

    def _resize_storage(self, storage: UntypedStorage, nbytes: int) -> Any:
        try:
            return resize_storage(storage, nbytes)
        except (RuntimeError, MemoryError) as error:
            placement = self._placement
            can_serve = self._count_failure(error) and placement.can_serve(storage.device)
            if not (can_serve and placement.resize_outside(storage, nbytes)):
                raise
            return storage

    def _count_failure(self, error: BaseException) -> Shortage | None:
        self._headroom.spare = None
        if (shortage := shortage_of(error)) is not None:
            self._placement.is_short = True
            for usage in self._placement.usages:
                usage.failures += 1
        return shortage

    def _prepare_on_gpu(self, call: Call) -> None:
        placement, device = self._placement, call.device
        if device.type != "cuda" or not (call.rule.may_move_others and placement.can_serve(device)):
            return
        if not call.rule.rereads:
            self._headroom.keep_for_driver(call)
            return
        # These operands would cross the bus many times.
        for storage in worth_moving(call.args):
            if is_in_overflow(storage) and placement.can_move(storage):
                lacking = storage.nbytes() - free_bytes(storage.device)
                if lacking <= 0 or placement.free(device, lacking, call.tensors, or_less=False):
                    placement.move_back([storage])

    def _run_once(self, call: Call) -> Any:
        """Run an operator that cannot be retried. It may allocate as much as its arguments take."""
        placement, device, is_at_risk = self._placement, call.device, False
        is_limited = placement.is_short or self._has_ulimit or device != CPU
        if is_limited and placement.can_serve(device):
            needed = sum(tensor.nbytes for tensor in call.tensors if tensor.layout is torch.strided)
            lacking = needed - free_bytes(device)
            is_at_risk = placement.is_short or call.rule.is_extension
            if lacking > 0 and is_at_risk:
                placement.free(device, lacking, call.tensors)
            is_at_risk = is_at_risk or lacking > 0
        if call.rule.is_collective:
            return placement.run_collective(call)
        return KernelRun(placement, device, math.inf)(call) if is_at_risk else call()

    def _recover(self, call: Call, shortage: Shortage) -> Any:
        """The result of an operator that has failed, or ``_FAILED``."""
        device, run = CPU if shortage.on_host else call.device, None
        self._has_gpu = self._has_gpu or device.type == "cuda"
        if shortage.retry_safe and call.can_retry() and self._placement.can_serve(device):
            for run in self._remedies(call, device, shortage):
                if shortage.in_driver and device.type == "cuda":
                    torch.cuda.empty_cache()  # Torch does that only for its own allocations.
                call.undo()
                with unless_out_of_memory():
                    return run(call) if run else call()
        call.undo()
        _, shape, dtype = run.largest if run else (0, None, None)
        failed = FailedOperator(call.rule.schema.name, shape, dtype, shortage.requested_bytes)
        for usage in self._placement.usages:
            usage.failed_operator = failed
        return _FAILED

    def _remedies(
        self, call: Call, device: torch.device, shortage: Shortage
    ) -> Iterator[KernelRun | None]:
        """Free ever more memory, and yield how to try the operator again: None for a plain call."""
        placement, rule = self._placement, call.rule
        may_be_passing = any(usage.failures == 1 for usage in placement.usages)
        if self._headroom.collect_garbage() or shortage.in_driver or may_be_passing:
            yield None
        requested, free = shortage.requested_bytes or MIB, free_bytes(device)
        lacking = requested - free if free < requested else requested
        # Each try of a foreach operator would compute many results, only to drop them.
        moves_first = rule.may_move_others and not rule.is_foreach
        while moves_first and placement.free(device, lacking, call.tensors, or_less=False):
            yield None
            # The error names one allocation. The operator may need more, or a larger gap.
            lacking = max(2 * lacking, requested)
        yield KernelRun(placement, device, requested)
        if rule.may_move_others:
            placement.free(device, math.inf)
            placement.move_out([one for one in worth_moving(call.tensors) if one.device == device])
        yield KernelRun(placement, device, 1)
