"""Where modules keep their parameters, buffers and metric states."""

from typing import Any

import lightning.pytorch as pl
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

# What Lightning, torch and torchmetrics keep on a module for themselves.
BUILT_IN_ATTRIBUTES = frozenset(
    {*vars(pl.LightningModule()), "forward", "_hparams", "_hparams_initial"}
    | {"_defaults", "_persistent", "_reductions"}
)
# Where `buffers_of` looks. Some TorchScript modules have it outside their `__dict__`.
BUFFERS = "_buffers"


def buffers_of(module: nn.Module) -> dict[str, Any]:
    """The live table of a module's own buffers. TorchScript has none, and gives a copy."""
    buffers = module._buffers
    return buffers if isinstance(buffers, dict) else dict(buffers.items())


def parameters_of(module: nn.Module) -> dict[str, Any]:
    """The live table of a module's own parameters."""
    return module._parameters


def keeps_statistics(module: nn.Module) -> bool:
    """Whether a layer has running statistics, which change without a version count."""
    return buffers_of(module).get("running_mean") is not None


def uses_batch_statistics(module: nn.Module) -> bool:
    """Whether a layer normalises each row by the others, as it stands now."""
    return isinstance(module, _BatchNorm) and (module.training or module.running_mean is None)


def is_metric(module: nn.Module) -> bool:
    """Whether a module is a torchmetrics metric, or a collection of them."""
    return any(
        cls.__name__ in ("Metric", "MetricCollection") and cls.__module__.startswith("torchmetrics")
        for cls in type(module).__mro__
    )


def has_input_hook(model: Any) -> bool:
    """Whether a Hugging Face model makes its embeddings' output require a gradient."""
    return bool(
        getattr(model, "_require_grads_hooks", None) or vars(model).get("_require_grads_hook")
    )
