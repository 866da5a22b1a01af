"""Moves saved activations to host memory or a file. ``offloading/`` does the work."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from typing_extensions import override

from lightning_memguard.offloading.offloader import Offloader, Usage
from lightning_memguard.offloading.schedule import WatchSchedule
from lightning_memguard.recovery.batches.recorded import cost_of
from lightning_memguard.recovery.fallbacks.activation_checkpointing import ActivationCheckpointing
from lightning_memguard.recovery.fallbacks.fallback import Fallback, Proposal, Situation
from lightning_memguard.recovery.plan import Plan
from lightning_memguard.recovery.result import Effect, Unavailable
from lightning_memguard.units import format_bytes

# How many batches use activation checkpointing before offloading is timed against it.
_TIMED_BATCHES = 8


@dataclass
class Offloading(Fallback):
    """It retries the operator and not the step, so it also serves steps that run only once.

    Those are *watched* from their start whenever ``WatchSchedule`` thinks that they might fail.
    """

    name = "offloading"

    _schedule: WatchSchedule | None = field(default=None, init=False)
    _offloader: Usage | None = field(default=None, init=False)
    _cost: int | None = field(default=None, init=False)
    _shared: Offloader | None = field(default=None, init=False)

    @override
    def first_plan(self, plan: Plan, cost: int) -> Plan:
        step, offload, self._offloader = self.step, self.options.offload, None
        if not offload or step.stage != "train":
            return plan
        if offload == "always" or step.draws_batches:
            return plan.enabling(self.name)
        if step.is_watched or self.profile.must_run_once or step.sync.has_collectives():
            return plan.enabling(self.name) if self._wants(cost) else plan
        return plan

    def _wants(self, cost: int) -> bool:
        self._schedule = self._schedule or WatchSchedule(self.step.device)
        self._record(offloaded=False)  # The last step was not watched, and has fitted.
        self._cost = cost
        return self._schedule.wants(cost)

    def _record(self, *, offloaded: bool) -> None:
        cost, self._cost = self._cost, None
        if self._schedule is not None and cost is not None:
            self._schedule.record(cost, offloaded=offloaded)

    @override
    def propose(self, situation: Situation) -> Proposal:
        if self.step.stage != "train":
            return None
        if not self.options.offload:
            return Unavailable("activations are not offloaded: offload=False")
        if self.name in situation.plan.enabled and situation.is_real and self._offloader:
            if problem := self._offloader.problem:
                return Unavailable(f"activations cannot be offloaded: {problem}", is_notable=True)
        plan = offloading_alone(situation.plan)
        return None if situation.has_tried(plan) else plan

    @override
    @contextmanager
    def around_attempt(self, plan: Plan) -> Iterator[None]:
        self._offloader = None
        with ExitStack() as stack:
            if self.step.draws_batches and self.options.offload != "always":
                stack.enter_context(self.step.on_draw(partial(self._watch_if_large, stack)))
            else:
                self._watch(stack)
            yield

    def _watch(self, stack: ExitStack) -> None:
        self._shared = self._shared or Offloader(
            directory=self.options.offload_dir, host_limit_bytes=self.options.host_limit_bytes
        )
        self._offloader = stack.enter_context(self._shared.watch())

    def _watch_if_large(self, stack: ExitStack, batch: Any) -> None:
        if self._offloader is None and self._wants(cost_of(batch)):
            self._watch(stack)

    @override
    def effect(self, plan: Plan) -> Effect | None:
        offloader, self._offloader = self._offloader, None
        moved = offloader.offloaded_bytes if offloader else 0
        self._record(offloaded=bool(moved))
        if offloader is None or not (moved or offloader.failures):
            return None
        if not moved:
            return Effect("with the operator that failed run again", has_recovered=True)
        announcement = None
        if not self.state.offload:
            self.state.offload = True
            announcement = (
                "saved activations are now offloaded, for the batches that would not fit otherwise "
                f"({format_bytes(moved)} in this one). Those take longer, and offloading does not "
                "change their update."
            )
        return Effect(
            f"with {format_bytes(moved)} of activations offloaded",
            announcement=("offload_enabled", announcement) if announcement else None,
            has_recovered=announcement is not None,
            offloaded_bytes=moved,
        )


class FasterOffloading(Fallback):
    """Puts offloading before activation checkpointing where it has been measured to be faster."""

    name = "offloading in place of activation checkpointing"

    @override
    def propose(self, situation: Situation) -> Proposal:
        plan, timings = offloading_alone(situation.plan), self.profile.seconds_per_element
        rival = timings.get(situation.plan.enabled | {ActivationCheckpointing.name}, ())
        if not self.options.offload or situation.has_tried(plan) or len(rival) < _TIMED_BATCHES:
            return None
        # Its first batch finds the budget by failing, so it is judged from its second on.
        own = timings.get(plan.enabled, ())
        return plan if len(own) < 2 or min(own) < min(rival) else None


def offloading_alone(plan: Plan) -> Plan:
    """Activation checkpointing is added again if this is not enough."""
    return plan.disabling(ActivationCheckpointing.name).enabling(Offloading.name)
