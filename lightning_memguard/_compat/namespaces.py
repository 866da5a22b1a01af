"""Lightning ships as ``lightning.pytorch`` and as ``pytorch_lightning``, with separate classes."""

from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING

import lightning.pytorch as pl

if TYPE_CHECKING:
    Callback = pl.Callback
else:
    import pytorch_lightning

    class Callback(pl.Callback, pytorch_lightning.Callback):
        """A callback that the Trainers of both namespaces accept."""


def lightning_module(trainer: pl.Trainer, name: str) -> ModuleType:
    """Import a module, such as ``trainer.call``, from the namespace that the Trainer is from."""
    root = "lightning.pytorch" if isinstance(trainer, pl.Trainer) else "pytorch_lightning"
    return import_module(f"{root}.{name}")
