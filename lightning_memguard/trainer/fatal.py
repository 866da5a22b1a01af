"""When a run must end for lack of memory: saves what can be saved, and builds the OOM report."""

import traceback
from contextlib import suppress
from dataclasses import dataclass

import torch
from fsspec.core import url_to_fs
from lightning.pytorch import Trainer

from lightning_memguard._compat.failure_phase import places_of
from lightning_memguard._compat.patch import Patch
from lightning_memguard.diagnosis.advice.errors import for_cause
from lightning_memguard.diagnosis.advice.sites import KnownSite, sites_of
from lightning_memguard.diagnosis.causes import find_cause
from lightning_memguard.diagnosis.classify import classify, read_error
from lightning_memguard.diagnosis.messages import ErrorMessage
from lightning_memguard.diagnosis.tracebacks import frames_of
from lightning_memguard.recovery.errors import release_memory
from lightning_memguard.trainer.checkpoint import can_save_alone, has_trained, save_checkpoint
from lightning_memguard.trainer.oom_report import text
from lightning_memguard.trainer.oom_report.context import FailureContext, StepMemory
from lightning_memguard.trainer.oom_report.facts import measured_advice, settings_of
from lightning_memguard.trainer.oom_report.measuring import (
    MemoryAtFailure,
    measure_run,
    measure_step,
    ulimit_headroom,
)
from lightning_memguard.trainer.other_ranks import end_other_ranks_at_exit
from lightning_memguard.user_text import attach, headline

__all__ = ["FailureContext", "OOMReport", "StepMemory", "give_up", "measure_step", "oom_error_in"]

_SEE_THE_ERROR = (
    "out of memory, and the run cannot go on. "
    "The exception lists what held the memory and what to try."
)


@dataclass(frozen=True)
class OOMReport:
    """The ``oom_fatal`` event.

    Attributes:
        breakdown: The names and bytes of its table, by section, for the chart.
        shown: What to print in place of the text, if the exception carries that already.
    """

    text: str
    breakdown: dict[str, list[tuple[str, int]]]
    shown: str | None


def oom_error_in(error: BaseException) -> BaseException | None:
    """The out-of-memory error behind an exception, if there is one.

    When ``torch.save`` runs out, closing its archive fails too, and that error hides the first.
    """
    if classify(error) is not None:
        return error
    hidden = error.__context__ if _is_saving(error) else None
    while hidden is not None and classify(hidden) is None:
        hidden = hidden.__context__
    return hidden


def give_up(trainer: Trainer, error: BaseException, context: FailureContext) -> OOMReport:
    """Save the last completed step if that is safe, and add the OOM report to the error."""
    with ulimit_headroom():
        # They would save half-updated weights, wait for ranks that do not come, or fail again.
        if context.in_update or trainer.world_size > 1 or _is_saving(error):
            _silence_checkpoints(trainer)
        end_other_ranks_at_exit(trainer)
        lines, memory = build_oom_report(trainer, error, context)
        report = "\n".join(lines)
        # Python prints the error last, where the user looks first.
        shown = _SEE_THE_ERROR if attach(error, report) else None
        return OOMReport(report, memory.breakdown.sections() if memory else {}, shown)


def build_oom_report(
    trainer: Trainer, error: BaseException, context: FailureContext
) -> tuple[list[str], MemoryAtFailure | None]:
    """Measure, save, and say what happened and what to do."""
    found = read_error(oom_error_in(error) or error)
    assert found is not None
    message = found[0]
    site = next(sites_of(message.frames or frames_of(error)), None)
    # First, since the frames hold what there is to see, and also the memory that saving needs.
    memory, measured = _measure(trainer, error, context, message, site)
    saved = [_save(trainer, error, context)] if trainer.state.fn == "fit" else []

    cause, summary = find_cause(message)
    by_cause = list(for_cause(message, cause, settings_of(trainer)))
    # A worker can be killed for other reasons.
    is_sure = not message.format.doubt and message.format.kind != "worker_killed"
    what = "out of memory" if is_sure else "an error that may mean a lack of memory,"
    return [
        f"{what} {text.describe_place(context, site, memory.hook if memory else None)}.",
        *text.quote_line(error),
        *(text.describe_memory(memory, context) if memory else ()),
        *text.describe_attempts(context),
        *saved,
        f"Cause: {cause} ({message.format.device}). {summary}",
        *text.describe_advice(by_cause[:2] + measured + by_cause[2:], message.sizes.requested),
    ], memory


def _measure(
    trainer: Trainer,
    error: BaseException,
    context: FailureContext,
    message: ErrorMessage,
    site: KnownSite | None,
) -> tuple[MemoryAtFailure | None, list[str]]:
    """What held the memory, and the advice that follows from it."""
    on_host = message.format.on_host
    in_worker = bool(message.frames) and "loader" in places_of(error)
    if in_worker or not message.format.has_own_traceback:
        # Another process ran out, and this one's tensors say nothing about that.
        leak = [f"Fix the leak: {context.leak}"] if context.leak else []
        cure = [site.advice(on_host=on_host)] if site and in_worker else []
        return None, leak + cure
    device = torch.device("cpu") if on_host else trainer.strategy.root_device
    # There may be no memory left even for this, and the checkpoint matters more.
    with suppress(Exception):
        memory = measure_run(trainer, error, context, device, message.sizes.requested or 0)
        return memory, measured_advice(trainer, context, memory, site)
    return None, []


def _is_saving(error: BaseException) -> bool:
    return any(site.activity == "save" for site in sites_of(frames_of(error)))


def _silence_checkpoints(trainer: Trainer) -> None:
    """Keep Lightning's checkpoint callbacks from saving on this exception."""
    for callback in trainer.checkpoint_callbacks:
        patches: list[Patch] = []
        patches.append(Patch(callback, "on_exception", lambda *_, p=patches: p.pop().remove()))


def _save(trainer: Trainer, error: BaseException, context: FailureContext) -> str:
    earlier = _earlier_checkpoint(trainer)
    instead = f" Resume from {earlier}." if earlier else ""
    if context.in_update:
        return f"Some weights may be half updated, so no checkpoint was saved.{instead}"
    if not has_trained(trainer):
        return "Training had not started, so no checkpoint was saved."
    if not can_save_alone(trainer):
        last = instead or " No earlier checkpoint is known."
        return f"One rank cannot save a sharded run alone, so no checkpoint was saved.{last}"
    try:
        _clear_frames(error)
        release_memory(trainer.strategy.root_device)
        path = save_checkpoint(trainer, "memguard-oom")
    except Exception as problem:
        return f"No checkpoint could be saved ({headline(problem)}).{instead}"
    caveat = ""
    if trainer.training and not trainer.lightning_module.automatic_optimization:
        caveat = ", with any update that the failed batch had already made"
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
