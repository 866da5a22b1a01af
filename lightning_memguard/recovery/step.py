"""One batch's ordinary path: run it as Lightning would, ready to undo that if it fails."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from collections.abc import Set as AbstractSet
from contextlib import contextmanager
from typing import Any

from typing_extensions import override

from lightning_memguard._compat.logs import LogTap
from lightning_memguard._compat.seams import places_of
from lightning_memguard.recovery.batch import KeptBatch
from lightning_memguard.recovery.changes import Changes, redo
from lightning_memguard.recovery.eval_ladder import EvalLadder
from lightning_memguard.recovery.failures import (
    Failure,
    UnrecoverableError,
    can_retry,
    describe,
    drop_frames,
)
from lightning_memguard.recovery.gradients import Counts
from lightning_memguard.recovery.ladder import Ladder
from lightning_memguard.recovery.narration import tell_evaluation
from lightning_memguard.recovery.run import Run
from lightning_memguard.recovery.stage import Before, Stage


class Step(ABC):
    """One call of a step. It runs the batch whole unless the plan says that would fail."""

    # This runs at every step, so what only a failure needs is set only then.
    _phase = "forward"
    _has_started = _must_run_whole = _has_same_draws = False
    _places: AbstractSet[str] = frozenset()
    _flags: AbstractSet[str] = frozenset()
    _undone: Changes

    def __init__(self, run: Run, stage: Stage, args: tuple[Any, ...]) -> None:
        self._run, self._stage, self._args = run, stage, args
        self._tap = LogTap(stage.logs, hold=False)

    def __call__(self) -> Any:
        """The step's result."""
        run, stage = self._run, self._stage
        run.ranks.start_step()
        stage.micro_batch = None
        plan = run.state.plan(stage.name)
        kept = before = failure = None
        allowance = math.inf
        try:
            try:
                if stage.unrecorded is None:
                    kept = stage.keep(self._args[0])
                    if kept.cost > plan.fits:
                        allowance = plan.allowance(kept.cost, whole_or_nothing=stage.is_coupled)
                    if allowance >= kept.cost or self._must_run_whole:
                        before = stage.record(run.device)
            except Exception as error:
                if can_retry(error):
                    raise
                # Something that cannot be copied is no reason to end a healthy run.
                stage.unrecorded, kept = describe(error), None
            if kept is None or before is not None:
                self._has_started = True
                result = self._whole()
        except Exception as error:
            self._places = places_of(error)
            if not can_retry(error) or stage.unrecorded or "after_backward" in self._places:
                raise
            drop_frames(error)
            failure = Failure(error, self._phase)
        if failure is None and self._has_started:
            if kept is not None and before is not None:
                if kept.cost > plan.fits:
                    plan.fitted(kept.cost, whole=True)
                self._learn(kept, before)
            return result

        # From here on the failed attempt's traceback holds no tensor.
        self._let_go()
        self._tap.undo()
        self._undone = {} if before is None else self._roll_back(before)
        return self._recover(kept or stage.keep(self._args[0], sparing=True), failure, allowance)

    def _roll_back(self, before: Before) -> Changes:
        snapshot, switches, draws = before
        if self._phase == "forward":
            switches.restore()
        if draws is not None:
            draws.restore()
        self._has_same_draws = draws is not None
        self._flags = snapshot.keep_lone_flags()
        return snapshot.roll_back()

    def _learn(self, kept: KeptBatch, before: Before) -> None:
        try:
            self._stage.learn_from_step(kept, before)
        except Exception as error:
            # The step is done. If memory was short, the next one can be studied instead.
            if not can_retry(error):
                self._stage.unrecorded = describe(error)

    def _let_go(self) -> None:
        """Drop what is kept of the failed attempt's graph."""

    @abstractmethod
    def _whole(self) -> Any:
        """Run the batch as Lightning would."""

    @abstractmethod
    def _recover(self, kept: KeptBatch, failure: Failure | None, allowance: float) -> Any:
        """Run the batch with the ladder, after a failure or instead of one."""

    def _check(self, ladder: Ladder, kept: KeptBatch, failure: Failure | None) -> None:
        """Give up if the failed attempt cannot be taken back."""
        try:
            self._check_attempt()
            if self._tap.is_torn:
                raise UnrecoverableError("it struck in a collective of self.log")
            if kept.is_lost():
                raise UnrecoverableError(
                    "the step had edited its batch in place, which it does not always do, so no "
                    "copy was kept; edit a clone instead"
                )
        except UnrecoverableError as error:
            ladder.give_up(str(error), failure)
        ladder.kept_flags |= self._flags
        self._stage.watch(self._undone)
        for name, change in self._undone.items():
            if change.role != "attribute" and not change.can_undo:
                ladder.flaws.append(f"the step changes {name}, which was not undone")

    def _check_attempt(self) -> None:
        self._run.ranks.check_place(self._places, recording=False)

    @contextmanager
    def _metrics_kept(self, keep: bool) -> Iterator[None]:
        """Undo the pieces' updates of metrics if the batch fails, or else unless ``keep``."""
        before = self._stage.snapshot_all()
        try:
            yield
        except BaseException:
            before.roll_back()
            raise
        if not keep:
            before.roll_back()


class EvalStep(Step):
    """A step of validation, test or prediction."""

    def __init__(
        self, run: Run, stage: Stage, args: tuple[Any, ...], function: Callable[..., Any]
    ) -> None:
        super().__init__(run, stage, args)
        self._function = function

    @override
    def _whole(self) -> Any:
        with self._tap:
            return self._function(*self._args)

    @override
    def _recover(self, kept: KeptBatch, failure: Failure | None, allowance: float) -> Any:
        function, rest = self._function, self._args[1:]
        ladder = EvalLadder(self._run, self._stage, kept, lambda batch: function(batch, *rest))
        self._check(ladder, kept, failure)
        with self._metrics_kept(True):
            joined = ladder.climb(failure, allowance, Counts())
        redo(joined.changes)
        self._tap.commit(joined.logs)
        self._run.account = None
        tell_evaluation(ladder, joined)
        ladder.release()
        return joined.values["output"]
