"""Finds state that no rollback reaches, such as an iterator or a counter on a callback."""

from collections.abc import Iterator

from torch import nn

from lightning_memguard.recovery.batches.micro_batch import MicroBatch
from lightning_memguard.recovery.checks.dry_runs import DryRuns
from lightning_memguard.recovery.checks.operators import OperatorTrace
from lightning_memguard.recovery.reductions.rules import Rule, as_tensor, relative_error
from lightning_memguard.recovery.result import Caveat, Level

_SAMPLE_ROWS = 2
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


def check_repeatability(dry_runs: DryRuns, whole: MicroBatch) -> Caveat | None:
    """Run the step twice from the same state, on a few rows if it accepts those."""
    for part in (whole.sample(_SAMPLE_ROWS), whole):
        first = dry_runs.outcome(part, trace := OperatorTrace())
        second = first and dry_runs.outcome(part)
        if first is None or second is None or first.loss is None or second.loss is None:
            continue
        expected = as_tensor(first.loss.value)
        if relative_error(Rule("same"), expected, [second.loss]) > trace.tolerance:
            return _UNREPEATABLE
        if expected.isfinite().all() and not first.loss.is_zero:
            break
    return None
