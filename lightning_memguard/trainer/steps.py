"""Lightning's steps, as the engine sees them."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import Any

from lightning.pytorch import Trainer
from torch import Tensor
from torch.optim import Optimizer
from torch.utils.data import default_collate
from typing_extensions import override

from lightning_memguard._compat import loops
from lightning_memguard._compat.logs import LogInterceptor
from lightning_memguard._compat.patch import Patch
from lightning_memguard.recovery.errors import can_retry, release_memory
from lightning_memguard.recovery.gradients.sync import GradientSync
from lightning_memguard.recovery.step import Stage, Step
from lightning_memguard.snapshot.objects import Snapshot

STEP_HOOKS = {
    "train": "training_step",
    "validate": "validation_step",
    "test": "test_step",
    "predict": "predict_step",
}
_LOADER_PARTS = frozenset({"dataset", "sampler", "batch_sampler"})
_HOOKS_BEFORE_BACKWARD = ("on_before_zero_grad", "optimizer_zero_grad", "on_before_backward")


class LoopStep(Step):
    """A step that Lightning calls as one function, with no backward pass for recovery to run.

    That is an evaluation step, or a training step that does everything itself.

    Attributes:
        function: Runs the current batch. Set it before each.
    """

    runs_backward = False
    logs: LogInterceptor

    def __init__(self, trainer: Trainer, stage: Stage) -> None:
        self._trainer, self.stage = trainer, stage
        self.module, self.device = trainer.lightning_module, trainer.strategy.root_device
        self.logs = LogInterceptor(trainer)
        self.sync = GradientSync()
        self.is_mixed_precision = "mixed" in str(trainer.precision)
        self.is_fitting = trainer.state.fn == "fit"
        self.function: Callable[[Any], Any] | None = None

    @override
    def forward(self, batch: Any) -> Any:
        assert self.function is not None
        return self.sync.run_forward(self.function, batch)

    @override
    def loss(self, output: Any) -> Tensor | None:
        return None

    @override
    def zero_grad(self) -> None:
        return None

    @override
    def backward(self, loss: Tensor) -> None:
        raise NotImplementedError("this step has no loss")

    @override
    def keeps_gradients(self) -> bool:
        return False

    @override
    def parameters(self) -> Sequence[Tensor]:
        return ()

    @override
    def optimizers(self) -> Sequence[Optimizer]:
        return self._trainer.optimizers

    @override
    def why_not_again(self) -> str | None:
        return "it was raised in a collective of self.log" if self.logs.is_logging else None

    @override
    def add_trainer(self, snapshot: Snapshot, names: Sequence[str]) -> None:
        trainer = self._trainer
        own = [name for name in names if isinstance(vars(trainer).get(name), list | dict)]
        snapshot.add_namespace("trainer", vars(trainer), ("callbacks", "datamodule", *own))
        for name in _LOADER_PARTS.intersection(names):
            for loader in loops.active_loaders(trainer):
                snapshot.add(name, getattr(loader, name, None))
        for optimizer in trainer.optimizers:
            snapshot.add("optimizer", optimizer)
        for config in trainer.lr_scheduler_configs:
            snapshot.add("scheduler", config.scheduler)

    @override
    def precision(self) -> AbstractContextManager[object]:
        return self._trainer.precision_plugin.forward_context()

    @override
    def full_precision(self) -> AbstractContextManager[object]:
        return loops.without_autocast(self._trainer) if self.is_mixed_precision else nullcontext()

    @override
    def loader_batch_size(self) -> int | None:
        return loops.loader_batch_size(self._trainer)

    @override
    def is_default_collated(self) -> bool:
        loaders = loops.active_loaders(self._trainer)
        collates = [getattr(loader, "collate_fn", None) for loader in loaders]
        return bool(collates) and all(collate is default_collate for collate in collates)

    def new_epoch(self) -> None:
        """Look again at what may have changed between epochs."""


class OptimizerInventory:
    """The parameters of a fit. Listing them at each step is slow.

    Attributes:
        is_all_cleared: Whether ``zero_grad`` leaves no trainable parameter with a gradient.
    """

    def __init__(self, trainer: Trainer) -> None:
        self._trainer, self._count = trainer, -1
        self.parameters: list[Tensor] = []
        self.is_all_cleared = False
        self._outsiders: list[Tensor] = []

    def add(self, tensors: Sequence[Tensor]) -> None:
        """At the next ``refresh``, also list these, such as a callback's class centers."""
        if not set(tensors) <= set(self.parameters):
            known = set(self.parameters) - set(self._outsiders)
            self._outsiders, self._count = [each for each in tensors if each not in known], -1

    def refresh(self, *, force: bool = False) -> None:
        """List them anew, if asked to or if an optimizer has gained parameters."""
        trainer, count = self._trainer, 0
        for optimizer in (optimizers := trainer.optimizers):
            for group in optimizer.param_groups:
                count += len(group["params"])
        if force or count != self._count:
            groups = [group for each in optimizers for group in each.param_groups]
            optimized = [parameter for group in groups for parameter in group["params"]]
            self._count = count
            listed = (*trainer.lightning_module.parameters(), *optimized, *self._outsiders)
            self.parameters = list(dict.fromkeys(listed))
            others = set(self.parameters) - set(optimized)
            self.is_all_cleared = not any(p.requires_grad for p in others) and all(
                type(each).zero_grad is Optimizer.zero_grad for each in trainer.optimizers
            )


