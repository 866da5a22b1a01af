"""The retry loop: runs a batch piece by piece, and climbs a rung each time that one fails."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NoReturn

import torch

from lightning_memguard._compat.logs import LogCall
from lightning_memguard._compat.loops import loader_batch_size, outside_wrapper
from lightning_memguard.recovery.batches.micro_batch import MicroBatch, Whole
from lightning_memguard.recovery.batches.recorded import RecordedBatch
from lightning_memguard.recovery.batches.rows import UnsplittableError
from lightning_memguard.recovery.batches.tree import Path
from lightning_memguard.recovery.errors import (
    Failure,
    UnrecoverableError,
    can_retry,
    collect,
    describe,
    drop_frames,
)
from lightning_memguard.recovery.gradients.collectives import CollectiveError
from lightning_memguard.recovery.gradients.ledgers import Counts
from lightning_memguard.recovery.reductions.forward_pass import Pass, StepFunction
from lightning_memguard.recovery.reductions.merging import Merge
from lightning_memguard.recovery.reductions.outcomes import Outcome, Rules
from lightning_memguard.recovery.rollback.changes import Changes
from lightning_memguard.recovery.run import Account, Run
from lightning_memguard.recovery.size_search import SizeSearch
from lightning_memguard.recovery.splitting import (
    as_piece,
    describe_size,
    split_limit,
)
from lightning_memguard.recovery.stage import Profile, Stage
from lightning_memguard.recovery.study import Study


@dataclass(frozen=True)
class Job:
    """A piece that is still to run.

    Attributes:
        piece: The piece.
        received: How many additions each gradient has had from it, in attempts that failed.
    """

    piece: MicroBatch
    received: Counts = field(default_factory=Counts)

    def split(self, pieces: Sequence[MicroBatch]) -> list["Job"]:
        """The same work in smaller pieces."""
        return [replace(self, piece=piece) for piece in pieces]


@dataclass(frozen=True)
class Joined:
    """What the pieces add up to. The changes and the logs have yet to be applied."""

    values: dict[str, Any]
    changes: Changes
    logs: list[LogCall]
    ragged: list[Path]


class Ladder(ABC):
    """Carries one batch through. This class releases and halves; training adds rungs.

    Attributes:
        failures: The attempts that ran out of memory.
        outcomes: What each finished piece produced.
        flaws: Why the result differs from the whole batch's.
        study: What is known of the step.
        kept_flags: The flags that failed attempts have set, and that stay set.
    """

    def __init__(self, run: Run, stage: Stage, kept: RecordedBatch, step: StepFunction) -> None:
        self.run, self.stage, self._step = run, stage, step
        grad_in_eval = stage.name != "train" and torch.is_grad_enabled()
        self.account = Account(stage.name, stage.describe_shapes(), "forward", grad_in_eval)
        self.failures: list[Failure] = []
        self.outcomes: list[Outcome] = []
        self.pieces: list[MicroBatch] = []
        self.flaws: list[str] = []
        self.expanded = False
        self.kept_flags: set[str] = set()
        self.study = Study(run, stage, step)
        self._kept = kept
        self._root: MicroBatch = Whole(kept.cost, kept.original)
        self._queue: deque[Job] = deque()
        self._received = Counts()
        self._changes: Changes = {}
        self._logs: dict[tuple[str, int], LogCall] = {}

    @property
    def profile(self) -> Profile:
        """What is known of the step."""
        return self.study.profile

    def batch(self) -> Any:
        """The batch as it was before any attempt."""
        return self._kept.original

    def climb(self, failure: Failure | None, allowance: float, received: Counts) -> Joined:
        """Run the batch.

        Args:
            failure: How the attempt on the whole batch ended, if there was one.
            allowance: The largest piece to try, if there was none.
            received: What that attempt has added to the gradients.
        """
        self.run.account = self.account
        self.stage.splits += 1
        self._received = received
        # Compiled code would hide the loss's denominators, and recompile for each new size.
        with torch.compiler.set_stance("force_eager"), outside_wrapper(self.run.trainer):
            try:
                self._queue.append(Job(self._find_root(), received))
                if failure is None:
                    self._follow_plan(allowance)
                while self._queue:
                    if failure is not None:
                        self._next_rung(failure)
                    failure = self._attempt()
                return self._join()
            except CollectiveError as error:
                self.give_up(f"the step runs {error}", failure)
            except UnrecoverableError as error:
                self.give_up(str(error), failure)

    def release(self) -> None:
        """Break the cycles through the errors' tracebacks, which would keep the batch alive."""
        for failure in self.failures:
            drop_frames(failure.error, lines_too=True)

    def give_up(self, reason: str, failure: Failure | None = None) -> NoReturn:
        """Raise the last out-of-memory error, and leave the account for its message."""
        self.run.account = self.account
        self.account.limits.append(reason)
        failure = self.failures[-1] if self.failures else failure
        if failure is None:
            raise self.run.error_type(self.run.error_text)
        self.account.phase = failure.phase
        raise failure.error from failure.error.__cause__

    def _find_root(self) -> MicroBatch:
        try:
            self._root = as_piece(self.run, self._kept, loader_batch_size(self.run.trainer))
        except UnsplittableError as error:
            self.study.no_split = str(error)
        return self._root

    def _plan(self) -> SizeSearch:
        return self.run.state.plan(self.stage.name)

    def _follow_plan(self, allowance: float) -> None:
        self.study.update(self._root)
        self._cut(allowance)

    def _cut(self, allowance: float) -> None:
        """Split every job that is to run."""
        if self.study.no_split is None:
            jobs = [part for job in self._queue for part in job.split(job.piece.within(allowance))]
            self._queue = deque(jobs)

    def _next_rung(self, failure: Failure) -> None:
        """Change something, so that the job that failed is worth another try."""
        self.failures.append(failure)
        self.run.remember(failure.error)
        self.run.allocator.forget_retries()
        collect(self.run.device)
        if self.run.allocator.expand_segments(failure.error):
            self.expanded = True
            self.account.tried.append("expandable segments")
            return
        self._plan().failed(self._queue[0].piece.cost)
        self.study.update(self._root)
        if not self._relieve():
            self.account.phase = failure.phase
            raise failure.error from failure.error.__cause__

    def _relieve(self) -> bool:
        """Take the next rung that needs less memory, if there is one."""
        return self._halve()

    def _halve(self) -> bool:
        failed = self._queue[0].piece
        if self.study.no_split is None and len(halves := failed.split(2)) > 1:
            self._queue = deque(
                part
                for job in self._queue
                for part in job.split(
                    job.piece.split(2) if job.piece.cost >= failed.cost else [job.piece]
                )
            )
            self.account.tried.append(f"pieces of {describe_size(halves[0], self._root)}")
            return True
        self._note_limit(split_limit(self.study.no_split, failed))
        return False

    def _note_limit(self, limit: str) -> None:
        if limit not in self.account.limits:
            self.account.limits.append(limit)

    def _attempt(self) -> Failure | None:
        """Run the next job. It leaves the queue if it succeeds."""
        self._prepare()
        job = self._queue[0]
        current = Pass(self.run, self.stage, job.piece)
        self.account.phase = "forward"
        try:
            outcome = self._run_job(job, current)
        except Exception as error:
            if not can_retry(error) and not self._handles(error):
                self._settle(current, succeeded=False)
                self._pass_on(error, job)
                raise
            drop_frames(error)
            failure = Failure(error, self.account.phase)
        else:
            self._settle(current, succeeded=True)
            self._queue.popleft()
            self._plan().fitted(job.piece.cost, whole=job.piece is self._root)
            self.outcomes.append(outcome)
            self.pieces.append(job.piece)
            if missed := self.stage.watch(current.changes):
                self.flaws.append(f"the step changes the buffer {missed[0]}, which was not undone")
            if outcome.carried and job.piece is not self._root:
                self.flaws.append(outcome.carried)
            if toggled := self.kept_flags & current.changes.keys():
                self.flaws.append(f"the step toggles {min(toggled)}, which was not undone")
            self._changes.update(current.changes)
            self._logs.update(current.logs)
            return None
        self._settle(current, succeeded=False)
        return failure if can_retry(failure.error) else self._handle(failure.error)

    def _pass_on(self, error: Exception, job: Job) -> None:
        """An error of the user's goes on untouched, but the user should know where it came from."""
        if not isinstance(error, CollectiveError | UnrecoverableError):
            self.run.account = None
            if job.piece is not self._root:
                self.run.emit(
                    "notice",
                    f"{describe(error)} was raised on a piece of "
                    f"{describe_size(job.piece, self._root)}, after the batch was split to fit in "
                    "memory. If the step needs its batch laid out in some way, pass split_batch.",
                )

    def _prepare(self) -> None:
        """Do what must come before the next job."""

    @abstractmethod
    def _run_job(self, job: Job, current: Pass) -> Outcome:
        """Run one piece."""

    def _settle(self, current: Pass, *, succeeded: bool) -> None:
        """Clean up after a job."""
        self.kept_flags |= current.close(keep_metrics=succeeded, failed=not succeeded)

    def _handles(self, error: Exception) -> bool:
        """Whether an error other than memory may be a rung's doing."""
        return False

    def _handle(self, error: Exception) -> Failure | None:
        """Undo that rung, and return the failure to climb on from, if any."""
        raise error

    def _rules(self) -> Rules:
        return self.profile.rules

    def _join(self) -> Joined:
        is_prediction = self.stage.name == "predict"
        join = Merge(self.outcomes, self._rules(), is_prediction=is_prediction)
        if self.study.learn_more(join, self.pieces, self.outcomes):
            join = Merge(self.outcomes, self._rules(), is_prediction=is_prediction)
        values = join.values
        changes = {
            name: replace(self._changes[name], new=new) for name, new in values["state"].items()
        }
        logs = [
            replace(self._logs[key], value=merged["value"], batch_size=merged["rows"])
            for key, merged in values["logs"].items()
        ]
        if len(self.pieces) > 1:
            self.stage.micro_batch = max(piece.rows or 0 for piece in self.pieces) or None
        return Joined(values, changes, logs, join.ragged)
