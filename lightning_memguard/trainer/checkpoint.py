"""Rescue checkpoints: saved in the middle of a fit, and found by ``ckpt_path="last"``."""

import os
import re
import time
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import partial
from typing import Any

import torch
from fsspec.core import url_to_fs
from lightning.pytorch import Trainer

from lightning_memguard._compat.checkpoints import was_last_requested
from lightning_memguard.recovery.gradients.collectives import on_collective, refuse_collective
from lightning_memguard.trainer.resume import Emit, PositionTracker
from lightning_memguard.trainer.strategies import is_sharded

_RESCUE_NAME = re.compile(r"(memguard-oom|host_pressure)-step=\d+.*\.ckpt")
# By the Trainer's identity. A tracker lives in its patches, until the Trainer's teardown.
_TRACKERS: weakref.WeakValueDictionary[int, PositionTracker] = weakref.WeakValueDictionary()


def track_fit(trainer: Trainer, emit: Emit) -> None:
    """Prepare to save a rescue checkpoint, and to resume from one. Call it in ``setup``."""
    if earlier := _TRACKERS.pop(id(trainer), None):
        earlier.close()
    if trainer.state.fn == "fit":
        tracker = _TRACKERS[id(trainer)] = PositionTracker(trainer, emit)
        tracker.patch("load", partial(_load_last, trainer, emit))


def has_trained(trainer: Trainer) -> bool:
    """Whether this fit has come as far as training, so that there may be something to save."""
    return (tracker := _TRACKERS.get(id(trainer))) is not None and tracker.has_started


def has_lent_weights(trainer: Trainer) -> bool:
    """Whether a validation is running on other weights than training's."""
    weights = getattr(_TRACKERS.get(id(trainer)), "weights", None)
    return weights is not None and weights.have_changed()


def return_lent_weights(trainer: Trainer) -> None:
    """After an error in such a validation, have its hooks put training's weights back."""
    if (weights := _TRACKERS[id(trainer)].weights) is not None:
        with _alone(trainer):
            weights.restore()


def can_save_alone(trainer: Trainer) -> bool:
    """Whether this rank holds all that a checkpoint needs."""
    return not is_sharded(trainer) and not any(
        hasattr(optimizer, "consolidate_state_dict") for optimizer in trainer.optimizers
    )


def save_checkpoint(trainer: Trainer, name: str) -> str:
    """Save the finished batches' work in the Trainer's root folder, and return the path."""
    with _alone(trainer):
        checkpoint = _TRACKERS[id(trainer)].checkpoint()
    rank = f"-rank={trainer.global_rank}" if trainer.world_size > 1 else ""
    stem = os.path.join(trainer.default_root_dir, f"{name}-step={trainer.global_step}{rank}")
    path, version = f"{stem}.ckpt", 0
    while url_to_fs(path)[0].exists(path):
        version += 1
        path = f"{stem}-v{version}.ckpt"
    stream_checkpoint(checkpoint, path)
    _make_last(trainer, path)
    return path


def save_checkpoint_on_all_ranks(trainer: Trainer, name: str) -> str:
    """The same where no rank can save alone. It is a collective."""
    path = os.path.join(trainer.default_root_dir, f"{name}-step={trainer.global_step}.ckpt")
    trainer.strategy.save_checkpoint(_TRACKERS[id(trainer)].checkpoint(), path)
    trainer.strategy.barrier()
    if trainer.is_global_zero:
        _make_last(trainer, path)
    return path


def stream_checkpoint(checkpoint: dict[str, Any], path: str) -> None:
    """Write a file atomically. Lightning's own writer first builds all of it in memory."""
    files, unfinished = url_to_fs(path)[0], f"{path}.partial"
    try:
        files.makedirs(os.path.dirname(path) or ".", exist_ok=True)
        with files.open(unfinished, "wb") as file:
            torch.save(checkpoint, file)
        files.mv(unfinished, path)
    except BaseException:
        with suppress(OSError):
            files.rm(unfinished)
        raise


def _alone(trainer: Trainer) -> AbstractContextManager[object]:
    return on_collective(refuse_collective) if trainer.world_size > 1 else nullcontext()


def _keeper_of_last(trainer: Trainer) -> Any:
    return next((one for one in trainer.checkpoint_callbacks if getattr(one, "save_last", 0)), None)


def _make_last(trainer: Trainer, path: str) -> None:
    """Link to a checkpoint under a name that Lightning takes for a last one, and keep it newest."""
    step = trainer.global_step

    def touch(teardown: Callable[[], None]) -> None:
        # As the run stopped, Lightning may have saved the same step as if the epoch were complete.
        if trainer.global_step == step:
            with suppress(OSError):
                os.utime(path, (time.time(), time.time()))  # The default clock is coarse.
        teardown()

    _TRACKERS[id(trainer)].patch("teardown", touch)
    if keeper := _keeper_of_last(trainer):
        name = f"{keeper.CHECKPOINT_NAME_LAST}-rescue{keeper.FILE_EXTENSION}"
        files, link = url_to_fs(os.path.join(keeper.dirpath, name))
        with suppress(OSError):  # The checkpoint itself is safe.
            files.makedirs(keeper.dirpath, exist_ok=True)
            if os.path.lexists(link):
                os.remove(link)
            try:
                files.symlink(os.path.realpath(path), link)
            except (AttributeError, OSError):  # Object stores have no links, and Windows few.
                files.copy(path, link, recursive=True)


def _load_last(trainer: Trainer, emit: Emit, load: Any, path: Any = None, **options: Any) -> None:
    # With `save_last`, Lightning has looked in this experiment's own folder, at our link too.
    # The root folder may hold other experiments' checkpoints.
    if path is None and not _keeper_of_last(trainer) and was_last_requested(trainer):
        root = trainer.default_root_dir
        files = url_to_fs(root)[0]
        names = map(os.path.basename, files.ls(root, detail=False) if files.isdir(root) else ())
        paths = [os.path.join(root, name) for name in names if _RESCUE_NAME.fullmatch(name)]
        if path := max(paths, key=files.modified, default=None):
            emit("notice", f'ckpt_path="last" resumes from {path}.')
    load(path, **options)