class TrainingStep(LoopStep):
    """Under automatic optimization: the parts of Lightning's closure, one by one."""

    runs_backward = True

    def __init__(self, trainer: Trainer) -> None:
        super().__init__(trainer, "train")
        self.parts, self._inventory = loops.TrainingParts(trainer), OptimizerInventory(trainer)
        self._zero_grad: Callable[[], None] | None = None

    def begin(self, rest: tuple[Any, ...], optimizer: Optimizer, batch_idx: int) -> None:
        """Get ready for one call of the closure. ``rest`` are the arguments after the batch."""
        self._rest, self._optimizer = rest, optimizer
        self._zero_grad = self.parts.zero_grad(batch_idx, optimizer)
        self._inventory.refresh()
        self.clears_all_gradients = (
            self._zero_grad is not None
            and self._inventory.is_all_cleared
            and self.backward_hook is None
        )

    @override
    def new_epoch(self) -> None:
        self._inventory.refresh(force=True)
        callbacks = self._trainer.callbacks  # type: ignore[attr-defined]
        # This package's own hooks only take readings.
        theirs = [c for c in callbacks if not type(c).__module__.startswith("lightning_memguard.")]
        owners = [self.module, *theirs]
        hooks: list[tuple[object, str]] = [(self.module, "backward")]
        hooks += [(owner, hook) for owner in owners for hook in _HOOKS_BEFORE_BACKWARD]
        names = (f"{type(o).__name__}.{hook}" for o, hook in hooks if loops.is_defined(o, hook))
        self.backward_hook = next(names, None)

    @override
    def forward(self, batch: Any) -> Any:
        return self.sync.run_forward(self.parts.forward, (batch, *self._rest))

    @override
    def loss(self, output: Any) -> Tensor | None:
        is_mapping = not isinstance(output, Tensor) and isinstance(output, Mapping)
        loss = output.get("loss") if is_mapping else output
        if not isinstance(loss, Tensor):
            self.parts.result(output)  # Lightning has the words for a wrong type.
            return None
        if self.parts.skips_backward():
            return None
        batches = self._trainer.accumulate_grad_batches
        return loss if batches == 1 and self.backward_hook is None else loss / batches

    def closure_result(self, output: Any) -> Any:
        """What Lightning's closure returns. Even its copy of the loss can run out of memory."""
        try:
            return self.parts.result(output)
        except RuntimeError as error:
            if not can_retry(error):
                raise
        release_memory(self.device)
        return self.parts.result(output)

    @override
    def zero_grad(self) -> None:
        if self._zero_grad is not None:
            self._zero_grad()
            self._zero_grad = None

    @override
    def prepare_loss(self, loss: Tensor, *, hooks: bool) -> Tensor:
        return self.parts.before_backward(loss, hooks=hooks)

    @override
    def backward(self, loss: Tensor) -> None:
        self.parts.bare_backward(loss, self._optimizer)

    @override
    def after_backward(self, loss: Tensor) -> None:
        self.parts.after_backward(loss)

    @override
    def keeps_gradients(self) -> bool:
        return self._zero_grad is None

    @override
    def note_trained(self, tensors: Sequence[Tensor]) -> None:
        self._inventory.add(tensors)

    @override
    def parameters(self) -> Sequence[Tensor]:
        return self._inventory.parameters


