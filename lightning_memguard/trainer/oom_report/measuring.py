"""Measures what held the memory, from the frames of an error that still have their variables."""

import sys
import traceback
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from types import FrameType

import torch
from lightning.pytorch import Trainer

from lightning_memguard._compat.failure_phase import reading_locals, running_batch, running_hook
from lightning_memguard.leaks.sizing import Held
from lightning_memguard.memory.breakdown import Allocation, Breakdown, Kind
from lightning_memguard.memory.owners import (
    Owned,
    batch_tensors,
    breakdown_of,
    kept_tensors,
    local_tensors,
    running_layer,
    training_state,
)
from lightning_memguard.probes.allocator import device_memory
from lightning_memguard.probes.process import rss_bytes
from lightning_memguard.trainer.oom_report.context import FailureContext, StepMemory
from lightning_memguard.trainer.oom_report.holders import LargeObject, find_large_objects, is_users
from lightning_memguard.units import GIB, MIB

_HEADROOM_BYTES = 64 * MIB
# Python, torch and Lightning, which no advice can free.
_LIBRARY_BYTES = min(rss_bytes(), GIB)


@dataclass(frozen=True)
class MemoryAtFailure:
    """The moment of the failure. It refers to no tensor.

    Attributes:
        in_use_bytes: The breakdown's total, or on the host all that is not the libraries'.
        computation: The tensors of the step or hook that failed.
        request: The result that could not be allocated. Its size is 0 if that is unknown.
        hook: The hook that was running, as in ``LitModel.on_validation_epoch_end``.
    """

    device: torch.device
    breakdown: Breakdown
    in_use_bytes: int
    objects: tuple[LargeObject, ...]
    computation: tuple[Allocation, ...]
    request: Allocation
    hook: str | None

    @property
    def unnamed_bytes(self) -> int:
        """What is in use, and belongs to no tensor or object that was found."""
        named = (each for each in self.breakdown.allocations if each.layer or each.shape)
        return self.in_use_bytes - sum(each.size_bytes for each in named)


def measure_step(trainer: Trainer, error: BaseException) -> StepMemory | None:
    """Read a failed step's tensors before its traceback is dropped. ``None`` if that fails."""
    with suppress(Exception), ulimit_headroom():
        callers, frames = _stack(error)
        with reading_locals([*callers, *frames]):
            known = _known_tensors(trainer, [*callers, *frames])
            own = _own_tensors(frames, known, trainer.strategy.root_device)
            return StepMemory(running_layer(frames, trainer.lightning_module), own)
    return None


def measure_run(
    trainer: Trainer,
    error: BaseException,
    context: FailureContext,
    device: torch.device,
    requested_bytes: int,
) -> MemoryAtFailure:
    """Measure the run that ``error`` ends, on the device whose memory ran out."""
    callers, frames = _stack(error)
    with reading_locals([*callers, *frames]):
        known = _known_tensors(trainer, frames)
        known_and_kept = [*known, *kept_tensors(trainer.lightning_module)]
        # The full search may not fit under a hard ulimit. The model's own attributes take less.
        objects = [
            LargeObject(name, size_bytes, Held({}), "container")
            for name, size_bytes in breakdown_of(known_and_kept, device).by_holder()
        ]
        with suppress(MemoryError):
            objects = find_large_objects(trainer, device, [each.tensor for each in known], callers)
        # A loop's frames refer to all of the data, so only those of the user's hook count.
        first = next((i for i, frame in enumerate(frames) if is_users(frame)), len(frames))
        step = context.step_memory or StepMemory(
            running_layer(frames, trainer.lightning_module),
            _own_tensors(frames[first:], known_and_kept, device),
        )
        hook = running_hook(frames)
    allocations = [
        *breakdown_of(known, device).allocations,
        *(Allocation(Kind.KEPT, each.size_bytes, each.name) for each in objects),
    ]
    if context.step_memory is None:
        allocations += step.allocations
    if (memory := device_memory(device)) is not None:
        unnamed_bytes = memory.allocated_bytes - sum(each.size_bytes for each in allocations)
        allocations += [Allocation(Kind.OTHER, unnamed_bytes)] if unnamed_bytes > 0 else []
    # A step that recovery gave up on has been freed since.
    if context.step_memory is not None:
        allocations += step.allocations
    breakdown = Breakdown(tuple(allocations))
    process_bytes = rss_bytes() - _LIBRARY_BYTES if device.type == "cpu" else 0
    operator, shape, dtype, size_bytes = context.failed_operator or ("", None, None, None)
    dtype_name = str(dtype or "").removeprefix("torch.")
    request = Allocation(
        Kind.OTHER, size_bytes or requested_bytes, step.layer, operator, shape, dtype_name
    )
    in_use_bytes = max(breakdown.total_bytes, process_bytes)
    return MemoryAtFailure(
        device, breakdown, in_use_bytes, tuple(objects), step.allocations, request, hook
    )


@contextmanager
def ulimit_headroom() -> Iterator[None]:
    """Raise the soft memory ulimits by 64 MiB, for a process that has reached them."""
    with ExitStack() as undo:
        if sys.platform == "linux":
            import resource

            for name in (resource.RLIMIT_DATA, resource.RLIMIT_AS):
                soft, hard = resource.getrlimit(name)
                if soft != resource.RLIM_INFINITY:
                    raised = soft + _HEADROOM_BYTES
                    raised = raised if hard == resource.RLIM_INFINITY else min(raised, hard)
                    resource.setrlimit(name, (raised, hard))
                    undo.callback(resource.setrlimit, name, (soft, hard))
        yield


def _stack(error: BaseException) -> tuple[list[FrameType], list[FrameType]]:
    """The frames that have called the one that caught an error, and the error's own frames."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    above = frames[0].f_back if frames else None
    callers = [frame for frame, _ in traceback.walk_stack(above)] if above else []
    return callers[::-1], frames


def _known_tensors(trainer: Trainer, frames: Sequence[FrameType]) -> list[Owned]:
    state = training_state(trainer.lightning_module, trainer.optimizers)
    return [*state, *batch_tensors(running_batch(frames))]


def _own_tensors(
    frames: Sequence[FrameType], known: Sequence[Owned], device: torch.device
) -> tuple[Allocation, ...]:
    found = breakdown_of([*known, *local_tensors(frames)], device).allocations
    return tuple(each for each in found if each.kind in (Kind.ACTIVATIONS, Kind.OTHER))
