"""What a dry run needs from Lightning's and torch's insides, also to run on fake tensors."""

from collections.abc import Sequence
from functools import cache, partial
from typing import Any

import torch
from lightning.pytorch import LightningDataModule, LightningModule, Trainer
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode

from lightning_memguard._compat.dispatch import OperatorMode, tensors_in
from lightning_memguard._compat.modules import is_compiled
from lightning_memguard._compat.namespaces import lightning_module
from lightning_memguard._compat.tracking import operator_name, real_and_fake_operators

_FUSED_RNNS = ("mkldnn_rnn_layer", "_cudnn_rnn", "miopen_rnn", "_lstm_mps")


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
    """The module inside a result of ``torch.compile``, and whether any part of it is compiled."""
    inner = getattr(model, "_orig_mod", model)
    module = lightning_module(trainer, "utilities.compile")._maybe_unwrap_optimized(inner)
    return module, inner is not model or is_compiled(module)


def ddp_options(trainer: Trainer) -> dict[str, Any] | None:
    """The arguments of ``DistributedDataParallel``, or ``None`` under another strategy."""
    return getattr(trainer.strategy, "_ddp_kwargs", None)


def forks(trainer: Trainer) -> bool:
    """Whether the strategy starts its processes by forking this one."""
    return getattr(trainer.strategy, "_start_method", None) == "fork"


def hooks_of(tensor: Tensor) -> tuple[Any, Any]:
    """A tensor's tables of gradient hooks. Each is ``None`` until its first hook is registered."""
    return tensor._backward_hooks, tensor._post_accumulate_grad_hooks


def fake_weights(model: nn.Module, device: torch.device, dtype: torch.dtype | None) -> OperatorMode:
    """Swap the parameters for fake ones, and return the mode to run them in. Nothing swaps back.

    The batch and the buffers stay real, so masks and lengths can still be read. A fake number that
    is read into Python is 1. ``dtype`` is what the precision plugin converts to, if it does.
    """
    mode = FakeTensorMode(allow_non_fake_inputs=True)

    @cache  # Tied weights stay tied.
    def faked(real: Tensor) -> nn.Parameter:
        wanted = dtype if dtype and real.is_floating_point() else real.dtype
        with mode:
            fake = torch.empty(real.shape, dtype=wanted, device=device)
        return nn.Parameter(fake, real.requires_grad)

    for layer in model.modules():
        for name, real in list(layer.named_parameters(recurse=False, remove_duplicate=False)):
            setattr(layer, name, faked(real))
        # `to` would try to swap the fakes, which are where they belong already.
        vars(layer)["_apply"] = partial(_convert_buffers, layer)
    return real_and_fake_operators(_run)


def _convert_buffers(root: nn.Module, convert: Any, recurse: bool = True) -> nn.Module:
    for layer in root.modules():
        for name, buffer in list(layer._buffers.items()):
            layer._buffers[name] = None if buffer is None else convert(buffer)
    return root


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
