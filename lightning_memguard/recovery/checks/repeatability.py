"""Finds state that no rollback reaches, such as an iterator or a counter on a callback."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from typing_extensions import Self, override

from lightning_memguard._compat.modes import Operation
from lightning_memguard.recovery.batches.micro_batch import MicroBatch
from lightning_memguard.recovery.checks.dry_runs import DryRuns
from lightning_memguard.recovery.checks.operators import OperatorTrace
from lightning_memguard.recovery.reductions.rules import as_tensor
from lightning_memguard.recovery.result import Caveat, Level

_SAMPLE_ROWS = 2
_INPUT_OF = {"aten::addmm": 1, "aten::mm": 0, "aten::convolution": 0}
_UNREPEATABLE = Caveat(
    Level.INEXACT,
    "the step gives two different losses for the same rows and draws, so it has state that cannot "
    "be rolled back, such as an iterator, and running it again has advanced that",
    "OOMRecovery(offload='always') recovers without running a step twice.",
)


def find_iterator(module: nn.Module) -> Caveat | None:
    """For a step that cannot be run just to look at it, since it steps its own optimizer."""
    for name, value in vars(module).items():
        if isinstance(value, Iterator):
            reason = f"the step ran twice, and may have advanced the iterator {name} each time"
            return Caveat(Level.UNVERIFIED, reason, _UNREPEATABLE.remedy)
    return None


class _LayerInputs(OperatorTrace):
    """Also sums each layer's input: the loss is blind behind one that starts at zero."""

    @override
    def restarted(self) -> Self:
        self.sums: list[Tensor] = []
        return super().restarted()

    @override
    def handle(
        self, name: str, operation: Operation, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> Any:
        if (position := _INPUT_OF.get(name)) is not None and args[position].layout == torch.strided:
            self.sums.append(args[position].detach().abs().sum().cpu().double())
        return super().handle(name, operation, args, kwargs)


def check_repeatability(dry_runs: DryRuns, whole: MicroBatch) -> Caveat | None:
    """Run the step twice from the same state, on a few rows if it accepts those."""
    for part in (whole.sample(_SAMPLE_ROWS), whole):
        traces = _LayerInputs(), _LayerInputs()
        first = dry_runs.outcome(part, traces[0])
        second = first and dry_runs.outcome(part, traces[1])
        if first is None or second is None or first.loss is None or second.loss is None:
            continue
        a, b = (
            torch.stack([as_tensor(loss.value).sum().cpu().double(), *trace.sums])
            for loss, trace in zip((first.loss, second.loss), traces, strict=True)
        )
        # Kernels with atomic additions round differently from run to run.
        tolerance = traces[0].tolerance
        if a.shape != b.shape or not torch.allclose(a, b, tolerance, tolerance / 100, True):
            return _UNREPEATABLE
        break
    return None
