"""When a run must end for lack of memory: saves what can be saved, and builds the OOM report."""

import traceback
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import numpy as np
import torch
from fsspec.core import url_to_fs
from lightning.pytorch import Trainer
from torch import Tensor

from lightning_memguard._compat.allocator_settings import allocator_settings
from lightning_memguard._compat.checkpoints import is_stream, keeps_position
from lightning_memguard._compat.failure_phase import places_of
from lightning_memguard._compat.loops import active_loaders
from lightning_memguard._compat.patch import Patch
from lightning_memguard.containers import leaves
from lightning_memguard.diagnosis.advice.sites import PLACES
from lightning_memguard.diagnosis.classify import classify
from lightning_memguard.diagnosis.explain import RunFacts, explain_run
from lightning_memguard.diagnosis.tracebacks import Site, site_of
from lightning_memguard.memory.breakdown import Allocation, Kind
from lightning_memguard.recovery.errors import describe, release_memory
from lightning_memguard.trainer.checkpoint import can_save_alone, save_checkpoint
from lightning_memguard.trainer.oom_report.evidence import (
    MemoryAtFailure,
    StepMemory,
    measure_run,
    measure_step,
)
from lightning_memguard.trainer.oom_report.headroom import ulimit_headroom
from lightning_memguard.trainer.oom_report.remedies import remedies
from lightning_memguard.trainer.other_ranks import end_other_ranks_at_exit
from lightning_memguard.trainer.strategies import is_sharded
from lightning_memguard.units import format_bytes
from lightning_memguard.user_text import attach

__all__ = ["FailureContext", "OOMReport", "StepMemory", "give_up", "measure_step", "oom_error_in"]

_SEE_THE_ERROR = (
    "out of memory, and the run cannot go on. "
    "The exception lists what held the memory and what to try."
)
_STAGE_WORDS = {"validate": "validation", "test": "testing", "predict": "prediction"}
_MAX_ARRAYS = 1_000_000
_ROWS_SHOWN = 3
_PLACE_WORDS = {
    "transfer": "the batch's transfer to the device",
    "loader": "the data loader",
    "after_backward": "on_after_backward",
    "before_update": "the clipping of gradients or on_before_optimizer_step",
}


@dataclass(frozen=True)
class FailureContext:
    """What recovery knows about the error that ends a run, as plain values.

    Attributes:
        stage: ``train``, ``validate``, ``test`` or ``predict``. Empty during set-up.
        phase: ``forward`` or ``backward``, if recovery gave up on a step.
        batch_index: The ``batch_idx`` of that step.
        shapes: The last batch's shape against the usual one.
        attempts: What was tried and why nothing else was, a sentence each.
        failed_operator: The name of the operator that could not be served, and the shape, dtype
            and bytes of its result.
        step_memory: What ``measure_step`` gave for the last attempt.
        offloaded_bytes: What that attempt had moved to slower memory.
        in_update: Whether the optimizer may have changed some of the weights.
        not_retried: Why this stage's steps are not retried, if they are not.
        leak: The message of a leak that has been found.
        grad_in_eval: Whether gradients were enabled in an evaluation step that failed.
        has_longer_rows: Whether the step's rows are larger than those of all recent batches.
    """

    stage: str = ""
    phase: str | None = None
    batch_index: int | None = None
    shapes: str = ""
    attempts: tuple[str, ...] = ()
    failed_operator: tuple[str, tuple[int, ...] | None, str, int] | None = None
    step_memory: StepMemory | None = None
    offloaded_bytes: int = 0
    in_update: bool = False
    not_retried: str | None = None
    leak: str | None = None
    grad_in_eval: bool = False
    has_longer_rows: bool = False


@dataclass(frozen=True)
class OOMReport:
    """The ``oom_fatal`` event.

    Attributes:
        text: Its message.
        breakdown: The names and bytes of its table, by section, for the chart.
        shown: What to print in place of the message, if the exception carries that already.
    """

    text: str
    breakdown: dict[str, list[tuple[str, int]]]
    shown: str | None = None


def give_up(trainer: Trainer, error: BaseException, context: FailureContext) -> OOMReport:
    """Save the last completed step if that is safe, and add the OOM report to the error."""
    # They would save half-updated weights, wait for ranks that do not come, or fail again.
    if context.in_update or trainer.world_size > 1 or site_of(error) == "save":
        _silence_checkpoints(trainer)
    end_other_ranks_at_exit(trainer)
    report = build_oom_report(trainer, error, context)
    # Python prints the error last, where the user looks first.
    return replace(report, shown=_SEE_THE_ERROR) if attach(error, report.text) else report


