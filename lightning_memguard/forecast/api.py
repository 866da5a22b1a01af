"""The public function ``preflight``."""

import gc
import math
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import pandas as pd
import torch
from lightning.pytorch import LightningDataModule, LightningModule, Trainer

from lightning_memguard._compat.allocator_settings import has_expandable_segments
from lightning_memguard._compat.dispatch import storages_in
from lightning_memguard._compat.dry_run import forks, unwrap_compiled
from lightning_memguard._compat.namespaces import lightning_module
from lightning_memguard.forecast import messages
from lightning_memguard.forecast.capacity import fits_in
from lightning_memguard.forecast.dry_run import DryRun, SampleBatches
from lightning_memguard.forecast.estimate import Estimate
from lightning_memguard.memory.tracker import has_cuda_statistics
from lightning_memguard.options import parse_limit
from lightning_memguard.probes.free_memory import device_capacity_bytes, free_host_bytes
from lightning_memguard.probes.overflow import is_in_overflow
from lightning_memguard.trainer.strategies import is_sharded
from lightning_memguard.units import format_bytes
from lightning_memguard.user_text import printable


@dataclass(frozen=True)
class PreflightResult:
    """Whether a run fits. ``str()`` gives the table that ``preflight`` printed.

    Attributes:
        fits: Whether the peak stays within the limit without any recovery.
        peak_bytes: The most memory that the largest batches need, or saving a checkpoint.
        limit_bytes: The memory for tensors that the answer is for.
        max_batch_size: The most rows with which training fits, with 5% of the limit to spare: 0 if
            not even one does, and ``None`` if the step could not be run at another batch size.
        breakdown: One row for each tensor at the peak, the largest first, with the columns
            ``kind``, ``layer``, ``source``, ``shape``, ``dtype`` and ``bytes``.
    """

    fits: bool
    peak_bytes: int
    limit_bytes: int
    max_batch_size: int | None
    breakdown: pd.DataFrame = field(repr=False, compare=False)
    _text: str = field(repr=False)

    def __str__(self) -> str:
        return self._text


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

    It runs two training steps and validation on the loaders' largest batches. Afterwards the
    model, the loaders, the random generators and the Trainer are as they were.

    Args:
        trainer: The Trainer that will run the fit. It is only read.
        model: The model.
        train_dataloaders: As for ``fit``.
        val_dataloaders: As for ``fit``.
        datamodule: As for ``fit``.
        limit: The memory for tensors, in bytes or as in ``"24GiB"``, to answer for another card:
            take its CUDA context off. By default it is what the Trainer's device has free.

    Raises:
        ValueError: If the strategy is sharded, a loader is empty or can be read only once, or
            ``limit`` is no size.
        RuntimeError: If the step can be neither run on this machine nor followed by its shapes.

    Example:
        >>> preflight(trainer, model, loader, limit="24GiB").max_batch_size  # doctest: +SKIP
        48
    """
    limit_bytes = None if limit is None else parse_limit("limit", limit)
    model, is_compiled = unwrap_compiled(trainer, model)
    if isinstance(train_dataloaders, lightning_module(trainer, "core").LightningDataModule):
        train_dataloaders, datamodule = None, train_dataloaders
    if datamodule is not None and (train_dataloaders is not None or val_dataloaders is not None):
        raise ValueError("Pass either train_dataloaders and val_dataloaders, or datamodule.")
    _check_trainer(trainer, model)
    device = trainer.strategy.root_device
    available_bytes = _available_bytes(device, model)
    if limit_bytes is None and math.isinf(available_bytes):
        raise ValueError(f"preflight cannot tell how much memory {device} has: pass limit=.")

    with ExitStack() as undo:
        if device.type != "cpu":  # Leave the allocator as empty as the fit would have found it.
            undo.callback(torch.get_device_module(device).empty_cache)
            undo.callback(gc.collect)
        dry_run = DryRun(trainer, model, (train_dataloaders, val_dataloaders), datamodule, undo)
        stages = dry_run.scans
        samples = [SampleBatches(*([scan.largest for scan in scans] for scans in stages))]
        # Attention grows faster than its input, so fewer but longer rows can need more.
        if any(scan.longest is not scan.largest for scans in stages for scan in scans):
            samples += [SampleBatches(*([scan.longest for scan in scans] for scans in stages))]
        estimates = [Estimate(dry_run, each, available_bytes) for each in samples]
    result = _result(estimates, dry_run, limit_bytes, is_compiled)
    print(result, flush=True)
    return result


def _check_trainer(trainer: Trainer, model: LightningModule) -> None:
    if trainer.state.status == "running":
        raise ValueError("Call preflight before trainer.fit, not from a hook.")
    if is_sharded(trainer, model):
        raise ValueError(
            f"preflight cannot answer for a sharded run ({type(trainer.strategy).__name__}). A "
            "Trainer with devices=1 gives the unsharded breakdown, with each rank's activations."
        )
    if forks(trainer) and trainer.strategy.root_device.type != "cpu":
        raise ValueError(
            "preflight would start the device in this process, after which the strategy cannot "
            "fork its ranks. Call it in a script of its own, or use strategy='ddp_spawn'."
        )
    if not trainer.limit_train_batches or trainer.max_epochs == 0 or trainer.max_steps == 0:
        raise ValueError("This Trainer would run no training step, so there is none to measure.")


def _available_bytes(device: torch.device, model: LightningModule) -> float:
    """What is free, with what the weights take of it already."""
    if device.type != "cpu":
        torch.empty(1, device=device)  # The allocator has no figures before its first use.
        return device_capacity_bytes(device)
    storages = set(storages_in([*model.parameters(), *model.buffers()]))
    held = (each for each in storages if each.device.type == "cpu" and not is_in_overflow(each))
    return free_host_bytes() + sum(each.nbytes() for each in held)


def _result(
    estimates: list[Estimate], dry_run: DryRun, given_bytes: int | None, is_compiled: bool
) -> PreflightResult:
    # Read only now, since the first kernels have loaded libraries that take memory too.
    device = dry_run.device
    limit = given_bytes or max(1, int(_available_bytes(device, dry_run.model)))
    is_native = has_cuda_statistics(device) and torch.cuda.get_allocator_backend() == "native"
    has_segments = is_native and not has_expandable_segments()
    fits, sizes = True, []
    for each in estimates:
        may_fit = given_bytes is not None or each.method == "measured"
        is_fitting = may_fit and fits_in(limit, each.timeline, each.timeline.sizes(), has_segments)
        sizes.append(each.max_batch_size(limit, has_segments, fits=is_fitting))
        fits &= is_fitting
    most = min((size for size in sizes if size is not None), default=None)
    worst = max(estimates, key=lambda each: each.breakdown.total_bytes)
    reasons = [] if fits else [messages.outlook(worst, dry_run, limit, most)]
    if given_bytes is None and device.type != "cpu":
        host_bytes = _available_bytes(torch.device("cpu"), dry_run.model)
        if dry_run.checkpoint_bytes > host_bytes:
            size, free = format_bytes(dry_run.checkpoint_bytes), format_bytes(host_bytes)
            reasons += [f"Lightning builds each checkpoint of {size} on the host, in {free} free."]
    verdict = messages.verdict(worst, limit, most, fits=not reasons)
    text = printable("\n".join([*verdict, *reasons, *messages.caveats(dry_run, is_compiled)]))
    rows = [
        (each.kind.value, each.layer, each.source, each.shape, each.dtype, each.size_bytes)
        for each in sorted(worst.breakdown.allocations, key=lambda each: -each.size_bytes)
        if each.size_bytes
    ]
    frame = pd.DataFrame(rows, columns=["kind", "layer", "source", "shape", "dtype", "bytes"])
    return PreflightResult(not reasons, worst.breakdown.total_bytes, limit, most, frame, text)
