"""Puts an estimate into words: the verdict, what recovery would do, and what was left out."""

import math
from collections.abc import Iterator

from lightning.pytorch import Trainer

from lightning_memguard._compat.dry_run import ddp_options
from lightning_memguard.diagnosis.advice.leaks import cleared_holder_cure
from lightning_memguard.diagnosis.advice.tensors import less_state
from lightning_memguard.forecast.dry_run import DryRun
from lightning_memguard.forecast.estimate import Estimate
from lightning_memguard.memory.breakdown import Kind
from lightning_memguard.units import MIB, format_bytes

_PHASES = {
    "forward": "the forward pass",
    "backward": "the backward pass",
    "update": "the optimizer's update",
    "checkpoint": "saving a checkpoint",
    "evaluation": "validation",
}
_METHODS = {
    "measured": "Measured on the largest batch",
    "extrapolated": "Too large to run here, so extrapolated from smaller batches to the largest",
    "shapes": "Too large to run here, so computed from shapes alone, without kernels' workspaces, "
    "for the largest batch",
}
_TIGHT = 0.9
# Lightning's callbacks that hold tensors, or change what is trained. Its others do neither.
_HEAVY_CALLBACKS = ("Averaging", "Finetuning", "Pruning", "AccumulationScheduler")


def verdict(estimate: Estimate, limit_bytes: int, *, fits: bool) -> Iterator[str]:
    """The answer and the breakdown."""
    site, peak_bytes = estimate.site, estimate.breakdown.total_bytes
    yield (
        f"{'Fits' if fits else 'Does not fit'}: the peak is {format_bytes(peak_bytes)} of "
        f"{format_bytes(limit_bytes)} ({peak_bytes / limit_bytes:.0%}), in {_PHASES[site.phase]}"
        f"{f' at {site.layer}' if site.layer else ''}."
    )
    batches = estimate.samples.validation if site.phase == "evaluation" else estimate.samples.train
    yield f"{_METHODS[estimate.method]} ({' and '.join(map(str, batches))})."
    yield from estimate.breakdown.table()
    if fits and peak_bytes > _TIGHT * limit_bytes:
        yield "That is tight: fragmentation can take the last few per cent."


def batch_size(estimate: Estimate, max_batch_size: int | None) -> str:
    if max_batch_size is None:
        return f"The largest batch size is not known: {estimate.obstacle}."
    if max_batch_size == 0:
        return "No batch size fits."
    rows = estimate.samples.train[0].rows
    return f"The largest batch size that fits in training is {max_batch_size:,} (now {rows:,})."


def outlook(
    estimate: Estimate, dry_run: DryRun, limit_bytes: int, max_batch_size: int | None
) -> str:
    """What recovery, with its default options, would do about a run that does not fit."""
    breakdown, phase = estimate.breakdown, estimate.site.phase
    if breakdown.total_bytes <= limit_bytes:
        return "The tensors alone would fit, but not with the allocator's gaps between them."
    offload = f"keep {format_bytes(breakdown.total_bytes - limit_bytes)} in slower memory"
    kept_bytes = breakdown.bytes_of(Kind.KEPT)
    state_bytes = breakdown.bytes_of(Kind.WEIGHTS, Kind.GRADIENTS, Kind.OPTIMIZER_STATE)
    if (breakdown.total_bytes - kept_bytes if phase == "update" else state_bytes) > limit_bytes:
        cure = less_state(dry_run.optimizer_name, can_shard=dry_run.device.type == "cuda")
        return f"The model's state is too large at any batch size. MemGuard would {offload}. {cure}"
    if state_bytes + kept_bytes > limit_bytes:
        cure = cleared_holder_cure("other", {}, "host")
        return f"Your objects keep {format_bytes(kept_bytes)}. MemGuard would {offload}. {cure}"
    if phase == "checkpoint":
        return "Lightning builds each checkpoint in memory. MemGuard would stream it to its file."
    rows = estimate.samples.train[0].rows
    if phase == "evaluation":
        split = "validation in micro-batches"
    elif rows and max_batch_size and dry_run.may_split:
        count = max(2, math.ceil(rows / max_batch_size))
        split = f"it as about {count} micro-batches of {math.ceil(rows / count)} rows"
    else:
        return f"MemGuard would run the batch whole, and {offload}."
    return f"MemGuard would run {split} if that gives the same result, and otherwise {offload}."


def host_shortfall(checkpoint_bytes: int, free_bytes: int) -> str:
    return (
        f"The host is short: Lightning builds each checkpoint of {format_bytes(checkpoint_bytes)} "
        f"in its memory, of which {format_bytes(free_bytes)} is free."
    )


def caveats(trainer: Trainer, dry_run: DryRun, *, is_compiled: bool) -> Iterator[str]:
    """What the figures cover, and what they leave out."""
    for name, scans in (("training", dry_run.train), ("validation", dry_run.validation)):
        for scan in scans:
            if scan.is_complete:
                yield f"Scanned all {scan.seen:,} {name} batches."
            else:
                yield f"Scanned only the first {scan.seen:,} {name} batches: others may be larger."
            if scan.is_worst_case:
                yield f"In another order, the largest {name} sample can land in a full batch."
    if dry_run.train_growth_bytes >= MIB:
        yield (
            f"The second step left {format_bytes(dry_run.train_growth_bytes)} more behind than "
            "the first. If every step does, the run outgrows this peak."
        )
    if is_compiled:
        yield "The model ran in eager mode. Its compiled step may need less, or more."
    if ddp_options(trainer) is not None:
        yield "The figures are for one rank, with DDP's gradient buckets."
        if dry_run.device.type == "cuda":
            yield "NCCL's buffers are not counted. Leave about 1 GiB of each GPU for them."
    callbacks = [type(callback) for callback in trainer.callbacks]  # type: ignore[attr-defined]
    names = [
        cls.__name__
        for cls in callbacks
        if not cls.__module__.startswith(("lightning", "pytorch_lightning"))
        or cls.__name__.endswith(_HEAVY_CALLBACKS)
    ]
    if names:
        yield f"Callbacks were not run, so the peak leaves out {', '.join(names)}."
