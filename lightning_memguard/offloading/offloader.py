"""Watches operators, and finds memory for any that runs out of it."""

import contextlib
import gc
import math
import os
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage

from lightning_memguard._compat.dispatch import (
    OperatorMode,
    resume_autocast,
    storages_in,
    tensors_in,
)
from lightning_memguard._compat.storages import resize_storage, resizing_with
from lightning_memguard.diagnosis.messages import ErrorMessage
from lightning_memguard.offloading import in_kernel
from lightning_memguard.offloading.in_kernel import KernelRun
from lightning_memguard.offloading.operators import (
    RetryRule,
    device_of,
    is_capturing,
    oom_message,
    rule_for,
)
from lightning_memguard.offloading.placement import Placement
from lightning_memguard.offloading.room import limits, room_on
from lightning_memguard.units import MIB

_CPU = torch.device("cpu")
# Under a ulimit, Python and the math libraries allocate from the same memory as tensors do.
_HOST_HEADROOM_BYTES = 4 * MIB
# A full garbage collection takes tenths of a second, so it gets only this share of the time.
_COLLECTION_SHARE = 0.02
_LONGEST_WAIT_STEPS = 64


class FailedOperator(NamedTuple):
    """An operator for which no memory was found, and the tensor that it wanted, if known."""

    name: str
    shape: tuple[int, ...] | None
    dtype: torch.dtype | None
    nbytes: int | None


