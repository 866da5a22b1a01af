"""The retry loop: runs a batch as usual, and takes fallbacks until it is done."""

import math
import time
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import torch

from lightning_memguard.recovery.attempts import GRADIENT_OVERFLOW, Attempts, StepContext
from lightning_memguard.recovery.batch import cost_of
from lightning_memguard.recovery.errors import release_memory
from lightning_memguard.recovery.fallbacks import (
    FALLBACKS,
    NOT_YET_SEEN,
    switch_to_expandable_segments,
)
from lightning_memguard.recovery.plan import AS_USUAL, Plan
from lightning_memguard.recovery.result import (
    Caveat,
    Completed,
    Failure,
    Level,
    RecoveryResult,
    worst,
)
from lightning_memguard.recovery.situation import Situation
from lightning_memguard.recovery.sizes import FittedBatches
from lightning_memguard.recovery.splitting.passes import caveat_of

# The first often takes lines of its own, and makes what is made lazily.
_FIRST_OBSERVED_RUNS = 2
# Later runs of a healthy step are observed only within this time, and this share of the run's.
_OBSERVING_S, _OBSERVING_SHARE = 1.0, 0.005
_TIMINGS_KEPT = 16
# As in torch's GradScaler.
_GROWTH_INTERVAL = 2000
_ROUNDING = Caveat(Level.LOW_PRECISION, "it has the rounding of mixed precision")


