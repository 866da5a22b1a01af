"""What ``preflight`` returns."""

from dataclasses import dataclass, field

import pandas as pd

from lightning_memguard.memory.breakdown import Breakdown


@dataclass(frozen=True)
class PreflightResult:
    """Whether a run fits. ``str()`` gives the table that ``preflight`` printed.

    Attributes:
        fits: Whether the peak stays within the limit without any recovery.
        peak_bytes: The most memory that the largest batches need, in training or in validation.
        limit_bytes: The room for tensors that the answer is for.
        max_batch_size: The most rows with which a training step fits: 0 if not even one does, and
            ``None`` if the step could not be run at another batch size.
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


def as_frame(breakdown: Breakdown) -> pd.DataFrame:
    """The table for ``PreflightResult.breakdown``."""
    return pd.DataFrame(
        [
            (each.kind.value, each.layer, each.source, each.shape, each.dtype, each.size_bytes)
            for each in sorted(breakdown.allocations, key=lambda each: -each.size_bytes)
        ],
        columns=["kind", "layer", "source", "shape", "dtype", "bytes"],
    )
