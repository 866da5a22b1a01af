"""Saves the random generators."""

import random

import numpy as np
import torch
from torch import Tensor, nn


class RandomState:
    """The state of Python's, NumPy's and torch's generators, on the CPU and on one device.

    Args:
        device: The device.
        only_torch: Leave out the first two, which take most of the time, until ``complete``.
        generator: One of torch's to save as well.
    """

    def __init__(
        self,
        device: torch.device,
        *,
        only_torch: bool = False,
        generator: torch.Generator | None = None,
    ) -> None:
        self._extra = None if generator is None else (generator, generator.get_state())
        self._device, self.is_complete = device, False
        if not only_torch:
            self.complete()
        self._torch: list[Tensor] = [torch.get_rng_state()]
        if device.type != "cpu":
            self._torch.append(torch.get_device_module(device).get_rng_state(device))

    def complete(self) -> None:
        """Take Python's and NumPy's state as it is now, if that was left out."""
        if not self.is_complete:
            self._python, self._numpy = random.getstate(), np.random.get_state(legacy=False)
            self.is_complete = True

    def restore(self) -> None:
        """Make the same draws again."""
        if self.is_complete:
            random.setstate(self._python)
            np.random.set_state(self._numpy)
        if self._extra is not None:
            self._extra[0].set_state(self._extra[1])
        now = RandomState(self._device, only_torch=True)._torch
        torch.set_rng_state(self._torch[0])
        # Setting a CUDA generator, even to its own state, reseeds cuDNN's dropout.
        if len(now) > 1 and not torch.equal(now[1], self._torch[1]):
            torch.get_device_module(self._device).set_rng_state(self._torch[1], self._device)

    def has_moved(self) -> bool:
        """Whether anything was drawn from torch's generators since."""
        now = RandomState(self._device, only_torch=True)
        pairs = zip(self._torch, now._torch, strict=True)
        return any(a.numpy().tobytes() != b.numpy().tobytes() for a, b in pairs)


def has_cudnn_dropout(module: nn.Module, *, in_any_mode: bool = False) -> bool:
    """Whether a recurrent layer draws its masks from cuDNN's state, which cannot be rolled back."""
    return torch.backends.cudnn.enabled and any(
        isinstance(layer, nn.RNNBase)
        and (layer.training or in_any_mode)
        and layer.dropout > 0
        and layer.num_layers > 1
        and next(layer.parameters()).is_cuda
        for layer in module.modules()
    )
