"""The retry loop: tries a batch as usual, and then takes fallbacks until it is done."""

import time
from collections import deque
from collections.abc import Callable
from typing import Any

from lightning_memguard.recovery.attempts.attempt import Completed
from lightning_memguard.recovery.attempts.runner import AttemptRunner
from lightning_memguard.recovery.errors import describe
from lightning_memguard.recovery.fallbacks import FALLBACKS
from lightning_memguard.recovery.fallbacks.fallback import Fallback, Situation
from lightning_memguard.recovery.history import History
from lightning_memguard.recovery.options import Options
from lightning_memguard.recovery.plan import Plan
from lightning_memguard.recovery.result import (
    Cause,
    Failure,
    Level,
    RecoveryResult,
    Unavailable,
    worst,
)
from lightning_memguard.recovery.rollback.tracking import Tracking
from lightning_memguard.recovery.size_forecast import SizeForecast
from lightning_memguard.recovery.state import RecoveryState
from lightning_memguard.recovery.step import Step
from lightning_memguard.recovery.step_profile import StepProfile

_AS_USUAL = Plan()
_TIMINGS_KEPT = 16


class Engine:
    """Runs one stage's step, batch after batch.

    Attributes:
        profile: What it has found out about the step.
        replay: After a batch that could not be finished, where that is safe: runs its last
            attempt again, shows the error to a function while its tensors live, and rolls back.
    """

    def __init__(self, step: Step, options: Options, state: RecoveryState) -> None:
        self._step, self._options, self._state = step, options, state
        self._tracking = Tracking(step.module, is_strict=options.strict)
        self.profile = StepProfile()
        self.replay: Callable[[Callable[[Exception], None]], None] | None = None
        self._fallbacks = [kind(step, options, state, self.profile) for kind in FALLBACKS]
        self._choose_first = [
            fallback.first_plan
            for fallback in self._fallbacks
            if type(fallback).first_plan is not Fallback.first_plan
        ]

    def new_epoch(self) -> None:
        """Look at the step anew, since it may have changed."""
        self._tracking.is_surveying = True
        self.profile.new_epoch()

    def run(self, batch: Any) -> RecoveryResult:
        """Run a batch. If that succeeds, its gradient is on the parameters.

        Raises:
            Exception: Any error of the step's own that is not about memory.
        """
        runner = AttemptRunner(
            self._step, self._options, self._state, self.profile, self._tracking, batch
        )
        try:
            plan = _AS_USUAL
            for choose in self._choose_first:
                plan = choose(plan, runner.cost)
            return self._retry_until_done(runner, plan)
        finally:
            runner.close()

    def _retry_until_done(self, runner: AttemptRunner, first_plan: Plan) -> RecoveryResult:
        forecast = SizeForecast(self._state, self._step, self.profile, runner.splitter)
        history = History(first_plan, self.profile.dropped)
        plan: Plan | None = first_plan
        while plan is not None:
            active = [f for f in self._fallbacks if f.name in plan.enabled] if plan.enabled else []
            started = time.perf_counter()
            outcome: Completed | Failure
            if not history.has_tried(plan) and forecast.expects_failure(plan):
                outcome = Failure(plan, Cause.EXPECTED)
            else:
                outcome = runner.run(plan, active, is_first_plan=plan == first_plan)
                history.note_run()
            if isinstance(outcome, Failure):
                history.add(outcome)
                plan = self._next_plan(runner, history, forecast)
            elif (better := self._review(runner, plan, active, outcome, history)) is not plan:
                plan = better or self._next_plan(runner, history, forecast)
            else:
                forecast.learn(history.failures, plan)
                return self._finish(runner, plan, active, outcome, history, started)
        self._state.forget_sizes()
        self.replay = runner.replay_of(history.last_shortage())
        return history.result(None, None)

    def _next_plan(
        self, runner: AttemptRunner, history: History, forecast: SizeForecast
    ) -> Plan | None:
        """The first plan that a fallback proposes. ``None`` if there is none."""
        if history.failures[-1].obstacle is not None:
            return None
        situation = Situation(
            history.last_shortage(),
            tuple(history.failures),
            history.first_plan,
            frozenset(history.used),
            frozenset(history.dropped),
            runner.splitter,
            forecast.allowance,
        )
        for fallback in self._fallbacks:
            if fallback.name in history.dropped:
                continue
            try:
                proposal = fallback.propose(situation)
            except Exception as error:  # Recovery's own trouble must not end the run.
                history.drop(
                    fallback.name, Unavailable(f"{fallback.name} raised {describe(error)}")
                )
                continue
            if isinstance(proposal, Plan):
                history.take(fallback.name, fallback.describe(proposal, runner.splitter))
                return proposal
            if proposal is not None:
                history.unavailable[fallback.name] = proposal
        return None

    def _review(
        self,
        runner: AttemptRunner,
        plan: Plan,
        active: list[Fallback],
        completed: Completed,
        history: History,
    ) -> Plan | None:
        """The same plan if the attempt stands. Otherwise undo it, and give a better or no plan."""
        caveat = worst(completed.caveats) if self._options.strict else None
        if caveat is not None and caveat.level > Level.ESTIMATE:
            obstacle = f"strict=True forbids going on, since {caveat.reason}"
            history.add(Failure(plan, Cause.REJECTED, caveat=caveat, obstacle=obstacle))
            runner.discard()
            return None
        for fallback in active if not plan.skips else ():
            if (verdict := fallback.review(plan, completed)) is not None:
                history.add(Failure(plan, Cause.REJECTED))
                runner.discard()
                if isinstance(verdict, Plan):
                    return verdict
                history.drop(fallback.name, verdict)
                return None
        return plan

    def _finish(
        self,
        runner: AttemptRunner,
        plan: Plan,
        active: list[Fallback],
        completed: Completed,
        history: History,
        started: float,
    ) -> RecoveryResult:
        runner.commit(plan, completed)
        if runner.unrecorded and not self.profile.must_run_once:
            self.profile.must_run_once = True
            reason = f"a step that runs out of memory cannot be run again: {runner.unrecorded}"
            history.unavailable["a second run"] = Unavailable(reason, is_notable=True)
        elif not (active or history.failures or completed.caveats):
            return RecoveryResult(completed.output, plan)
        if history.failures:
            timings = self.profile.seconds_per_element.setdefault(
                plan.enabled, deque(maxlen=_TIMINGS_KEPT)
            )
            timings.append((runner.wait_for_device() - started) / runner.cost)
            self.profile.dropped |= history.dropped_for_errors()
        effects = tuple(filter(None, (fallback.effect(plan) for fallback in active)))
        caveats = completed.caveats + tuple(e.caveat for e in effects if e.caveat is not None)
        result = history.result(completed.output, plan)
        result = result._replace(split=completed.split, effects=effects, caveats=caveats)
        self._state.recoveries += result.has_recovered
        return result
