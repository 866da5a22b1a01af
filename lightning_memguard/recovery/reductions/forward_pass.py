"""Runs the user's step on one piece, and collects all that it does."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from lightning_memguard._compat.logs import LogCall, LogInterceptor, by_occurrence
from lightning_memguard.recovery.batches.micro_batch import MicroBatch
from lightning_memguard.recovery.batches.recorded import fresh_copy
from lightning_memguard.recovery.batches.tree import Path, detached, leaves
from lightning_memguard.recovery.errors import can_retry, collect, drop_frames
from lightning_memguard.recovery.gradients.collectives import no_collectives
from lightning_memguard.recovery.reductions.denominators import DenominatorTrace
from lightning_memguard.recovery.reductions.outcomes import Outcome
from lightning_memguard.recovery.reductions.rules import Kind, as_tensor, is_numeric
from lightning_memguard.recovery.rollback.changes import ABSENT, Changes
from lightning_memguard.recovery.rollback.modes import ModuleModes
from lightning_memguard.recovery.rollback.snapshot import Snapshot
from lightning_memguard.recovery.run import Run
from lightning_memguard.recovery.stage import Stage

StepFunction = Callable[[Any], Any]


class Pass:
    """One forward pass on a piece. Its effects last until ``close``.

    Attributes:
        changes: What it changed on the module, metrics aside.
        logs: Its calls of ``self.log``, which have not reached Lightning.
    """

    def __init__(self, run: Run, stage: Stage, piece: MicroBatch) -> None:
        self._run, self._stage, self._piece = run, stage, piece
        self._before: Snapshot | None = None
        self._tap = LogInterceptor(stage.logs, hold=True)
        self.changes: Changes = {}
        self.logs: dict[tuple[str, int], LogCall] = {}

    def forward(self, step: StepFunction) -> tuple[Any, Outcome]:
        """Run the step.

        Returns:
            Its output, with the graph, and all that it produced, without.
        """
        run = self._run
        self._before = self._stage.snapshot_all()
        batch = fresh_copy(self._piece.data())
        switches = ModuleModes.of(run.module)
        given = given_weight(run, self._piece)
        # The trace turns off attention's fast path, and a prediction has no mean to weigh.
        trace = DenominatorTrace()
        tracing = nullcontext() if self._stage.name == "predict" else trace
        try:
            with self._tap, no_collectives(run.trainer.world_size), tracing:
                output = step(batch)
        except BaseException:
            switches.restore()
            raise
        changes = self._before.changes()
        self._stage.large.update(name for name, change in changes.items() if change.how == "edit")
        changes = {name: change for name, change in changes.items() if change.role != "metric"}
        logs = by_occurrence(self._tap.calls)
        values = {
            "output": output,
            "logs": {key: {"value": c.value, "rows": c.batch_size} for key, c in logs.items()},
            "state": {name: change.new for name, change in changes.items() if change.can_undo},
        }
        if self._stage.name == "train":
            values["loss"] = output.get("loss") if isinstance(output, Mapping) else output
        terms = {path: trace.terms_of_result(leaf) for path, leaf in leaves(values)}
        # An edited tensor was copied after the trace had ended.
        terms |= {
            ("state", n): trace.terms(c.target) for n, c in changes.items() if c.how == "edit"
        }
        terms |= {("logs", key, "rows"): () for key in logs}
        self.changes = {name: replace(change, new=None) for name, change in changes.items()}
        self.logs = {key: replace(call, value=None) for key, call in logs.items()}
        carried = _carried(changes, trace, self._piece.rows)
        hints, starts = _hints(logs, changes), _starts(changes)
        reads = hash(tuple(map(trace.has_read, run.module.parameters())))
        return output, Outcome(
            detached(values),
            terms,
            hints,
            starts,
            self._piece.size,
            given,
            carried,
            reads,
            trace.has_run_backward,
        )

    def close(self, *, keep_metrics: bool, failed: bool = False) -> frozenset[str]:
        """Undo its effects. Metrics add up by themselves, so those of a real piece can stay.

        Returns:
            The flags that stay raised after a failure.
        """
        self._tap.undo()
        self._tap.calls.clear()
        before, self._before = self._before, None
        if before is None:
            return frozenset()
        flags = before.keep_lone_flags() if failed else frozenset()
        before.roll_back(keep_metrics=keep_metrics)
        return flags


def given_weight(run: Run, piece: MicroBatch) -> float | None:
    """A piece's weight by the user's ``loss_weight``, if that is a function."""
    if not callable(run.options.loss_weight):
        return None
    weight = float(run.options.loss_weight(fresh_copy(piece.data())))
    if not 0 <= weight < float("inf"):
        raise ValueError(f"loss_weight must return a finite number of at least 0; got {weight}")
    return weight


def _carried(changes: Changes, trace: DenominatorTrace, rows: int | None) -> str | None:
    """Find a state like a recurrent net's: read, and replaced by one of this piece's size."""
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
                    return f"the step carries {name}, with an entry for each row, between batches"
    return None


def _hints(logs: dict[tuple[str, int], LogCall], changes: Changes) -> dict[Path, Kind]:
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


def dry_run(
    run: Run, stage: Stage, piece: MicroBatch, step: StepFunction, mode: AbstractContextManager[Any]
) -> tuple[Outcome, Changes] | None:
    """Run the step on a piece under ``mode``, and undo all of it. ``None`` if it does not fit."""
    dry = Pass(run, stage, piece)
    try:
        with mode:
            outcome = dry.forward(step)[1]
    except Exception as error:
        if not can_retry(error):
            raise
        drop_frames(error)
    else:
        return outcome, dry.changes
    finally:
        dry.close(keep_metrics=False)
    collect(run.device)
    return None
