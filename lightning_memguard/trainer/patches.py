"""Joins recovery to a Trainer for one run, and takes it out again."""

import math
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from lightning_memguard._compat import loops
from lightning_memguard._compat.allocator_settings import disable_expandable_segments
from lightning_memguard._compat.failure_phase import places_of
from lightning_memguard._compat.patch import Patch
from lightning_memguard.events import EventKind
from lightning_memguard.offloading.offloader import Offloader
from lightning_memguard.probes.allocator import device_memory
from lightning_memguard.recovery.attempts import StepContext
from lightning_memguard.recovery.engine import Engine
from lightning_memguard.recovery.errors import rebuild_traceback
from lightning_memguard.recovery.fallbacks import why_no_amp
from lightning_memguard.recovery.messages import EventText, describe_attempts, events_of
from lightning_memguard.recovery.options import Options
from lightning_memguard.recovery.profile import StepProfile
from lightning_memguard.recovery.result import Level, RecoveryResult
from lightning_memguard.recovery.state import RecoveryState
from lightning_memguard.recovery.step import Stage
from lightning_memguard.reporting.tally import RecoveryMethod, RecoveryTally, StepRecord
from lightning_memguard.trainer.allocator_pressure import AllocatorPressure
from lightning_memguard.trainer.ddp import DDPSync
from lightning_memguard.trainer.oom_report.measuring import FailureContext, StepMemory, measure_step
from lightning_memguard.trainer.steps import STEP_HOOKS, LoopStep, SelfContainedStep, TrainingStep
from lightning_memguard.trainer.strategies import can_be_watched, why_not_repeated


