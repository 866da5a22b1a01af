"""Decides whether and how far a run's batch may be split, and says why not."""

from torch.utils.data import default_collate

from lightning_memguard._compat.loops import active_loaders, loader_batch_size
from lightning_memguard.recovery.batches.micro_batch import MicroBatch, RowRange, UserMicroBatch
from lightning_memguard.recovery.batches.recorded import RecordedBatch
from lightning_memguard.recovery.batches.rows import find_rows
from lightning_memguard.recovery.probe import NOT_A_MEAN, norm_layers
from lightning_memguard.recovery.run import Run


def as_piece(run: Run, kept: RecordedBatch, loader_rows: int | None) -> MicroBatch:
    """The whole batch as a piece that can be split.

    Raises:
        UnsplittableError: If its rows cannot be found.
    """
    if run.options.split_batch is not None:
        return UserMicroBatch(kept.cost, kept.original, run.options.split_batch)
    collates = [getattr(loader, "collate_fn", None) for loader in active_loaders(run.trainer)]
    is_collated = bool(collates) and all(collate is default_collate for collate in collates)
    rows = find_rows(kept.original, loader_rows, is_collated=is_collated)
    smallest = max(run.options.min_micro_batch, 2 if norm_layers(run.module) else 1)
    return RowRange(kept.cost, kept.original, rows, 0, rows.count, smallest)


def doubtful_layout(run: Run, batch: MicroBatch, coupling: str) -> str | None:
    """For rows that turned out to depend on each other: why they may not be rows at all."""
    if isinstance(batch, RowRange) and batch.layout.unsliced and coupling == NOT_A_MEAN:
        return f"{batch.layout.unsliced} has another length than the rows, and may point into them"
    if batch.rows is None or batch.rows == loader_batch_size(run.trainer):
        return None
    time_first = any(getattr(m, "batch_first", None) is False for m in run.module.modules())
    return "its first dimension may be time" if time_first else None


def describe_size(piece: MicroBatch, batch: MicroBatch) -> str:
    """Such as ``4 rows``."""
    if piece.rows is None:
        return f"1/{batch.cost / piece.cost:.0f} of the batch"
    return "1 row" if piece.rows == 1 else f"{piece.rows} rows"


def split_limit(no_split: str | None, piece: MicroBatch) -> str:
    """Why a piece that failed is not halved."""
    if no_split is not None:
        return (
            f"the batch cannot be split safely, since {no_split}; pass "
            "OOMRecovery(split_batch=...), a function from (batch, count) to that many batches"
        )
    if not isinstance(piece, RowRange):
        return "split_batch gives no smaller piece"
    if piece.rows == 1 and piece.layout.unsliced:
        return (
            f"one row does not fit beside the whole of {piece.layout.unsliced}; if that can be "
            "split too, pass OOMRecovery(split_batch=...)"
        )
    if piece.rows == 1:
        return "one row does not fit"
    return (
        f"{piece.rows} rows do not fit, and min_micro_batch or BatchNorm forbids fewer than "
        f"{piece.min_rows}"
    )
