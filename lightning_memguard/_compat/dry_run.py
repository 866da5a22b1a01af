"""What a dry run needs from Lightning's and torch's insides, also to run on fake tensors."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from lightning.pytorch import LightningDataModule, LightningModule, Trainer
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.utils.data import DataLoader

from lightning_memguard._compat.dispatch import tensors_in
from lightning_memguard._compat.namespaces import lightning_module
from lightning_memguard._compat.tracking import operator_name, real_and_fake_operators

_FUSED_RNNS = ("mkldnn_rnn_layer", "_cudnn_rnn", "miopen_rnn", "_lstm_mps")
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


@contextmanager
def weights_without_elements(
    module: nn.Module, device: torch.device, dtype: torch.dtype | None
) -> Iterator[None]:
    """Swap a model's parameters for fake ones on a device. The caller puts the real ones back.

    Whatever is computed from a parameter is fake too. The batch and the buffers stay real, so masks
    and lengths can still be read. A fake number that is read into Python is 1.
    ``dtype`` is the type to which the precision plugin converts the parameters, if it does.
    """
    mode = FakeTensorMode(allow_non_fake_inputs=True)
    fakes: dict[int, Any] = {}
    for layer in module.modules():
        for name, real in list(layer._parameters.items()):
            if real is not None:
                if id(real) not in fakes:
                    wanted = dtype if dtype and real.is_floating_point() else real.dtype
                    with mode:
                        fake = torch.empty(real.shape, dtype=wanted, device=device)
                    fakes[id(real)] = nn.Parameter(fake, real.requires_grad)
                setattr(layer, name, fakes[id(real)])
        # `to` would try to swap the fakes, which are where they belong already.
        vars(layer)["_apply"] = _buffers_only(layer)
    with real_and_fake_operators(_run):
        yield


def _buffers_only(layer: nn.Module) -> Any:
    def apply(convert: Any, recurse: bool = True) -> nn.Module:
        for each in layer.modules():
            for name, buffer in list(each._buffers.items()):
                each._buffers[name] = None if buffer is None else convert(buffer)
        return layer

    return apply


def _run(operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if not any(isinstance(each, FakeTensor) for each in tensors_in((args, kwargs))):
        return operator(*args, **kwargs)
    name = operator_name(operator)
    if name in _FUSED_RNNS:
        raise NotImplementedError("a fused recurrent kernel keeps memory that shapes do not show")
    if name == "_local_scalar_dense":
        return torch.ones((), dtype=args[0].dtype).item()
    if name in ("index", "index_put", "index_put_"):
        # A real mask tells how many elements it selects, which a fake one could not.
        args = (args[0], [part for index in args[1] for part in _positions(index)], *args[2:])
    return operator(*args, **kwargs)


def _positions(index: Tensor | None) -> Sequence[Tensor | None]:
    if index is None or index.dtype != torch.bool or isinstance(index, FakeTensor):
        return [index]
    return index.nonzero(as_tuple=True)
