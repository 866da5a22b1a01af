"""Puts an estimate into words: the verdict, what recovery would do, and what was left out."""

import math
from collections.abc import Iterator, Sequence

from lightning.pytorch import LightningModule, Trainer

from lightning_memguard._compat.dry_run import ddp_options
from lightning_memguard._compat.modules import uses_batch_statistics
from lightning_memguard.forecast.curve import TRAINING, RowCounts
from lightning_memguard.forecast.dry_run import DryRun
from lightning_memguard.forecast.estimate import Estimate
from lightning_memguard.forecast.scan import Scan
from lightning_memguard.memory.breakdown import Breakdown, Kind
from lightning_memguard.units import MIB, format_bytes

_PHASE_WORDS = {
    "forward": "the forward pass",
    "backward": "the backward pass",
    "update": "the optimizer's update",
    "evaluation": "validation",
}
_METHOD_WORDS = {
    "measured": "Measured on the largest batch",
    "extrapolated": "Too large to run here, so extrapolated from smaller batches to the largest",
    "shapes": "Too large to run here, so computed from shapes alone, without kernels' workspaces, "
    "for the largest batch",
}
# The allocator's cache is split into blocks, so the last few per cent are rarely all usable.
_TIGHT = 0.9
_MODEL_STATE = (Kind.WEIGHTS, Kind.GRADIENTS, Kind.OPTIMIZER_STATE)
# Lightning's callbacks that hold tensors, or change what is trained. Its others do neither.
_WEIGHTY_CALLBACKS = ("Averaging", "Finetuning", "Pruning", "AccumulationScheduler")


def verdict(estimate: Estimate, limit_bytes: int, max_batch_size: int | None) -> Iterator[str]:
    """The answer, the breakdown and the largest batch size."""
    peak_bytes, site = estimate.breakdown.total_bytes, estimate.site
    yield (
        f"{'Fits' if peak_bytes <= limit_bytes else 'Does not fit'}: the peak is "
        f"{format_bytes(peak_bytes)} of {format_bytes(limit_bytes)} "
        f"({peak_bytes / limit_bytes:.0%}), in {_PHASE_WORDS[site.phase]}"
        f"{f' at {site.layer}' if site.layer else ''}."
    )
    batches = estimate.samples.validation if site.phase == "evaluation" else estimate.samples.train
    yield f"{_METHOD_WORDS[estimate.method]} ({' and '.join(map(str, batches))})."
    yield from estimate.breakdown.table()
    if max_batch_size is None:
        yield f"The largest batch size is not known: {estimate.obstacle}."
    elif max_batch_size == 0:
        yield "No batch size fits."
    else:
        rows = estimate.samples.train[0].rows
        yield f"The largest batch size that fits in training is {max_batch_size:,} (now {rows:,})."
    if _TIGHT * limit_bytes < peak_bytes <= limit_bytes:
        yield "That is tight: fragmentation can take the last few per cent."


def outlook(
    estimate: Estimate, model: LightningModule, limit_bytes: int, max_batch_size: int | None
) -> Iterator[str]:
    """What recovery, with its default options, would do about a run that does not fit."""
    breakdown, curve, phase = estimate.breakdown, estimate.curve, estimate.site.phase
    if breakdown.total_bytes <= limit_bytes:
        return
    kept_bytes = breakdown.bytes_of(Kind.KEPT)
    state_bytes = breakdown.bytes_of(*_MODEL_STATE)
    if curve is not None:
        state_bytes = max(state_bytes, curve.peak_bytes(RowCounts(1, 1), ["update"]) - kept_bytes)
    elif phase == "update":
        state_bytes = breakdown.total_bytes - kept_bytes
    if state_bytes > limit_bytes:
        yield (
            f"MemGuard could not save this run: weights, gradients and the optimizer need "
            f"{format_bytes(state_bytes)} at any batch size. Use an optimizer with less state, "
            "train fewer parameters, or shard them with FSDP."
        )
    elif state_bytes + kept_bytes > limit_bytes:
        yield (
            f"MemGuard could not save this run: your objects keep {format_bytes(kept_bytes)}. "
            "Keep a running result in place of every output."
        )
    else:
        if phase == "evaluation":
            yield _in_validation(estimate, limit_bytes)
        if phase != "evaluation" or (
            curve is not None and curve.peak_bytes(estimate.size, TRAINING) > limit_bytes
        ):
            yield _in_training(estimate, model, limit_bytes, max_batch_size)


