"""Finds where an out-of-memory error was raised, and what held the memory at that moment."""

import linecache
import os
import traceback
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from types import FrameType

import torch
from lightning.pytorch import Trainer

from lightning_memguard._compat.running_hook import running_batch, running_hook
from lightning_memguard.leaks import objects
from lightning_memguard.memory.breakdown import Allocation, Breakdown, Kind
from lightning_memguard.memory.frames import local_tensors, running_layer
from lightning_memguard.memory.owners import (
    Owned,
    batch_tensors,
    breakdown_of,
    kept_tensors,
    training_state,
)
from lightning_memguard.probes.allocator import device_memory
from lightning_memguard.probes.process import rss_bytes
from lightning_memguard.trainer.oom_report.headroom import ulimit_headroom
from lightning_memguard.trainer.oom_report.holders import Holder, find_holders

_HOME = os.path.dirname(os.path.dirname(objects.__file__)) + os.sep


@dataclass(frozen=True)
class StepMemory:
    """The layer in which a step failed, and the step's own tensors. It refers to none of them."""

    layer: str
    allocations: tuple[Allocation, ...]


@dataclass(frozen=True)
class MemoryAtFailure:
    """The moment of the failure. It refers to no tensor.

    Attributes:
        device: Whose memory ran out.
        breakdown: What held it.
        process_bytes: The process's resident memory.
        holders: The user's objects among that, the largest first.
        hook: The hook that was running, as in ``LitModel.on_validation_epoch_end``.
        layer: The layer that was running.
        line: The innermost line of the user's own code.
        wanted: The result that could not be allocated, if it is known.
        functions: The names of the functions that the error passed through.
    """

    device: torch.device
    breakdown: Breakdown
    process_bytes: int
    holders: tuple[Holder, ...]
    hook: str | None
    layer: str
    line: str | None
    wanted: Allocation | None
    functions: frozenset[str]


def measure_step(trainer: Trainer, error: BaseException) -> StepMemory | None:
    """Read a failed step's tensors before its traceback is dropped. ``None`` if that fails."""
    with suppress(Exception), ulimit_headroom():
        frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
        owned = [*_training_state(trainer), *local_tensors(frames)]
        found = breakdown_of(owned, trainer.strategy.root_device).allocations
        own = (each for each in found if each.kind in (Kind.ACTIVATIONS, Kind.OTHER))
        return StepMemory(running_layer(frames, trainer.lightning_module), tuple(own))
    return None


def measure_run(
    trainer: Trainer,
    error: BaseException,
    device: torch.device,
    step: StepMemory | None,
    wanted: Allocation | None,
) -> MemoryAtFailure:
    """Read an error whose frames still have their variables."""
    module = trainer.lightning_module
    lines = list(traceback.walk_tb(error.__traceback__))
    frames = [frame for frame, _ in lines]
    known = [*_training_state(trainer), *batch_tensors(running_batch(frames))]
    holders = find_holders(trainer, device, [each.tensor for each in known], _callers(frames))
    # A loop's frames refer to all of the data, so only those of the hook count.
    first = next((i for i, frame in enumerate(frames) if _is_users(frame)), len(frames))
    tensors = breakdown_of([*known, *kept_tensors(module), *local_tensors(frames[first:])], device)
    breakdown = _with_holders(tensors, holders)
    memory = device_memory(device)
    if memory is not None and (rest := memory.allocated_bytes - breakdown.total_bytes) > 0:
        breakdown = Breakdown((*breakdown.allocations, Allocation(Kind.OTHER, rest)))
    if step is not None:
        breakdown = Breakdown((*breakdown.allocations, *step.allocations))
    return MemoryAtFailure(
        device=device,
        breakdown=breakdown,
        process_bytes=rss_bytes(),
        holders=tuple(holders),
        hook=running_hook(frames),
        layer=step.layer if step else running_layer(frames, module),
        line=next((_quote(*line) for line in reversed(lines) if _is_users(line[0])), None),
        wanted=wanted,
        functions=frozenset(frame.f_code.co_name for frame in frames),
    )


def _training_state(trainer: Trainer) -> list[Owned]:
    return list(training_state(trainer.lightning_module, trainer.optimizers))


def _with_holders(tensors: Breakdown, holders: Sequence[Holder]) -> Breakdown:
    """The search for holders reaches further than the model's attributes, and replaces them."""
    others = (each for each in tensors.allocations if each.kind is not Kind.KEPT)
    kept = (Allocation(Kind.KEPT, holder.size_bytes, holder.name) for holder in holders)
    return Breakdown((*others, *kept))


def _callers(frames: Sequence[FrameType]) -> list[FrameType]:
    """The user's functions around the call of ``fit``. A script's globals are searched anyway."""
    stack = (frame for frame, _ in traceback.walk_stack(frames[0])) if frames else ()
    return [frame for frame in stack if _is_users(frame) and frame.f_locals is not frame.f_globals]


def _is_users(frame: FrameType) -> bool:
    # By the code's file, which a traceback that was rebuilt from text has too.
    file = frame.f_code.co_filename
    return not (objects.is_installed("", {"__file__": file}) or file.startswith((_HOME, "<frozen")))


def _quote(frame: FrameType, number: int) -> str:
    file = frame.f_code.co_filename
    source = linecache.getline(file, number).strip()[:120]
    return f"{file}:{number}{f': {source}' if source else ''}"