class TrainerPatches:
    """Recovery in one call of ``fit``, ``validate``, ``test`` or ``predict``.

    Make it once the model is on its device and the checkpoint is loaded.

    Attributes:
        latest: What became of the latest batch, unless it simply ran as usual.
    """

    def __init__(
        self,
        trainer: Trainer,
        options: Options,
        state: RecoveryState,
        emit: Callable[[EventKind, str], None],
        offloader: Offloader | None,
        tally: RecoveryTally,
    ) -> None:
        self._trainer, self._options, self._state, self._emit = trainer, options, state, emit
        can_offload = options.offload == "always" or can_be_watched(trainer)
        self._offloader, self._tally = offloader if can_offload else None, tally
        self._undo = ExitStack()
        self._begun: set[Stage] = set()
        # By stage and loader, since each loader may have a branch of the step to itself.
        self._engines: dict[tuple[Stage, int], tuple[LoopStep, Engine]] = {}
        self._engine: Engine | None = None
        self._not_retried: dict[str, str] = {}
        self._topics: set[object] = set()
        self._closure_calls = 0
        self._step_memory: StepMemory | None = None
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
        reason = self._why_run_once("train")
        step: LoopStep
        if reason is None and module.automatic_optimization:
            step = TrainingStep(trainer)
            patch = loops.patch_closures(trainer, partial(self._make_closure, step))
        else:
            step = SelfContainedStep(trainer, "train", reason)
            self._undo.callback(step.close)
            if module.automatic_optimization:
                patch = loops.patch_closures(trainer, self._wrap_closure)
            else:
                patch = loops.patch_manual_steps(trainer, self._run_manual_step)
        self._undo.callback(patch.remove)
        self._add_engine(step, 0)
        self._resume_amp(step)

    def _patch_evaluation(self, stage: Stage) -> None:
        evaluate = partial(self._evaluate, stage, self._why_run_once(stage))
        self._undo.callback(Patch(self._trainer.strategy, STEP_HOOKS[stage], evaluate).remove)

    def _why_run_once(self, stage: Stage) -> str | None:
        """Why a stage's steps can only be watched. Says so if they cannot even be that."""
        trainer, module = self._trainer, self._trainer.lightning_module
        reason = why_not_repeated(trainer)
        if loops.takes_iterator(module, STEP_HOOKS[stage]):
            reason = reason or "a step that takes dataloader_iter draws its own batches"
        if stage == "train" and not module.automatic_optimization and trainer.world_size > 1:
            reason = reason or "under manual optimization, a step runs DDP's collectives itself"
        if reason and self._offloader is None:
            self._not_retried[stage] = reason
            if trainer.is_global_zero:
                text = f"a {STEP_HOOKS[stage]} that runs out of memory is not retried: {reason}."
                self._emit("notice", text)
        return reason

    def _add_engine(self, step: LoopStep, loader: int) -> None:
        if step.can_split and isinstance(self._trainer.strategy.model, DistributedDataParallel):
            sync = DDPSync(self._trainer, step.logs, self._state, is_training=step.runs_backward)
            step.sync = sync
            self._undo.callback(sync.close)
        profile = StepProfile(step.module)
        context = StepContext(
            step, self._options, self._state, profile, self._offloader, self._measure
        )
        self._engines[step.stage, loader] = step, Engine(context)

    def _measure(self, error: BaseException) -> None:
        self._step_memory = measure_step(self._trainer, error)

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
        self._closure_calls = 0
        batch, *rest = kwargs.values()

        def run() -> Any:
            self._closure_calls += 1
            step.begin(tuple(rest), optimizer, batch_idx)
            output, latest = self._run(("train", 0), batch), self.latest
            if latest and latest.plan and latest.plan.skip and self._trainer.world_size > 1:
                # Without a loss, this rank alone would leave out its optimizer step.
                return step.parts.result(torch.zeros((), device=step.device))
            return step.closure_result(output)

        return step.parts.closure(run)

    def _wrap_closure(
        self, original: Callable[..., Any], kwargs: dict[str, Any], *args: Any
    ) -> Any:
        """Has Lightning's own closure run as one function."""
        closure = original(kwargs, *args)
        if self._is_tuning():
            return closure
        self._closure_calls, name = 0, next(iter(kwargs))

        def run() -> Any:
            self._closure_calls += 1
            function = lambda batch: original({**kwargs, name: batch}, *args).closure()  # noqa: E731
            return self._run(("train", 0), kwargs[name], function)

        return type(closure)(run)

    def _run_manual_step(self, original: Callable[..., Any], kwargs: dict[str, Any]) -> None:
        if self._is_tuning():
            original(kwargs)
            return
        name = next(iter(kwargs))
        self._run(("train", 0), kwargs[name], lambda batch: original({**kwargs, name: batch}))

    def _evaluate(
        self,
        stage: Stage,
        unrepeatable: str | None,
        original: Callable[..., Any],
        batch: Any,
        *rest: Any,
    ) -> Any:
        if self._is_tuning():
            return original(batch, *rest)
        key = stage, rest[1] if len(rest) > 1 else 0
        if key not in self._engines:
            trainer = self._trainer
            step = unrepeatable and SelfContainedStep(trainer, stage, unrepeatable)
            self._add_engine(step or LoopStep(trainer, stage), key[1])
        return self._run(key, batch, lambda part: original(part, *rest))

    def _run(
        self, key: tuple[Stage, int], batch: Any, function: Callable[[Any], Any] | None = None
    ) -> Any:
        """Run a batch through its engine, and return its output or raise."""
        step, engine = self._engines[key]
        self._engine, self.latest, step.function = engine, None, function
        output, result = engine.run(batch)
        step.function = None
        if result is None:
            self._tally.add_routine(step.stage)
        else:
            self._report(engine, key[1], result)
        if step.stage == "train" and (warning := self._pressure.warning()):
            self._emit("allocator_pressure", warning)
        return output

    def _report(self, engine: Engine, loader: int, result: RecoveryResult) -> None:
        self.latest, stage = result, engine.context.step.stage
        self._pressure.forget_retries()
        if "expandable_segments" in result.switched_on:
            self._undo.callback(disable_expandable_segments)
        if result.plan is None:
            raise _last_error(result)
        shapes, index = engine.context.profile.describe_shapes(), loops.batch_index(self._trainer)
        for event in events_of(result, stage, shapes, index):
            self._emit_once(event)
        self._tally.add(self._record(engine.context, loader, result))

    def _emit_once(self, event: EventText) -> None:
        if event.topic is None or event.topic not in self._topics:
            self._emit(event.kind, event.text)
            self._topics.add(event.topic)

    def _record(self, context: StepContext, loader: int, result: RecoveryResult) -> StepRecord:
        plan, split, usage, stage = result.plan, result.split, result.usage, context.step.stage
        assert plan is not None
        used: dict[RecoveryMethod, object] = {
            "split": split,
            "recomputed": plan.recompute,
            "offloaded": result.offloaded_bytes,
            "amp": plan.amp,
            "skipped": plan.skip,
        }
        methods: list[RecoveryMethod] = [method for method, is_used in used.items() if is_used]
        rows = [each for each in split.rows if each] if split else []
        is_splittable = False if context.profile.is_unsplittable else None
        if split is not None:
            is_splittable = all(caveat.level <= Level.DROPOUT for caveat in result.caveats)
        return StepRecord(
            stage=stage,
            loader=loader,
            methods=methods or (["retried"] if result.has_recovered else []),
            rows=sum(rows) or self._rows(context.profile),
            cost=context.profile.shapes[-1][0],
            micro_batches=len(split.rows) if split else 1,
            micro_batch_rows=max(rows, default=None),
            fitting_cost=self._state.search(stage).fits or None,
            splittable=is_splittable,
            equal_weights=split and split.weighting and split.weighting == "rows",
            precision=plan.amp and {"bf16": "bf16-mixed", "fp16": "16-mixed"}[plan.amp],
            moved_bytes=(usage and usage.overflow_bytes) or result.offloaded_bytes,
            seconds=result.seconds,
            lost_seconds=result.lost_seconds,
        )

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
        return self._rows(self._engine.context.profile) if self._engine else None

    def _rows(self, profile: StepProfile) -> int | None:
        return loops.loader_batch_size(self._trainer) or profile.shape[0] if profile.shape else None

    def failure_context(self, error: BaseException, leak: str | None) -> FailureContext:
        """What is known about an error that ends the run."""
        places, trainer = places_of(error), self._trainer
        for step, _ in self._engines.values():
            if isinstance(step.sync, DDPSync) and step.runs_backward:
                step.sync.save_logs()
        stage = "validate" if trainer.sanity_checking else getattr(trainer.state.stage, "value", "")
        profile = self._engine.context.profile if self._engine else None
        has_batch = profile is not None and not places & {"transfer", "loader"}
        context = FailureContext(
            stage=stage,
            shapes=profile.describe_shapes() if profile and has_batch else "",
            # An optimizer such as LBFGS moves the weights between its calls of the closure.
            in_update="update" in places or ("optimizer" in places and self._closure_calls > 1),
            not_retried=self._not_retried.get(stage),
            leak=leak,
        )
        if (result := self.latest) is None or result.plan is not None or profile is None:
            return context
        failures, has_longer_rows = result.memory_failures, _has_longer_rows(profile)
        usage = next((each.usage for each in reversed(failures) if each.usage), None)
        attempts = describe_attempts(result)
        can_skip = stage in ("train", "predict") and not self._options.strict
        if has_longer_rows and can_skip and not self._options.max_skipped_batches:
            attempts.append("To leave such batches out, pass OOMRecovery(max_skipped_batches=1).")
        if stage == "predict" and (count := len(trainer.predict_loop.predictions)):
            attempts.append(f"trainer.predict_loop.predictions holds the {count} finished so far.")
        return replace(
            context,
            phase=failures[-1].phase if failures else "forward",
            attempts=tuple(attempts),
            batch_index=loops.batch_index(trainer),
            failed_operator=usage.failed_operator if usage else None,
            step_memory=self._step_memory,
            offloaded_bytes=usage.overflow_bytes if usage else 0,
            has_longer_rows=has_longer_rows,
        )


def _has_longer_rows(profile: StepProfile) -> bool:
    widths = [math.prod(shape[1:]) for _, shape in profile.shapes]
    return len(widths) > 1 and widths[-1] > max(widths[:-1])


def _last_error(result: RecoveryResult) -> BaseException:
    """The out-of-memory error to end the run with, showing where it was raised."""
    failures = result.memory_failures
    if not failures or failures[-1].error is None:
        return torch.OutOfMemoryError("A batch of this size has run out of memory before.")
    stack = failures[-1].stack
    return failures[-1].error.with_traceback(rebuild_traceback(stack) if stack else None)
