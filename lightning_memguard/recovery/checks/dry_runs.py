"""Runs the step only to look at it, and leaves no trace."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from itertools import product
from typing import TypeVar

import torch

from lightning_memguard._compat.precision import without_tf32
from lightning_memguard.recovery.batches.micro_batch import MicroBatch
from lightning_memguard.recovery.batches.splitting import norm_layers
from lightning_memguard.recovery.checks.operators import OperatorTrace
from lightning_memguard.recovery.checks.same_draws import SameDraws
from lightning_memguard.recovery.errors import can_retry, describe, detach_traceback, release_memory
from lightning_memguard.recovery.reductions.forward_pass import ForwardRunner
from lightning_memguard.recovery.reductions.outcomes import Outcome

Result = TypeVar("Result")


@dataclass(frozen=True)
class Setting:
    """How a dry run differs from a real one. Some steps need their gradients, or autocast."""

    grad: bool
    autocast: bool


class DryRuns:
    """Passes that are as alike as can be: in full precision, and from the same random state.

    Args:
        runner: Runs one pass.
        around_forward: What the plan's fallbacks put around a real forward pass.
        same_draws: Whether every row gets the same draws, so that rows can be compared together
            and apart.

    Attributes:
        setting: The one in which the step has run, once it has.
        problem: The latest error that was not about memory.
    """

    def __init__(
        self,
        runner: ForwardRunner,
        around_forward: Callable[[], AbstractContextManager[object]],
        *,
        same_draws: bool,
    ) -> None:
        self._runner, self._around_forward, self._same_draws = runner, around_forward, same_draws
        self.setting: Setting | None = None
        self.problem: str | None = None

    def outcome(self, part: MicroBatch, trace: OperatorTrace | None = None) -> Outcome | None:
        """What the step gives on some rows. ``None`` if they do not fit, or it raises."""

        def run() -> Outcome:
            if trace is None:
                return self._runner.run(part).outcome
            with trace.restarted():
                return self._runner.run(part, trace.note_results).outcome

        for setting in [self.setting] if self.setting else self._settings():
            self.problem = None
            if (outcome := self.call(run, setting)) is not None:
                self.setting = setting
                return outcome
            if self.problem is None:
                break
        return None

    def call(self, function: Callable[[], Result], setting: Setting) -> Result | None:
        """Call a function that runs the step, and roll back. ``None`` if it raises."""
        result, is_out_of_memory = None, False
        try:
            with self._applied(setting):
                result = function()
        except Exception as error:
            is_out_of_memory = can_retry(error)
            self.problem = None if is_out_of_memory else describe(error)
            detach_traceback(error)
        self._runner.transaction.roll_back()
        if is_out_of_memory:
            release_memory(self._runner.step.device)
        return result

    def _settings(self) -> list[Setting]:
        step = self._runner.step
        grads = (False, True) if step.stage == "train" else (torch.is_grad_enabled(),)
        autocasts = (False, True) if step.is_mixed_precision else (False,)
        return [Setting(*choice) for choice in product(grads, autocasts)]

    @contextmanager
    def _applied(self, setting: Setting) -> Iterator[None]:
        step = self._runner.step
        with torch.set_grad_enabled(setting.grad), without_tf32(step.device), ExitStack() as stack:
            stack.enter_context(
                self._around_forward() if setting.autocast else step.full_precision()
            )
            if self._same_draws:
                stack.enter_context(SameDraws())
            # BatchNorm has a caveat of its own, and would hide how the loss behind it is weighted.
            for layer in norm_layers(step.module):
                layer.training = False
            yield
