"""The retry loop: runs a batch as usual, and takes fallbacks until it is done."""

import math
import time
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import torch

from lightning_memguard.offloading.offloader import Usage
from lightning_memguard.recovery.attempts import GRADIENT_OVERFLOW, Attempts, StepContext
from lightning_memguard.recovery.batch import cost_of
from lightning_memguard.recovery.errors import release_memory
from lightning_memguard.recovery.fallbacks import FALLBACKS, switch_to_expandable_segments
from lightning_memguard.recovery.plan import AS_USUAL, Plan
from lightning_memguard.recovery.profile import NOT_YET_SEEN
from lightning_memguard.recovery.result import Caveat, Completed, Failure, Level, RecoveryResult
from lightning_memguard.recovery.situation import Situation
from lightning_memguard.recovery.sizes import FittedBatches

# The first often takes lines of its own, and makes what is made lazily.
_FIRST_OBSERVED_RUNS = 2
# A heavier branch, such as a GAN's generator step, has its first turn within these as a rule.
_FIRST_WATCHED_RUNS = 32
# Layers are unfrozen a few times. A step that switches them at every batch must not pay.
_OBSERVED_MODE_CHANGES = 16
# Observing later runs of a healthy step may take this time, and this share of the run's.
_OBSERVING_S, _OBSERVING_SHARE = 1.0, 0.005
# As in torch's GradScaler.
_GROWTH_INTERVAL = 2000
_ROUNDING = Caveat(Level.LOW_PRECISION, "it has the rounding of mixed precision")

Finished = tuple[Any, RecoveryResult | None]


