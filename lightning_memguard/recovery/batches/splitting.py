"""Chooses how a batch is cut, and says why it cannot be cut further."""

from dataclasses import replace
from functools import cached_property

from torch import nn

from lightning_memguard._compat.modules import uses_batch_statistics
from lightning_memguard.recovery.batches.micro_batch import (
    MicroBatch,
    RowRange,
    UserMicroBatch,
    Whole,
)
from lightning_memguard.recovery.batches.padding import find_padded
from lightning_memguard.recovery.batches.recorded import RecordedBatch
from lightning_memguard.recovery.batches.rows import UnsplittableError, find_rows
from lightning_memguard.recovery.options import Options
from lightning_memguard.recovery.plan import Plan
from lightning_memguard.recovery.step import Step

_ADVICE = "pass OOMRecovery(split_batch=...), a function from (batch, count) to that many batches"


def norm_layers(module: nn.Module) -> dict[nn.Module, str]:
    """The layers that would normalise by the batch, with their names."""
    return {layer: name for name, layer in module.named_modules() if uses_batch_statistics(layer)}


class Splitter:
    """Cuts one batch into micro-batches. It looks for the rows only when first asked to cut."""

    def __init__(self, step: Step, options: Options, batch: RecordedBatch) -> None:
        self._step, self._options, self._batch = step, options, batch
        self._refusal: str | None = None

    @cached_property
    def whole(self) -> MicroBatch:
        """All of the batch."""
        step, cost, batch = self._step, self._batch.cost, self._batch.original
        if self._options.split_batch is not None:
            return UserMicroBatch(cost, batch, self._options.split_batch)
        try:
            rows = find_rows(
                batch, step.loader_batch_size(), is_collated=step.is_default_collated()
            )
        except UnsplittableError as error:
            self._refusal = f"the batch cannot be split safely, since {error}; {_ADVICE}"
            return Whole(cost, batch)
        smallest = max(self._options.min_micro_batch, 2 if norm_layers(step.module) else 1)
        return RowRange(cost, batch, rows, 0, rows.count, smallest)

    @cached_property
    def trimmed(self) -> MicroBatch | None:
        """The same, but its parts lose the padding that they do not need. ``None`` without any."""
        whole = self.whole
        if isinstance(whole, RowRange) and (padded := find_padded(whole.batch, whole.layout.paths)):
            return replace(whole, padded=padded)
        return None

    def micro_batches(self, plan: Plan) -> list[MicroBatch]:
        """What a plan cuts the batch into."""
        return ((plan.trims_padding and self.trimmed) or self.whole).within(plan.max_cost)

    def largest(self, plan: Plan) -> MicroBatch:
        """The largest of those."""
        return max(self.micro_batches(plan), key=lambda part: part.cost)

    def cost(self, plan: Plan) -> float:
        """The most that runs at once under a plan."""
        return self.largest(plan).cost if plan.is_split else self._batch.cost

    def describe(self, plan: Plan) -> str:
        """The size of a plan's micro-batches, such as ``4 rows``."""
        part = self.largest(plan)
        if part.rows is None:
            return f"1/{self.whole.cost / part.cost:.0f} of the batch"
        return "1 row" if part.rows == 1 else f"{part.rows} rows"

    def why_no_smaller(self, plan: Plan) -> str:
        """Why a plan's micro-batches cannot be halved."""
        part = self.largest(plan)
        if not isinstance(part, RowRange):
            return self._refusal or "split_batch gives no smaller micro-batch"
        if part.rows == 1 and part.layout.unsliced:
            return (
                f"one row does not fit beside the whole of {part.layout.unsliced}; if that can be "
                "split too, pass OOMRecovery(split_batch=...)"
            )
        if part.rows == 1:
            return "one row does not fit"
        return (
            f"{part.rows} rows do not fit, and min_micro_batch or BatchNorm forbids fewer than "
            f"{part.min_rows}"
        )

    def layout_doubt(self) -> str | None:
        """For rows that do not add up to their batch: why they may not be rows at all."""
        whole = self.whole
        if not isinstance(whole, RowRange) or whole.min_rows > self._options.min_micro_batch:
            return None
        if whole.layout.unsliced:
            doubt = f"{whole.layout.unsliced} has another length than the rows, and may index them"
        elif whole.rows != self._step.loader_batch_size() and any(
            getattr(layer, "batch_first", None) is False for layer in self._step.module.modules()
        ):
            doubt = "its first dimension may be time"
        else:
            return None
        return f"the batch cannot be split safely, since {doubt}; {_ADVICE}"
