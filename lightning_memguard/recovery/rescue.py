"""Finishes a batch whose attempt has failed, or that the plan says would fail."""

from collections.abc import Callable, Iterator
from collections.abc import Set as AbstractSet
from contextlib import contextmanager
from typing import Any

from lightning_memguard.recovery.attempt import Attempt
from lightning_memguard.recovery.batches.recorded import RecordedBatch
from lightning_memguard.recovery.errors import UnrecoverableError
from lightning_memguard.recovery.eval_ladder import EvalLadder
from lightning_memguard.recovery.gradients.ledgers import Counts
from lightning_memguard.recovery.ladder import Ladder
from lightning_memguard.recovery.messages import tell_evaluation
from lightning_memguard.recovery.rollback.changes import Changes, redo
from lightning_memguard.recovery.run import Run


class Rescue:
    """What all stages do before their ladder: take the attempt back, or refuse."""

    def __init__(self, run: Run, attempt: Attempt, args: tuple[Any, ...]) -> None:
        self._run, self._attempt, self._args = run, attempt, args
        self._stage, self._tap, self._failure = attempt.stage, attempt.tap, attempt.failure
        self._phase = "forward" if attempt.failure is None else attempt.failure.phase
        self._has_same_draws = self._is_batch_lost = False
        self._flags: AbstractSet[str] = frozenset()
        self._undone: Changes = {}

    def _take_back(self) -> RecordedBatch:
        """Undo the attempt, and return its batch."""
        self._tap.undo()
        snapshot, draws = self._attempt.snapshot, self._attempt.draws
        if snapshot is not None:
            if self._phase == "forward":
                self._stage.switches.restore()
            if draws is not None:
                draws.restore()
            self._has_same_draws = draws is not None
            self._flags = snapshot.keep_lone_flags()
            self._undone = snapshot.roll_back()
            if self._attempt.layers is not None:
                self._undone |= self._attempt.layers.roll_back()
        kept, self._is_batch_lost = self._attempt.batch(self._args[0])
        return kept

    def _check(self, ladder: Ladder) -> None:
        """Give up if the failed attempt cannot be taken back."""
        try:
            self._check_attempt()
            if self._tap.is_torn:
                raise UnrecoverableError("it struck in a collective of self.log")
            if self._is_batch_lost:
                raise UnrecoverableError(
                    "the step had edited its batch in place, which it does not always do, so no "
                    "copy was kept; edit a clone instead"
                )
        except UnrecoverableError as error:
            ladder.give_up(str(error), self._failure)
        ladder.kept_flags |= self._flags
        self._stage.watch(self._undone)
        for name, change in self._undone.items():
            if change.role != "attribute" and not change.can_undo:
                ladder.flaws.append(f"the step changes {name}, which was not undone")

    def _check_attempt(self) -> None:
        self._run.ranks.check_place(self._attempt.places, recording=False)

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


class EvalRescue(Rescue):
    """For a step of validation, test or prediction."""

    def __init__(
        self, run: Run, attempt: Attempt, args: tuple[Any, ...], function: Callable[..., Any]
    ) -> None:
        super().__init__(run, attempt, args)
        self._function = function

    def finish(self) -> Any:
        """The step's output."""
        kept, function, rest = self._take_back(), self._function, self._args[1:]
        ladder = EvalLadder(self._run, self._stage, kept, lambda batch: function(batch, *rest))
        self._check(ladder)
        with self._metrics_kept(True):
            joined = ladder.climb(self._failure, self._attempt.allowance, Counts())
        redo(joined.changes)
        self._tap.commit(joined.logs)
        self._run.account = None
        tell_evaluation(ladder, joined)
        ladder.release()
        return joined.values["output"]
