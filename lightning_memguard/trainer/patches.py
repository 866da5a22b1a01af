"""Joins recovery to a Trainer for one run, and takes it out again."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch.optim import Optimizer

from lightning_memguard._compat.checkpoints import pass_over_batches
from lightning_memguard._compat.loops import (
    Patch,
    forget_optimizer_step,
    loader_batch_size,
    optimization_loop,
    patch_closures,
    places_of,
    takes_iterator,
)
from lightning_memguard.probes.allocator import device_memory
from lightning_memguard.recovery.errors import can_retry, describe
from lightning_memguard.recovery.fallbacks.mixed_precision import (
    AmpUnavailableError,
    Fp16,
    check_amp,
    has_native_bf16,
)
from lightning_memguard.recovery.messages import tell_amp
from lightning_memguard.recovery.run import Run
from lightning_memguard.recovery.stage import Stage
from lightning_memguard.recovery.steps import EvalSteps, TrainingSteps
from lightning_memguard.recovery.train_ladder import SwitchToFp16, TrainLadder
from lightning_memguard.trainer.ddp import why_unsupported
from lightning_memguard.trainer.fatal import Scene

_HOOKS = {
    "train": "training_step",
    "validate": "validation_step",
    "test": "test_step",
    "predict": "predict_step",
}


class Session:
    """Recovery in one call of ``fit``, ``validate``, ``test`` or ``predict``.

    Make it once the model is on its device and the checkpoint is loaded.
    """

    def __init__(self, run: Run) -> None:
        self._run = run
        self._training: TrainingSteps | None = None
        self._patches: list[Patch] = []
        self._not_retried: dict[str, str] = {}
        self._fp16: Fp16 | None = None
        self._stages: dict[tuple[str, int], Stage] = {}
        self._evaluations: dict[tuple[str, int], EvalSteps] = {}
        memory = device_memory(run.device)
        run.state.move_to(memory.limit_bytes if memory else None)

    def begin(self, name: str) -> None:
        """Guard a stage's steps from now on. Call it again at each of its epochs."""
        run = self._run
        if (name, 0) in self._stages:
            for stage in self._stages.values():
                if stage.name == name:
                    stage.survey_again()
            return
        self._stages[name, 0] = Stage(name, run.trainer)
        if (reason := self._why_not_retried(name)) is not None:
            self._not_retried[name] = reason
            if run.trainer.is_global_zero:
                message = f"steps that run out of memory are not retried: {reason}."
                run.emit_once(reason, "notice", message)
        elif name == "train":
            self._training = steps = TrainingSteps(run, self._stages[name, 0])
            self._patches.append(patch_closures(run.trainer, steps.make_closure))
            if not has_native_bf16(run.device):
                loop = optimization_loop(run.trainer)
                self._patches.append(Patch(loop, "run", partial(self._run_batch, steps)))
            self._resume_amp()
        else:
            guarded = partial(self._evaluate, name)
            self._patches.append(Patch(run.trainer.strategy, _HOOKS[name], guarded))

    def resume_at(self, batches_done: int) -> None:
        """Go on from a checkpoint that was saved in the middle of an epoch."""
        pass_over_batches(self._run.trainer, batches_done)
        if self._training is not None:
            self._training.has_resumed = True

    def close(self) -> None:
        """Leave the Trainer as it was."""
        self.sync_state()
        while self._patches:
            self._patches.pop().remove()
        if self._training is not None:
            self._training.close()
        self._remove_fp16()

    def sync_state(self) -> None:
        """Bring the state up to date for a checkpoint."""
        if self._fp16 is not None:
            self._run.state.scaler = self._fp16.scaler_state()

    def micro_batch(self) -> int | None:
        """How many rows ran together in the last step."""
        stage = self._run.stage
        if stage is None or stage.micro_batch is not None:
            return None if stage is None else stage.micro_batch
        return None if not stage.shape else loader_batch_size(self._run.trainer) or stage.shape[0]

    def scene(self, error: BaseException, leak: str | None) -> Scene:
        """Where an error that ends the run has struck."""
        places, trainer = places_of(error), self._run.trainer
        in_update = "optimizer" in places and "before_update" not in places
        if (steps := self._training) is not None:
            # An optimizer such as LBFGS moves the weights between its calls of the closure.
            in_update = "optimizer" in places and (
                steps.begun > 1 or (in_update and steps.done == 1)
            )
        name = "validate" if trainer.sanity_checking else getattr(trainer.state.stage, "value", "")
        shapes = self._run.stage.describe_shapes() if self._run.stage else ""
        if places & {"transfer", "loader"}:
            shapes = ""
        not_retried = self._not_retried.get(name)
        if self._run.stage is not None and self._run.stage.unrecorded:
            not_retried = f"the batch or the module cannot be copied ({self._run.stage.unrecorded})"
        return Scene(self._run.account, places, shapes, in_update, not_retried, leak)

    def _why_not_retried(self, name: str) -> str | None:
        run = self._run
        if name == "train" and not run.module.automatic_optimization:
            return "the module uses manual optimization, so its step also updates the weights"
        if takes_iterator(run.module, _HOOKS[name]):
            return "a step that takes dataloader_iter draws its own batches"
        unsupported = why_unsupported(run.trainer)
        return unsupported and f"recovery does not support {unsupported}; all else works"

    def _evaluate(self, name: str, original: Callable[..., Any], *args: Any) -> Any:
        if not self._run.trainer.callbacks:  # type: ignore[attr-defined]
            return original(*args)  # The batch size finder is provoking failures.
        # Each loader may have a branch of the step to itself.
        key = (name, args[2] if len(args) > 2 else 0)
        if key not in self._evaluations:
            stage = self._stages.setdefault(key, Stage(name, self._run.trainer))
            self._evaluations[key] = EvalSteps(self._run, stage)
        return self._evaluations[key](original, args)

    def _run_batch(
        self,
        steps: TrainingSteps,
        original: Callable[..., Any],
        optimizer: Optimizer,
        index: int,
        kwargs: dict[str, Any],
    ) -> Any:
        """Run a batch, and run it anew if its ladder asks for fp16."""
        try:
            return original(optimizer, index, kwargs)
        except SwitchToFp16 as switch:
            ladder: TrainLadder = switch.ladder
        run = self._run
        forget_optimizer_step(run.trainer)
        self._fp16, steps.checks_loss, run.account = Fp16(run.trainer, {}), True, None
        try:
            output = original(optimizer, index, {**kwargs, "batch": ladder.batch()})
        except Exception as error:
            self._remove_fp16()
            if steps.done:
                raise
            problem = "it did not fit" if can_retry(error) else f"the step raised {describe(error)}"
            ladder.fail_amp(problem)
        finally:
            steps.checks_loss = False
        run.state.recoveries += 1
        tell_amp(ladder)
        return output

    def _remove_fp16(self) -> None:
        if self._fp16 is not None:
            self._fp16.remove()
            self._fp16 = None

    def _resume_amp(self) -> None:
        """Go on in the precision that an earlier run has switched on."""
        run, state = self._run, self._run.state
        if state.amp is None:
            return
        try:
            if not run.options.amp:
                raise AmpUnavailableError("amp=False")
            if state.amp == "bf16" and not has_native_bf16(run.device):
                raise AmpUnavailableError("this GPU has no bf16")
            check_amp(run.trainer, state.amp)
        except AmpUnavailableError as reason:
            run.emit("notice", f"the {state.amp} that recovery had switched on is off: {reason}.")
            state.amp = None
            return
        if state.amp == "fp16":
            self._fp16 = Fp16(run.trainer, state.scaler)
        run.emit(
            "amp_enabled",
            f"mixed precision ({state.amp}) stays on, as it was switched on earlier in this "
            "training to fit in memory. OOMRecovery(amp=False) switches it off.",
        )
