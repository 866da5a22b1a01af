"""When a run must end for lack of memory: saves what can be saved, and gives the account."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np
from lightning.pytorch import Trainer
from torch import Tensor

from lightning_memguard._compat.checkpoints import is_stream, keeps_position
from lightning_memguard._compat.loops import Patch, active_loaders
from lightning_memguard.diagnosis.explain import RunFacts, explain_run
from lightning_memguard.recovery.batches.recorded import arrays_within
from lightning_memguard.recovery.errors import collect, describe, drop_frames
from lightning_memguard.recovery.messages import STAGE_WORDS
from lightning_memguard.recovery.run import Account
from lightning_memguard.trainer.checkpoint import can_save_alone, save_checkpoint

_MAX_ARRAYS = 1_000_000
_PLACE_WORDS = {
    "transfer": "the batch's transfer to the device",
    "loader": "the data loader",
    "after_backward": "on_after_backward",
    "before_update": "the clipping of gradients or on_before_optimizer_step",
}


@dataclass(frozen=True)
class Scene:
    """Where a run ran out of memory.

    Attributes:
        account: What recovery did about it, if it struck in a step.
        places: The parts of Lightning's loop that the error passed through.
        shapes: The last batch's shape against the usual one.
        in_update: Whether the optimizer may have changed some of the weights.
        not_retried: Why this run's steps are not retried, if they are not.
        leak: What a leak detector has found.
    """

    account: Account | None
    places: set[str]
    shapes: str
    in_update: bool
    not_retried: str | None
    leak: str | None


def give_account(trainer: Trainer, error: BaseException, scene: Scene) -> str:
    """Save the last completed step if that is safe, and say what happened and what to do."""
    account = scene.account
    shapes = account.shapes if account else scene.shapes
    diagnosis = explain_run(error, _facts(trainer, scene))
    # A worker can be killed for other reasons.
    is_sure = diagnosis and not diagnosis.ambiguous and "DataLoader worker" not in str(error)
    what = "out of memory" if is_sure else "an error that may mean a lack of memory,"
    lines = [f"{what} in {_phase(trainer, scene)}{f' ({shapes})' if shapes else ''}."]
    if account is not None:
        if account.tried:
            lines.append(f"Tried: {', '.join(account.tried)}.")
        lines += [f"{limit[0].upper()}{limit[1:]}." for limit in account.limits]
    elif scene.not_retried:
        lines.append(f"It was not retried: {scene.not_retried}.")
    elif not scene.in_update:
        lines.append("It struck where a step cannot safely be run again.")
    if trainer.state.fn == "fit":
        lines.append(_save(trainer, error, scene))
    if diagnosis is not None:
        lines.append(str(diagnosis))
    return "\n".join(lines)


def silence_checkpoints(trainer: Trainer) -> None:
    """Keep Lightning's checkpoint callbacks from saving on this exception."""
    for callback in trainer.checkpoint_callbacks:
        patches: list[Patch] = []
        patches.append(Patch(callback, "on_exception", lambda *_, p=patches: p.pop().remove()))


def _phase(trainer: Trainer, scene: Scene) -> str:
    stage = scene.account.stage if scene.account else getattr(trainer.state.stage, "value", "")
    stage_word = STAGE_WORDS.get("validate" if stage == "sanity_check" else stage)
    if scene.in_update:
        return "the optimizer's update"
    if scene.account is not None:
        return stage_word or scene.account.phase
    place = next((word for key, word in _PLACE_WORDS.items() if key in scene.places), None)
    if place and stage_word:
        return f"{place} during {stage_word}"
    return place or stage_word or ("training" if stage else "set-up")


def _save(trainer: Trainer, error: BaseException, scene: Scene) -> str:
    earlier = getattr(trainer.checkpoint_callback, "last_model_path", "") or getattr(
        trainer.checkpoint_callback, "best_model_path", ""
    )
    instead = f" Resume from {earlier}." if earlier else ""
    if scene.in_update:
        return f"Some weights may be half updated, so no checkpoint was saved.{instead}"
    if not trainer.optimizers or not trainer.fit_loop.epoch_progress.total.ready:
        return "Training had not started, so no checkpoint was saved."
    if not can_save_alone(trainer):
        return f"One rank cannot save a sharded run alone, so no checkpoint was saved.{instead}"
    try:
        drop_frames(error)
        collect(trainer.strategy.root_device)
        fetched = trainer.training and bool(scene.places & {"transfer", "loader"})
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


def _facts(trainer: Trainer, scene: Scene) -> RunFacts:
    loaders = active_loaders(trainer)
    on_host, on_device = _dataset_bytes(getattr(loader, "dataset", None) for loader in loaders)
    return RunFacts(
        grad_in_eval=scene.account is not None and scene.account.grad_in_eval,
        dataset_host_bytes=on_host or None,
        dataset_device_bytes=on_device or None,
        in_optimizer_step=scene.in_update,
        leak=scene.leak,
        num_workers=max((getattr(loader, "num_workers", 0) for loader in loaders), default=None),
        pin_memory=any(getattr(loader, "pin_memory", False) for loader in loaders)
        if loaders
        else None,
        guarded=True,
    )


def _dataset_bytes(datasets: Iterable[Any]) -> tuple[int, int]:
    """What the datasets hold in arrays, on the host and on a device."""
    on_host = on_device = 0
    found = (islice(arrays_within(dataset, depth=4), _MAX_ARRAYS) for dataset in datasets)
    for array in {id(array): array for arrays in found for array in arrays}.values():
        if isinstance(array, Tensor) and array.device.type != "cpu":
            on_device += array.numel() * array.element_size()
        elif not isinstance(array, np.memmap):
            on_host += (
                array.numel() * array.element_size() if isinstance(array, Tensor) else array.nbytes
            )
    return on_host, on_device
