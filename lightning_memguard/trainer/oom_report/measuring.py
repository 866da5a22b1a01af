"""Measures what held the memory, from the frames of an error that still have their variables."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from itertools import dropwhile
from types import FrameType
from typing import NamedTuple

import torch
from lightning.pytorch import Trainer

from lightning_memguard._compat.failure_phase import reading_frames, running_batch, running_hook
from lightning_memguard.diagnosis.messages import ErrorMessage
from lightning_memguard.leaks.sizing import Held
from lightning_memguard.memory import owners
from lightning_memguard.memory.breakdown import Allocation, Breakdown, Kind
from lightning_memguard.offloading.offloader import FailedOperator
from lightning_memguard.probes.allocator import device_memory
from lightning_memguard.probes.process import rss_bytes
from lightning_memguard.trainer.oom_report.holders import LargeObject, find_large_objects, is_users
from lightning_memguard.units import GIB, MIB

# Python, torch and Lightning, which no advice can free.
_LIBRARY_BYTES = min(rss_bytes(), GIB)


class StepMemory(NamedTuple):
    """The layer in which a step or hook failed, and its own tensors."""

    layer: str
    allocations: tuple[Allocation, ...]


@dataclass(frozen=True)
class FailureContext:
    """What recovery knows about the error that ends a run."""

    stage: str = ""  # It is empty during set-up.
    phase: str | None = None  # "forward" or "backward", if recovery gave up on a step.
    batch_index: int | None = None
    shapes: str = ""  # The last batch's shape against the usual one.
    has_longer_rows: bool = False  # Than all recent batches.
    attempts: tuple[str, ...] = ()  # What was tried and why nothing else was, a sentence each.
    failed_operator: FailedOperator | None = None
    step_memory: StepMemory | None = None  # Of the last attempt, which has been freed since.
    offloaded_bytes: int = 0
    in_update: bool = False  # Whether the optimizer may have changed some of the weights.
    not_retried: str | None = None  # Why this stage's steps are not retried.
    leak: str | None = None  # The message of a leak that has been found.


class MemoryAtFailure:
    """The memory that ran out, at the moment of the error. It refers to no tensor."""

    def __init__(
        self, trainer: Trainer, error: BaseException, context: FailureContext, message: ErrorMessage
    ) -> None:
        on_host, module = message.format.on_host, trainer.lightning_module
        self.device = device = torch.device("cpu") if on_host else trainer.strategy.root_device
        with reading_frames(error.__traceback__) as (callers, frames):
            self.hook = running_hook(frames)
            known, kept = _known_tensors(trainer, frames), list(owners.kept_tensors(module))
            # The full search may not fit under a hard ulimit. The model's attributes take less.
            attributes = owners.breakdown_of(known + kept, device).by_holder()
            self.objects = [LargeObject(*each, Held({}), "container") for each in attributes]
            with suppress(MemoryError):
                tensors = [each.tensor for each in known]
                self.objects = find_large_objects(trainer, device, tensors, callers)
            # A loop's frames refer to all of the data, so only those of the user's hook count.
            frames = list(dropwhile(lambda frame: not is_users(frame), frames))
            self.step = context.step_memory or _step_memory(trainer, frames, known + kept, device)

        found = [*owners.breakdown_of(known, device).allocations]
        found += [Allocation(Kind.KEPT, each.size_bytes, each.name) for each in self.objects]
        if (memory := device_memory(device)) is not None:
            alive = (*found, *(() if context.step_memory else self.step.allocations))
            rest_bytes = memory.allocated_bytes - Breakdown(alive).total_bytes
            found.append(Allocation(Kind.OTHER, max(rest_bytes, 0)))
        self.breakdown = Breakdown((*found, *self.step.allocations))
        process_bytes = rss_bytes() - _LIBRARY_BYTES if on_host else 0
        self.in_use_bytes = max(self.breakdown.total_bytes, process_bytes)
        named = (each for each in self.breakdown.allocations if each.layer or each.shape)
        self.unnamed_bytes = self.in_use_bytes - sum(each.size_bytes for each in named)

        operator, shape, dtype, size = context.failed_operator or ("", None, None, None)
        size = size or message.sizes.requested or 0
        name = str(dtype or "").removeprefix("torch.")
        self.request = Allocation(Kind.OTHER, size, self.step.layer, operator, shape, name)


def measure_step(trainer: Trainer, error: BaseException) -> StepMemory | None:
    """Read a failed step's tensors before its traceback is dropped. ``None`` if that fails."""
    with suppress(Exception), ulimit_headroom(), reading_frames(error.__traceback__) as stack:
        callers, frames = stack
        known = _known_tensors(trainer, callers + frames)
        return _step_memory(trainer, frames, known, trainer.strategy.root_device)
    return None


@contextmanager
def ulimit_headroom() -> Iterator[None]:
    """Raise the soft memory ulimits by 64 MiB, for a process that has reached them."""
    with ExitStack() as undo:
        if sys.platform == "linux":
            import resource

            for name in (resource.RLIMIT_DATA, resource.RLIMIT_AS):
                soft, hard = resource.getrlimit(name)
                if soft != hard:
                    highest = sys.maxsize if hard == resource.RLIM_INFINITY else hard
                    resource.setrlimit(name, (min(soft + 64 * MIB, highest), hard))
                    undo.callback(resource.setrlimit, name, (soft, hard))
        yield


def _known_tensors(trainer: Trainer, frames: Sequence[FrameType]) -> list[owners.Owned]:
    state = owners.training_state(trainer.lightning_module, trainer.optimizers)
    return [*state, *owners.batch_tensors(running_batch(frames))]


def _step_memory(
    trainer: Trainer, frames: Sequence[FrameType], known: list[owners.Owned], device: torch.device
) -> StepMemory:
    found = owners.breakdown_of([*known, *owners.local_tensors(frames)], device).allocations
    own = tuple(each for each in found if each.kind in (Kind.ACTIVATIONS, Kind.OTHER))
    return StepMemory(owners.running_layer(frames, trainer.lightning_module), own)
