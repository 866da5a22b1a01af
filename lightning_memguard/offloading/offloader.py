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
    is_called_by_inductor,
    resume_autocast,
    tensors_in,
)
from lightning_memguard._compat.storages import StorageHooks, installed, resize_storage
from lightning_memguard.offloading import in_kernel, pinned
from lightning_memguard.offloading.in_kernel import KernelRun
from lightning_memguard.offloading.operators import (
    RetryRule,
    Shortage,
    device_of,
    is_capturing,
    rule_for,
    shortage_of,
)
from lightning_memguard.offloading.placement import Placement, worth_moving
from lightning_memguard.probes.free_memory import free_bytes, own_limits
from lightning_memguard.probes.overflow import is_in_overflow
from lightning_memguard.units import MIB

_CPU = torch.device("cpu")
_FAILED = object()
# Under a ulimit, Python and the math libraries allocate from the same memory as tensors do.
_HOST_HEADROOM_BYTES = 4 * MIB
# The driver loads a kernel's code to the card at its first launch.
_DRIVER_HEADROOM_BYTES = 32 * MIB
# Compiled kernels allocate unseen: expect so many tensors like the largest that has been seen.
_COMPILED_HEADROOM = 4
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
        operators: How many it saw. This and the next are set at the end.
        allocated_bytes: All that they have returned, in tensors of a KiB or more.
        offloaded_bytes: All that was moved to overflow memory, or made there.
        overflow_bytes: The most that was there at once, with what earlier steps have left.
        problem: Why overflow memory was refused, in words for the user.
        failed_operator: The last one whose error was raised.
    """

    failures: int = 0
    operators: int = 0
    allocated_bytes: int = 0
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
        self._usages: dict[Usage, Callable[[BaseException], None] | None] = {}
        # Backward runs on one thread a device.
        self._lock = threading.RLock()
        self._pid, self._operators = os.getpid(), 0
        self._has_ulimit = self._has_gpu = self._is_short = False
        self._spare: UntypedStorage | None = None
        self._launched: set[tuple[int, torch.dtype]] = set()
        self._next_collection = 0.0
        self._reported_bytes = self._bytes_at_last_step = 0
        self._quiet_steps = self._wait_steps = 0
        self._has_brought_back = False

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
        self._has_ulimit = bool(own_limits(_CPU))
        if not self._has_gpu and torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
            self._test_gpu()
        usage = Usage(overflow_bytes=self.overflow_bytes)
        operators, noted_bytes = self._operators, self._placement.noted_bytes
        self._usages[usage] = on_failure
        try:
            if OperatorMode.is_innermost(self._run_operator):
                yield usage
            else:
                hooks = StorageHooks(self._resize_storage, self._placement.fix)
                with installed(hooks), OperatorMode(self._run_operator):
                    yield usage
        finally:
            del self._usages[usage]
            usage.operators = self._operators - operators
            usage.allocated_bytes = self._placement.noted_bytes - noted_bytes
            if not self._usages:
                self._spare = None
                self._placement.end_step()

    def bring_back(self) -> None:
        """Between steps: return tensors if memory is free again, and release overflow memory.

        If they soon have to leave again, the next return waits twice as many steps.
        """
        offloaded_bytes = self._placement.offloaded_bytes
        if not (offloaded_bytes or self._is_short):
            return
        self._quiet_steps += 1
        if offloaded_bytes > self._bytes_at_last_step:
            if self._quiet_steps > 2 * _LONGEST_WAIT_STEPS:
                self._wait_steps = 0
            elif self._has_brought_back:
                self._wait_steps = min(2 * self._wait_steps + 1, _LONGEST_WAIT_STEPS)
            self._bytes_at_last_step, self._quiet_steps = offloaded_bytes, 0
            self._has_brought_back = False
        if self._quiet_steps >= self._wait_steps:
            self._has_brought_back = True
            self._move_back()
            self._is_short = not self._quiet_steps or self.overflow_bytes > 0

    def close(self) -> None:
        """Return what fits. The rest stays usable, and its memory is released when it dies."""
        self._move_back()

    def _test_gpu(self) -> None:
        """Run the self-test now, since it needs cuBLAS, which cannot start on a full card."""
        device = torch.device("cuda", torch.cuda.current_device())
        if self._can_offload(device):
            self._has_gpu = True
            with contextlib.suppress(OSError):
                pinned.require_usable(device)

    def _move_back(self) -> None:
        with self._lock:
            storages = self._placement.outside()
            for device in {storage.device for storage in storages}:
                own = [storage for storage in storages if storage.device == device]
                # A part would only take the memory that the next step's own tensors need.
                if sum(map(len, own)) + 2 * _HOST_HEADROOM_BYTES < free_bytes(device):
                    with _unless_out_of_memory():
                        self._placement.move_back(own)
            self._placement.trim()

    def _run_operator(self, operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        self._operators += 1
        rule = rule_for(operator)
        if rule.schema.is_view or in_kernel.thread.is_in_kernel:
            return rule.call(*args, **kwargs)
        if rule.is_extension:
            resume_autocast()
        if self._is_short and self._has_gpu:
            self._prepare_on_gpu(rule, args, kwargs)
        restore = rule.snapshot(args, kwargs) if rule.draws or rule.state else None
        try:
            if rule.runs_once and rule.needs_memory_ahead(args, kwargs):
                result = self._run_once(operator, args, kwargs)
            else:
                result = rule.call(*args, **kwargs)
        except (RuntimeError, MemoryError) as error:
            if (shortage := self._count_failure(error)) is None:
                raise
            for on_failure in filter(
                None, () if rule.is_collective else list(self._usages.values())
            ):
                on_failure(error)
            with self._lock:
                result = self._recover(operator, args, kwargs, restore, shortage)
            if result is _FAILED:
                raise
        if rule.schema.allocates:
            self._placement.note(result)
            if self._has_ulimit:
                self._keep_host_headroom(rule, result)
        if rule.rereads and (self._has_ulimit or self._has_gpu) and is_called_by_inductor():
            self._keep_compiled_headroom(args, result)
        return result

    def _count_failure(self, error: BaseException) -> Shortage | None:
        self._spare = None
        if (shortage := shortage_of(error)) is not None:
            self._is_short = True
            for usage in self._usages:
                usage.failures += 1
        return shortage

    def _run_once(self, operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Run an operator that cannot be retried. It may allocate as much as its arguments take."""
        rule, device = rule_for(operator), device_of(args, kwargs)
        is_limited = self._is_short or self._has_ulimit or device != _CPU
        lacking, can_offload = 0.0, is_limited and self._can_offload(device)
        if can_offload:
            dense = (one for one in tensors_in((args, kwargs)) if one.layout is torch.strided)
            lacking = sum(tensor.nbytes for tensor in dense) - free_bytes(device)
        if lacking > 0 and (self._is_short or rule.is_extension):
            self._free(device, lacking, (args, kwargs))
        if rule.is_collective:
            result = rule.call(*args, **kwargs)
            self._placement.fix((args, kwargs, result))
            return result
        if not (can_offload and (lacking > 0 or self._is_short or rule.is_extension)):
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
        shortage: Shortage,
    ) -> Any:
        """The result of an operator that has failed, or ``_FAILED``."""
        rule, wanted = rule_for(operator), None
        device = _CPU if shortage.on_host else device_of(args, kwargs)
        self._has_gpu = self._has_gpu or device.type == "cuda"
        if shortage.retry_safe and rule.can_retry(args, kwargs) and self._can_offload(device):
            for threshold_bytes in self._remedies(rule, device, shortage, (args, kwargs)):
                if shortage.in_driver and device.type == "cuda":
                    torch.cuda.empty_cache()  # Torch does that only for its own allocations.
                if restore is not None:
                    restore()
                run = KernelRun(self._placement, device, threshold_bytes or math.inf)
                try:
                    with _unless_out_of_memory():
                        if threshold_bytes is None:
                            return rule.call(*args, **kwargs)
                        return run(operator, args, kwargs)
                finally:
                    self._report(run.problem)
                wanted = run.largest or wanted
        if restore is not None:
            restore()
        failed = FailedOperator(rule.schema.name, *wanted or (None, None), shortage.requested_bytes)
        for usage in self._usages:
            usage.failed_operator = failed
        return _FAILED

    def _remedies(
        self, rule: RetryRule, device: torch.device, shortage: Shortage, in_use: Any
    ) -> Iterator[int | None]:
        """Free ever more memory, and yield whenever the operator should be tried again.

        The value is the size from which its allocations are to overflow, or None for a plain call.
        """
        # The failure may also have been a passing one.
        if (
            self._collect_garbage()
            or shortage.in_driver
            or any(one.failures == 1 for one in self._usages)
        ):
            yield None
        requested, free = shortage.requested_bytes or MIB, free_bytes(device)
        lacking = requested - free if free < requested else requested
        # Each try of a foreach operator would compute many results, only to drop them.
        moves_first = rule.may_move_others and not rule.is_foreach
        while moves_first and self._free(device, lacking, in_use, or_less=False):
            yield None
            # The error names one allocation. The operator may need more, or a larger gap.
            lacking = max(2 * lacking, requested)
        yield requested
        if rule.may_move_others:
            own = [storage for storage in worth_moving(in_use) if storage.device == device]
            self._move_out(self._placement.idle(device, math.inf) + own)
        yield 1

    def _collect_garbage(self) -> bool:
        if (start := time.monotonic()) < self._next_collection:
            return False
        gc.collect()
        self._next_collection = start + (time.monotonic() - start) / _COLLECTION_SHARE
        return True

    def _prepare_on_gpu(self, rule: RetryRule, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        """Fetch what would cross the bus many times, and let a kernel that runs once be loaded."""
        if rule.is_pure and not rule.rereads:
            return
        device = device_of(args, kwargs)
        if device.type != "cuda" or not (rule.may_move_others and self._can_offload(device)):
            return
        if rule.rereads:
            for storage in worth_moving(args):
                if is_in_overflow(storage) and self._placement.can_move(storage):
                    self._fetch(storage, (args, kwargs))
        elif (key := (id(rule), tensors_in((args, kwargs))[0].dtype)) not in self._launched:
            self._launched.add(key)
            lacking = _DRIVER_HEADROOM_BYTES
            while torch.cuda.mem_get_info(device)[0] < _DRIVER_HEADROOM_BYTES:
                has_freed = self._free(device, lacking)
                torch.cuda.empty_cache()
                if not has_freed:
                    break
                lacking *= 2

    def _fetch(self, storage: UntypedStorage, in_use: Any) -> None:
        lacking = storage.nbytes() - free_bytes(storage.device)
        if lacking <= 0 or self._free(storage.device, lacking, in_use, or_less=False):
            with self._lock, _unless_out_of_memory():
                self._placement.move_back([storage])

    def _keep_host_headroom(self, rule: RetryRule, result: Any) -> None:
        try:
            UntypedStorage(_HOST_HEADROOM_BYTES, device=_CPU)
            if self._spare is None:
                # To give up at a failure, since answering it takes memory too.
                self._spare = UntypedStorage(MIB, device=_CPU)
        except RuntimeError:
            self._spare = None
            if not self._can_offload(_CPU) or self._collect_garbage():
                return
            if rule.may_move_others:
                self._free(_CPU, _HOST_HEADROOM_BYTES)
            elif not rule.schema.may_alias:
                self._move_out([one for one in worth_moving(result) if one.device == _CPU])

    def _keep_compiled_headroom(self, args: Sequence[Any], result: Any) -> None:
        self._placement.note((args, result))
        if not (storages := worth_moving((args, result))):
            return
        device = storages[0].device
        lacking = _COMPILED_HEADROOM * max(map(len, storages)) - free_bytes(device)
        if lacking > 0 and self._can_offload(device):
            self._free(device, lacking)

    def _resize_storage(self, storage: UntypedStorage, nbytes: int) -> Any:
        try:
            return resize_storage(storage, nbytes)
        except (RuntimeError, MemoryError) as error:
            if self._count_failure(error) is None or not self._can_offload(storage.device):
                raise
            with self._lock, self._reporting():
                self._placement.resize_outside(storage, nbytes)
                return storage
            raise

    def _can_offload(self, device: torch.device) -> bool:
        # A DataLoader worker that is forked during a step inherits the mode, and the mappings.
        return os.getpid() == self._pid and not is_capturing(device)

    def _free(
        self, device: torch.device, nbytes: float, in_use: Any = (), *, or_less: bool = True
    ) -> bool:
        """Move idle tensors out. Returns whether any have moved."""
        with self._lock:
            idle = self._placement.idle(device, nbytes, in_use)
            if not idle or (sum(map(len, idle)) < nbytes and not or_less):
                return False
            return self._move_out(idle)

    def _move_out(self, storages: list[UntypedStorage]) -> bool:
        with self._lock, self._reporting():
            self._is_short = True
            self._placement.move_out(storages)
            return True
        return False

    @contextlib.contextmanager
    def _reporting(self) -> Iterator[None]:
        """Swallow a refusal of overflow memory, and bring the usages up to date."""
        problem = None
        try:
            yield
        except OSError as error:
            problem = error.strerror or str(error)
        finally:
            self._report(problem)

    def _report(self, problem: str | None) -> None:
        total, now = self._placement.offloaded_bytes, self.overflow_bytes
        added, self._reported_bytes = total - self._reported_bytes, total
        for usage in self._usages:
            usage.offloaded_bytes += added
            usage.overflow_bytes = max(usage.overflow_bytes, now)
            usage.problem = problem or usage.problem


@contextlib.contextmanager
def _unless_out_of_memory() -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if shortage_of(error) is None:
            raise
