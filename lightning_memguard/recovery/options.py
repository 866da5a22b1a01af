"""The arguments of ``OOMRecovery``, which documents them."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

SplitBatch = Callable[[Any, int], Sequence[Any]]
LossWeight = Literal["mean", "sum"] | Callable[[Any], Any]


@dataclass(frozen=True)
class Options:
    """What recovery may do."""

    amp: bool = True
    recompute: bool = True
    offload: bool | Literal["always"] = True
    offload_dir: str | os.PathLike[str] | None = None
    strict: bool = False
    allow_inexact_split: bool = False
    max_skipped_batches: int = 0
    min_micro_batch: int = 1
    split_batch: SplitBatch | None = None
    loss_weight: LossWeight | None = None
    # The `limit` of the Trainer's HostGuard, which offloading must not pass either.
    host_limit_bytes: int | None = None
