"""The public function ``preflight``."""

import gc
import math
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

import torch
from lightning.pytorch import LightningDataModule, LightningModule, Trainer

from lightning_memguard._compat.dry_run import forks, rank_restored, unwrap_compiled
from lightning_memguard.forecast import messages
from lightning_memguard.forecast.copies import Copies
from lightning_memguard.forecast.curve import TRAINING
from lightning_memguard.forecast.dry_run import DryRun, SampleBatches
from lightning_memguard.forecast.estimate import Estimate, Estimator
from lightning_memguard.forecast.result import PreflightResult, as_frame
from lightning_memguard.forecast.room import free_host_bytes, room_bytes
from lightning_memguard.forecast.snapshot import global_state_restored, restored_afterwards
from lightning_memguard.options import check_positive
from lightning_memguard.trainer.strategies import is_sharded
from lightning_memguard.units import parse_bytes


def preflight(
    trainer: Trainer,
    model: LightningModule,
    train_dataloaders: Any = None,
    val_dataloaders: Any = None,
    datamodule: LightningDataModule | None = None,
    *,
    limit: int | str | None = None,
) -> PreflightResult:
    """Find out whether ``trainer.fit`` with the same arguments will fit in memory, and print why.

    It scans the loaders for their largest batches, for at most 10,000 batches or 60 seconds each.
    On those it runs two training steps and validation, under the Trainer's precision. Afterwards
    the model, the loaders, the random generators and the Trainer are as they were.

    Args:
        trainer: The Trainer that will run the fit. It is only read.
        model: The model.
        train_dataloaders: As for ``fit``.
        val_dataloaders: As for ``fit``.
        datamodule: As for ``fit``.
        limit: The room for tensors, in bytes or as in ``"24GiB"``, to answer for another card. By
            default it is what the Trainer's device has.

    Raises:
        ValueError: If the strategy is sharded, a loader is empty or can be read only once, or
            ``limit`` is no size.
        RuntimeError: If the step can be neither run on this machine nor followed by its shapes.

    Example:
        >>> preflight(trainer, model, loader, limit="24GiB").max_batch_size  # doctest: +SKIP
        48
    """
    limit_bytes = parse_bytes(limit) if isinstance(limit, str) else limit
    if limit_bytes is not None:
        check_positive("limit", limit_bytes)
        if math.isinf(limit_bytes):
            raise ValueError("limit must be a finite size, or None for the device's own")
    model, is_compiled = unwrap_compiled(trainer, model)
    if _is_datamodule(train_dataloaders):
        train_dataloaders, datamodule = None, train_dataloaders
    if datamodule is not None and (train_dataloaders is not None or val_dataloaders is not None):
        raise ValueError("Pass either train_dataloaders and val_dataloaders, or datamodule.")
    _check_trainer(trainer, model)

    device = trainer.strategy.root_device
    room = room_bytes(device, _host_bytes(model))
    limit_bytes = max(1, int(room if limit_bytes is None else limit_bytes))
    loaders = train_dataloaders, val_dataloaders
    with ExitStack() as undo:
        undo.callback(_release, device)
        undo.enter_context(global_state_restored(device))
        undo.enter_context(rank_restored(trainer))
        folder = undo.enter_context(tempfile.TemporaryDirectory())
        copies = Copies(free_host_bytes() // 8, undo.enter_context(tempfile.TemporaryFile()))
        undo.enter_context(restored_afterwards(model, [loaders, datamodule], copies))
        dry_run = DryRun(trainer, model, loaders, datamodule, folder, undo)
        estimates = [
            Estimator(dry_run, samples, room).estimate() for samples in _sample_batches(dry_run)
        ]
        caveats = list(messages.caveats(trainer, dry_run, is_compiled=is_compiled))
        result = _result(estimates, limit_bytes, model, caveats)
    print(result, flush=True)
    return result


def _is_datamodule(value: object) -> bool:
    # By name, since each of Lightning's two namespaces has a class of its own.
    return any(cls.__name__ == "LightningDataModule" for cls in type(value).__mro__)


def _check_trainer(trainer: Trainer, model: LightningModule) -> None:
    if trainer.state.status == "running":
        raise ValueError("Call preflight before trainer.fit, not from a hook.")
    if is_sharded(trainer, model):
        raise ValueError(
            f"preflight cannot answer for a sharded run ({type(trainer.strategy).__name__}): a "
            "rank's memory depends on the other ranks. A Trainer with devices=1 and the default "
            "strategy gives the unsharded breakdown, whose activations are those of each rank."
        )
    if forks(trainer) and trainer.strategy.root_device.type != "cpu":
        raise ValueError(
            "preflight would start the device in this process, after which the strategy cannot "
            "fork its ranks. Call it in a script of its own, or use strategy='ddp_spawn'."
        )
    if not trainer.limit_train_batches or trainer.max_epochs == 0 or trainer.max_steps == 0:
        raise ValueError("This Trainer would run no training step, so there is none to measure.")


def _host_bytes(model: LightningModule) -> int:
    return sum(
        each.numel() * each.element_size()
        for each in (*model.parameters(), *model.buffers())
        if not torch.nn.parameter.is_lazy(each) and each.is_cpu
    )


def _release(device: torch.device) -> None:
    """Leave the device's allocator as empty as the fit would have found it."""
    if device.type != "cpu":
        gc.collect()
        torch.get_device_module(device).empty_cache()


def _sample_batches(dry_run: DryRun) -> Iterator[SampleBatches]:
    """The largest batches, and those with the longest rows if they are others."""
    stages = dry_run.train, dry_run.validation
    yield SampleBatches(*(tuple(scan.largest for scan in scans) for scans in stages))
    if any(scan.longest is not scan.largest for scans in stages for scan in scans):
        yield SampleBatches(*(tuple(scan.longest for scan in scans) for scans in stages))


def _result(
    estimates: list[Estimate], limit_bytes: int, model: LightningModule, caveats: list[str]
) -> PreflightResult:
    worst = max(estimates, key=lambda each: each.breakdown.total_bytes)
    sizes = [size for each in estimates if (size := _max_batch_size(each, limit_bytes)) is not None]
    max_batch_size = min(sizes, default=None)
    lines = [
        *messages.verdict(worst, limit_bytes, max_batch_size),
        *messages.outlook(worst, model, limit_bytes, max_batch_size),
        *caveats,
    ]
    peak_bytes = worst.breakdown.total_bytes
    return PreflightResult(
        fits=peak_bytes <= limit_bytes,
        peak_bytes=peak_bytes,
        limit_bytes=limit_bytes,
        max_batch_size=max_batch_size,
        breakdown=as_frame(worst.breakdown),
        _text="\n".join(lines),
    )


def _max_batch_size(estimate: Estimate, limit_bytes: int) -> int | None:
    rows = estimate.samples.train[0].rows
    if estimate.curve is None or rows is None:
        return None
    most = estimate.curve.most_rows(limit_bytes, TRAINING, estimate.size.train / rows)
    # What was found for this very batch overrules the curve.
    if estimate.breakdown.total_bytes <= limit_bytes:
        return max(most, rows)
    return most if estimate.site.phase == "evaluation" else min(most, rows - 1)
