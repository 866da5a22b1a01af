"""The callback that steers the memory tracker through a dry run."""

from contextlib import ExitStack
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from torch.nn.parameter import is_lazy
from typing_extensions import override

from lightning_memguard._compat.namespaces import Callback
from lightning_memguard.memory.owners import (
    batch_tensors,
    breakdown_of,
    kept_tensors,
    training_state,
)
from lightning_memguard.memory.timeline import Site, StepPhase
from lightning_memguard.memory.tracker import MemoryTracker, untracked_bytes

# The second step is the first that has the optimizer's state, and the gradients of a step before.
_STEPS = 2
# Lightning builds a checkpoint in a BytesIO, which reserves up to an eighth more than it holds.
_CHECKPOINT_FACTOR = 1.125


class StepRecorder(Callback):
    """Tells the tracker which part of the loop is running, and ends the run after two steps.

    Attributes:
        train_bytes: What was alive after each step.
        validation_bytes: What was alive after each validation batch.
        trained_bytes: The size of the parameters that get gradients.
    """

    def __init__(
        self, tracker: MemoryTracker, stack: ExitStack, real: Trainer, *, measures: bool
    ) -> None:
        self._tracker, self._stack, self._measures = tracker, stack, measures
        # Whether each callback that writes checkpoints leaves the optimizers out.
        self._weights_only = [
            getattr(each, "save_weights_only", False)
            for each in real.checkpoint_callbacks
            if getattr(each, "save_top_k", 1) or getattr(each, "save_last", None)
        ]
        self._batches = self.trained_bytes = self.checkpoint_bytes = self.untracked_bytes = 0
        self.train_bytes: list[int] = []
        self.validation_bytes: list[int] = []

    @override
    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # Not before, since the weights are still to be moved and converted.
        self._stack.enter_context(self._tracker.tracking())
        self.trained_bytes = sum(
            each.nbytes
            for each in pl_module.parameters()
            if each.requires_grad and not is_lazy(each)
        )
        self._claim(trainer)

    @override
    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        self._begin("forward", batch, self._batches)

    @override
    def on_after_backward(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._tracker.claim(training_state(pl_module, trainer.optimizers))
        if getattr(trainer.precision_plugin, "scaler", None) is not None:
            # After an overflow the scaler would skip the update, and the state would be missing.
            for parameter in pl_module.parameters():
                if parameter.grad is not None:
                    parameter.grad.zero_()

    @override
    def on_before_optimizer_step(
        self, trainer: Trainer, pl_module: LightningModule, optimizer: Any
    ) -> None:
        if pl_module.automatic_optimization:
            self._tracker.phase = "update"

    @override
    def on_train_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        self._claim(trainer)
        self._batches += 1
        if self._batches % trainer.accumulate_grad_batches == 0:
            self.train_bytes.append(self._tracker.live_bytes)
        if self._batches >= _STEPS * trainer.accumulate_grad_batches:
            trainer.should_stop = True
        if trainer.should_stop or trainer.is_last_batch or trainer.global_step == trainer.max_steps:
            self._end_training(trainer)

    @override
    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._tracker.phase = "evaluation"  # Its first batch is moved before its hook runs.

    @override
    def on_validation_batch_start(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        self._begin("evaluation", batch, batch_idx)

    @override
    def on_validation_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        self._claim(trainer)
        self.validation_bytes.append(self._tracker.live_bytes)

    @override
    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._tracker.phase = "forward"

    @override
    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._stack.close()
        # Lightning would copy it to the host.
        for optimizer in trainer.optimizers:
            optimizer.state.clear()

    @override
    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        self.on_train_end(trainer, pl_module)

    def _begin(self, phase: StepPhase, batch: Any, index: int) -> None:
        # In a first batch, cudnn.benchmark takes all that is free, only to time its algorithms.
        is_tuning = index == 0 and torch.backends.cudnn.benchmark
        self._tracker.begin_batch(phase, with_workspaces=self._measures and not is_tuning)
        self._tracker.claim(batch_tensors(batch))

    def _end_training(self, trainer: Trainer) -> None:
        device = trainer.strategy.root_device
        if self._measures:
            self.untracked_bytes = untracked_bytes(device, self._tracker.live_bytes)
        if self._weights_only:
            optimizers = [] if all(self._weights_only) else trainer.optimizers
            saved = trainer.lightning_module.state_dict(), [each.state for each in optimizers]
            size = breakdown_of(batch_tensors(saved), device).total_bytes
            self.checkpoint_bytes = round(_CHECKPOINT_FACTOR * size)
            if device.type == "cpu":
                site = Site(self._batches, "checkpoint")
                self._tracker.add_site(site, self.checkpoint_bytes, "the checkpoint's file")

    def _claim(self, trainer: Trainer) -> None:
        module = trainer.lightning_module
        self._tracker.claim([*training_state(module, trainer.optimizers), *kept_tensors(module)])
