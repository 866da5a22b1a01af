"""Rescue checkpoints: saved in the middle of a fit, and found by ``ckpt_path="last"``."""

import contextlib
import os
import re
import time
import weakref
from collections.abc import Callable
from typing import Any

import torch
from fsspec.core import url_to_fs
from fsspec.implementations.local import LocalFileSystem
from lightning.pytorch import Trainer

from lightning_memguard._compat.checkpoints import (
    FitLoop,
    dump_checkpoint,
    rewind_to_last_step,
    was_last_requested,
)
from lightning_memguard._compat.patch import Patch
from lightning_memguard.events import EventKind
from lightning_memguard.recovery.gradients.collectives import on_collective, refuse_collective
from lightning_memguard.trainer.resume import KEY, PositionTracker
from lightning_memguard.trainer.strategies import is_sharded

_RESCUE_NAME = re.compile(r"(memguard-oom|host_pressure)-step=\d+.*\.ckpt")


class _RescuedFit:
    """Lives in its patches on the Trainer, until the Trainer's teardown."""

    def __init__(self, trainer: Trainer, emit: Callable[[EventKind, str], None]) -> None:
        self._trainer, self._emit = trainer, emit
        self.tracker = PositionTracker(trainer, emit)
        self.saved: tuple[str, int] | None = None
        points = FitLoop(trainer).points
        self._patches = [Patch(*points["load"], self._load), Patch(*points["teardown"], self._end)]

    def close(self) -> None:
        self.tracker.close()
        while self._patches:
            self._patches.pop().remove()

    def _load(self, load: Callable[..., None], path: Any = None, *args: Any, **kwargs: Any) -> None:
        # With `save_last`, Lightning has looked in this experiment's own folder, at our link too.
        # The root folder may hold other experiments' checkpoints.
        trainer = self._trainer
        is_lost = path is None and not _keepers_of_last(trainer) and was_last_requested(trainer)
        if is_lost and (path := _newest_rescue(trainer.default_root_dir)):
            self._emit("notice", f'ckpt_path="last" resumes from {path}.')
        load(path, *args, **kwargs)

    def _end(self, teardown: Callable[[], None]) -> None:
        self.close()
        # As the run stopped, Lightning may have saved the same step as if the epoch were complete.
        if self.saved is not None and self.saved[1] == self._trainer.global_step:
            with contextlib.suppress(OSError):
                os.utime(self.saved[0], (time.time(), time.time()))  # The default clock is coarse.
        teardown()


_FITS: weakref.WeakValueDictionary[int, _RescuedFit] = weakref.WeakValueDictionary()


def track_fit(trainer: Trainer, emit: Callable[[EventKind, str], None]) -> None:
    """Prepare to save a rescue checkpoint, and to resume from one. Call it in ``setup``."""
    if (earlier := _FITS.pop(id(trainer), None)) is not None:
        earlier.close()
    if trainer.state.fn == "fit":
        _FITS[id(trainer)] = _RescuedFit(trainer, emit)


def has_trained(trainer: Trainer) -> bool:
    """Whether this fit has come as far as training, so that there may be something to save."""
    fit = _FITS.get(id(trainer))
    return fit is not None and fit.tracker.has_started


def can_save_alone(trainer: Trainer) -> bool:
    """Whether this rank holds all that a checkpoint needs."""
    return not is_sharded(trainer) and not any(
        hasattr(optimizer, "consolidate_state_dict") for optimizer in trainer.optimizers
    )


def save_checkpoint(trainer: Trainer, name: str) -> str:
    """Save the finished batches' work under the Trainer's root folder, and return the path.

    Args:
        trainer: A Trainer in the middle of ``fit``.
        name: The start of the file's name. The step, and the rank if there are several, follow.
    """
    with on_collective(refuse_collective) if trainer.world_size > 1 else contextlib.nullcontext():
        checkpoint = _with_position(trainer, dump_checkpoint(trainer))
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
    trainer.strategy.save_checkpoint(_with_position(trainer, dump_checkpoint(trainer)), path)
    trainer.strategy.barrier()
    if trainer.is_global_zero:
        _make_last(trainer, path)
    return path


def stream_checkpoint(checkpoint: dict[str, Any], path: str) -> None:
    """Write a file atomically. Lightning's own writer first builds all of it in memory."""
    files, partial = url_to_fs(path)[0], f"{path}.partial"
    try:
        files.makedirs(os.path.dirname(path) or ".", exist_ok=True)
        with files.open(partial, "wb") as file:
            torch.save(checkpoint, file)
        files.mv(partial, path)
    except BaseException:
        with contextlib.suppress(OSError):
            files.rm(partial)
        raise


def _with_position(trainer: Trainer, checkpoint: dict[str, Any]) -> dict[str, Any]:
    fit = _FITS.get(id(trainer))
    in_batch = fit is not None and fit.tracker.is_in_batch()
    rewind_to_last_step(checkpoint, trainer.accumulate_grad_batches, in_batch=in_batch)
    return checkpoint if fit is None else {**checkpoint, KEY: vars(fit.tracker.resume_point())}


def _keepers_of_last(trainer: Trainer) -> list[Any]:
    return [each for each in trainer.checkpoint_callbacks if getattr(each, "save_last", False)]


def _make_last(trainer: Trainer, path: str) -> None:
    """Link to a checkpoint under a name that Lightning takes for a last one."""
    if fit := _FITS.get(id(trainer)):
        fit.saved = path, trainer.global_step
    for keeper in _keepers_of_last(trainer)[:1]:
        name = f"{keeper.CHECKPOINT_NAME_LAST}-rescue{keeper.FILE_EXTENSION}"
        files, link = url_to_fs(os.path.join(keeper.dirpath, name))
        source_files, source = url_to_fs(path)
        with contextlib.suppress(OSError):  # The checkpoint itself is safe.
            files.makedirs(keeper.dirpath, exist_ok=True)
            if isinstance(files, LocalFileSystem) and os.name == "posix" and files is source_files:
                with contextlib.suppress(FileNotFoundError):
                    os.remove(link)
                os.symlink(
                    os.path.relpath(os.path.realpath(source), os.path.realpath(keeper.dirpath)),
                    link,
                )
            elif files is source_files:
                files.copy(source, link, recursive=True)


def _newest_rescue(folder: str) -> str | None:
    files = url_to_fs(folder)[0]
    names = map(os.path.basename, files.ls(folder, detail=False) if files.isdir(folder) else ())
    paths = [os.path.join(folder, name) for name in names if _RESCUE_NAME.fullmatch(name)]
    return max(paths, key=files.modified, default=None)
