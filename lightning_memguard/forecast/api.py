"""The public function ``preflight``."""

import gc
import math
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import pandas as pd
import torch
from lightning.pytorch import LightningDataModule, LightningModule, Trainer

from lightning_memguard._compat.allocator_settings import has_expandable_segments
from lightning_memguard._compat.dry_run import forks, rank_restored, unwrap_compiled
from lightning_memguard.forecast import messages
from lightning_memguard.forecast.capacity import Capacity
from lightning_memguard.forecast.dry_run import DryRun, SampleBatches
from lightning_memguard.forecast.estimate import Estimate, Estimator
from lightning_memguard.forecast.state import (
    global_state_restored,
    restored_afterwards,
    values_restored,
)
from lightning_memguard.memory.breakdown import Breakdown, Kind
from lightning_memguard.memory.owners import training_state
from lightning_memguard.memory.tracker import has_cuda_statistics
from lightning_memguard.options import parse_limit
from lightning_memguard.probes.free_memory import device_capacity_bytes, free_host_bytes
from lightning_memguard.probes.overflow import is_in_overflow
from lightning_memguard.trainer.strategies import is_sharded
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

    It scans the loaders for their largest batches, for at most 10,000 batches or 60 seconds each.
    On those it runs two training steps and validation, under the Trainer's precision. Afterwards
    the model, the loaders, the random generators and the Trainer are as they were.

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
    if _is_datamodule(train_dataloaders):
        train_dataloaders, datamodule = None, train_dataloaders
    if datamodule is not None and (train_dataloaders is not None or val_dataloaders is not None):
        raise ValueError("Pass either train_dataloaders and val_dataloaders, or datamodule.")
    _check_trainer(trainer, model)

    device = trainer.strategy.root_device
    available_bytes = _available_bytes(device, model)
    if limit_bytes is None and math.isinf(available_bytes):
        raise ValueError(f"preflight cannot tell how much memory {device} has: pass limit=.")
    loaders = train_dataloaders, val_dataloaders
    with ExitStack() as undo:
        undo.callback(_release, device)
        undo.enter_context(global_state_restored(device))
        undo.enter_context(rank_restored(trainer))
        folder = undo.enter_context(tempfile.TemporaryDirectory())
        undo.enter_context(restored_afterwards(*loaders, datamodule))
        undo.enter_context(values_restored(model))
        undo.enter_context(restored_afterwards(model))
        dry_run = DryRun(trainer, model, loaders, datamodule, folder, undo)
        estimates = [
            Estimator(dry_run, samples, available_bytes).estimate()
            for samples in _sample_batches(dry_run)
        ]
    result = _result(
        estimates, dry_run, limit_bytes, messages.caveats(trainer, dry_run, is_compiled=is_compiled)
    )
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


def _available_bytes(device: torch.device, model: LightningModule) -> float:
    """What is free, with what the weights take of it already."""
    if device.type == "cpu":
        weights = (each for each in training_state(model, []) if each.kind is Kind.WEIGHTS)
        sizes = {
            storage: storage.nbytes() for each in weights for storage, _ in each.allocations(device)
        }
        return free_host_bytes() + sum(
            size for each, size in sizes.items() if not is_in_overflow(each)
        )
    torch.empty(1, device=device)  # The allocator has no figures before its first use.
    return device_capacity_bytes(device)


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
    estimates: list[Estimate], dry_run: DryRun, given_bytes: int | None, caveats: Iterable[str]
) -> PreflightResult:
    # Read only now, since the first kernels have loaded libraries that take memory too.
    limit_bytes = given_bytes or max(1, int(_available_bytes(dry_run.device, dry_run.model)))
    capacity = Capacity(limit_bytes, _has_segments(dry_run.device))
    fitting = [
        (given_bytes is not None or each.method == "measured")
        and capacity.holds(each.timeline, each.timeline.sizes())
        for each in estimates
    ]
    sizes = [
        e.max_batch_size(capacity, fits=fits) for e, fits in zip(estimates, fitting, strict=True)
    ]
    max_batch_size = min((size for size in sizes if size is not None), default=None)
    worst = max(estimates, key=lambda each: each.breakdown.total_bytes)
    reasons = (
        [] if all(fitting) else [messages.outlook(worst, dry_run, limit_bytes, max_batch_size)]
    )
    if given_bytes is None and dry_run.device.type != "cpu":
        host_bytes = _available_bytes(torch.device("cpu"), dry_run.model)
        if dry_run.checkpoint_bytes > host_bytes:
            reasons.append(messages.host_shortfall(dry_run.checkpoint_bytes, int(host_bytes)))
    lines = [
        *messages.verdict(worst, limit_bytes, fits=not reasons),
        messages.batch_size(worst, max_batch_size),
        *reasons,
        *caveats,
    ]
    return PreflightResult(
        fits=not reasons,
        peak_bytes=worst.breakdown.total_bytes,
        limit_bytes=limit_bytes,
        max_batch_size=max_batch_size,
        breakdown=_as_frame(worst.breakdown),
        _text=printable("\n".join(lines)),
    )


def _has_segments(device: torch.device) -> bool:
    return (
        has_cuda_statistics(device)
        and torch.cuda.get_allocator_backend() == "native"
        and not has_expandable_segments()
    )


def _as_frame(breakdown: Breakdown) -> pd.DataFrame:
    return pd.DataFrame(
        [
            (each.kind.value, each.layer, each.source, each.shape, each.dtype, each.size_bytes)
            for each in sorted(breakdown.allocations, key=lambda each: -each.size_bytes)
            if each.size_bytes
        ],
        columns=["kind", "layer", "source", "shape", "dtype", "bytes"],
    )
