"""Switches autocast on for the rest of training, when nothing exact is left."""

from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace

import torch
from typing_extensions import override

from lightning_memguard.recovery.attempts.attempt import Completed
from lightning_memguard.recovery.fallbacks.fallback import Fallback, Proposal, Situation
from lightning_memguard.recovery.options import Options
from lightning_memguard.recovery.plan import Plan
from lightning_memguard.recovery.result import Caveat, Effect, Level, Unavailable
from lightning_memguard.recovery.state import Amp
from lightning_memguard.recovery.step import Step

# As in torch's GradScaler.
_GROWTH_INTERVAL = 2000
_ROUNDING = Caveat(Level.LOW_PRECISION, "it has the rounding of mixed precision")


def has_native_bf16(device: torch.device) -> bool:
    """Whether bf16 runs on the device without emulation."""
    return device.type != "cuda" or torch.cuda.is_bf16_supported(including_emulation=False)


def why_no_amp(step: Step, options: Options, amp: Amp) -> str | None:
    """What keeps a precision from being used for a training step."""
    if not options.amp:
        return "amp=False"
    if options.strict:
        return "strict=True"
    if not step.runs_backward:
        return "the step runs its own backward pass"
    if step.is_mixed_precision:
        return "the run already has mixed precision"
    if not any(parameter.dtype == torch.float32 for parameter in step.module.parameters()):
        return "it acts on float32 parameters, and there are none"
    if amp == "bf16" and not has_native_bf16(step.device):
        return "this GPU has no bf16"
    return None


@dataclass
class MixedPrecision(Fallback):
    """It is bf16, or on a GPU without that, fp16 with a scaled loss. Its first batch is a trial."""

    name = "mixed precision"

    _good_steps: int = field(default=0, init=False)

    @property
    def _amp(self) -> Amp:
        return self.state.amp or ("bf16" if has_native_bf16(self.step.device) else "fp16")

    @override
    def first_plan(self, plan: Plan, cost: int) -> Plan:
        return self._enabled(plan) if self.state.amp and self.step.runs_backward else plan

    def _enabled(self, plan: Plan) -> Plan:
        scale = self.state.loss_scale if self._amp == "fp16" else 1.0
        return plan.enabling(self.name, loss_scale=scale)

    @override
    def propose(self, situation: Situation) -> Proposal:
        if self.step.stage != "train" or self.name in situation.plan.enabled:
            return None
        if reason := why_no_amp(self.step, self.options, self._amp):
            return Unavailable(f"AMP cannot be switched on: {reason}")
        return self._enabled(situation.first_plan)

    @override
    def describe(self, plan: Plan, splitter: object) -> str:
        return f"AMP in {self._amp}"

    @override
    def around_forward(self) -> AbstractContextManager[object]:
        dtype = torch.bfloat16 if self._amp == "bf16" else torch.float16
        # The cache would keep a half-precision copy of every weight.
        return torch.autocast(self.step.device.type, dtype, cache_enabled=False)

    @override
    def review(self, plan: Plan, completed: Completed) -> Proposal:
        is_on_trial = self.state.amp is None
        if is_on_trial and completed.loss is not None and not completed.loss.isfinite().all():
            return Unavailable("AMP was switched off again, since under it the loss is not finite")
        if not completed.has_overflowed:
            return None
        if plan.loss_scale > 2:
            self._good_steps = 0
            return replace(plan, loss_scale=plan.loss_scale / 2)
        if is_on_trial:
            return Unavailable("AMP was switched off again, since its gradient is not finite")
        return replace(plan, skips=True)  # As a GradScaler would.

    @override
    def effect(self, plan: Plan) -> Effect:
        state = self.state
        if plan.skips:
            return Effect(caveat=Caveat(Level.SKIPPED, "its gradient is not finite in fp16"))
        if plan.loss_scale != 1:
            self._good_steps += 1
            state.loss_scale = plan.loss_scale * (1 if self._good_steps % _GROWTH_INTERVAL else 2)
        if state.amp is not None:
            return Effect(f"in {state.amp}", _ROUNDING)
        state.amp = self._amp
        announcement = (
            f"switched mixed precision ({state.amp}) on for the rest of training, since nothing "
            "exact was left. The parameters stay in float32, but the run will not end on the "
            "weights of a float32 run. OOMRecovery(amp=False) forbids this."
        )
        return Effect(f"in {state.amp}", _ROUNDING, ("amp_enabled", announcement))
