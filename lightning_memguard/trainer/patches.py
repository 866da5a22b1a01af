"""Joins recovery to a Trainer for one run, and takes it out again."""

import math
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from lightning_memguard._compat import loops
from lightning_memguard._compat.failure_phase import places_of
from lightning_memguard._compat.patch import Patch
from lightning_memguard.events import EventKind
from lightning_memguard.probes.allocator import device_memory
from lightning_memguard.recovery.engine import Engine
from lightning_memguard.recovery.errors import rebuild_traceback
from lightning_memguard.recovery.fallbacks.mixed_precision import why_no_amp
from lightning_memguard.recovery.messages import Message, describe_attempts, messages_for
from lightning_memguard.recovery.options import Options
from lightning_memguard.recovery.result import RecoveryResult
from lightning_memguard.recovery.state import RecoveryState
from lightning_memguard.recovery.step import Stage
from lightning_memguard.recovery.step_profile import StepProfile
from lightning_memguard.trainer.allocator_pressure import AllocatorPressure
from lightning_memguard.trainer.ddp import DDPSync
from lightning_memguard.trainer.fatal import FailureContext
from lightning_memguard.trainer.steps import LoopStep, SelfContainedStep, TrainingStep
from lightning_memguard.trainer.strategies import can_be_watched, why_not_repeated

_HOOKS = {
    "train": "training_step",
    "validate": "validation_step",
    "test": "test_step",
    "predict": "predict_step",
}


