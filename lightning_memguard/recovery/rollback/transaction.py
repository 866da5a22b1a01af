"""Records all that a step may change before a batch, and puts it back after each attempt."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from lightning_memguard.recovery.batches.recorded import RecordedBatch
from lightning_memguard.recovery.errors import can_retry, describe
from lightning_memguard.recovery.gradients.ledgers import GradientMarks
from lightning_memguard.recovery.result import Caveat, Level
from lightning_memguard.recovery.rollback.changes import Changes, redo
from lightning_memguard.recovery.rollback.modes import ModuleModes
from lightning_memguard.recovery.rollback.parameters import ParameterSamples
from lightning_memguard.recovery.rollback.snapshot import Snapshot
from lightning_memguard.recovery.rollback.tracked_modules import TrackedModule
from lightning_memguard.recovery.rollback.tracking import Tracking
from lightning_memguard.recovery.step import Step
from lightning_memguard.snapshot.randomness import RandomState

_RUN_ONCE = "OOMRecovery(offload='always') recovers without running a step twice."


class Transaction:
    """One batch: its tensors, the module's state and modes, the generators and the logs.

    Making one, and ``commit``, are all that a healthy step pays for.

    Attributes:
        batch: The batch as it was.
        random: The generators as they were.
        irreversible: Why there is no way back, if there is none.
        has_run_hooks: Whether the loop's hooks before backward have run for this batch.
    """

    def __init__(self, step: Step, tracking: Tracking, batch: Any) -> None:
        self._step, self._tracking = step, tracking
        self.irreversible, self.has_run_hooks = step.unrepeatable, False
        self._samples: ParameterSamples | None = None
        self._hook_effects: tuple[Changes, RandomState] | None = None
        self._unrecorded: dict[str, Caveat] = {}
        self._flags: frozenset[str] = frozenset()
        self._watched_at_failure: set[str] | None = None
        self._is_wide = False
        self._recorded = set(tracking.recorded_parameters)
        self._known = self._recorded | tracking.unrecorded_parameters.keys()
        # Neither a lack of memory nor something that cannot be copied may end a healthy run.
        for copy in (tracking.copies_batch, False) if self.irreversible is None else ():
            try:
                self._record(batch, copy)
            except Exception as error:
                self.irreversible = f"the batch or the module cannot be copied ({describe(error)})"
                if not can_retry(error):
                    break
            else:
                self.irreversible = None
                break
        if self.irreversible is not None:
            self.batch = RecordedBatch.measure(batch)

    def _record(self, batch: Any, copy: bool) -> None:
        step, tracking = self._step, self._tracking
        self.batch = RecordedBatch(batch, copy=copy, on_host=not tracking.edits_batch)
        self._has_all_draws = tracking.is_surveying or tracking.draws_outside_torch
        self.random = RandomState(step.device, only_torch=not self._has_all_draws)
        self._is_wide = False
        if tracking.is_surveying:
            self.record_everything()
        else:
            self._snapshot = self._take_snapshot(tracking.watched.values())
            if known := list(tracking.unrecorded_parameters.items()):
                # They are updated in a loop, so its ends tell whether it has run.
                self._samples = ParameterSamples(dict([known[0], known[-1]]))
        self._modes = ModuleModes(tracking.modules, tracking.parameters)
        self._gradients = GradientMarks(step.parameters()) if step.keeps_gradients() else None

    def _take_snapshot(self, modules: Iterable[TrackedModule]) -> Snapshot:
        tracking = self._tracking
        others = {**self._step.helpers(), **tracking.recorded_parameters}
        return Snapshot(modules, tracking.large, others, all_metrics=tracking.is_surveying)

    def record_everything(self) -> None:
        """Before a survey or a fallback: record every module, not only those known to change."""
        if not self._is_wide:
            self.random.complete()
            self._snapshot = self._take_snapshot(self._tracking.list_modules())
            # A step that runs its own optimizer is right to change the trainable parameters.
            named = self._step.module.named_parameters()
            self._samples = ParameterSamples(
                {name: p for name, p in named if self._step.can_split or not p.requires_grad}
            )
            self._recorded = set(self._tracking.recorded_parameters)
            self._is_wide = True

    @contextmanager
    def running_hooks(self) -> Iterator[None]:
        """The loop's hooks run once a batch, so keep what they do for ``commit`` to do again."""
        if self._is_wide and self._samples is not None:
            self._tracking.watch_parameters(self._samples.changed(), in_forward=True)
        if not self._step.has_backward_hooks or self.irreversible is not None:
            yield
        else:
            before = self._take_snapshot(self._tracking.watched.values())
            yield
            self._hook_effects = before.changes(), RandomState(self._step.device)
        self.has_run_hooks = True

    def changes(self) -> Changes:
        """What the step has changed on the module."""
        return self._snapshot.changes()

    def take_changes(self) -> Changes:
        """Undo the changes to the module, and return them for ``redo``."""
        return self._snapshot.take_changes()

    def next_micro_batch(self) -> None:
        """Undo one micro-batch's changes to the module. Metrics add up by themselves, and stay."""
        self._note(self._snapshot.roll_back(keep_metrics=True))

    def roll_back(self) -> None:
        """Put everything back as it was before the batch."""
        self._step.logs.roll_back()
        self._modes.restore()
        self._note(self._snapshot.roll_back())
        self.random.complete()
        self.random.restore()
        changed = self._samples.changed() if self._samples is not None else {}
        self._tracking.watch_parameters(changed, in_forward=not self.has_run_hooks)
        for name in changed.keys() - self._recorded:
            self._cannot_undo(f"the parameter {name}")

    def why_run_once(self) -> Caveat | None:
        """Why each further forward pass would change the result, if that is known."""
        tracking = self._tracking
        names = tracking.changed_in_forward & tracking.unrecorded_parameters.keys()
        if not names:
            return None
        reason = f"the step changes the parameter {min(names)}, now once for each micro-batch"
        return Caveat(Level.INEXACT, reason, "Move that to on_train_batch_end.")

    def release(self) -> None:
        """After a failure: let go of what the step has stored on the module, with its graph."""
        if self.irreversible is None:
            if self._watched_at_failure is None and not self._is_wide:
                self._watched_at_failure = set(self._tracking.watched)
            self._flags |= self._snapshot.keep_lone_flags()
            self._note(self._snapshot.roll_back(containers_only=True))

    def roll_back_failure(self, *, in_forward: bool) -> None:
        """As ``roll_back``, after an attempt that had the loop's own batch and gradients."""
        if self.irreversible is not None:
            return
        if self._samples is not None and self._samples.has_initialised():
            reason = "a lazy layer has drawn its weights, which shifts the draws that follow"
            self._unrecorded[""] = Caveat(Level.RANDOM, reason)
        self.roll_back()
        if not self.batch.restore():
            self.irreversible = (
                "the step had edited its batch in place, which it does not always do, so no copy "
                "was kept; edit a clone instead"
            )
        if in_forward and self._gradients is not None and not self._gradients.restore():
            self.irreversible = "the step had already added to the gradients of earlier batches"
        if self._step.runs_backward:
            self._gradients = None  # Later attempts make their gradient apart.

    def caveats(self) -> list[Caveat]:
        """After a batch that has run more than once: what was done twice as a result."""
        changes = self.changes()
        self._note(changes)
        if self.random.has_moved_outside_torch():
            self._tracking.draws_outside_torch = True
            if not self._has_all_draws and self._watched_at_failure is not None:
                reason = "the step has begun to draw from Python's or NumPy's random generator"
                self._unrecorded[""] = Caveat(Level.RANDOM, reason)
        if self._samples is not None and self._watched_at_failure is not None:
            # Nothing was looking at these during the first attempt, which may have changed them.
            changed = self._samples.changed()
            for name in changed.keys() - self._known:
                self._cannot_undo(f"the parameter {name}", Level.UNVERIFIED)
            self._tracking.watch_parameters(changed, in_forward=False)
        return list(self._unrecorded.values())

    def _note(self, changes: Changes) -> None:
        """Find the changes that no record was there to undo."""
        watched = self._watched_at_failure
        for name, change in changes.items():
            if not change.can_undo or name in self._flags:
                self._cannot_undo(name)
            # An attribute that is only set, such as a cache, is as good set twice as once.
            elif watched is not None and change.owner not in watched:
                is_count = isinstance(change.old, int | float) and change.old is not False
                if change.role == "buffer" or change.how != "set" or is_count:
                    self._cannot_undo(name, Level.UNVERIFIED)
        self._tracking.watch(changes)

    def _cannot_undo(self, name: str, level: Level = Level.INEXACT) -> None:
        reason = f"the step or a hook changes {name}, which could not be undone between runs"
        self._unrecorded.setdefault(name, Caveat(level, reason, _RUN_ONCE))

    def redo_hooks(self) -> None:
        """Where the hooks would run again: do to the module what they did the first time."""
        if self._hook_effects is not None:
            changes, random = self._hook_effects
            redo(changes)
            random.restore()

    def commit(self) -> None:
        """Let the batch's changes stand, and learn from them what to record in future."""
        if self.irreversible is not None:
            return
        tracking = self._tracking
        try:
            tracking.edits_batch = tracking.edits_batch or self.batch.was_edited()
            if tracking.is_surveying:
                tracking.watch(self.changes())
                tracking.draws_outside_torch |= self.random.has_moved_outside_torch()
                if self._samples is not None:
                    tracking.watch_parameters(
                        self._samples.changed(), in_forward=not self.has_run_hooks
                    )
                tracking.end_survey()
        except Exception:  # The step is done. The next one can be surveyed instead.
            tracking.is_surveying = True
