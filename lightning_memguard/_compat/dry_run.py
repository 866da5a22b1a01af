"""What a dry run on a second Trainer needs from Lightning's and torch's insides."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from lightning.pytorch import LightningDataModule, LightningModule, Trainer
from torch import Tensor
from torch.utils.data import DataLoader

from lightning_memguard._compat.namespaces import lightning_module

GradientHooks = tuple[Any, Any]


def set_up(
    trainer: Trainer, model: LightningModule, datamodule: LightningDataModule | None
) -> None:
    """Run the hooks with which ``fit`` begins: ``prepare_data``, ``setup``, ``configure_model``."""
    call = lightning_module(trainer, "trainer.call")
    trainer.state.fn = lightning_module(trainer, "trainer.states").TrainerFn.FITTING
    trainer.strategy.connect(model)
    trainer._data_connector.attach_data(model, datamodule=datamodule)
    trainer._data_connector.prepare_data()
    call._call_setup_hook(trainer)
    call._call_configure_model(trainer)


def unwrap_compiled(trainer: Trainer, model: object) -> tuple[LightningModule, bool]:
    """The module inside a result of ``torch.compile``, and whether any part of it is compiled.

    Raises:
        TypeError: If it is no ``LightningModule``.
    """
    inner = getattr(model, "_orig_mod", model)
    unwrapped: LightningModule = lightning_module(
        trainer, "utilities.compile"
    )._maybe_unwrap_optimized(inner)
    return unwrapped, inner is not model or any(
        layer._compiled_call_impl is not None or "_orig_mod" in layer._modules
        for layer in unwrapped.modules()
    )


def combination_mode(combined: Any) -> str:
    """How a ``CombinedLoader`` goes through its loaders."""
    return str(combined._mode)


def ddp_options(trainer: Trainer) -> dict[str, Any] | None:
    """The arguments of ``DistributedDataParallel``, or ``None`` under another strategy."""
    return getattr(trainer.strategy, "_ddp_kwargs", None)


def forks(trainer: Trainer) -> bool:
    """Whether the strategy starts its processes by forking this one."""
    return getattr(trainer.strategy, "_start_method", None) == "fork"


def forget_workers(loader: DataLoader[Any]) -> None:
    """Part a shallow copy of a loader from the original's persistent workers."""
    vars(loader).update(_iterator=None, persistent_workers=False)


@contextmanager
def rank_restored(trainer: Trainer) -> Iterator[None]:
    """A Trainer for one device tells ``rank_zero_only`` that this process is rank 0."""
    decorator = lightning_module(trainer, "utilities.rank_zero").rank_zero_only
    rank = decorator.rank
    try:
        yield
    finally:
        decorator.rank = rank


def hooks_of(tensor: Tensor) -> GradientHooks:
    """A tensor's tables of gradient hooks. Each is ``None`` until its first hook is registered."""
    return tensor._backward_hooks, tensor._post_accumulate_grad_hooks


def drop_new_hooks(tensor: Tensor, before: GradientHooks) -> None:
    """Empty the tables of hooks that a tensor did not have before."""
    for old, new in zip(before, hooks_of(tensor), strict=True):
        if old is None and new is not None:
            new.clear()
