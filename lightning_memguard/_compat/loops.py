"""Where recovery joins Lightning's loops, and the parts of a step as Lightning runs them."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from importlib.metadata import version
from operator import attrgetter
from typing import Any

import lightning.pytorch as pl
from lightning.pytorch import Trainer
from torch import Tensor
from torch.optim import Optimizer

from lightning_memguard._compat.namespaces import lightning_module
from lightning_memguard._compat.patch import Patch

SUPPORTED_VERSIONS = "2.4 to 2.6"

# The private methods that recovery replaces or calls, with the parameters that it passes.
_LOOP_METHODS = {
    "run": ["optimizer", "batch_idx", "kwargs"],
    "_make_closure": ["kwargs", "optimizer", "batch_idx"],
    "_make_zero_grad_fn": ["batch_idx", "optimizer"],
}
_MODULE_NAMES = {
    "trainer.call": ["_call_strategy_hook"],
    "overrides.distributed": ["prepare_for_backward"],
    "loops.optimization.automatic": ["ClosureResult.from_training_step_output", "Closure"],
    "loops.optimization.manual": ["_ManualOptimization.advance"],
    "trainer.connectors.logger_connector.result": ["_ResultCollection.update_metrics"],
    "trainer.connectors.checkpoint_connector": ["_CheckpointConnector.dump_checkpoint"],
    "plugins.precision.precision": ["Precision._after_closure", "Precision.pre_backward"],
    "trainer.trainer": ["Trainer._results"],
}


def check_lightning(trainer: Trainer) -> None:
    """Refuse a Lightning that has moved what recovery relies on, rather than train wrongly."""
    if missing := _missing_names(trainer):
        raise RuntimeError(
            f"OOMRecovery does not work with Lightning {version('lightning')}, which has changed "
            f"{', '.join(missing)}. It supports Lightning {SUPPORTED_VERSIONS}. Install one of "
            "those, upgrade lightning-memguard, or use MemGuard(recovery=False)."
        )


def _missing_names(trainer: Trainer) -> list[str]:
    missing = []
    try:
        loop = type(optimization_loop(trainer))
    except AttributeError as error:
        return [str(error)]
    for name, parameters in _LOOP_METHODS.items():
        method = getattr(loop, name, None)
        if method is None or list(inspect.signature(method).parameters)[1:] != parameters:
            missing.append(f"{loop.__name__}.{name}")
    for module, names in _MODULE_NAMES.items():
        for name in names:
            try:
                attrgetter(name)(lightning_module(trainer, module))
            except (AttributeError, ImportError):
                missing.append(name)
    for owner, name in (
        (trainer.strategy, "_model"),
        (optimization_loop(trainer), "_skip_backward"),
    ):
        if not hasattr(owner, name):
            missing.append(f"{type(owner).__name__}.{name}")
    return missing


def optimization_loop(trainer: Trainer) -> Any:
    """The loop that runs one training batch under automatic optimization."""
    return trainer.fit_loop.epoch_loop.automatic_optimization


def patch_closures(trainer: Trainer, function: Callable[..., Any]) -> Patch:
    """Have ``function(original, kwargs, optimizer, batch_idx)`` make each batch's closure."""
    return Patch(optimization_loop(trainer), "_make_closure", function)


def patch_manual_steps(trainer: Trainer, function: Callable[..., Any]) -> Patch:
    """Have ``function(original, kwargs)`` run each step under manual optimization."""
    return Patch(trainer.fit_loop.epoch_loop.manual_optimization, "advance", function)


def batch_index(trainer: Trainer) -> int:
    """The ``batch_idx`` of the running loop's current batch."""
    loop: Any = trainer.fit_loop.epoch_loop if trainer.training else trainer._active_loop
    return max(0, int(loop.batch_progress.current.ready) - 1)


def is_defined(owner: object, hook: str) -> bool:
    """Whether a module or a callback has code of its own for a hook."""
    method = getattr(owner, hook, None)
    home = getattr(method, "__module__", None) or ""
    return callable(method) and not home.endswith(
        ("core.hooks", "core.module", "callbacks.callback")
    )


