"""Chooses a mixed precision that is safe to switch on in mid-run, and applies it."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any, Literal

import torch
from lightning.pytorch import Trainer

from lightning_memguard._compat.namespaces import lightning_module

Amp = Literal["bf16", "fp16"]


class AmpUnavailableError(Exception):
    """Mixed precision cannot be switched on here. The message says why."""


def has_native_bf16(device: torch.device) -> bool:
    """Whether bf16 runs on the device without emulation."""
    return device.type != "cuda" or torch.cuda.is_bf16_supported(including_emulation=False)


def check_amp(trainer: Trainer, amp: Amp) -> None:
    """Require a run that ``amp`` can be used in.

    Raises:
        AmpUnavailableError: With the reason.
    """
    if (precision := str(trainer.precision)) != "32-true":
        raise AmpUnavailableError(f'the run already has precision="{precision}"')
    if not any(p.dtype == torch.float32 for p in trainer.lightning_module.parameters()):
        raise AmpUnavailableError("it acts on float32 parameters, and there are none")
    if amp == "fp16" and (trainer.world_size > 1 or not _takes_a_scaler(trainer)):
        raise AmpUnavailableError(_ADVISE_FP16)


def choose_amp(trainer: Trainer, *, starts_window: bool) -> Amp:
    """The precision to try on the current batch.

    Args:
        trainer: A Trainer in a training step.
        starts_window: Whether no unscaled gradient of an earlier batch is waiting.

    Raises:
        AmpUnavailableError: With the reason.
    """
    amp: Amp = "bf16" if has_native_bf16(trainer.strategy.root_device) else "fp16"
    check_amp(trainer, amp)
    if amp == "fp16" and not starts_window:
        raise AmpUnavailableError(_ADVISE_FP16)
    return amp


_ADVISE_FP16 = (
    'this GPU has no bf16, and loss scaling cannot safely start here; set precision="16-mixed"'
)


def _takes_a_scaler(trainer: Trainer) -> bool:
    """Lightning refuses a scaler for LBFGS, and for a fused optimizer with clipping."""
    return not any(
        isinstance(optimizer, torch.optim.LBFGS)
        or (optimizer.defaults.get("fused") and trainer.gradient_clip_val)
        for optimizer in trainer.optimizers
    )


def autocast(amp: Amp | None, device: torch.device) -> AbstractContextManager[Any]:
    """The context of a forward pass. fp16 needs none, since its plugin has one."""
    if amp != "bf16":
        return nullcontext()
    # The cache would keep a bf16 copy of every weight.
    return torch.autocast(device.type, torch.bfloat16, cache_enabled=False)


class Fp16:
    """Puts Lightning's own plugin for ``precision="16-mixed"`` in place. Use it between steps."""

    def __init__(self, trainer: Trainer, scaler_state: dict[str, Any]) -> None:
        self._trainer, self._replaced = trainer, trainer.strategy.precision_plugin
        device = trainer.strategy.root_device.type
        plugins = lightning_module(trainer, "plugins")
        self._plugin = plugins.MixedPrecision("16-mixed", device, torch.amp.GradScaler(device))
        if scaler_state:
            self._plugin.load_state_dict(scaler_state)
        trainer.strategy.precision_plugin = self._plugin

    def scaler_state(self) -> dict[str, Any]:
        """The loss scale and its counters."""
        return dict(self._plugin.state_dict())

    def remove(self) -> None:
        """Go back to full precision."""
        self._trainer.strategy.precision_plugin = self._replaced