class Engine:
    """Runs one stage's step, batch after batch.

    A batch that may fail is *watched*, so that its operators get overflow memory and it runs once.
    While time allows it is *observed* too, to learn its side effects. Any other runs bare.
    """

    def __init__(self, context: StepContext) -> None:
        self.context = context
        self._fitted = FittedBatches(context.step.device)
        self._started, self._observing_s = time.perf_counter(), 0.0
        self._batches = self._good_amp_steps = 0
        self._has_collected = self._owes_reason = False

    def new_epoch(self) -> None:
        """The step may do other things now, and need other memory."""
        self.context.profile.new_epoch()
        self._fitted.forget()

    def run(self, batch: Any) -> tuple[Any, RecoveryResult | None]:
        """Run a batch. If that succeeds, its gradient is on the parameters.

        Returns:
            The step's output, and what it took unless the batch simply ran as usual.

        Raises:
            Exception: Any error of the step's own that is not about memory.
        """
        context = self.context
        step, profile, offloader = context.step, context.profile, context.offloader
        has_overflow = offloader is not None and offloader.overflow_bytes > 0
        if offloader is not None:
            offloader.bring_back()
        step.sync.begin_batch()
        attempts = Attempts(context, batch)
        try:
            saved = attempts.rollback.batch
            cost, search = saved.cost, context.state.search(step.stage)
            profile.shapes.append((cost, saved.shape))
            if attempts.rollback.has_new_modes:
                self._fitted.forget()
            is_fragile = profile.must_run_once or not step.can_split or step.sync.why_run_once()
            may_fail = self._fitted.may_fail(cost, is_fragile=bool(is_fragile)) or has_overflow
            self._batches += 1
            if (
                may_fail
                or (search.fits < cost and search.fails < math.inf)
                or self._batches <= _FIRST_OBSERVED_RUNS
                or context.state.amp is not None
                or context.options.offload == "always"
                or step.draws_batches
            ):
                return self._run_with_care(Situation(context, attempts, self._usual()), may_fail)
            is_timed = self._batches & (self._batches - 1) == 0  # Each power of two.
            started = self._now() if is_timed else time.perf_counter()
            outcome = attempts.run_as_usual(AS_USUAL)
            if isinstance(outcome, Failure):
                situation = Situation(context, attempts, AS_USUAL)
                self._note_failure(situation, outcome)
                return self._recover(situation, started)
            if is_timed:
                profile.usual_seconds = (self._now() - started) / cost
            if cost > search.fits:
                search.fits = cost
            attempts.commit(AS_USUAL, outcome)
            return outcome.output, None
        finally:
            profile.known.release()
            step.logs.close()

    def _usual(self) -> Plan:
        step, state = self.context.step, self.context.state
        if state.amp is None or not step.runs_backward:
            return AS_USUAL
        return Plan(amp=state.amp, loss_scale=state.loss_scale if state.amp == "fp16" else 1.0)

    def _run_with_care(self, batch: Situation, may_fail: bool) -> tuple[Any, RecoveryResult | None]:
        """A batch that is not known to fit, or that does not run as the loop would anyway."""
        context, started, usual = self.context, time.perf_counter(), batch.usual
        step, profile, search = context.step, context.profile, batch.search(batch.usual)
        runs_once = not step.can_split or step.sync.why_run_once() is not None
        if not runs_once and batch.expects_failure(usual):
            return self._recover(batch, started)
        is_early = self._batches <= _FIRST_OBSERVED_RUNS
        may_fail = may_fail or is_early or (search.fits < batch.cost and search.fails < math.inf)
        budget_s = _OBSERVING_S + _OBSERVING_SHARE * (started - self._started)
        is_due = is_early or self._fitted.has_new_limit or search.fails < math.inf
        observes = may_fail and (is_due or self._observing_s < budget_s)
        observes = (
            observes and not step.unrepeatable and not (runs_once and search.fails < math.inf)
        )
        always = context.options.offload == "always"
        watches = (
            always
            or observes
            or (may_fail and (runs_once or profile.must_run_once or self._has_overflow()))
        )
        plan = replace(usual, offload=watches and context.offloader is not None)
        may_abandon = profile.may_split and not (always or runs_once)
        if step.draws_batches and not (always or is_early):
            outcome = self._run_drawing(batch)
        else:
            outcome = self._attempt(batch, plan, observes=observes, may_abandon=may_abandon)
        self._observing_s += observes * (time.perf_counter() - started)
        if isinstance(outcome, Failure):
            return self._recover(batch, started)
        return self._finish(batch, *outcome, started, started)

    def _has_overflow(self) -> bool:
        return self.context.offloader is not None and self.context.offloader.overflow_bytes > 0

    def _run_drawing(self, batch: Situation) -> tuple[Plan, Completed] | Failure:
        """A step that takes ``dataloader_iter`` is watched from the first batch that may fail."""
        offloader, fitted, usages, costs = self.context.offloader, self._fitted, [], []

        def on_draw(drawn: Any) -> None:
            costs.append(cost_of(drawn))
            if offloader is not None and not usages and fitted.may_fail(sum(costs), is_fragile=True):
                usages.append(stack.enter_context(offloader.watch()))

        with ExitStack() as stack, self.context.step.on_draw(on_draw):
            outcome = self._attempt(batch, batch.usual, observes=False)
        if isinstance(outcome, Failure) or not usages:
            return outcome
        if not _has_needed_help(completed := outcome[1]._replace(usage=usages[0])):
            fitted.fitted(sum(costs))
        return replace(batch.usual, offload=True), completed

    def _recover(self, batch: Situation, started: float) -> tuple[Any, RecoveryResult | None]:
        for plan in self._plans(batch):
            attempt_started = time.perf_counter()
            outcome = self._attempt(batch, plan, observes=batch.should_observe or batch.has_failed)
            if not isinstance(outcome, Failure):
                return self._finish(batch, *outcome, started, attempt_started)
        self.context.state.forget_sizes()
        obstacles = [failure.obstacle for failure in batch.failures if failure.obstacle]
        notes = tuple(dict.fromkeys([*obstacles, *_problems(batch), *batch.notes]))
        return None, RecoveryResult(
            None, failures=tuple(batch.failures), notes=notes, switched_on=tuple(batch.switched_on)
        )

    def _plans(self, batch: Situation) -> Iterator[Plan]:
        for fallback in FALLBACKS:
            if batch.failures and batch.failures[-1].obstacle is not None:
                return
            for plan in fallback(batch):
                yield plan
                if batch.failures[-1].obstacle is not None:
                    return

    def _attempt(
        self, batch: Situation, plan: Plan, *, observes: bool, may_abandon: bool = False
    ) -> tuple[Plan, Completed] | Failure:
        """One attempt, or under float16 as many as it takes to find a scale for the loss."""
        while True:
            outcome = batch.attempts.run(plan, observes=observes, may_abandon=may_abandon)
            if isinstance(outcome, Completed):
                return plan, outcome
            self._note_failure(batch, outcome)
            if outcome.reason != GRADIENT_OVERFLOW or outcome.obstacle is not None:
                return outcome
            self._good_amp_steps = 0
            if plan.loss_scale > 2:
                plan = replace(plan, loss_scale=plan.loss_scale / 2)
            elif self.context.state.amp is not None:
                plan = replace(plan, skip=True)  # As a GradScaler would.
            else:
                return outcome

    def _note_failure(self, batch: Situation, failure: Failure) -> None:
        plans = [failure.plan]
        if (
            not batch.failures
            and not failure.plan.is_split
            and not batch.expects_failure(batch.usual)
        ):
            # The first attempt was watched only as a precaution, and may have been abandoned.
            plans.append(batch.usual)
            if failure.is_abandoned:
                plans, failure = plans[1:], replace(failure, plan=batch.usual)
            else:
                batch.failures += [replace(failure, plan=batch.usual)] * failure.plan.offload
        batch.failures.append(failure)
        if failure.error is None:
            return
        self._fitted.forget(batch.cost)
        for plan in set(plans):
            batch.max_cost(plan)
            batch.search(plan).failed(min(plan.max_cost, batch.cost) or batch.cost)
        if not self._has_collected:  # What an earlier run has left may be all that is in the way.
            self._has_collected = True
            release_memory(self.context.step.device)

    def _finish(
        self,
        batch: Situation,
        plan: Plan,
        completed: Completed,
        started: float,
        last_started: float,
    ) -> tuple[Any, RecoveryResult | None]:
        context, cost = self.context, batch.cost
        profile, state, usual = context.profile, context.state, batch.usual
        needed_help = _has_needed_help(completed)
        was_expected = (
            needed_help and batch.cost >= batch.search(usual).fails and not batch.has_failed
        )
        if plan.offload and not needed_help:
            plan = replace(plan, offload=False)
        elif needed_help and not (
            plan.recompute or plan.is_split or plan.eager or batch.expects_failure(usual)
        ):
            batch.search(usual).failed(cost)
            self._fitted.forget(cost)
        batch.attempts.commit(plan, completed)
        if plan == usual and not batch.failures:
            self._fitted.fitted(cost)
        if not plan.skip:
            size = completed.split.largest_cost if completed.split else cost
            batch.search(plan).fitted(size, whole=not plan.is_split)
        if plan == AS_USUAL and not batch.failures:
            return completed.output, None
        if needed_help:
            switch_to_expandable_segments(batch)
        now = self._now()
        if not plan.is_split:
            timings = profile.seconds.setdefault(plan.key, deque(maxlen=_TIMINGS_KEPT))
            timings.append((now - last_started) / cost)
        elif not plan.is_last_resort:
            profile.note_split()
        profile.has_split = plan.is_split or (profile.has_split and plan == usual)
        has_offloaded = completed.usage is not None and completed.usage.offloaded_bytes > 0
        caveats = (*completed.caveats, *self._switch_on(batch, plan, has_offloaded))
        if plan.is_last_resort and plan.is_split:
            caveat = worst(completed.caveats)
            profile.is_inexact = caveat is not None and caveat.level >= Level.BATCH_STATISTICS
        has_recovered = not plan.skip and (batch.has_failed or (needed_help and not was_expected))
        state.recoveries += has_recovered
        usual_seconds = profile.usual_seconds and profile.usual_seconds * cost
        is_splittable = False if profile.obstacle_to_splitting else None
        if plan.is_split:
            is_splittable = all(caveat.level <= Level.DROPOUT for caveat in completed.caveats)
        elif profile.is_refused:
            is_splittable = False
        is_whole = context.step.can_split and not plan.is_split and plan != usual
        why_whole = self._why_whole() if is_whole else None
        has_new_reason = self._owes_reason and why_whole not in (None, NOT_YET_SEEN)
        if has_recovered or has_new_reason:
            self._owes_reason = why_whole == NOT_YET_SEEN
        return completed.output, RecoveryResult(
            plan,
            completed.split,
            caveats,
            completed.usage,
            tuple(batch.failures),
            has_recovered,
            why_whole,
            has_new_reason,
            tuple(dict.fromkeys([*_problems(batch), *batch.notes])),
            tuple(batch.switched_on),
            now - started,
            max(0.0, now - started - usual_seconds) if usual_seconds else last_started - started,
            usual_seconds,
            is_splittable,
        )

    def _why_whole(self) -> str | None:
        profile = self.context.profile
        if (effect := profile.obstacle_to_splitting) is not None:
            return caveat_of(effect).reason
        reason = self.context.step.sync.why_run_once() or (
            profile.refusal and profile.refusal.reason
        )
        return reason or NOT_YET_SEEN

    def _switch_on(self, batch: Situation, plan: Plan, has_offloaded: bool) -> Iterator[Caveat]:
        """Note in the run's state what a plan has used, and announce it the first time."""
        state, options = self.context.state, self.context.options
        if plan.skip and plan.amp:
            yield Caveat(Level.SKIPPED, "its gradient is not finite in fp16")
        elif plan.skip:
            state.skipped_batches += 1
            state.forget_sizes()  # It may be one broken sample.
            count = f"{state.skipped_batches} of max_skipped_batches={options.max_skipped_batches}"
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
        if has_offloaded and not state.offload:
            state.offload = True
            batch.switched_on.append("offload_enabled")

    def _now(self) -> float:
        """The time at which the device has done its work."""
        if (device := self.context.step.device).type != "cpu":
            torch.get_device_module(device).synchronize()
        return time.perf_counter()


def _has_needed_help(completed: Completed) -> bool:
    usage = completed.usage
    return usage is not None and bool(usage.failures or usage.offloaded_bytes)


def _problems(batch: Situation) -> list[str]:
    problems = [failure.usage.problem for failure in batch.failures if failure.usage]
    return [f"overflow memory cannot be used: {problem}" for problem in problems if problem]
