"""What recovery can do under each of Lightning's strategies."""

from lightning.pytorch import LightningModule, Trainer
from torch.nn.parallel import DistributedDataParallel

from lightning_memguard._compat import ddp

_SHARDED = {"FSDPStrategy", "ModelParallelStrategy", "DeepSpeedStrategy", "XLAFSDPStrategy"}


def _kinds(trainer: Trainer) -> set[str]:
    return {kind.__name__ for kind in type(trainer.strategy).__mro__}


def is_sharded(trainer: Trainer, model: LightningModule | None = None) -> bool:
    """Whether each rank holds only a part of the model, which is by default the Trainer's."""
    parameters = (trainer.lightning_module if model is None else model).parameters()
    return bool(_kinds(trainer) & _SHARDED) or any(
        type(parameter).__name__ == "DTensor" for parameter in parameters
    )


def why_not_repeated(trainer: Trainer) -> str | None:
    """Why one rank cannot run a step twice under this strategy."""
    strategy = trainer.strategy
    if is_sharded(trainer):
        return "a sharded model runs collectives in every layer"
    is_known = _kinds(trainer) & {"SingleDeviceStrategy", "DDPStrategy"}
    has_own_backward = getattr(strategy.backward, "__qualname__", "") != "Strategy.backward"
    if strategy.root_device.type == "xla" or not is_known or has_own_backward:
        return f"recovery does not know how {type(strategy).__name__} runs a step"
    if isinstance(strategy.model, DistributedDataParallel):
        feature = ddp.unsupported_feature(strategy.model)
        return feature and f"recovery does not support {feature}"
    return None


def can_be_watched(trainer: Trainer) -> bool:
    """Whether offloading has been run under this strategy. ``offload="always"`` does not ask."""
    untested = {"FSDPStrategy", "DeepSpeedStrategy"}
    known = {"SingleDeviceStrategy", "DDPStrategy", "ModelParallelStrategy"}
    kinds = _kinds(trainer)
    return (
        bool(kinds & known) and not kinds & untested and trainer.strategy.root_device.type != "xla"
    )
