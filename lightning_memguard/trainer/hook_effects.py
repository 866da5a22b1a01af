"""What hooks have done that a checkpoint would get wrong, and what a failed one has left undone."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Trainer
from torch import Tensor

from lightning_memguard._compat.dispatch import unobserved
from lightning_memguard._compat.loops import is_defined

# By the owner's path, a colon and the name.
Settings = dict[str, bool | int | float | str | Tensor]

# In one of these a model may borrow other weights, such as an average, and then give them back.
_OPENING_HOOKS = ("on_validation_start", "on_validation_epoch_start")
_CLOSING_HOOKS = ("on_validation_epoch_end", "on_validation_end")
_PLAIN = (bool, int, float, str)


def read_settings(trainer: Trainer) -> Settings:
    """The accumulation, each ``requires_grad``, and the modules' and ``hparams``' scalars."""
    root = trainer.lightning_module
    found: Settings = {"trainer:accumulate_grad_batches": trainer.accumulate_grad_batches}
    tables = [(path, vars(module)) for path, module in root.named_modules(prefix="self")]
    for path, table in (*tables, ("hparams", _hyperparameters(trainer))):
        for name, value in table.items():
            value = value.item() if isinstance(value, np.generic) else value
            is_scalar = type(value) in _PLAIN or (type(value) is Tensor and not value.ndim)
            if is_scalar and not str(name).startswith("_"):
                found[f"{path}:{name}"] = value.detach() if type(value) is Tensor else value
    for path, parameter in root.named_parameters(prefix="self"):
        found[f"{path}:requires_grad"] = parameter.requires_grad
    return found


def changed_settings(before: Settings, after: Settings) -> Settings:
    """Those that are new or differ. Tensors are not compared, which would wait for the device."""
    return {
        key: value
        for key, value in after.items()
        if not isinstance(value, Tensor)
        if isinstance(old := before.get(key), Tensor) or (old != value and value == value)
    }


def apply_settings(trainer: Trainer, settings: Settings) -> None:
    """Set some of those again. One whose owner is gone is left out."""
    module = trainer.lightning_module
    owners: dict[str, Any] = {"trainer": trainer, **dict(module.named_modules(prefix="self"))}
    owners.update(module.named_parameters(prefix="self"))
    for key, value in settings.items():
        path, _, name = key.rpartition(":")
        value = value.to(module.device) if isinstance(value, Tensor) else value
        if path == "hparams":
            _hyperparameters(trainer)[name] = value
        elif path in owners:
            setattr(owners[path], name, value)


def _hyperparameters(trainer: Trainer) -> dict[str, Any]:
    found = vars(trainer.lightning_module).get("_hparams")
    return found if isinstance(found, dict) else {}


class EpochEnd:
    """Make it before an epoch's last hooks. Lightning steps plateau schedulers only after them."""

    def __init__(self, trainer: Trainer) -> None:
        self._due = {
            index: (config.scheduler, getattr(config.scheduler, "last_epoch", None))
            for index, config in enumerate(trainer.lr_scheduler_configs)
            if config.reduce_on_plateau and config.interval == "epoch"
            if (trainer.current_epoch + 1) % config.frequency == 0
            if trainer.lightning_module.automatic_optimization
        }

    def unstepped(self) -> list[int]:
        """The positions of those that are still due."""
        due = self._due.items()
        return [index for index, (each, last) in due if getattr(each, "last_epoch", None) == last]


def finish_epoch(trainer: Trainer, unstepped: list[int], values: dict[str, Tensor]) -> list[str]:
    """Step those schedulers at a resume. Returns what the epoch's end still lacks."""
    missed = ["early stopping"] if trainer.early_stopping_callbacks else []
    for index, config in enumerate(trainer.lr_scheduler_configs):
        if index in unstepped and config.monitor in values:
            trainer.lightning_module.lr_scheduler_step(config.scheduler, values[config.monitor])
        elif index in unstepped:
            missed.append("a plateau scheduler")
    return [f"{each} may have missed the end of the last epoch" for each in missed]


class WeightsBeforeValidation:
    """Tells whether a validation's hooks have changed the weights since, as an EMA's do."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._norms = self._read_norms() if any(self._closing_hooks()) else []

    def have_changed(self) -> bool:
        if not self._norms:
            return False
        now = self._read_norms()
        return [str(each.item()) for each in now] != [str(each.item()) for each in self._norms]

    def restore(self) -> None:
        """For a run that has failed: call the hooks that it owes, until the weights are back."""
        module = self._trainer.lightning_module
        for owner, hook in self._closing_hooks():
            if self.have_changed():
                with suppress(Exception):  # It may also want the validation's results.
                    getattr(owner, hook)(*(() if owner is module else (self._trainer, module)))

    def _closing_hooks(self) -> Iterator[tuple[object, str]]:
        trainer = self._trainer
        owners = [*vars(trainer)["callbacks"], trainer.lightning_module]
        for closing in _CLOSING_HOOKS:
            for owner in owners:
                is_ours = type(owner).__module__.startswith("lightning_memguard.")
                is_ours |= owner is trainer.progress_bar_callback
                opens = any(is_defined(owner, hook) for hook in _OPENING_HOOKS)
                if not is_ours and opens and is_defined(owner, closing):
                    yield owner, closing

    def _read_norms(self) -> list[Tensor]:
        weights = self._trainer.lightning_module.parameters()
        with suppress(RuntimeError, ValueError), unobserved(), torch.no_grad():
            # A subclass, such as a sharded weight, may communicate.
            plain = (each for each in weights if type(each) is torch.nn.Parameter)
            return [each.norm() for each in plain if each.is_floating_point()]
        return []
