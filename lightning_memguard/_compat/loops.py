"""Where recovery joins Lightning's loops, and the parts of a step as Lightning runs them."""

import inspect
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import cache, partial
from importlib.metadata import version
from operator import attrgetter
from typing import Any

import lightning.pytorch as pl
import torch
from lightning.pytorch import Trainer
from torch import Tensor
from torch.optim import Optimizer

from lightning_memguard._compat.namespaces import lightning_module

SUPPORTED_VERSIONS = "2.4 to 2.6"

# The private methods that recovery replaces or calls, with the parameters that it passes.
_LOOP_METHODS = {
    "run": ["optimizer", "batch_idx", "kwargs"],
    "_make_closure": ["kwargs", "optimizer", "batch_idx"],
    "_make_zero_grad_fn": ["batch_idx", "optimizer"],
    "_make_backward_fn": ["optimizer"],
}
_MODULE_NAMES = {
    "trainer.call": ["_call_strategy_hook"],
    "overrides.distributed": ["prepare_for_backward"],
    "loops.optimization.automatic": ["ClosureResult.from_training_step_output", "Closure"],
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
    if not hasattr(trainer.strategy, "_model"):
        missing.append("Strategy._model")
    return missing


def optimization_loop(trainer: Trainer) -> Any:
    """The loop that runs one training batch under automatic optimization."""
    return trainer.fit_loop.epoch_loop.automatic_optimization


class Patch(partial[Any]):
    """Stands in for a method of one object. ``function`` gets the original, then the arguments."""

    _owner: Any
    _name: str
    _shadowed: Any

    def __new__(cls, owner: Any, name: str, function: Callable[..., Any]) -> "Patch":
        original = getattr(owner, name)
        self = super().__new__(cls, function, original)
        # Not by `vars(owner)`, which makes Python 3.11 slower at all of an object's attributes.
        is_own = getattr(original, "__func__", None) is not getattr(type(owner), name, self)
        self._owner, self._name, self._shadowed = owner, name, original if is_own else None
        setattr(owner, name, self)
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        # A spawned loader worker may get the Trainer through its datamodule, and runs no step.
        return partial, (getattr(type(self._owner), self._name), self._owner)

    def remove(self) -> None:
        """Put the method back."""
        if self._shadowed is None:
            with suppress(AttributeError):
                delattr(self._owner, self._name)
        else:
            setattr(self._owner, self._name, self._shadowed)


def patch_closures(trainer: Trainer, function: Callable[..., Any]) -> Patch:
    """Have ``function(original, kwargs, optimizer, batch_idx)`` make each batch's closure."""
    return Patch(optimization_loop(trainer), "_make_closure", function)


def forget_optimizer_step(trainer: Trainer) -> None:
    """Take back the count of an optimizer step that was begun and will be begun again."""
    progress = optimization_loop(trainer).optim_progress.optimizer.step
    progress.total.ready, progress.current.ready = (
        progress.total.completed,
        progress.current.completed,
    )


@cache
def _closure_type(base: type[Any]) -> Callable[[Callable[[], Any]], Any]:
    class Closure(base):  # type: ignore[misc]
        """Lightning's, without its layers for the parts that ``step`` takes care of."""

        _backward_fn = _zero_grad_fn = _result = None

        def __init__(self, step: Callable[[], Any]) -> None:
            self._step_fn = step

        def __call__(self, *args: Any, **kwargs: Any) -> Any:
            if not torch.is_grad_enabled():
                return super().__call__(*args, **kwargs)
            try:
                self._result = result = self._step_fn()
            finally:
                if not torch.is_grad_enabled():
                    torch.set_grad_enabled(True)
            if result.closure_loss is None:
                base(lambda: result)()  # For Lightning's warning.
            return result.loss

    return Closure


class TrainingParts:
    """The parts of Lightning's closure, to be called one by one.

    Attributes:
        closure: Makes what the optimizer calls, of a function that gives the step's result with
            the gradients in place.
        zero_grad: Of a batch's number and the optimizer, gives what clears the gradients and fires
            its hooks, if that batch starts a window.
        backward: Of the optimizer, gives what runs a whole backward pass with its hooks, unless a
            callback has switched it off.
    """

    def __init__(self, trainer: Trainer) -> None:
        self._trainer, self.world_size = trainer, trainer.world_size
        self._loop = loop = optimization_loop(trainer)
        self._call_strategy = lightning_module(trainer, "trainer.call")._call_strategy_hook
        self.closure = _closure_type(
            lightning_module(trainer, "loops.optimization.automatic").Closure
        )
        self.zero_grad: Callable[[int, Optimizer], Callable[[], None] | None]
        self.backward: Callable[[Optimizer], Callable[[Tensor], None] | None]
        self.zero_grad, self.backward = loop._make_zero_grad_fn, loop._make_backward_fn

    def forward(self, args: tuple[Any, ...]) -> Any:
        """Run ``training_step``."""
        output = self._call_strategy(self._trainer, "training_step", *args)
        self._trainer.strategy.post_training_step()
        return output

    def result(self, output: Any) -> Any:
        """Check a step's output. The result has ``closure_loss``, divided for accumulation."""
        if output is None and self._trainer.world_size > 1:
            raise RuntimeError(
                "Skipping the `training_step` by returning None in distributed training is not "
                "supported."
            )
        accumulation = self._trainer.accumulate_grad_batches
        return self._loop.output_result_cls.from_training_step_output(output, accumulation)

    def before_backward(self, loss: Tensor, *, hooks: bool) -> Tensor:
        """Scale the loss as the precision plugin does, with or without ``on_before_backward``."""
        trainer, module = self._trainer, self._trainer.lightning_module
        trainer.strategy.pre_backward(loss)
        if hooks:
            return trainer.precision_plugin.pre_backward(loss, module)
        callbacks = vars(trainer)["callbacks"]
        patch = Patch(module, "on_before_backward", lambda *_: None)
        vars(trainer)["callbacks"] = []
        try:
            return trainer.precision_plugin.pre_backward(loss, module)
        finally:
            vars(trainer)["callbacks"] = callbacks
            patch.remove()

    def bare_backward(self, loss: Tensor, optimizer: Optimizer) -> None:
        """The backward pass alone."""
        self._trainer.precision_plugin.backward(loss, self._trainer.lightning_module, optimizer)

    def after_backward(self, loss: Tensor) -> None:
        """Fire ``on_after_backward``."""
        trainer = self._trainer
        trainer.precision_plugin.post_backward(loss, trainer.lightning_module)
        trainer.strategy.post_backward(loss)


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


# Lightning's and torch's functions that show, in a traceback, where a run was.
_PACKAGES = ("lightning.", "pytorch_lightning.", "torch.nn.par", "torch.amp", "torch.utils.data")
_PLACES = {
    "_pre_forward": "before_ddp_forward",
    "_post_forward": "after_ddp_forward",
    "pre_backward": "before_backward",
    "_after_closure": "before_update",
    "unscale_": "before_update",
    "optimizer_step": "optimizer",
    "convert_input": "transfer",
    "_on_before_batch_transfer": "transfer",
    "batch_to_device": "transfer",
    "_next_data": "loader",
}


def places_of(error: BaseException) -> set[str]:
    """The parts of Lightning's loop that an error has passed through."""
    names = [
        frame.f_code.co_name
        for frame, _ in traceback.walk_tb(error.__traceback__)
        if frame.f_globals.get("__name__", "").startswith(_PACKAGES)
    ]
    places = {_PLACES[name] for name in names if name in _PLACES}
    # Only once it calls the hooks can the finished gradients have been used.
    if "post_backward" in names[:-1]:
        places.add("after_backward")
    return places
