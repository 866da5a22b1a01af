"""Runs a model whose weights have shapes and no elements, so that it needs no memory."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode

from lightning_memguard._compat.dispatch import tensors_in
from lightning_memguard._compat.tracking import operator_name, real_and_fake_operators

_FUSED_RNNS = ("mkldnn_rnn_layer", "_cudnn_rnn", "miopen_rnn", "_lstm_mps")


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
