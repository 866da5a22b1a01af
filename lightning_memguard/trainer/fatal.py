"""When a run must end for lack of memory: saves what can be saved, and gives the account."""

import traceback
from collections.abc import Callable, Iterable
from collections.abc import Set as AbstractSet
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np
from lightning.pytorch import Trainer
from torch import Tensor

from lightning_memguard._compat.checkpoints import is_stream, keeps_position
from lightning_memguard._compat.loops import active_loaders
from lightning_memguard._compat.patch import Patch
from lightning_memguard.diagnosis.explain import RunFacts, explain_run
from lightning_memguard.recovery.batches.recorded import arrays_within
from lightning_memguard.recovery.errors import describe, release_memory
from lightning_memguard.recovery.fallbacks.offloading import Offloading
from lightning_memguard.recovery.messages import STAGE_WORDS, describe_attempts
from lightning_memguard.recovery.result import RecoveryResult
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
        result: What recovery did about it, if it struck in a step.
        replay: Runs that step's last attempt again, shows its error to a function, and rolls back.
        stage: The loop that was running.
        batch_index: The ``batch_idx`` of that step.
        places: The parts of Lightning's loop that the error passed through.
        shapes: The last batch's shape against the usual one.
        in_update: Whether the optimizer may have changed some of the weights.
        not_retried: Why this run's steps are not retried, if they are not.
        leak: What a leak detector has found.
        grad_in_eval: Whether gradients were enabled in an evaluation step that failed.
    """

    result: RecoveryResult | None = None
    replay: Callable[[Callable[[Exception], None]], None] | None = None
    stage: str = ""
    batch_index: int | None = None
    places: AbstractSet[str] = frozenset()
    shapes: str = ""
    in_update: bool = False
    not_retried: str | None = None
    leak: str | None = None
    grad_in_eval: bool = False


def give_account(trainer: Trainer, error: BaseException, scene: Scene) -> str:
    """Save the last completed step if that is safe, and say what happened and what to do."""
    batch = [] if scene.batch_index is None else [f"batch {scene.batch_index}"]
    shapes = ": ".join(filter(None, [*batch, scene.shapes]))
    diagnosis = explain_run(error, _facts(trainer, scene))
    # A worker can be killed for other reasons.
    is_sure = diagnosis and not diagnosis.ambiguous and "DataLoader worker" not in str(error)
    what = "out of memory" if is_sure else "an error that may mean a lack of memory,"
    lines = [f"{what} in {_phase(scene)}{f' ({shapes})' if shapes else ''}."]
    if scene.result is not None:
        lines += describe_attempts(scene.result).splitlines()
        if any(failure.obstacle for failure in scene.result.failures) and not scene.in_update:
            is_watched = any(Offloading.name in f.plan.enabled for f in scene.result.failures)
            if not is_watched and scene.stage == "train":
                lines.append("OOMRecovery(offload='always') recovers without a second run.")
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


def _phase(scene: Scene) -> str:
    stage, stage_word = scene.stage, STAGE_WORDS.get(scene.stage)
    if scene.in_update:
        return "the optimizer's update"
    if scene.result is not None and scene.result.memory_failures:
        return stage_word or scene.result.memory_failures[-1].phase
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
        last = instead or " No earlier checkpoint is known."
        return f"One rank cannot save a sharded run alone, so no checkpoint was saved.{last}"
    try:
        traceback.clear_frames(error.__traceback__)
        release_memory(trainer.strategy.root_device)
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
        grad_in_eval=scene.grad_in_eval,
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
