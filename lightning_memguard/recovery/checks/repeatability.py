"""Finds state that no rollback reaches, such as an iterator or a counter on a callback."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor, nn
from typing_extensions import Self, override

from lightning_memguard._compat.modes import Operation
from lightning_memguard.recovery.batches.micro_batch import MicroBatch
from lightning_memguard.recovery.checks.advancing import (
    iterator_names,
    noting_iterators,
    numbers_in_objects,
)
from lightning_memguard.recovery.checks.dry_runs import DryRuns
from lightning_memguard.recovery.checks.operators import OperatorTrace
from lightning_memguard.recovery.reductions.outcomes import Outcome
from lightning_memguard.recovery.reductions.rules import as_tensor
from lightning_memguard.recovery.result import Caveat, Level

Trace = TypeVar("Trace", bound=OperatorTrace, covariant=True)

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
    if names := iterator_names(module):
        reason = f"the step ran twice, and may have advanced the iterator {names[0]} each time"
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


class TracedRun(Generic[Trace]):
    """A dry run with its operators. It is made when first needed, and checks can share it."""

    def __init__(self, dry_runs: DryRuns, part: MicroBatch, trace: Trace) -> None:
        self._dry_runs, self.part, self.trace = dry_runs, part, trace

    @cached_property
    def outcome(self) -> Outcome | None:
        """``None`` if the rows do not fit, or the step raises."""
        return self._dry_runs.outcome(self.part, self.trace)


def run_on_sample(dry_runs: DryRuns, whole: MicroBatch) -> TracedRun[_LayerInputs]:
    """A run on the first few rows."""
    return TracedRun(dry_runs, whole.sample(_SAMPLE_ROWS), _LayerInputs())


def check_repeatability(
    module: nn.Module, dry_runs: DryRuns, whole: MicroBatch, sample: TracedRun[_LayerInputs]
) -> Caveat | None:
    """Run the step twice from the same state, on a few rows if it accepts those.

    ``sample`` is from ``run_on_sample``, and serves as the first of the two runs.
    """
    for run in (sample, TracedRun(dry_runs, whole, _LayerInputs())):
        first, traces = run.outcome, (run.trace, _LayerInputs())
        numbers = numbers_in_objects(module)
        with noting_iterators(module) as advanced:
            second = first and dry_runs.outcome(run.part, traces[1])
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
        advanced |= {name for name, _ in numbers_in_objects(module).items() - numbers.items()}
        if advanced:
            reason = f"each run of the step advances {min(advanced)}, which cannot be rolled back"
            return Caveat(Level.UNVERIFIED, reason, _UNREPEATABLE.remedy)
        break
    return None
