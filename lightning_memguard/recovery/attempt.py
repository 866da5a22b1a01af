"""The try at a whole batch that every step starts with, and what it takes to undo it.

A healthy run pays for this at each step, by the code and the objects that it touches: the model has
pushed them all out of the processor's caches. So what can be is kept from one step to the next.
"""

import math
from collections.abc import Set as AbstractSet

from lightning_memguard._compat.logs import LogInterceptor
from lightning_memguard._compat.loops import places_of
from lightning_memguard.recovery.batches.recorded import RecordedBatch
from lightning_memguard.recovery.errors import Failure, can_retry, describe, drop_frames
from lightning_memguard.recovery.layer_snapshot import LayerSnapshot
from lightning_memguard.recovery.rollback.randomness import TorchRandomState
from lightning_memguard.recovery.rollback.snapshot import Snapshot
from lightning_memguard.recovery.run import Run
from lightning_memguard.recovery.stage import Stage
from lightning_memguard.recovery.usual_batch import UsualBatch


class Attempt:
    """Records the batch and the module before a step. It serves step after step, until one fails.

    Attributes:
        tap: For the step's calls of ``self.log``.
        snapshot: The module, if it was recorded. ``stage.switches`` then goes with it.
        layers: What the snapshot leaves out: the buffers of torch's own layers.
        draws: The random generators, if the step may draw from them.
        has_started: False if the batch is not to be tried whole.
        allowance: The largest piece that the plan then allows.
        failure: The error, if memory ran out.
        places: The parts of Lightning's loop that it has passed through.
    """

    def __init__(self, run: Run, stage: Stage) -> None:
        self._run, self.stage, self.tap = run, stage, LogInterceptor(stage.logs, hold=False)
        self._kept: RecordedBatch | None = None
        self._usual: UsualBatch | None = None
        self._seeks_usual = True
        self._usual_shape: tuple[int, tuple[int, ...]] = (0, ())
        self.snapshot: Snapshot | None = None
        self.layers: LayerSnapshot | None = None
        self.draws: TorchRandomState | None = None
        self.has_started, self.allowance = True, math.inf
        self.failure: Failure | None = None
        self.places: AbstractSet[str] = frozenset()

    def begin(self, batch: object, must_run_whole: bool) -> bool:
        """Get ready, and say whether to run the batch whole."""
        stage = self._run.stage = self.stage
        try:
            if self._usual is not None and not stage.is_surveying and self._usual.keep(batch):
                stage.shapes.append(self._usual_shape)
                holders = stage.watched
            elif self._keep(batch, must_run_whole):
                holders = stage.survey() if stage.is_surveying else stage.watched
            else:
                return self.has_started
            if stage.is_surveying or stage.is_random:
                self.draws = TorchRandomState(self._run.device)
            stage.switches.read()
            if stage.is_surveying or not stage.layers:
                self.layers = None
            elif self.layers is None or not self.layers.retake():
                self.layers = None  # Its copies go first, and it is stale if this fails.
                self.layers = LayerSnapshot(stage.layers, stage.large)
            self.snapshot = Snapshot(holders, stage.large, stage.is_surveying)
        except Exception as error:
            if can_retry(error):
                self.has_started = False
                self.fail(error, "forward")
            else:
                # Something that cannot be copied is no reason to end a healthy run.
                stage.unrecorded, self._kept, self._usual = describe(error), None, None
        return self.has_started

    def _keep(self, batch: object, must_run_whole: bool) -> bool:
        """Keep any batch and ask the plan. Returns whether the module is to be recorded too."""
        stage = self.stage
        stage.micro_batch = None
        if stage.unrecorded is not None:
            return False
        self._kept = kept = RecordedBatch(batch, stage.copies_batch)
        stage.shapes.append((kept.cost, kept.shape))
        if kept.cost > (plan := self._run.state.plan(stage.name)).fits:
            allowance = plan.allowance(kept.cost, whole_or_nothing=stage.is_coupled)
            if allowance < kept.cost and not must_run_whole:
                self.has_started, self.allowance = False, allowance
        return self.has_started

    def succeed(self) -> None:
        """Learn from a step that has run, and let go of its record."""
        self.tap.forget()
        if self._kept is not None:
            self._learn(self._kept)
        elif self._usual is not None and self._usual.release():
            self.stage.note_edit()
            self._usual = None
        self._kept = self.snapshot = self.draws = None

    def _learn(self, kept: RecordedBatch) -> None:
        stage, was_copied = self.stage, self.stage.copies_batch
        self._seeks_usual |= stage.is_surveying
        assert self.snapshot is not None
        if kept.cost > (plan := self._run.state.plan(stage.name)).fits:
            plan.fitted(kept.cost, whole=True)
        try:
            stage.learn(kept, self.snapshot, self.draws)
        except Exception as error:
            # The step is done. If memory was short, the next one can be studied instead.
            if not can_retry(error):
                stage.unrecorded = describe(error)
        if stage.copies_batch or stage.unrecorded:
            self._usual = None
        elif self._seeks_usual and not was_copied:
            self._seeks_usual = False
            self._usual, self._usual_shape = UsualBatch.like(kept.original), stage.shapes[-1]

    def batch(self, live: object) -> tuple[RecordedBatch, bool]:
        """For a rescue: the batch as it was before, and whether an edit to it is beyond recall."""
        if self._kept is not None:
            return self._kept, self._kept.is_lost()
        if self._usual is not None and self._usual.original is not None:
            return RecordedBatch(self._usual.original, False), self._usual.release()
        kept = RecordedBatch(live, False)
        self.stage.shapes.append((kept.cost, kept.shape))
        return kept, False

    def fail(self, error: Exception, phase: str) -> bool:
        """Take note of an error, and say whether a rescue can follow.

        The rescue must wait until the ``except`` block is left, which holds the attempt's tensors.
        """
        self.places = places_of(error)
        if not can_retry(error) or self.stage.unrecorded or "after_backward" in self.places:
            return False
        drop_frames(error)
        self.failure = Failure(error, phase)
        return True