def _in_validation(estimate: Estimate, limit_bytes: int) -> str:
    rows = estimate.samples.validation[0].rows
    if estimate.curve is None or rows is None:
        return "MemGuard would try to run validation in micro-batches."
    most = estimate.curve.most_rows(limit_bytes, ["evaluation"], estimate.size.validation / rows)
    if not most:
        return "MemGuard would give up in validation, where a single row does not fit."
    return (
        f"MemGuard would run validation in micro-batches of at most {most:,} rows (now {rows:,})."
    )


def _in_training(
    estimate: Estimate, model: LightningModule, limit_bytes: int, max_batch_size: int | None
) -> str:
    rows, curve = estimate.samples.train[0].rows, estimate.curve
    whole = estimate.breakdown
    if curve is not None and estimate.site.phase == "evaluation":
        whole = curve.peak(RowCounts(estimate.size.train, 0))[1]
    excess = format_bytes(whole.total_bytes - limit_bytes)
    offloading = f"keep the batch whole, and checkpoint or offload {excess} of its activations"
    can_offload = _floor_bytes(whole) <= limit_bytes
    if not model.automatic_optimization:
        offloading = f"keep the batch whole, and offload {excess} of its activations"
    elif rows and max_batch_size:
        count = math.ceil(rows / max_batch_size)
        split = f"run it as about {count} micro-batches of {math.ceil(rows / count)} rows"
        if not any(map(uses_batch_statistics, model.modules())):
            otherwise = offloading if can_offload else "warn that the update has changed"
            return (
                f"MemGuard would {split}, and check that they give the whole batch's loss. "
                f"If they do not, it would {otherwise}."
            )
        if not can_offload:
            return f"MemGuard would {split}, and warn that BatchNorm's statistics have changed."
    elif not can_offload and curve and _floor_bytes(curve.peak(RowCounts(1, 0))[1]) <= limit_bytes:
        return (
            "MemGuard would run it in micro-batches, and checkpoint or offload their activations."
        )
    if can_offload:
        return f"MemGuard would {offloading}. The update would be unchanged."
    return (
        "Offloading activations would not be enough, so MemGuard would try mixed precision, "
        "unless that is on, and then save a checkpoint and give up."
    )


def _floor_bytes(breakdown: Breakdown) -> int:
    """What stays when activations are offloaded: all else, and the one that is in use."""
    saved = [each.size_bytes for each in breakdown.allocations if each.kind is Kind.ACTIVATIONS]
    return breakdown.total_bytes - sum(saved) + max(saved, default=0)


def caveats(trainer: Trainer, dry_run: DryRun, *, is_compiled: bool) -> Iterator[str]:
    """What the figures cover, and what they leave out."""
    yield from _scanned("training", dry_run.train)
    yield from _scanned("validation", dry_run.validation)
    if dry_run.train_growth_bytes >= MIB:
        yield (
            f"The second step left {format_bytes(dry_run.train_growth_bytes)} more behind than "
            "the first. If every step does, the run outgrows this peak."
        )
    if is_compiled:
        yield "The model ran in eager mode. Its compiled step may need less, or more."
    if ddp_options(trainer) is not None:
        yield "The figures are for one rank, with DDP's gradient buckets."
    callbacks = [type(callback) for callback in trainer.callbacks]  # type: ignore[attr-defined]
    names = [
        cls.__name__
        for cls in callbacks
        if not cls.__module__.startswith(("lightning", "pytorch_lightning"))
        or cls.__name__.endswith(_WEIGHTY_CALLBACKS)
    ]
    if names:
        yield f"Callbacks were not run, so the peak leaves out {', '.join(names)}."


def _scanned(name: str, scans: Sequence[Scan]) -> Iterator[str]:
    for scan in scans:
        if scan.is_complete:
            yield f"Scanned all {scan.seen:,} {name} batches."
        else:
            of = f" of {scan.length:,}" if scan.length else ""
            yield (
                f"Scanned only the first {scan.seen:,}{of} {name} batches: "
                "a later one may be larger."
            )
