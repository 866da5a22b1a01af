"""Where Lightning runs tensor code outside a step, and how to watch code that is not nested."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any, TypeVar

from lightning.pytorch import Trainer
from torch.utils import _python_dispatch

from lightning_memguard._compat.loops import is_defined

T = TypeVar("T")
_TRANSFER = {"on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer"}
_HOOK_MODULES = ("core.hooks", "callbacks.callback")
# The first two run within a step, and the last one when it is too late.
_OTHER_HOOKS = {"on_before_zero_grad", "on_before_backward", "on_exception"}
# These allocate next to nothing, or provoke errors on purpose.
_OTHER_CALLBACKS = {"ProgressBar", "Checkpoint", "EarlyStopping", "Timer", "ModelSummary"}
_OTHER_CALLBACKS |= {"GuardCallback", "BatchSizeFinder", "LearningRateFinder"}


def run_method(trainer: Trainer) -> tuple[object, str]:
    """What runs all loops of a call, after the callbacks' ``setup``."""
    return trainer, "_run_stage"


def update_method(trainer: Trainer) -> tuple[object, str]:
    """What takes ``(batch_idx, closure)`` and calls the ``optimizer_step`` hook."""
    return trainer.fit_loop.epoch_loop.automatic_optimization, "_optimizer_step"


def watched_methods(trainer: Trainer) -> Iterator[tuple[object, str, str, str]]:
    """Each one's owner and name, its key in the summary, and its description in an event."""
    connector, fit = trainer._checkpoint_connector, trainer.fit_loop
    yield trainer.strategy, "setup", "model", "moving the model to its device"
    yield connector, "restore_model", "checkpoint", "restoring the checkpoint"
    yield connector, "restore_training_state", "checkpoint", "restoring the checkpoint"
    yield connector, "dump_checkpoint", "checkpoint", "building a checkpoint"
    # Lightning computes the metrics that `self.log` was given when anyone first reads them.
    ends = "the hooks and metrics at the end of"
    yield fit, "on_advance_end", "on_train_epoch_end", f"{ends} an epoch"
    for name in ("_store_dataloader_outputs", "on_run_end"):
        for loop in (fit.epoch_loop.val_loop, trainer.validate_loop):
            yield loop, name, "on_validation_epoch_end", f"{ends} validation"
        yield trainer.test_loop, name, "on_test_epoch_end", f"{ends} testing"

    for owner in (*_modules(trainer), *vars(trainer)["callbacks"]):
        kinds = type(owner).__mro__
        if not _OTHER_CALLBACKS & {kind.__name__ for kind in kinds}:
            bases = [kind for kind in kinds if kind.__module__.endswith(_HOOK_MODULES)]
            hooks = {name for base in bases for name in vars(base) if name.startswith("on_")}
            for name in sorted((hooks | _TRANSFER) - _OTHER_HOOKS):
                if is_defined(owner, name):
                    yield owner, name, name, f"{type(owner).__name__}.{name}"


def has_transfer_hooks(trainer: Trainer) -> bool:
    """Whether a batch's transfer runs code of the user's."""
    return any(is_defined(owner, name) for owner in _modules(trainer) for name in _TRANSFER)


def _modules(trainer: Trainer) -> list[Any]:
    return [trainer.lightning_module, vars(trainer).get("datamodule")]


@contextmanager
def tolerating_other_modes(context: AbstractContextManager[T]) -> Iterator[T]:
    """Enter a context that may enter one dispatch mode, although the body need not nest its own.

    Callbacks enter a mode such as ``FlopCounterMode`` in one hook and leave it in another, and
    torch takes off whichever mode is on top.
    """
    dispatch: Any = _python_dispatch
    # The base class's own methods move a mode and torch's flags, and leave its records alone.
    base, stack = dispatch.TorchDispatchMode, dispatch._get_current_dispatch_mode_stack
    depth = len(stack())
    with ExitStack() as later, context as value:
        before = stack()
        try:
            yield value
        finally:
            if len(before) > depth and (now := stack()) != before:
                for mode in (mode for mode in reversed(now) if mode not in before):
                    base.__exit__(mode, None, None, None)
                    later.callback(base.__enter__, mode)
                if before[-1] not in now:  # It was taken off in place of the mode that ended.
                    dispatch._pop_mode()
                    base.__enter__(before[-1])
