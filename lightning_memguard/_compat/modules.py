"""Where modules keep their parameters, buffers and metric states."""

from typing import Any

from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.lazy import LazyModuleMixin

# What Lightning, torch and torchmetrics keep on a module for themselves.
BUILT_IN_ATTRIBUTES = frozenset(
    {*vars(nn.Module()), "forward", "_hparams", "_hparams_initial", "_log_hyperparams"}
    | {"_trainer", "_fabric", "_fabric_optimizers", "_current_fx_name", "_compiler_ctx"}
    | {"_dtype", "_device", "_device_mesh", "_automatic_optimization", "_strict_loading"}
    | {"_param_requires_grad_state", "_metric_attributes", "_example_input_array"}
    | {"prepare_data_per_node", "allow_zero_length_dataloader_with_multiple_devices"}
    | {"_defaults", "_persistent", "_reductions"}
)
GLOBAL_HOOKS = tuple(
    getattr(nn.modules.module, f"_global_{kind}_hooks")
    for kind in ("forward", "forward_pre", "backward", "backward_pre")
)
# What Lightning and its DDP strategy assign on a LightningModule around each step.
SET_BY_LIGHTNING = frozenset(
    {"forward", "training_step", "validation_step", "test_step", "predict_step"}
    | {"_current_fx_name", "_metric_attributes", "_param_requires_grad_state"}
)


def buffers_of(module: nn.Module) -> dict[str, Any]:
    """The live table of a module's own buffers. TorchScript has none, and gives a copy."""
    buffers = module._buffers
    return buffers if isinstance(buffers, dict) else dict(buffers.items())


def parameters_of(module: nn.Module) -> dict[str, Any]:
    """The live table of a module's own parameters."""
    return module._parameters


def uses_batch_statistics(module: nn.Module) -> bool:
    """Whether a layer normalises each row by the others, as it stands now."""
    return isinstance(module, _BatchNorm) and (module.training or module.running_mean is None)


def is_uninitialised(module: object) -> bool:
    """Whether it is a lazy layer that has yet to draw its weights."""
    return isinstance(module, LazyModuleMixin) and module.has_uninitialized_params()  # type: ignore[misc]


def is_compiled(root: nn.Module) -> bool:
    """Whether ``torch.compile`` has been applied to a module or to one inside it."""
    return getattr(root, "_compiler_ctx", None) is not None or any(
        type(module).__name__ == "OptimizedModule" or getattr(module, "_compiled_call_impl", None)
        for module in root.modules()
    )


def is_metric(module: nn.Module) -> bool:
    """Whether a module is a torchmetrics metric, or a collection of them."""
    return any(
        cls.__name__ in ("Metric", "MetricCollection") and cls.__module__.startswith("torchmetrics")
        for cls in type(module).__mro__
    )


def wiring_of(root: nn.Module) -> list[object]:
    """Differs if a layer has got another mode, other parameters or other forward hooks."""
    return [
        (layer.training, *map(id, layer._parameters.values()), *hooks)
        for layer in root.modules()
        for hooks in (layer._forward_hooks, layer._forward_pre_hooks)
    ]
