"""When a run must end for lack of memory: saves what can be saved, and adds the OOM report."""

import traceback
from contextlib import suppress

from fsspec.core import url_to_fs
from lightning.pytorch import Trainer

from lightning_memguard._compat.patch import Patch
from lightning_memguard.diagnosis.advice.sites import sites_of
from lightning_memguard.diagnosis.classify import classify
from lightning_memguard.diagnosis.messages import ErrorMessage
from lightning_memguard.diagnosis.tracebacks import frames_of
from lightning_memguard.recovery.errors import release_memory
from lightning_memguard.trainer.checkpoint import (
    can_save_alone,
    has_trained,
    return_lent_weights,
    save_checkpoint,
)
from lightning_memguard.trainer.oom_report.measuring import FailureContext, ulimit_headroom
from lightning_memguard.trainer.oom_report.text import OOMReport
from lightning_memguard.trainer.other_ranks import end_other_ranks_at_exit
from lightning_memguard.user_text import headline


def oom_error_in(error: BaseException) -> ErrorMessage | None:
    """When ``torch.save`` runs out, closing its archive fails too, and that error hides it."""
    chain = _chain(error) if _is_saving(error) else [error]
    return next(filter(None, map(classify, chain)), None)


def give_up(trainer: Trainer, error: BaseException, context: FailureContext) -> OOMReport:
    """Save the last completed step if that is safe, and add the OOM report to the error."""
    with ulimit_headroom():
        # Lightning would save half-updated weights, wait for ranks that do not come, or fail again.
        if context.in_update or trainer.world_size > 1 or _is_saving(error):
            for callback in trainer.checkpoint_callbacks:
                once: list[Patch] = []
                once.append(Patch(callback, "on_exception", lambda *_, p=once: p.pop().remove()))
        end_other_ranks_at_exit(trainer)
        message = oom_error_in(error)
        assert message is not None
        # First, since the frames hold what there is to see, and also the memory that saving needs.
        report = OOMReport(trainer, error, context, message)
        report.finish([_save(trainer, error, context)] if trainer.state.fn == "fit" else [])
        return report


def _chain(error: BaseException | None) -> list[BaseException]:
    return [] if error is None else [error, *_chain(error.__context__)]


def _is_saving(error: BaseException) -> bool:
    return any(site.activity == "save" for site in sites_of(frames_of(error)))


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
        for each in _chain(error):
            traceback.clear_frames(each.__traceback__)
        release_memory(trainer.strategy.root_device)
        return_lent_weights(trainer)
        path = save_checkpoint(trainer, "memguard-oom")
    except Exception as problem:
        return f"No checkpoint could be saved ({headline(problem)}).{instead}"
    is_manual = trainer.training and not trainer.lightning_module.automatic_optimization
    caveat = ", with any update that the failed batch had already made" if is_manual else ""
    resume = f"Resume with trainer.fit(model, ckpt_path={path!r})."
    return f"The last completed step is saved{caveat}. {resume}"


def _earlier_checkpoint(trainer: Trainer) -> str | None:
    """Lightning notes a checkpoint's path before it writes the file, which may have failed."""
    for name in ("last_model_path", "best_model_path"):
        path = str(getattr(trainer.checkpoint_callback, name, ""))
        with suppress(OSError):
            if path and url_to_fs(path)[0].exists(path):
                return path
    return None