class TrainerPatches:
    """Recovery in one call of ``fit``, ``validate``, ``test`` or ``predict``.

    Make it once the model is on its device and the checkpoint is loaded.

    Attributes:
        latest: What became of the latest batch, without its output.
    """

    def __init__(
        self,
        trainer: Trainer,
        options: Options,
        state: RecoveryState,
        emit: Callable[[EventKind, str], None],
    ) -> None:
        self._trainer, self._options, self._state, self._emit = trainer, options, state, emit
        self._undo = ExitStack()
        self._begun: set[Stage] = set()
        # By stage and loader, since each loader may have a branch of the step to itself.
        self._engines: dict[tuple[Stage, int], tuple[LoopStep, Engine]] = {}
        self._engine: Engine | None = None
        self._not_retried: dict[str, str] = {}
        self._told: set[object] = set()
        self._closure_calls = 0
        self._had_grad = False
        self.latest: RecoveryResult | None = None
        device = trainer.strategy.root_device
        self._pressure = AllocatorPressure(device)
        memory = device_memory(device)
        state.move_to(memory.limit_bytes if memory else None)

    def begin(self, stage: Stage) -> None:
        """Guard a stage's steps from now on. Call it again at each of its epochs."""
        if stage not in self._begun:
            self._begun.add(stage)
            self._patch_training() if stage == "train" else self._patch_evaluation(stage)
        for step, engine in self._engines.values():
            if step.stage == stage:
                step.new_epoch()
                engine.new_epoch()

    def close(self) -> None:
        """Leave the Trainer as it was."""
        self._undo.close()

    def _patch_training(self) -> None:
        trainer, module = self._trainer, self._trainer.lightning_module
        reason = why_not_repeated(trainer)
        if loops.takes_iterator(module, "training_step"):
            reason = reason or "a step that takes dataloader_iter draws its own batches"
        step: LoopStep
        if reason is None and module.automatic_optimization:
            step = TrainingStep(trainer)
            patch = loops.patch_closures(trainer, partial(self._make_closure, step))
        else:
            if trainer.world_size > 1:
                reason = reason or "under manual optimization, a step runs DDP's collectives itself"
            is_watched = can_be_watched(trainer)
            step = SelfContainedStep(trainer, reason, is_watched=is_watched)
            self._undo.callback(step.close)
            if module.automatic_optimization:
                patch = loops.patch_closures(trainer, self._wrap_closure)
            else:
                patch = loops.patch_manual_steps(trainer, self._run_manual_step)
            offload = self._options.offload
            if reason and not (offload == "always" or (offload and is_watched)):
                self._tell_not_retried("train", reason)
        self._undo.callback(patch.remove)
        self._add_engine(step, 0)
        self._resume_amp(step)

    def _patch_evaluation(self, stage: Stage) -> None:
        trainer, hook = self._trainer, _HOOKS[stage]
        reason = why_not_repeated(trainer)
        if loops.takes_iterator(trainer.lightning_module, hook):
            reason = "a step that takes dataloader_iter draws its own batches"
        if reason is None:
            self._undo.callback(
                Patch(trainer.strategy, hook, partial(self._evaluate, stage)).remove
            )
        else:
            self._tell_not_retried(stage, reason)

    def _tell_not_retried(self, stage: Stage, reason: str) -> None:
        self._not_retried[stage] = reason
        if self._trainer.is_global_zero:
            text = f"a {_HOOKS[stage]} that runs out of memory is not retried: {reason}."
            self._tell(Message("notice", text, (stage, reason)))

    def _add_engine(self, step: LoopStep, loader: int) -> None:
        if step.can_split and isinstance(self._trainer.strategy.model, DistributedDataParallel):
            sync = DDPSync(self._trainer, step.logs, self._state, is_training=step.runs_backward)
            step.sync = sync
            self._undo.callback(sync.close)
        self._engines[step.stage, loader] = step, Engine(step, self._options, self._state)

    def _is_tuning(self) -> bool:
        """Lightning's batch size finder takes the callbacks away while it provokes failures."""
        return not self._trainer.callbacks  # type: ignore[attr-defined]

    def _make_closure(
        self,
        step: TrainingStep,
        original: Callable[..., Any],
        kwargs: dict[str, Any],
        optimizer: Optimizer,
        batch_idx: int,
    ) -> Any:
        """Stands in for Lightning's ``_make_closure``, which the optimizer calls."""
        if self._is_tuning():
            return original(kwargs, optimizer, batch_idx)
        self._begin_training_batch()
        batch, *rest = kwargs.values()

        def run() -> Any:
            self._closure_calls += 1
            step.begin(tuple(rest), optimizer, batch_idx)
            result = self._run(("train", 0), batch)
            if result.plan is not None and result.plan.skips and self._trainer.world_size > 1:
                # Without a loss, this rank alone would leave out its optimizer step.
                return step.parts.result(torch.zeros((), device=step.device))
            return step.closure_result(result.output)

        return step.parts.closure(run)

    def _wrap_closure(
        self, original: Callable[..., Any], kwargs: dict[str, Any], *args: Any
    ) -> Any:
        """Has Lightning's own closure run as one function."""
        closure = original(kwargs, *args)
        if self._is_tuning():
            return closure
        self._begin_training_batch()
        name = next(iter(kwargs))

        def run() -> Any:
            self._closure_calls += 1
            function = lambda batch: original({**kwargs, name: batch}, *args).closure()  # noqa: E731
            return self._run(("train", 0), kwargs[name], function).output

        return type(closure)(run)

    def _run_manual_step(self, original: Callable[..., Any], kwargs: dict[str, Any]) -> None:
        if self._is_tuning():
            original(kwargs)
            return
        self._begin_training_batch()
        name = next(iter(kwargs))
        self._run(("train", 0), kwargs[name], lambda batch: original({**kwargs, name: batch}))

    def _begin_training_batch(self) -> None:
        self._closure_calls = 0

    def _evaluate(self, stage: Stage, original: Callable[..., Any], batch: Any, *rest: Any) -> Any:
        if self._is_tuning():
            return original(batch, *rest)
        key = stage, rest[1] if len(rest) > 1 else 0
        if key not in self._engines:
            self._add_engine(LoopStep(self._trainer, stage), key[1])
        return self._run(key, batch, lambda part: original(part, *rest)).output

    def _run(
        self, key: tuple[Stage, int], batch: Any, function: Callable[[Any], Any] | None = None
    ) -> RecoveryResult:
        """Run a batch through its engine, and tell the user or raise."""
        step, engine = self._engines[key]
        self._engine, self.latest, step.function = engine, None, function
        result = engine.run(batch)
        if not result.is_routine:
            self.latest = result._replace(output=None)
            if result.plan is None:
                self._had_grad = torch.is_grad_enabled()
                raise _last_error(result)
            shapes, index = engine.profile.describe_shapes(), loops.batch_index(self._trainer)
            for message in messages_for(result, step.stage, shapes, index):
                self._tell(message)
        step.function = None
        if step.stage == "train":
            if not result.is_routine:
                self._pressure.forget_retries()
            if warning := self._pressure.warning():
                self._emit("allocator_pressure", warning)
        return result

    def _tell(self, message: Message) -> None:
        if message.topic is None or message.topic not in self._told:
            self._told.add(message.topic)
            self._emit(message.kind, message.text)

    def _resume_amp(self, step: LoopStep) -> None:
        """Go on in the precision that an earlier run has switched on."""
        state = self._state
        if state.amp is None:
            return
        if reason := why_no_amp(step, self._options, state.amp):
            self._emit("notice", f"the {state.amp} that recovery had switched on is off: {reason}.")
            state.amp = None
        else:
            self._emit(
                "amp_enabled",
                f"mixed precision ({state.amp}) stays on, as it was switched on earlier in this "
                "training to fit in memory. OOMRecovery(amp=False) switches it off.",
            )

    def micro_batch_rows(self) -> int | None:
        """How many rows ran together in the latest step."""
        if self.latest is not None and self.latest.split is not None:
            return max(rows or 0 for rows in self.latest.split.rows) or None
        if self._engine is None or not (shape := self._engine.profile.shape):
            return None
        return loops.loader_batch_size(self._trainer) or shape[0]

    def failure_context(self, error: BaseException, leak: str | None) -> FailureContext:
        """What is known about an error that ends the run."""
        places, trainer, engine = places_of(error), self._trainer, self._engine
        for step, _ in self._engines.values():
            if isinstance(step.sync, DDPSync) and step.runs_backward:
                step.sync.save_logs()
        # An optimizer such as LBFGS moves the weights between its calls of the closure.
        in_update = "update" in places or ("optimizer" in places and self._closure_calls > 1)
        stage = "validate" if trainer.sanity_checking else getattr(trainer.state.stage, "value", "")
        result = self.latest if self.latest is not None and self.latest.plan is None else None
        has_batch = engine is not None and not places & {"transfer", "loader"}
        failures = result.memory_failures if result else ()
        return FailureContext(
            phase=(failures[-1].phase if failures else "forward") if result else None,
            attempts=tuple(describe_attempts(result).splitlines()) if result else (),
            stage=stage,
            batch_index=loops.batch_index(trainer) if result else None,
            shapes=engine.profile.describe_shapes() if engine and has_batch else "",
            in_update=in_update,
            not_retried=self._not_retried.get(stage),
            leak=leak,
            has_longer_rows=bool(result and engine and _has_longer_rows(engine.profile)),
            grad_in_eval=result is not None and stage != "train" and self._had_grad,
        )


def _has_longer_rows(profile: StepProfile) -> bool:
    widths = [math.prod(shape[1:]) for _, shape in profile.shapes]
    return len(widths) > 1 and widths[-1] > max(widths[:-1])


def _last_error(result: RecoveryResult) -> Exception:
    """The out-of-memory error to end the run with, showing where it struck."""
    failures = result.memory_failures
    if not failures or failures[-1].error is None:
        return torch.OutOfMemoryError("A batch of this size has run out of memory before.")
    failure = failures[-1]
    assert failure.error is not None
    return failure.error.with_traceback(
        (failure.stack and rebuild_traceback(failure.stack)) or None
    )
