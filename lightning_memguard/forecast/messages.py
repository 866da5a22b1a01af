"""Puts an estimate into words: the verdict, what recovery would do, and what was left out."""

import math
from collections.abc import Iterator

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
    "measured": "Measured on",
    "extrapolated": "Too large to run here, so extrapolated from smaller batches to",
    "shapes": "Too large to run here, so computed from shapes alone, without workspaces, for",
}
# Lightning's callbacks that hold tensors, or change what is trained. Its others do neither.
_HEAVY_CALLBACKS = ("Averaging", "Finetuning", "Pruning", "AccumulationScheduler")


def verdict(estimate: Estimate, limit_bytes: int, most: int | None, *, fits: bool) -> Iterator[str]:
    """The answer, the breakdown, and the ``most`` rows that fit."""
    site, peak_bytes, samples = estimate.site, estimate.breakdown.total_bytes, estimate.samples
    yield (
        f"{'Fits' if fits else 'Does not fit'}: the peak is {format_bytes(peak_bytes)} of "
        f"{format_bytes(limit_bytes)} ({peak_bytes / limit_bytes:.0%}), in {_PHASES[site.phase]}"
        f"{f' at {site.layer}' if site.layer else ''}."
    )
    batches = samples.validation if site.phase == "evaluation" else samples.train
    yield f"{_METHODS[estimate.method]} the largest batch ({' and '.join(map(str, batches))})."
    yield from estimate.breakdown.table()
    if fits and peak_bytes > 0.9 * limit_bytes:
        yield "That is tight: fragmentation can take the last few per cent."
    if most is None:
        yield f"The largest batch size is not known: {estimate.obstacle or 'no other one ran'}."
    elif most == 0:
        yield "No batch size fits."
    else:
        yield f"The largest batch size for training is {most:,} (now {samples.train[0].rows:,})."


def outlook(estimate: Estimate, dry_run: DryRun, limit_bytes: int, most: int | None) -> str:
    """What recovery, with its default options, would do about a run that does not fit."""
    breakdown, phase, rows = estimate.breakdown, estimate.site.phase, estimate.samples.train[0].rows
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
    if phase == "evaluation":
        split = "validation in micro-batches"
    elif rows and most and dry_run.may_split:
        count = max(2, math.ceil(rows / most))
        split = f"it as about {count} micro-batches of {math.ceil(rows / count)} rows"
    else:
        return f"MemGuard would run the batch whole, and {offload}."
    return f"MemGuard would run {split} if that gives the same result, and otherwise {offload}."


def caveats(dry_run: DryRun, is_compiled: bool) -> Iterator[str]:
    """What the figures cover, and what they leave out."""
    yield from (scan.note for scans in dry_run.scans for scan in scans)
    if dry_run.growth_bytes >= MIB:
        growth = format_bytes(dry_run.growth_bytes)
        yield f"The second step left {growth} behind. If each does, the run outgrows this peak."
    if is_compiled:
        yield "The model ran in eager mode. Its compiled step may need less, or more."
    if ddp_options(dry_run.trainer) is not None:
        yield "The figures are for one rank, with DDP's gradient buckets."
        if dry_run.device.type == "cuda":
            yield "NCCL's buffers are not counted. Leave about 1 GiB of each GPU for them."
    if names := [
        cls.__name__
        for cls in map(type, dry_run.trainer.callbacks)  # type: ignore[attr-defined]
        if not cls.__module__.startswith(("lightning", "pytorch_lightning"))
        or cls.__name__.endswith(_HEAVY_CALLBACKS)
    ]:
        yield f"Callbacks were not run, so the peak leaves out {', '.join(names)}."