class Engine:
    """Runs one stage's step, batch after batch.

    A batch that may fail is *watched*, so that its operators get overflow memory and it runs once.
    While time allows it is *observed* too, to learn its side effects. Any other runs bare.
    """

    def __init__(self, context: StepContext) -> None:
        self.context = context
        self._fitted = FittedBatches(context.step.device)
        self._started, self._observing_s = time.perf_counter(), 0.0
        self._batches = self._mode_changes = self._good_amp_steps = 0
        self._has_collected = self._owes_reason = False
        self._never_bare = context.options.offload == "always" or context.step.draws_batches

    def new_epoch(self) -> None:
        """The step may do other things now, and need other memory."""
        self.context.profile.new_epoch()
        self._fitted.forget()

    def run(self, batch: Any) -> Finished:
        """Run a batch. If that succeeds, its gradient is on the parameters.

        Returns:
            The step's output, and what it took unless the batch simply ran as usual.

        Raises:
            Exception: Any error of the step's own that is not about memory.
        """
        context = self.context
        step, profile, offloader = context.step, context.profile, context.offloader
        has_overflow = False
        if offloader is not None and not offloader.is_idle:
            has_overflow = offloader.overflow_bytes > 0
            offloader.bring_back()
        step.sync.begin_batch()
        attempts = Attempts(context, batch)
        try:
            saved, has_new_modes = attempts.rollback.batch, attempts.rollback.has_new_modes
            cost, search = saved.cost, context.state.search(step.stage)
            profile.shapes.append((cost, saved.shape))
            if has_new_modes:
                self._fitted.forget()
                self._mode_changes += 1
            is_fragile = profile.must_run_once or step.sync.why_run_once or not step.can_split
            may_fail = self._fitted.may_fail(cost, is_fragile=bool(is_fragile)) or has_new_modes
            count = self._batches = self._batches + 1
            if count <= _FIRST_WATCHED_RUNS and profile.has_unseen_code:
                may_fail |= self._fitted.is_limited
            is_new = count <= _FIRST_OBSERVED_RUNS or (
                search.fits < cost and search.fails < math.inf
            )
            if may_fail or has_overflow or is_new or self._never_bare or context.state.amp:
                situation = Situation(context, attempts, time.perf_counter())
                is_due = has_new_modes and self._mode_changes <= _OBSERVED_MODE_CHANGES
                is_due |= may_fail and self._fitted.has_new_limit
                return self._run_with_care(situation, may_fail, is_due, has_overflow)
            is_timed = count & (count - 1) == 0  # Each power of two.
            started = self._now() if is_timed else time.perf_counter()
            outcome = attempts.run_as_usual()
            if isinstance(outcome, Failure):
                situation = Situation(context, attempts, started)
                self._note_failure(situation, outcome)
                return self._recover(situation)
            if is_timed:
                profile.usual_seconds = (self._now() - started) / cost
            if cost > search.fits:
                search.fits = cost
            attempts.commit(outcome)
            return outcome.output, None
        finally:
            profile.known.release()
            step.logs.close()

    def _run_with_care(
        self, batch: Situation, may_fail: bool, is_due: bool, has_overflow: bool
    ) -> Finished:
        """A batch that is not known to fit, or that does not run as the loop would anyway."""
        context = self.context
        step, profile = context.step, context.profile
        runs_once = not step.can_split or step.sync.why_run_once is not None
        if not runs_once and batch.expects_failure(batch.usual):
            batch.was_expected = True
            return self._recover(batch)
        is_early, always = (
            self._batches <= _FIRST_OBSERVED_RUNS,
            context.options.offload == "always",
        )
        if step.draws_batches and not (always or is_early):
            return self._run_drawing(batch)
        budget_s = _OBSERVING_S + _OBSERVING_SHARE * (batch.started - self._started)
        is_due = is_due or is_early or (batch.is_untried_size and not runs_once)
        observes = is_due or (may_fail and self._observing_s < budget_s)
        is_risky = (may_fail or batch.is_untried_size) and (runs_once or profile.must_run_once)
        watches = always or observes or is_risky or has_overflow
        completed = self._attempt(
            batch,
            replace(batch.usual, offload=watches and context.offloader is not None),
            observes=observes and not step.unrepeatable,
            may_abandon=profile.may_split and not (always or runs_once),
        )
        if observes and not is_due:
            usual_s = (profile.usual_seconds or 0) * batch.cost
            self._observing_s += max(0.0, time.perf_counter() - batch.started - usual_s)
        return self._finish(batch, completed) if completed else self._recover(batch)

    def _run_drawing(self, batch: Situation) -> Finished:
        """A step that takes ``dataloader_iter`` is watched from the first batch that may fail."""
        offloader, usages, costs = self.context.offloader, list[Usage](), list[int]()

        def on_draw(drawn: Any) -> None:
            costs.append(cost_of(drawn))
            if offloader and not usages and self._fitted.may_fail(sum(costs), is_fragile=True):
                usages.append(stack.enter_context(offloader.watch()))

        with ExitStack() as stack, self.context.step.on_draw(on_draw):
            completed = self._attempt(batch, batch.usual, observes=False)
        if completed is None:
            return self._recover(batch)
        if usages:
            completed = completed._replace(plan=Plan(offload=True), usage=usages[0])
            if not completed.needed_help:
                self._fitted.fitted(sum(costs))
        return self._finish(batch, completed)

    def _recover(self, batch: Situation) -> Finished:
        for plan in (plan for fallback in FALLBACKS for plan in _until_obstacle(fallback, batch)):
            if done := self._attempt(
                batch, plan, observes=batch.should_observe or batch.has_failed
            ):
                return self._finish(batch, done)
        self.context.state.forget_sizes()
        batch.notes[:0] = [failure.obstacle for failure in batch.failures if failure.obstacle]
        return None, _result(batch, None)

    def _attempt(
        self, batch: Situation, plan: Plan, *, observes: bool, may_abandon: bool = False
    ) -> Completed | None:
        """One attempt, or under float16 as many as it takes to find a scale for the loss."""
        while True:
            outcome = batch.attempts.run(plan, observes=observes, may_abandon=may_abandon)
            if isinstance(outcome, Completed):
                return outcome
            self._note_failure(batch, outcome)
            if outcome.reason != GRADIENT_OVERFLOW or outcome.obstacle is not None:
                return None
            self._good_amp_steps = 0
            if plan.loss_scale <= 2 and self.context.state.amp is None:
                return None
            # At the smallest scale the step is skipped, as by a GradScaler.
            plan = replace(plan, loss_scale=plan.loss_scale / 2, skip=plan.loss_scale <= 2)

    def _note_failure(self, batch: Situation, failure: Failure) -> None:
        batch.add(failure)
        if failure.error is not None:
            self._fitted.forget(batch.cost)
            # What an earlier run has left may be all that is in the way.
            if not self._has_collected:
                self._has_collected = True
                release_memory(self.context.step.device)

    def _finish(self, batch: Situation, completed: Completed) -> Finished:
        context, cost = self.context, batch.cost
        batch.attempts.commit(completed)
        plan = unaided = replace(completed.plan, offload=False)
        if completed.needed_help:
            plan = completed.plan
            batch.note_failed_size(unaided)
            self._fitted.forget(cost)
            switch_to_expandable_segments(batch)
        if not plan.skip:
            size = completed.split.largest_cost if completed.split else cost
            for each in {plan, completed.plan}:
                batch.search(each).fitted(size, whole=not plan.is_split)
        if plan == batch.usual and not batch.failures:
            self._fitted.fitted(cost)
            if plan == AS_USUAL:
                return completed.output, None
        completed, now = completed._replace(plan=plan), self._now()
        context.profile.note_result(completed, (now - batch.attempt_started) / cost)
        is_surprise = batch.has_failed or (completed.needed_help and not batch.was_expected)
        context.state.recoveries += (has_recovered := is_surprise and not plan.skip)
        caveats = (*completed.caveats, *self._switch_on(batch, completed))
        why_whole = None
        if context.step.can_split and not plan.is_split and plan != batch.usual:
            why_whole = context.step.sync.why_run_once or context.profile.why_whole
        is_news = has_recovered or (self._owes_reason and why_whole not in (None, NOT_YET_SEEN))
        self._owes_reason = why_whole == NOT_YET_SEEN if is_news else self._owes_reason
        usual_s = context.profile.usual_seconds and context.profile.usual_seconds * cost
        lost_s = now - batch.started - usual_s if usual_s else batch.attempt_started - batch.started
        return completed.output, _result(batch, plan)._replace(
            split=completed.split,
            caveats=caveats,
            usage=completed.usage,
            has_recovered=has_recovered,
            is_news=is_news,
            why_whole=why_whole,
            seconds=now - batch.started,
            lost_seconds=max(0.0, lost_s),
            usual_seconds=usual_s,
        )

    def _switch_on(self, batch: Situation, completed: Completed) -> Iterator[Caveat]:
        """Note in the run's state what a plan has used, and announce it the first time."""
        state, plan = self.context.state, completed.plan
        if plan.skip and plan.amp:
            yield Caveat(Level.SKIPPED, "its gradient is not finite in fp16")
        elif plan.skip:
            state.skipped_batches += 1
            state.forget_sizes()  # It may be one broken sample.
            count = f"{state.skipped_batches} of max_skipped_batches="
            count += str(self.context.options.max_skipped_batches)
            yield Caveat(Level.SKIPPED, f"nothing could fit it ({count})")
        elif plan.amp:
            self._good_amp_steps += 1
            if plan.amp == "fp16":
                growth = 1 if self._good_amp_steps % _GROWTH_INTERVAL else 2
                state.loss_scale = plan.loss_scale * growth
            if state.amp is None:
                state.amp = plan.amp
                batch.switched_on.append("amp_enabled")
            yield _ROUNDING
        if plan.recompute and not state.recompute:
            state.recompute = True
            batch.switched_on.append("recompute_enabled")
        if completed.usage and completed.usage.offloaded_bytes and not state.offload:
            state.offload = True
            batch.switched_on.append("offload_enabled")

    def _now(self) -> float:
        """The time at which the device has done its work."""
        if (device := self.context.step.device).type != "cpu":
            torch.get_device_module(device).synchronize()
        return time.perf_counter()


def _until_obstacle(fallback: Any, batch: Situation) -> Iterator[Plan]:
    plans = fallback(batch)
    while not any(failure.obstacle for failure in batch.failures) and (plan := next(plans, None)):
        yield plan


def _result(batch: Situation, plan: Plan | None) -> RecoveryResult:
    notes = tuple(dict.fromkeys(batch.notes))
    return RecoveryResult(plan, tuple(batch.failures), notes, tuple(batch.switched_on))
