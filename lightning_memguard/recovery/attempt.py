"""The try at a whole batch that every step starts with, and what it takes to undo it.

A healthy run pays for this at each step, and pays by the functions and objects that it touches:
the model has pushed them all out of the processor's caches. So the path is kept flat.
"""

import math
from collections.abc import Set as AbstractSet

from lightning_memguard._compat.logs import LogTap
from lightning_memguard._compat.seams import places_of
from lightning_memguard.recovery.batch import KeptBatch
from lightning_memguard.recovery.effects import Snapshot
from lightning_memguard.recovery.failures import Failure, can_retry, describe, drop_frames
from lightning_memguard.recovery.randomness import TorchRandomState
from lightning_memguard.recovery.run import Run
from lightning_memguard.recovery.stage import Stage
from lightning_memguard.recovery.switches import Switches


class Attempt:
    """Records the batch and the module before a step.

    Attributes:
        is_wanted: Whether to run the batch whole. If not, it is for a rescue to run.
        must_run_whole: Whether DDP has to see this step as it is.
        allowance: The largest piece that the plan allows.
        kept: The batch, unless it could not be kept.
        before: The module, its switches and the random generators, if they were recorded.
        tap: For the step's calls of ``self.log``.
        failure: The error, if memory ran out.
        places: The parts of Lightning's loop that it has passed through.
    """

    places: AbstractSet[str] = frozenset()

    def __init__(self, run: Run, stage: Stage, batch: object, must_run_whole: bool) -> None:
        self.stage, self.tap, self.allowance = stage, LogTap(stage.logs, False), math.inf
        self.kept: KeptBatch | None = None
        self.before: tuple[Snapshot, Switches, TorchRandomState | None] | None = None
        self.failure: Failure | None = None
        self.is_wanted, self.must_run_whole, stage.micro_batch = True, must_run_whole, None
        if stage.unrecorded is not None:
            return
        self._plan = plan = run.state.plans.get(stage.name) or run.state.plan(stage.name)
        try:
            self.kept = kept = KeptBatch(batch, stage.copies_batch)
            stage.shapes.append((kept.cost, kept.shape))
            if kept.cost > plan.fits:
                self.allowance = plan.allowance(kept.cost, whole_or_nothing=stage.is_coupled)
                if self.allowance < kept.cost and not must_run_whole:
                    self.is_wanted = False
                    return
            surveys = stage.is_surveying
            self.before = (
                Snapshot(stage.survey() if surveys else stage.watched, stage.large, surveys),
                Switches(stage.modules, stage.parameters),
                TorchRandomState(run.device) if surveys or stage.is_random else None,
            )
        except Exception as error:
            if can_retry(error):
                self.is_wanted = False
                self.fail(error, "forward")
            else:
                # Something that cannot be copied is no reason to end a healthy run.
                stage.unrecorded, self.kept = describe(error), None

    def succeed(self) -> None:
        """Learn from a step that has run."""
        stage, kept = self.stage, self.kept
        if kept is None or self.before is None:
            return
        if kept.cost > self._plan.fits:
            self._plan.fitted(kept.cost, whole=True)
        try:
            if stage.is_surveying or (not stage.copies_batch and kept.was_edited(False)):
                stage.learn(kept, self.before[0], self.before[2])
        except Exception as error:
            # The step is done. If memory was short, the next one can be studied instead.
            if not can_retry(error):
                stage.unrecorded = describe(error)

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