class TrainingParts:
    """The parts of Lightning's closure, to be called one by one.

    Attributes:
        closure: Lightning's class for what the optimizer calls.
    """

    def __init__(self, trainer: Trainer) -> None:
        self._trainer, self._loop = trainer, optimization_loop(trainer)
        # Each of the Trainer's properties is two calls, at every step.
        self._strategy, self._module = trainer.strategy, trainer.lightning_module
        self._precision = trainer.precision_plugin
        self._call_strategy = lightning_module(trainer, "trainer.call")._call_strategy_hook
        self.closure = lightning_module(trainer, "loops.optimization.automatic").Closure
        self._backward_label = f"[Strategy]{type(trainer.strategy).__name__}.backward"

    def zero_grad(self, batch_idx: int, optimizer: Optimizer) -> Callable[[], None] | None:
        """What clears the gradients and fires its hooks, if this batch starts a window."""
        function: Callable[[], None] | None = self._loop._make_zero_grad_fn(batch_idx, optimizer)
        return function

    def skips_backward(self) -> bool:
        """Whether a callback such as weight averaging wants forward passes only."""
        return bool(self._loop._skip_backward)

    def forward(self, args: tuple[Any, ...]) -> Any:
        """Run ``training_step``."""
        output = self._call_strategy(self._trainer, "training_step", *args)
        self._strategy.post_training_step()
        if output is None and self._trainer.world_size > 1:
            raise RuntimeError(
                "Skipping the `training_step` by returning None in distributed training is not "
                "supported."
            )
        return output

    def result(self, output: Any) -> Any:
        """Check a step's output. The result has ``closure_loss``, divided for accumulation."""
        accumulation = self._trainer.accumulate_grad_batches
        return self._loop.output_result_cls.from_training_step_output(output, accumulation)

    def before_backward(self, loss: Tensor, *, hooks: bool) -> Tensor:
        """Scale the loss as the precision plugin does, with or without ``on_before_backward``."""
        trainer, module = self._trainer, self._module
        self._strategy.pre_backward(loss)
        if hooks:
            return self._precision.pre_backward(loss, module)
        callbacks = vars(trainer)["callbacks"]
        patch = Patch(module, "on_before_backward", lambda *_: None)
        vars(trainer)["callbacks"] = []
        try:
            return self._precision.pre_backward(loss, module)
        finally:
            vars(trainer)["callbacks"] = callbacks
            patch.remove()

    def bare_backward(self, loss: Tensor, optimizer: Optimizer) -> None:
        """The backward pass alone."""
        with self._trainer.profiler.profile(self._backward_label):  # type: ignore[attr-defined]
            self._precision.backward(loss, self._module, optimizer)

    def after_backward(self, loss: Tensor) -> None:
        """Fire ``on_after_backward``."""
        self._precision.post_backward(loss, self._module)
        self._strategy.post_backward(loss)


@contextmanager
def outside_wrapper(trainer: Trainer) -> Iterator[None]:
    """Have the strategy call the LightningModule's steps directly, without DDP's wrapper."""
    strategy = trainer.strategy
    wrapper, strategy._model = strategy._model, trainer.lightning_module
    try:
        yield
    finally:
        strategy._model = wrapper


@contextmanager
def without_autocast(trainer: Trainer) -> Iterator[None]:
    """Have a mixed-precision plugin run the steps in the parameters' own precision."""
    patch = Patch(trainer.precision_plugin, "forward_context", lambda _: nullcontext())
    try:
        yield
    finally:
        patch.remove()


def takes_iterator(module: pl.LightningModule, hook: str) -> bool:
    """Whether a step draws its own batches."""
    return "dataloader_iter" in inspect.signature(getattr(module, hook)).parameters


def active_loaders(trainer: Trainer) -> list[Any]:
    """The loaders of the running loop."""
    combined = getattr(trainer._active_loop, "_combined_loader", None)
    return [] if combined is None else list(combined.flattened)


def loader_batch_size(trainer: Trainer) -> int | None:
    """The batch size that the running loop's loaders agree on, unless the batch may be short."""
    loop: Any = trainer.fit_loop.epoch_loop if trainer.training else trainer._active_loop
    if loop is None or getattr(loop.batch_progress, "is_last_batch", False):
        return None
    samplers = [getattr(loader, "batch_sampler", None) for loader in active_loaders(trainer)]
    sizes = {getattr(sampler, "batch_size", None) for sampler in samplers}
    size = sizes.pop() if len(sizes) == 1 else None
    return size if isinstance(size, int) else None
