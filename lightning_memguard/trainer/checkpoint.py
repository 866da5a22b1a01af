"""Saves a checkpoint from one rank alone, and resumes from it at the right batch."""

import contextlib
import os
from typing import Any

import torch
from fsspec.core import url_to_fs
from lightning.pytorch import Trainer

from lightning_memguard._compat.checkpoints import dump_checkpoint, is_stream, rewind_to_last_step
from lightning_memguard.recovery.gradients.collectives import OnCollective, refuse_collective
from lightning_memguard.trainer.strategies import is_sharded

_KEY = "lightning_memguard"


def can_save_alone(trainer: Trainer) -> bool:
    """Whether this rank holds all that a checkpoint needs."""
    return not is_sharded(trainer) and not any(
        hasattr(optimizer, "consolidate_state_dict") for optimizer in trainer.optimizers
    )


def save_checkpoint(trainer: Trainer, name: str, *, fetched: bool = False) -> str:
    """Save the last completed step under the Trainer's root folder, atomically.

    Args:
        trainer: A Trainer in the middle of ``fit``.
        name: The start of the file's name. The step, and the rank if there are several, follow.
        fetched: Whether the run ends between drawing a batch and starting it.

    Returns:
        The checkpoint's path.
    """
    with OnCollective(refuse_collective) if trainer.world_size > 1 else contextlib.nullcontext():
        checkpoint = dump_checkpoint(trainer)
    done = rewind_to_last_step(
        checkpoint, trainer.accumulate_grad_batches, fetched=fetched, is_stream=is_stream(trainer)
    )
    checkpoint[_KEY] = {"version": 1, "batches_done": done}

    rank = f"-rank={trainer.global_rank}" if trainer.world_size > 1 else ""
    stem = os.path.join(trainer.default_root_dir, name.removesuffix(".ckpt"))
    stem = f"{stem}-step={trainer.global_step}{rank}"
    files = url_to_fs(stem)[0]
    path, version = f"{stem}.ckpt", 0
    while files.exists(path):
        version += 1
        path = f"{stem}-v{version}.ckpt"
    partial = f"{path}.partial"
    try:
        files.makedirs(trainer.default_root_dir, exist_ok=True)
        # Lightning's own writer first builds the whole file in memory, which is what is short.
        with files.open(partial, "wb") as file:
            torch.save(checkpoint, file)
        files.mv(partial, path)
    except BaseException:
        with contextlib.suppress(OSError):
            files.rm(partial)
        raise
    return path


def batches_done(checkpoint: dict[str, Any]) -> int | None:
    """How many batches of the epoch to pass over, if ``save_checkpoint`` made the checkpoint."""
    done: int | None = checkpoint.get(_KEY, {}).get("batches_done")
    return done
