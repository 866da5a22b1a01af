"""Where Lightning runs tensor code outside a step's forward and backward passes."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any, NamedTuple, TypeVar

from lightning.pytorch import Trainer
from torch.utils import _python_dispatch

from lightning_memguard._compat.loops import is_defined

T = TypeVar("T")
# The base class's own methods move a mode and torch's flags, and leave the mode's records alone.
_Mode: Any = _python_dispatch.TorchDispatchMode
_stack: Any = _python_dispatch._get_current_dispatch_mode_stack

_TRANSFER_HOOKS = (
    "on_before_batch_transfer",
    "transfer_batch_to_device",
    "on_after_batch_transfer",
)
# The first two run within a step, and the last one when it is too late.
_OTHER_HOOKS = ("on_before_zero_grad", "on_before_backward", "on_exception")
# These allocate next to nothing, or provoke errors on purpose.
_OTHER_CALLBACKS = {
    *("ProgressBar", "Checkpoint", "EarlyStopping", "Timer", "ModelSummary", "GuardCallback"),
    *("BatchSizeFinder", "LearningRateFinder"),
}


class Method(NamedTuple):
    """A method to patch, with its key in the summary and its description in an event."""

    owner: object
    name: str
    key: str
    description: str


def lightning_methods(trainer: Trainer) -> Iterator[Method]:
    """Lightning's own calls that come once a run or an epoch."""
    connector, fit = trainer._checkpoint_connector, trainer.fit_loop
    yield Method(trainer.strategy, "setup", "model", "moving the model to its device")
    for name in ("restore_model", "restore_training_state"):
        yield Method(connector, name, "checkpoint", "restoring the checkpoint")
    yield Method(connector, "dump_checkpoint", "checkpoint", "building a checkpoint")
    # Lightning computes the metrics that `self.log` was given when anyone first reads them.
    ends = "the hooks and metrics at the end of"
    yield Method(fit, "on_advance_end", "on_train_epoch_end", f"{ends} an epoch")
    for name in ("_store_dataloader_outputs", "on_run_end"):
        for loop in (fit.epoch_loop.val_loop, trainer.validate_loop):
            yield Method(loop, name, "on_validation_epoch_end", f"{ends} validation")
        yield Method(trainer.test_loop, name, "on_test_epoch_end", f"{ends} testing")


def update_method(trainer: Trainer) -> tuple[object, str]:
    """What takes ``(batch_idx, closure)`` and calls the ``optimizer_step`` hook."""
    return trainer.fit_loop.epoch_loop.automatic_optimization, "_optimizer_step"


def user_hooks(trainer: Trainer) -> Iterator[Method]:
    """The hooks that the module, the datamodule and the callbacks have code for."""
    callbacks = [
        callback
        for callback in vars(trainer)["callbacks"]
        if not _OTHER_CALLBACKS & {kind.__name__ for kind in type(callback).__mro__}
    ]
    for owner in (*_modules(trainer), *callbacks):
        hooks = {name for kind in _hook_classes(owner) for name in vars(kind) if name[:3] == "on_"}
        for name in sorted({*hooks, *_TRANSFER_HOOKS} - {*_OTHER_HOOKS}):
            if is_defined(owner, name):
                yield Method(owner, name, name, f"{type(owner).__name__}.{name}")


def has_transfer_hooks(trainer: Trainer) -> bool:
    """Whether a batch's transfer runs code of the user's."""
    return any(is_defined(owner, name) for owner in _modules(trainer) for name in _TRANSFER_HOOKS)


@contextmanager
def tolerating_other_modes(context: AbstractContextManager[T]) -> Iterator[T]:
    """Enter a context that may enter one mode, although the body need not nest its own in it.

    Callbacks enter a mode such as ``FlopCounterMode`` in one hook and leave it in another, and
    torch takes off whichever mode is on top.
    """
    depth = len(_stack())
    with ExitStack() as later, context as value:
        before = _stack()
        try:
            yield value
        finally:
            if len(before) > depth and (now := _stack()) != before:
                for mode in reversed(now):
                    if mode not in before:
                        _Mode.__exit__(mode, None, None, None)
                        later.callback(_Mode.__enter__, mode)
                if before[-1] not in now:  # It was taken off in place of the mode that ended.
                    _python_dispatch._pop_mode()
                    _Mode.__enter__(before[-1])


def _modules(trainer: Trainer) -> list[Any]:
    return [
        each
        for each in (trainer.lightning_module, vars(trainer).get("datamodule"))
        if each is not None
    ]


def _hook_classes(owner: object) -> list[type]:
    homes = ("core.hooks", "callbacks.callback")
    return [kind for kind in type(owner).__mro__ if kind.__module__.endswith(homes)]
