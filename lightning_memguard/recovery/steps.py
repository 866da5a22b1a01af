"""Runs a step as Lightning would, and hands it to a rescue if memory runs out."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from torch.optim import Optimizer

from lightning_memguard._compat.checkpoints import settle_resumed_loop
from lightning_memguard._compat.loops import TrainingParts
from lightning_memguard.recovery.attempt import Attempt
from lightning_memguard.recovery.backward import Backward, Parameters
from lightning_memguard.recovery.fallbacks.mixed_precision import autocast
from lightning_memguard.recovery.rescue import EvalRescue
from lightning_memguard.recovery.run import Run
from lightning_memguard.recovery.stage import Stage
from lightning_memguard.recovery.train_rescue import TrainRescue


class EvalSteps:
    """Runs the steps of validation, test or prediction for one loader."""

    def __init__(self, run: Run, stage: Stage) -> None:
        self._run, self._attempt = run, Attempt(run, stage)

    def __call__(self, function: Callable[..., Any], args: tuple[Any, ...]) -> Any:
        """The output of the step ``function``."""
        run, attempt = self._run, self._attempt
        run.ranks.start_step()
        if attempt.begin(args[0], False):
            try:
                with attempt.tap:
                    output = function(*args)
            except Exception as error:
                if not attempt.fail(error, "forward"):
                    self._attempt = Attempt(run, attempt.stage)
                    raise
            else:
                attempt.succeed()
                return output
        try:
            return EvalRescue(run, attempt, args, function).finish()
        finally:
            self._attempt = Attempt(run, attempt.stage)


class TrainingSteps:
    """Makes the closures of one fit. Like ``Attempt``, this is what a healthy run pays for.

    Attributes:
        begun: How often the optimizer has called the current batch's closure.
        done: How many of those calls have returned.
        has_resumed: Whether the next batch is the first after a checkpoint from mid-epoch.
        checks_loss: Whether a loss that is not finite raises.
    """

    def __init__(self, run: Run, stage: Stage) -> None:
        self._run, self._stage, self._parts = run, stage, TrainingParts(run.trainer)
        self._parameters = Parameters(run.module, run.ranks.needs_hooks)
        self._is_ddp, self._can_thrash = run.ranks.is_ddp, run.allocator.can_thrash
        self.begun = self.done = 0
        self.has_resumed = self.checks_loss = False
        self._renew()

    def _renew(self) -> None:
        self._attempt = Attempt(self._run, self._stage)
        self._backward = Backward(self._parts, self._parameters)

    def close(self) -> None:
        """Remove the hooks from the parameters."""
        self._parameters.close()

    def make_closure(
        self, original: Callable[..., Any], kwargs: dict[str, Any], optimizer: Optimizer, index: int
    ) -> Any:
        """Stands in for Lightning's ``_make_closure``."""
        if not self._run.trainer.callbacks:  # type: ignore[attr-defined]
            # Lightning's batch size finder takes the callbacks away while it provokes failures.
            return original(kwargs, optimizer, index)
        if self.has_resumed:
            settle_resumed_loop(self._run.trainer)
            self.has_resumed = False
        self.begun = self.done = 0
        return self._parts.closure(partial(self._step, tuple(kwargs.values()), optimizer, index))

    def _step(self, args: tuple[Any, ...], optimizer: Optimizer, batch_idx: int) -> Any:
        """The forward pass, the clearing of gradients and the backward pass."""
        run, parts, attempt, backward = self._run, self._parts, self._attempt, self._backward
        self.begun += 1
        backward.begin(optimizer, batch_idx, self._stage.is_surveying)
        must_run_whole = False
        if self._is_ddp:
            must_run_whole = run.ranks.must_run_whole
            run.ranks.start_step()
        output = result = None
        if attempt.begin(args[0], must_run_whole):
            phase = "forward"
            try:
                with attempt.tap:
                    if run.state.amp is None:
                        output = parts.forward(args)
                    else:
                        with autocast(run.state.amp, run.device):
                            output = parts.forward(args)
                phase = "backward"
                result = parts.result(output)
                backward.whole(result.closure_loss)
                if backward.hooks is not None and result.closure_loss is not None:
                    run.ranks.note_complete(backward.hooks.visited)
            except Exception as error:
                result = None
                if not attempt.fail(error, phase):
                    self._renew()
                    raise
            else:
                attempt.succeed()
        if result is None:
            try:
                rescue = TrainRescue(run, attempt, args, parts, backward, output, must_run_whole)
                del output  # It holds the failed attempt's graph.
                result = rescue.finish()
            finally:
                self._renew()
        if self.checks_loss and result.loss is not None and not math.isfinite(result.loss):
            raise FloatingPointError("the loss is not finite")
        self.done += 1
        if self._can_thrash and (warning := run.allocator.thrash_warning()):
            run.emit("allocator_pressure", warning)
        return result