@dataclass(eq=False)
class Usage:
    """What happened within one ``watch()``.

    Attributes:
        failures: How many operators ran out of memory.
        offloaded_bytes: All that was moved to overflow memory, or made there.
        overflow_bytes: The most that was there at once, with what earlier steps have left.
        problem: Why overflow memory was refused, in words for the user.
        failed_operator: The last one whose error was raised.
    """

    failures: int = 0
    offloaded_bytes: int = 0
    overflow_bytes: int = 0
    problem: str | None = None
    failed_operator: FailedOperator | None = None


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
        self._usages: list[Usage] = []
        # Backward runs on one thread a device.
        self._lock = threading.RLock()
        self._pid = os.getpid()
        self._has_ulimit = False
        self._spare: UntypedStorage | None = None
        self._next_collection = 0.0
        self._reported_bytes = self._bytes_at_last_step = 0
        self._quiet_steps = self._wait_steps = 0
        self._has_brought_back = False

    @property
    def overflow_bytes(self) -> int:
        """What tensors have in overflow memory now."""
        return self._placement.overflow_bytes

    @contextlib.contextmanager
    def watch(self) -> Iterator[Usage]:
        """Within this, each operator succeeds if it possibly can, and has its effect once."""
        self._usages.append(usage := Usage(overflow_bytes=self.overflow_bytes))
        self._has_ulimit = bool(limits(_CPU))
        try:
            if OperatorMode.is_innermost(self._run_operator):
                yield usage
            else:
                with resizing_with(self._resize_storage), OperatorMode(self._run_operator):
                    yield usage
        finally:
            self._usages.remove(usage)
            if not self._usages:
                self._spare = None
                self._placement.end_step()

    def bring_back(self) -> None:
        """Between steps: return tensors if memory is free again, and release overflow memory.

        If they soon have to leave again, the next return waits twice as many steps.
        """
        placement = self._placement
        if not placement.offloaded_bytes:
            return
        was_short = placement.offloaded_bytes > self._bytes_at_last_step
        self._bytes_at_last_step = placement.offloaded_bytes
        self._quiet_steps = 0 if was_short else self._quiet_steps + 1
        if was_short and self._has_brought_back:
            self._wait_steps = min(2 * self._wait_steps + 1, _LONGEST_WAIT_STEPS)
            self._has_brought_back = False
        if self._quiet_steps >= self._wait_steps:
            self._has_brought_back = True
            self._move_back()

    def close(self) -> None:
        """Return what fits. The rest stays usable, and its memory is released when it dies."""
        self._move_back()

    def _move_back(self) -> None:
        with self._lock:
            storages = self._placement.outside()
            for device in {storage.device for storage in storages}:
                mine = [storage for storage in storages if storage.device == device]
                # A part would only take the memory that the next step's own tensors need.
                if sum(map(len, mine)) + 2 * _HOST_HEADROOM_BYTES < room_on(device):
                    with _unless_out_of_memory():
                        for storage in mine:
                            self._placement.move_back(storage)
            self._placement.trim()

    def _run_operator(self, operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        rule = rule_for(operator)
        if rule.schema.is_view or in_kernel.thread.is_in_kernel:
            return rule.call(*args, **kwargs)
        if rule.is_extension:
            resume_autocast()
        restore = None
        if rule.draws or rule.state:
            restore = rule.snapshot(args, kwargs)
        try:
            if rule.is_pure or not rule.needs_memory_ahead(args, kwargs):
                result = rule.call(*args, **kwargs)
            else:
                result = self._run_once(operator, rule, args, kwargs)
        except (RuntimeError, MemoryError) as error:
            self._spare = None
            if (message := oom_message(error)) is None:
                raise
            with self._lock:
                result = self._recover(operator, args, kwargs, restore, message)
            if result is _FAILED:
                raise
        if rule.schema.allocates:
            self._placement.note(result)
            if self._has_ulimit:
                self._keep_headroom(rule, result)
        return result

    def _run_once(
        self, operator: Any, rule: RetryRule, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> Any:
        """Run an operator that cannot be retried, with a guess at what it will allocate."""
        device = device_of(args, kwargs)
        lacking = 0.0
        if self._can_offload(device) and (device != _CPU or self._has_ulimit):
            needed = sum(
                one.nbytes for one in tensors_in((args, kwargs)) if one.layout is torch.strided
            )
            lacking = needed - room_on(device)
        if lacking > 0 and (rule.is_collective or self._placement.offloaded_bytes):
            with self._lock:
                self._move_out(self._placement.idle(device, lacking, (args, kwargs)))
        if rule.is_collective:
            result = rule.call(*args, **kwargs)
            self._placement.fix((args, kwargs, result))
            return result
        if lacking <= 0 and not (
            self._can_offload(device) and any(one.failures for one in self._usages)
        ):
            return rule.call(*args, **kwargs)
        run = KernelRun(self._placement, device, math.inf)
        try:
            return run(operator, args, kwargs)
        finally:
            self._report(run.problem)

    def _recover(
        self,
        operator: Any,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        restore: Callable[[], None] | None,
        message: ErrorMessage,
    ) -> Any:
        """The result of an operator that has failed, or ``_FAILED``."""
        for usage in self._usages:
            usage.failures += 1
        rule, wanted = rule_for(operator), None
        device = _CPU if message.format.on_host else device_of(args, kwargs)
        if message.format.retry_safe and rule.can_retry(args, kwargs) and self._can_offload(device):
            for threshold_bytes in self._remedies(rule, device, message, (args, kwargs)):
                if restore is not None:
                    restore()
                if threshold_bytes is None:
                    with _unless_out_of_memory():
                        return rule.call(*args, **kwargs)
                    continue
                run = KernelRun(self._placement, device, threshold_bytes)
                try:
                    with _unless_out_of_memory():
                        return run(operator, args, kwargs)
                finally:
                    self._report(run.problem)
                wanted = run.largest or wanted
            if restore is not None:
                restore()
        shape, dtype = wanted or (None, None)
        for usage in self._usages:
            usage.failed_operator = FailedOperator(
                rule.schema.name, shape, dtype, message.sizes.requested
            )
        return _FAILED

    def _remedies(
        self, rule: RetryRule, device: torch.device, message: ErrorMessage, in_use: Any
    ) -> Iterator[float | None]:
        """Free ever more memory, and yield whenever the operator should be tried again.

        The value is the size from which its allocations are to overflow, or None for a plain call.
        """
        requested = message.sizes.requested or MIB
        if message.format.kind == "driver" and device.type == "cuda":
            # Libraries allocate from the driver, and torch does not flush its cache for them.
            torch.cuda.empty_cache()
            yield None
        if self._collect_garbage() or not self._placement.offloaded_bytes:
            yield None
        # The error names one allocation. The operator may need more, or a larger gap.
        free = room_on(device)
        lacking = requested - free if free < requested else requested
        while rule.may_move_others:
            idle = self._placement.idle(device, lacking, in_use)
            if sum(map(len, idle)) < lacking or not self._move_out(idle):
                break
            yield None
            lacking *= 2
        yield requested
        if rule.may_move_others:
            own = [storage for storage in storages_in(in_use) if storage.device == device]
            self._move_out(self._placement.idle(device, math.inf) + own)
        yield 1

    def _collect_garbage(self) -> bool:
        if (start := time.monotonic()) < self._next_collection:
            return False
        gc.collect()
        self._next_collection = start + (time.monotonic() - start) / _COLLECTION_SHARE
        return True

    def _keep_headroom(self, rule: RetryRule, result: Any) -> None:
        try:
            UntypedStorage(_HOST_HEADROOM_BYTES, device=_CPU)
            if self._spare is None:
                # To give up at a failure, since answering it takes memory too.
                self._spare = UntypedStorage(MIB, device=_CPU)
        except RuntimeError:
            self._spare = None
            if not self._can_offload(_CPU) or self._collect_garbage():
                return
            with self._lock:
                if rule.may_move_others:
                    self._move_out(self._placement.idle(_CPU, _HOST_HEADROOM_BYTES))
                elif not rule.schema.may_alias:
                    self._move_out([one for one in storages_in(result) if one.device == _CPU])

    def _resize_storage(self, storage: UntypedStorage, nbytes: int) -> Any:
        try:
            return resize_storage(storage, nbytes)
        except (RuntimeError, MemoryError) as error:
            self._spare = None
            if oom_message(error) is None or not self._can_offload(storage.device):
                raise
            for usage in self._usages:
                usage.failures += 1
            with self._lock, self._reporting():
                self._placement.resize_outside(storage, nbytes)
                return storage
            raise

    def _can_offload(self, device: torch.device) -> bool:
        # A DataLoader worker that is forked during a step inherits the mode, and the mappings.
        return os.getpid() == self._pid and not is_capturing(device)

    def _move_out(self, storages: list[UntypedStorage]) -> bool:
        with self._reporting():
            self._placement.move_out(storages)
            return True
        return False

    @contextlib.contextmanager
    def _reporting(self) -> Iterator[None]:
        """Swallow a refusal of overflow memory, and bring the usages up to date."""
        try:
            yield
        except OSError as error:
            self._report(error)
        else:
            self._report(None)

    def _report(self, problem: OSError | None) -> None:
        total, now = self._placement.offloaded_bytes, self.overflow_bytes
        added, self._reported_bytes = total - self._reported_bytes, total
        for usage in self._usages:
            usage.offloaded_bytes += added
            usage.overflow_bytes = max(usage.overflow_bytes, now)
            if problem is not None:
                usage.problem = problem.strerror or str(problem)


_FAILED = object()


@contextlib.contextmanager
def _unless_out_of_memory() -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if oom_message(error) is None:
            raise
