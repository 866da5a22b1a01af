"""Runs a compiled model eagerly, so that its activations can be offloaded."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from typing_extensions import override

from lightning_memguard._compat.eager import NeedsCompileError, forced_eager
from lightning_memguard._compat.modes import Operation, OperationFilter, is_higher_order
from lightning_memguard._compat.modules import is_compiled
from lightning_memguard.recovery.attempts.attempt import Completed
from lightning_memguard.recovery.fallbacks.fallback import Fallback, Proposal, Situation
from lightning_memguard.recovery.fallbacks.offloading import Offloading
from lightning_memguard.recovery.plan import Plan
from lightning_memguard.recovery.result import Caveat, Effect, Level, Unavailable
from lightning_memguard.snapshot.randomness import RandomState

_OTHER_MASKS = Caveat(Level.RANDOM, "compiled code and eager code draw different dropout masks")


class _RefusesHigherOrder(OperationFilter):
    @override
    def handle(
        self, name: str, operation: Operation, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> Any:
        if is_higher_order(operation):
            raise NeedsCompileError(name)
        return operation(*args, **kwargs)


@dataclass
class Uncompiled(Fallback):
    """A compiled graph saves its activations only when it ends, which is too late to move them."""

    name = "running without torch.compile"

    _has_drawn: bool = field(default=False, init=False)

    @override
    def propose(self, situation: Situation) -> Proposal:
        plan = situation.plan.enabling(self.name)
        if Offloading.name not in plan.enabled or situation.has_tried(plan):
            return None
        return plan if self.step.runs_backward and is_compiled(self.step.module) else None

    @override
    @contextmanager
    def around_attempt(self, plan: Plan) -> Iterator[None]:
        draws = RandomState(self.step.device)
        with forced_eager():
            yield
        self._has_drawn = draws.has_moved()

    @override
    def around_forward(self) -> _RefusesHigherOrder:
        return _RefusesHigherOrder()

    @override
    def review(self, plan: Plan, completed: Completed) -> Proposal:
        if self._has_drawn and self.options.strict:
            return Unavailable(f"strict=True forbids {self.name}: {_OTHER_MASKS.reason}")
        return None

    @override
    def effect(self, plan: Plan) -> Effect:
        return Effect("without torch.compile", _OTHER_MASKS if self._has_drawn else None)
