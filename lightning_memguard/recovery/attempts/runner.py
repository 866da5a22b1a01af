"""Runs the attempts at one batch, and leaves nothing behind of those that fail."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, Protocol

import torch

from lightning_memguard._compat.eager import forced_eager
from lightning_memguard._compat.tensors import has_update_hook
from lightning_memguard.diagnosis.classify import classify
from lightning_memguard.recovery.attempts.attempt import Attempt, Completed
from lightning_memguard.recovery.attempts.split import SplitAttempt
from lightning_memguard.recovery.attempts.whole import run_alone, run_as_usual
from lightning_memguard.recovery.batches.splitting import Splitter
from lightning_memguard.recovery.checks.dry_runs import DryRuns
from lightning_memguard.recovery.checks.repeatability import (
    check_repeatability,
    find_iterator,
    run_on_sample,
)
from lightning_memguard.recovery.errors import can_retry, describe, detach_traceback, release_memory
from lightning_memguard.recovery.gradients.batch_gradient import BatchGradient
from lightning_memguard.recovery.options import Options
from lightning_memguard.recovery.plan import Plan
from lightning_memguard.recovery.reductions.forward_pass import ForwardRunner
from lightning_memguard.recovery.result import Cause, Caveat, Failure, Level, Phase
from lightning_memguard.recovery.rollback.tracking import Tracking
from lightning_memguard.recovery.rollback.transaction import Transaction
from lightning_memguard.recovery.state import RecoveryState
from lightning_memguard.recovery.step import Step
from lightning_memguard.recovery.step_profile import StepProfile
from lightning_memguard.snapshot.randomness import has_cudnn_dropout

_CUDNN_MASKS = Caveat(Level.RANDOM, "cuDNN's recurrent layers have drawn new dropout masks")
_UPDATE_HOOK = Caveat(
    Level.UNVERIFIED,
    "a hook that runs once a parameter has its gradient, as an optimizer in backward does, may "
    "have run in a failed attempt too",
)
_PARTLY_SKIPPED = Caveat(
    Level.INEXACT, "DDP had begun to reduce, so the last layers keep the skipped batch's gradient"
)


class Contexts(Protocol):
    """What a fallback puts around an attempt."""

    def around_attempt(self, plan: Plan) -> AbstractContextManager[object]: ...

    def around_forward(self) -> AbstractContextManager[object]: ...


class AttemptRunner:
    """Making one records the batch and the module.

    Attributes:
        cost: The batch's element count.
        splitter: Cuts the batch.
        unrecorded: Why no record could be made, of a step that could otherwise run again.
    """

    def __init__(
        self,
        step: Step,
        options: Options,
        state: RecoveryState,
        profile: StepProfile,
        tracking: Tracking,
        batch: Any,
    ) -> None:
        self._step, self._options, self._profile, self._batch = step, options, profile, batch
        self._state = state
        step.sync.begin_batch()
        self._transaction = transaction = Transaction(step, tracking, batch)
        self._gradient = BatchGradient(step)
        self.cost = transaction.batch.cost
        self.splitter = Splitter(step, options, transaction.batch)
        self.unrecorded = None if step.unrepeatable else transaction.irreversible
        profile.shapes.append((self.cost, transaction.batch.shape))
        self._runs, self._is_alone, self._has_run_backward = 0, False, False
        self._errors: set[str] = set()
        self._repeat_caveats: list[Caveat] | None = None

    def run(
        self,
        plan: Plan,
        fallbacks: Sequence[Contexts],
        *,
        is_first_plan: bool,
        on_error: Callable[[Exception], None] | None = None,
    ) -> Completed | Failure:
        """One attempt. After a failure, everything is as it was before the batch."""
        step, transaction = self._step, self._transaction
        around_forward = partial(_all_of, [f.around_forward for f in fallbacks])
        attempt = Attempt(
            step,
            self._options,
            plan,
            transaction,
            self._gradient,
            self.splitter,
            around_forward if fallbacks else nullcontext,
        )
        self._is_alone = not (is_first_plan and plan.loss_scale == 1) or self._runs > 0
        self._runs += 1
        outputs: list[Any] = []
        try:
            with (
                _all_of([partial(f.around_attempt, plan) for f in fallbacks])
                if fallbacks
                else nullcontext()
            ):
                if not self._is_alone:
                    return run_as_usual(attempt, self._batch, outputs)
                outcome = self._run_alone(attempt)
        except Exception as error:
            if on_error is not None:
                on_error(error)
            if not can_retry(error) and self._is_the_steps_own(error, plan, is_first_plan):
                raise
            failure = self._failure(plan, error, outputs)
        else:
            if isinstance(outcome, Completed):
                return outcome
            failure = Failure(plan, Cause.REJECTED, caveat=outcome)
        # Only now, outside the `except` block, is the attempt's graph free to go.
        outputs.clear()
        self.discard(in_forward=failure.phase == "forward", collect=failure.error is not None)
        return replace(failure, obstacle=failure.obstacle or transaction.irreversible)

    def _run_alone(self, attempt: Attempt) -> Completed | Caveat:
        if attempt.plan.skips:
            self._step.sync.skip()
            attempt.run_hooks(None)
            return Completed(None, None, caveats=(_PARTLY_SKIPPED,) * bool(self._gradient.received))
        self._transaction.record_everything()
        if attempt.plan.is_split:
            outcome = SplitAttempt(attempt, self._profile, self._state).run()
            caveats = []
        else:
            caveats = self._caveats_of_repeating(attempt) if self._runs > 1 else []
            outcome = run_alone(attempt)
        if isinstance(outcome, Caveat) or (self._runs == 1 and not attempt.plan.is_split):
            return outcome
        caveats = caveats + self._transaction.caveats()
        if self._has_run_backward and any(map(has_update_hook, self._step.parameters())):
            caveats.append(_UPDATE_HOOK)
        self._profile.must_run_once |= any(caveat.level > Level.RANDOM for caveat in caveats)
        return outcome._replace(caveats=(*caveats, *outcome.caveats))

    def _caveats_of_repeating(self, attempt: Attempt) -> list[Caveat]:
        """A whole batch that runs again has no other run to be compared with."""
        step = self._step
        if self._repeat_caveats is None and step.stage == "train":
            found = [_CUDNN_MASKS if has_cudnn_dropout(step.module) else None]
            if step.runs_backward and not self._transaction.why_run_once():
                with step.sync.alone(step.parameters()) as parameters, forced_eager():
                    whole = self.splitter.whole
                    runner = ForwardRunner(
                        step, self._transaction, whole, parameters, None, is_eager=False
                    )
                    dry_runs = DryRuns(runner, attempt.around_forward, same_draws=False)
                    sample = run_on_sample(dry_runs, whole)
                    found.append(check_repeatability(step.module, dry_runs, whole, sample))
            else:
                found.append(find_iterator(step.module))
            self._repeat_caveats = [caveat for caveat in found if caveat is not None]
        return self._repeat_caveats or []

    def _is_the_steps_own(self, error: Exception, plan: Plan, is_first_plan: bool) -> bool:
        """Otherwise it may be the fallback's doing, and the next one gets its turn."""
        if self._step.sync.is_refusal(error):
            return False
        if is_first_plan or classify(error) is not None:
            return True
        is_repeat = describe(error) in self._errors
        self._errors.add(describe(error))
        return is_repeat and not plan.is_split

    def _failure(self, plan: Plan, error: Exception, outputs: list[Any]) -> Failure:
        step, gradient = self._step, self._gradient
        in_backward = bool(outputs) or gradient.has_begun
        self._has_run_backward |= gradient.has_begun
        output = outputs[0] if outputs else None
        obstacle = step.sync.interrupt(error, output, step.parameters(), gradient.ledger)
        if reason := step.why_not_again():
            self._transaction.irreversible = reason
        cause = Cause.MEMORY if can_retry(error) else Cause.ERROR
        phase: Phase = "backward" if in_backward else "forward"
        return Failure(plan, cause, phase, error, detach_traceback(error), obstacle=obstacle)

    def discard(self, *, in_forward: bool = False, collect: bool = False) -> None:
        """Undo the latest attempt."""
        gradient = self._gradient
        gradient.restart()
        gradient.take_back()
        if collect:
            # First let go of what the module holds, which needs no memory.
            self._transaction.release()
            release_memory(self._step.device)
        gradient.put_back(keep_new=False)
        gradient.close()
        self._transaction.roll_back_failure(in_forward=in_forward)

    def commit(self, plan: Plan, completed: Completed) -> None:
        """Put the gradient on the parameters, and let the step's changes stand."""
        step = self._step
        self._gradient.commit()
        if self._is_alone and step.runs_backward:
            if plan.skips and step.sync.is_reducing():
                self._gradient.fill_with_zeros()
            if plan.skips or completed.loss is not None:
                step.sync.reduce(step.parameters())
        if completed.loss is not None:
            step.after_backward(completed.loss)
        self._transaction.commit()

    def close(self) -> None:
        """End the batch, however it has ended."""
        self._gradient.put_back(keep_new=False)
        self._gradient.close()
        self._step.logs.close()

    def wait_for_device(self) -> float:
        """The time at which the device has done its work."""
        if (device := self._step.device).type != "cpu":
            torch.get_device_module(device).synchronize()
        return time.perf_counter()

    def replay_of(self, failure: Failure) -> Callable[[Callable[[Exception], None]], None] | None:
        """A function that runs a failed attempt again without its fallbacks, if that is safe."""
        step = self._step
        if self._transaction.irreversible or not step.can_split or step.sync.is_reducing():
            return None
        plan = Plan(max_cost=failure.plan.max_cost, allows_inexact=True)

        def replay(on_error: Callable[[Exception], None]) -> None:
            try:
                self.run(plan, [], is_first_plan=False, on_error=on_error)
            finally:
                self.discard(collect=True)
                self.close()

        return replay


@contextmanager
def _all_of(contexts: Sequence[Callable[[], AbstractContextManager[object]]]) -> Iterator[None]:
    with ExitStack() as stack:
        for context in contexts:
            stack.enter_context(context())
        yield