def build_oom_report(trainer: Trainer, error: BaseException, context: FailureContext) -> OOMReport:
    """Say what happened and what to do. ``oom_error_in`` must find something in the error."""
    oom_error = oom_error_in(error) or error
    site = "optimizer" if context.in_update else site_of(error)
    if site == "optimizer" and not context.in_update:
        site = None  # It was the clipping of gradients, and recovery knows that better.
    # The frames hold what there is to see, and also the memory that saving needs.
    evidence = _look(trainer, error, oom_error, context)
    saved = [_save(trainer, error, context)] if trainer.state.fn == "fit" else []

    found = explain_run(oom_error, RunFacts())
    requested_bytes = (found.requested if found else None) or 0
    advice = remedies(trainer, evidence, site, requested_bytes) if evidence else ()
    diagnosis = explain_run(oom_error, _facts(trainer, context, evidence, advice))
    # A worker can be killed for other reasons.
    is_sure = diagnosis and not diagnosis.ambiguous and "DataLoader worker" not in str(error)
    what = "out of memory" if is_sure else "an error that may mean a lack of memory,"
    lines = [f"{what} {_phase(error, context, site, evidence)}{_batch(context, site)}."]
    if evidence is not None:
        lines += [*_where(evidence), *_what_held_it(evidence, context)]
    lines += [*_attempts(context, site), *saved]
    if diagnosis is not None:
        lines.append(str(diagnosis))
    return OOMReport("\n".join(lines), evidence.breakdown.sections() if evidence else {})


def oom_error_in(error: BaseException) -> BaseException | None:
    """The out-of-memory error behind an exception, if there is one.

    When ``torch.save`` runs out, closing its archive fails too, and that error hides the first.
    """
    if classify(error) is not None:
        return error
    hidden = error.__context__ if site_of(error) == "save" else None
    while hidden is not None and classify(hidden) is None:
        hidden = hidden.__context__
    return hidden


def _silence_checkpoints(trainer: Trainer) -> None:
    """Keep Lightning's checkpoint callbacks from saving on this exception."""
    for callback in trainer.checkpoint_callbacks:
        patches: list[Patch] = []
        patches.append(Patch(callback, "on_exception", lambda *_, p=patches: p.pop().remove()))


def _look(
    trainer: Trainer, error: BaseException, oom_error: BaseException, context: FailureContext
) -> MemoryAtFailure | None:
    """``None`` if tensors are beside the point, or if looking at them fails."""
    oom = classify(oom_error)
    if oom is None or oom.device == "shm":
        return None
    device = torch.device("cpu") if oom.device == "cpu" else trainer.strategy.root_device
    wanted = None
    if context.failed_operator is not None:
        name, shape, dtype, size_bytes = context.failed_operator
        layer = context.step_memory.layer if context.step_memory else ""
        wanted = Allocation(Kind.OTHER, size_bytes, layer, name, shape, dtype)
    with suppress(Exception), ulimit_headroom():  # There may be no memory left even for this.
        return measure_run(trainer, error, device, context.step_memory, wanted)
    return None


def _phase(
    error: BaseException,
    context: FailureContext,
    site: Site | None,
    evidence: MemoryAtFailure | None,
) -> str:
    stage_word = _STAGE_WORDS.get(context.stage)
    if site in ("optimizer", "save", "load", "weights") and context.phase is None:
        return PLACES[site]
    if context.in_update:
        return PLACES["optimizer"]
    if context.phase is not None:
        return f"in {stage_word or context.phase}"
    place = next((word for key, word in _PLACE_WORDS.items() if key in places_of(error)), None)
    if place is None and evidence is not None and evidence.hook is not None:
        return f"in {evidence.hook}"
    if place and stage_word:
        return f"in {place} during {stage_word}"
    return f"in {place or stage_word or ('training' if context.stage else 'set-up')}"


def _batch(context: FailureContext, site: Site | None) -> str:
    """The batch is named only where it has a part in the failure."""
    if context.phase is None and site in ("optimizer", "save", "load", "weights", "epoch_end"):
        return ""
    index = [] if context.batch_index is None else [f"batch {context.batch_index}"]
    words = ": ".join(filter(None, [*index, context.shapes]))
    return f" ({words})" if words else ""


def _where(evidence: MemoryAtFailure) -> Iterator[str]:
    if (wanted := evidence.wanted) is not None and wanted.shape is not None:
        size = format_bytes(wanted.size_bytes)
        shape = f"{' x '.join(map(str, wanted.shape)) or 'a scalar'} {wanted.dtype}"
        place = f"{wanted.layer}, {shape}" if wanted.layer else f"{shape}, outside any layer"
        yield f"Could not allocate: {place} ({size}, the result of {wanted.source})."
    elif wanted is not None or evidence.layer:
        yield f"It was raised in {wanted or evidence.layer}."
    if evidence.line is not None:
        yield f"At {evidence.line}"


