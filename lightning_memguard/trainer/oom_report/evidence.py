"""Finds where an out-of-memory error struck, and what held the memory at that moment."""

import linecache
import os
import traceback
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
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
from lightning_memguard.memory.tracker import MemoryTracker, failure_of
from lightning_memguard.probes.allocator import device_memory
from lightning_memguard.probes.process import rss_bytes
from lightning_memguard.trainer.oom_report.holders import Holder, find_holders

_HOME = os.path.dirname(os.path.dirname(objects.__file__)) + os.sep

Replay = Callable[[Callable[[Exception], None]], None]


@dataclass(frozen=True)
class Evidence:
    """The moment of the failure. It refers to no tensor.

    Attributes:
        device: Whose memory ran out.
        breakdown: What held it.
        process_bytes: The process's resident memory.
        holders: The user's objects among that, the largest first.
        hook: The hook that was running, as in ``LitModel.on_validation_epoch_end``.
        layer: The layer that was running.
        line: The innermost line of the user's own code.
        wanted: The result that found no room, if the step could be run again to see it.
        functions: The names of the functions that the error passed through.
        is_replayed: Whether it comes from running the step again.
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
    is_replayed: bool = False


def from_traceback(trainer: Trainer, error: BaseException, device: torch.device) -> Evidence:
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
    return Evidence(
        device=device,
        breakdown=breakdown,
        process_bytes=rss_bytes(),
        holders=tuple(holders),
        hook=running_hook(frames),
        layer=running_layer(frames, module),
        line=next((_quote(*line) for line in reversed(lines) if _is_users(line[0])), None),
        wanted=None,
        functions=frozenset(frame.f_code.co_name for frame in frames),
    )


def from_replay(
    trainer: Trainer,
    replay: Replay,
    conditions: AbstractContextManager[object],
    batch: object,
    earlier: Evidence,
) -> Evidence:
    """Run a failed step again under the tracker, since its tensors are gone by now.

    Args:
        trainer: The Trainer.
        replay: Runs the step, shows its error to a function, and rolls it back.
        conditions: What held when it failed, so that it fails in the same place.
        batch: The step's batch.
        earlier: What the traceback has shown. It stands if the step does not fail again.
    """
    module = trainer.lightning_module
    tracker = MemoryTracker(module, earlier.device)
    seen: list[Evidence] = []

    def look(error: Exception) -> None:
        tracker.claim(_training_state(trainer))
        failure, timeline = failure_of(error), tracker.timeline
        tensors = timeline.breakdown(failure.moment if failure else len(timeline.moments))
        frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
        seen.append(
            replace(
                earlier,
                breakdown=_with_holders(tensors, earlier.holders),
                layer=failure.wanted.layer if failure else running_layer(frames, module),
                wanted=failure.wanted if failure else None,
                is_replayed=True,
            )
        )

    with tracker.tracking(), conditions:
        tracker.begin_batch("forward" if trainer.training else "evaluation")
        tracker.claim([*_training_state(trainer), *batch_tensors(batch), *kept_tensors(module)])
        replay(look)
    return seen[-1] if seen else earlier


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