class SelfContainedStep(LoopStep):
    """A step that recovery cannot take apart. It is watched instead.

    That is so under manual optimization, with ``dataloader_iter``, and under FSDP.

    Args:
        unrepeatable: Why a failed step can never be run again.
    """

    can_split = False

    def __init__(self, trainer: Trainer, stage: Stage, unrepeatable: str | None) -> None:
        super().__init__(trainer, stage)
        self.unrepeatable = unrepeatable
        self.draws_batches = loops.takes_iterator(self.module, STEP_HOOKS[stage])
        self._inventory, self._has_stepped = OptimizerInventory(trainer), False
        self._notify: Callable[[Any], None] | None = None
        self._hooks: list[Any] = []
        if unrepeatable:
            return
        self._hooks.append(Patch(trainer.strategy, "optimizer_step", self._step_optimizer))
        for optimizer in trainer.optimizers:
            # It may be stepped past Lightning. A wrapper such as Lookahead takes no hooks.
            with suppress(AttributeError):
                self._hooks.append(optimizer.register_step_pre_hook(self._note_step))

    def close(self) -> None:
        """Remove the hooks from the optimizers."""
        for hook in self._hooks:
            hook.remove()

    def _note_step(self, *_: Any) -> None:
        self._has_stepped = True

    def _step_optimizer(self, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._note_step()
        return step(*args, **kwargs)

    @override
    def note_trained(self, tensors: Sequence[Tensor]) -> None:
        self._inventory.add(tensors)
        self._inventory.refresh()

    @override
    def new_epoch(self) -> None:
        self._inventory.refresh(force=True)

    @override
    def forward(self, batch: Any) -> Any:
        self._has_stepped = False
        return super().forward(batch if self._notify is None else _Announcing(batch, self._notify))

    @override
    @contextmanager
    def on_draw(self, notify: Callable[[Any], None]) -> Iterator[None]:
        self._notify = notify
        try:
            yield
        finally:
            self._notify = None

    @override
    def why_not_again(self) -> str | None:
        if self._has_stepped:
            return (
                "an optimizer had already stepped, so the step cannot be run again; "
                "OOMRecovery(offload='always') recovers without a second run"
            )
        return super().why_not_again()

    @override
    def keeps_gradients(self) -> bool:
        return self.unrepeatable is None

    @override
    def parameters(self) -> Sequence[Tensor]:
        return self._inventory.parameters


class _Announcing:
    """Stands in for ``dataloader_iter``, and announces each batch that the step draws."""

    def __init__(self, iterator: Iterator[Any], notify: Callable[[Any], None]) -> None:
        self._iterator, self._notify = iterator, notify

    def __iter__(self) -> "_Announcing":
        return self

    def __next__(self) -> Any:
        drawn = next(self._iterator)
        self._notify(drawn)
        return drawn

    def __getattr__(self, name: str) -> Any:
        return getattr(self._iterator, name)