def _what_held_it(evidence: MemoryAtFailure, context: FailureContext) -> Iterator[str]:
    breakdown = evidence.breakdown
    if not breakdown.total_bytes:
        return
    held = f"{format_bytes(breakdown.total_bytes)} on {evidence.device}"
    if evidence.device.type == "cpu":
        process = format_bytes(evidence.process_bytes)
        held = f"{format_bytes(breakdown.total_bytes)} of host memory (the process has {process})"
    if context.phase is not None and context.step_memory is None:
        yield f"Without the failed step's own tensors, which are gone, the run holds {held}."
    else:
        moved = context.offloaded_bytes
        offloaded = f", with {format_bytes(moved)} offloaded" if moved else ""
        yield f"At that moment{offloaded}, the run held {held}."
    yield from breakdown.table(_ROWS_SHOWN)


def _attempts(context: FailureContext, site: Site | None) -> Iterator[str]:
    if context.phase is not None:
        yield from context.attempts
    elif context.not_retried and site in (None, "loss"):
        yield f"It was not retried: {context.not_retried}."
    elif not context.in_update:
        yield "Nothing was tried: only a step's forward and backward passes can be run again."


def _save(trainer: Trainer, error: BaseException, context: FailureContext) -> str:
    earlier = _earlier_checkpoint(trainer)
    instead = f" Resume from {earlier}." if earlier else ""
    if context.in_update:
        return f"Some weights may be half updated, so no checkpoint was saved.{instead}"
    if not trainer.optimizers or not trainer.fit_loop.epoch_progress.total.ready:
        return "Training had not started, so no checkpoint was saved."
    if not can_save_alone(trainer):
        last = instead or " No earlier checkpoint is known."
        return f"One rank cannot save a sharded run alone, so no checkpoint was saved.{last}"
    try:
        _clear_frames(error)
        release_memory(trainer.strategy.root_device)
        fetched = trainer.training and bool(places_of(error) & {"transfer", "loader"})
        path = save_checkpoint(trainer, "memguard-oom", fetched=fetched)
    except Exception as problem:
        return f"No checkpoint could be saved ({describe(problem)}).{instead}"
    caveat = ""
    if trainer.training and not trainer.lightning_module.automatic_optimization:
        caveat = ", with any update that the failed batch had already made"
    if trainer.training and is_stream(trainer) and keeps_position(trainer):
        caveat += "; the stream will go on after the batches of the failed step"
    return (
        f"The last completed step is saved{caveat}. "
        f"Resume with trainer.fit(model, ckpt_path={path!r})."
    )


def _earlier_checkpoint(trainer: Trainer) -> str | None:
    """Lightning notes a checkpoint's path before it writes the file, which may have failed."""
    for name in ("last_model_path", "best_model_path"):
        if path := getattr(trainer.checkpoint_callback, name, ""):
            with suppress(OSError):
                if url_to_fs(path)[0].exists(path):
                    return str(path)
    return None


def _clear_frames(error: BaseException | None) -> None:
    while error is not None:
        traceback.clear_frames(error.__traceback__)
        error = error.__context__


def _facts(
    trainer: Trainer,
    context: FailureContext,
    evidence: MemoryAtFailure | None,
    advice: tuple[str, ...],
) -> RunFacts:
    # A leak's own message says the same, with figures from long before.
    names_holder = evidence is not None and any(
        holder.name in line for holder in evidence.holders for line in advice
    )
    loaders = active_loaders(trainer)
    on_host, on_device = _dataset_bytes(getattr(loader, "dataset", None) for loader in loaders)
    return RunFacts(
        grad_in_eval=context.grad_in_eval,
        dataset_host_bytes=on_host or None,
        dataset_device_bytes=on_device or None,
        in_optimizer_step=context.in_update,
        leak=None if names_holder else context.leak,
        num_workers=max((getattr(loader, "num_workers", 0) for loader in loaders), default=None),
        pin_memory=any(getattr(loader, "pin_memory", False) for loader in loaders)
        if loaders
        else None,
        guarded=True,
        sample_too_large=context.has_longer_rows,
        remedies=advice,
        sharded=is_sharded(trainer),
        expandable_segments="expandable_segments:True" in allocator_settings().replace(" ", ""),
    )


def _dataset_bytes(datasets: Iterable[Any]) -> tuple[int, int]:
    """What the datasets hold in arrays, on the host and on a device."""
    on_host = on_device = 0
    held = ([each, *getattr(each, "__dict__", {}).values()] for each in datasets)
    found = (leaf for values in held for _, leaf in islice(leaves(values), _MAX_ARRAYS))
    for array in {
        id(each): each for each in found if isinstance(each, Tensor | np.ndarray)
    }.values():
        if isinstance(array, Tensor) and array.device.type != "cpu":
            on_device += array.numel() * array.element_size()
        elif not isinstance(array, np.memmap):
            on_host += (
                array.numel() * array.element_size() if isinstance(array, Tensor) else array.nbytes
            )
    return on_host, on_device
