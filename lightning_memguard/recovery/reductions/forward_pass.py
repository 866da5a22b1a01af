"""Runs the user's step on one micro-batch, and collects all that it does."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_memguard.containers import Path, detached, leaves
from lightning_memguard.recovery.batches.micro_batch import MicroBatch
from lightning_memguard.recovery.batches.recorded import fresh_copy
from lightning_memguard.recovery.batches.splitting import norm_layers
from lightning_memguard.recovery.options import LossWeight
from lightning_memguard.recovery.reductions.outcomes import Outcome
from lightning_memguard.recovery.reductions.rules import Kind, as_tensor, is_numeric
from lightning_memguard.recovery.reductions.trace import ForwardTrace
from lightning_memguard.recovery.result import Caveat, Level
from lightning_memguard.recovery.rollback.changes import ABSENT, Changes
from lightning_memguard.recovery.rollback.transaction import Transaction
from lightning_memguard.recovery.step import LogCalls, Step

HOOK_CAVEAT = Caveat(
    Level.UNVERIFIED,
    "a hook on a gradient sees each micro-batch's gradient by itself, which changes the update "
    "if the hook is not linear",
    "To clip gradients, use gradient_clip_val.",
)
_OWN_BACKWARD = Caveat(Level.INEXACT, "the step calls backward itself, rather than autograd.grad")
_BY_FREQUENCY = Caveat(
    Level.INEXACT, "an embedding with scale_grad_by_freq now counts words in each micro-batch"
)


class ForwardPass(NamedTuple):
    """What one pass has produced. Its changes to the module last until they are rolled back.

    Attributes:
        output: What the step returned, with its graph.
        outcome: All of its values, without.
        changes: Where on the module those values go. Metrics are left out.
        logs: Its held calls of ``self.log``.
    """

    output: Any
    outcome: Outcome
    changes: Changes
    logs: LogCalls


@dataclass(frozen=True)
class ForwardRunner:
    """Runs forward passes on parts of one batch.

    Attributes:
        step: The step.
        transaction: The batch's record, against which changes are found.
        whole: The batch.
        parameters: Those that the step reads.
        loss_weight: The user's option.
        keeps_stored: Whether tensors that the step rebinds on the module are among the values.
        is_eager: Whether ``torch.compile`` has been switched off around it.
    """

    step: Step
    transaction: Transaction
    whole: MicroBatch
    parameters: Sequence[Tensor]
    loss_weight: LossWeight | None
    keeps_stored: bool = True
    is_eager: bool = True

    def run(
        self, part: MicroBatch, on_values: Callable[[dict[str, Any]], None] | None = None
    ) -> ForwardPass:
        """Run the step. ``on_values`` sees the very tensors that the outcome is made of."""
        step, batch, given = self.step, fresh_copy(part.data()), self._given_weight(part)
        trace = ForwardTrace(is_forced_eager=self.is_eager)
        # The trace turns off attention's fast path, and a prediction has no mean to weigh.
        tracing = nullcontext() if step.stage == "predict" else trace
        with step.logs.holding() as logs, step.sync.no_collectives(), tracing:
            output = step.forward(batch)
        changes = {n: c for n, c in self.transaction.changes().items() if c.role != "metric"}
        values = {
            "output": output,
            "logs": {key: {"value": c.value, "rows": c.batch_size} for key, c in logs.items()},
            "state": {name: change.new for name, change in changes.items() if change.can_undo},
        }
        if step.stage == "train":
            values["loss"] = output.get("loss") if isinstance(output, Mapping) else output
        # An edited tensor was copied after the trace had ended.
        edited = {name: c.target for name, c in changes.items() if c.how == "edit"}
        traced = {**values, "state": {**values["state"], **edited}}
        if on_values is not None:
            on_values(traced)
        terms = {path: trace.denominators.terms_of_result(leaf) for path, leaf in leaves(traced)}
        terms |= {("logs", key, "rows"): () for key in logs}
        if not self.keeps_stored:
            for name in stored_tensors(changes):
                del values["state"][name]
        outcome = Outcome(
            detached(values),
            terms,
            _hints(logs, changes),
            _starts(changes),
            part.size,
            given,
            trace.fingerprint(self.parameters, *logs, *changes),
            tuple(self._caveats(trace, changes, part)),
        )
        return ForwardPass(output, outcome, changes, logs)

    def _given_weight(self, part: MicroBatch) -> float | None:
        if not callable(self.loss_weight):
            return None
        weight = float(self.loss_weight(fresh_copy(part.data())))
        if not 0 <= weight < float("inf"):
            raise ValueError(f"loss_weight must return a finite number of at least 0; got {weight}")
        return weight

    def _caveats(self, trace: ForwardTrace, changes: Changes, part: MicroBatch) -> list[Caveat]:
        caveats = []
        if trace.batch_norm is not None:
            caveats.append(self._batch_norm_caveat(trace.batch_norm, part))
        if name := _carried_state(changes, trace, part.rows):
            reason = f"the step carries {name}, with an entry for each row, between batches"
            caveats.append(Caveat(Level.INEXACT, reason))
        if self.step.runs_backward:
            caveats += [_OWN_BACKWARD] * trace.has_run_backward + [HOOK_CAVEAT] * trace.has_hook
            caveats += [_BY_FREQUENCY] * trace.scales_by_frequency
        return caveats

    def _batch_norm_caveat(self, tensors: set[int], part: MicroBatch) -> Caveat:
        names = (
            f" ({name})"
            for layer, name in norm_layers(self.step.module).items()
            if tensors & set(map(id, [*layer.parameters(), *layer.buffers()]))
        )
        over = f"{part.rows} rows, not {self.whole.rows}" if part.rows else "each micro-batch"
        return Caveat(
            Level.INEXACT,
            f"BatchNorm{next(names, '')} now normalises over {over}",
            "GroupNorm, or layers frozen with .eval(), can be split exactly.",
        )


def stored_tensors(changes: Changes) -> list[str]:
    """The attributes that a pass has bound to a new tensor, such as its attention map."""
    return [
        name
        for name, change in changes.items()
        if change.how == "set" and change.role == "attribute"
        if any(isinstance(leaf, Tensor) and leaf.ndim for _, leaf in leaves(change.new))
    ]


def without_values(changes: Changes) -> Changes:
    """Where the changes go, holding none of their memory."""
    return {name: replace(change, new=None) for name, change in changes.items()}


def _carried_state(changes: Changes, trace: ForwardTrace, rows: int | None) -> str | None:
    """Find a state like a recurrent net's: read, and replaced by one of this micro-batch's size."""
    for name, change in changes.items():
        if change.how != "set":
            continue
        for (_, old), (_, new) in zip(leaves(change.old), leaves(change.new), strict=False):
            if (
                isinstance(old, Tensor)
                and isinstance(new, Tensor)
                and trace.has_read(old)
                and old.numel()
            ):
                sizes = zip(old.shape, new.shape, strict=False)
                if any(after != before and rows in (None, after) for before, after in sizes):
                    return name
    return None


def _hints(logs: LogCalls, changes: Changes) -> dict[Path, Kind]:
    hints: dict[Path, Kind] = {
        ("logs", key, "value"): call.reduction for key, call in logs.items() if call.reduction
    }
    for name, change in changes.items():
        if change.role == "buffer" and isinstance(change.new, Tensor):
            hints["state", name] = "rows" if change.new.is_floating_point() else "same"
        elif change.role == "mean" and not name.endswith("_forward_cache"):
            hints["state", name] = "sum"
    return hints


def _starts(changes: Changes) -> dict[Path, Any]:
    """The old values of the numbers that a step may have added to."""
    starts = {}
    for name, change in changes.items():
        if change.old is ABSENT and change.how == "set" and type(change.new) in (int, float):
            starts["state", name] = torch.zeros((), dtype=torch.int64)
        elif change.how != "grow" and is_numeric(change.old) and is_numeric(change.new):
            old, new = as_tensor(change.old).detach(), as_tensor(change.new)
            is_alike = old.shape == new.shape and torch.bool not in (old.dtype, new.dtype)
            if is_alike and old.isfinite().all():
                dtype = new.dtype if new.is_floating_point() else old.dtype
                starts["state", name] = old.to(new.device, dtype, copy=True)
    return starts
