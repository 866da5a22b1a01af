"""Saves the random generators, and takes chance out of a probe."""

import random
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from typing_extensions import override

from lightning_memguard._compat.modes import (
    Operation,
    OperationFilter,
    is_random,
    named_arguments,
)


class TorchRandomState:
    """The state of torch's generators on the CPU and on one device. Cheap enough for each step."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._cpu = torch.get_rng_state()
        self._accelerator: Tensor | None = None
        if device.type != "cpu":
            self._accelerator = torch.get_device_module(device).get_rng_state(device)

    def restore(self) -> None:
        """Make the same draws again."""
        torch.set_rng_state(self._cpu)
        if self._accelerator is not None:
            torch.get_device_module(self._device).set_rng_state(self._accelerator, self._device)

    def has_moved(self) -> bool:
        """Whether anything was drawn since."""
        now = TorchRandomState(self._device)
        pairs = [(self._cpu, now._cpu), (self._accelerator, now._accelerator)]
        return any(a is not None and b is not None and not torch.equal(a, b) for a, b in pairs)


class RandomState(TorchRandomState):
    """The state of Python's and NumPy's generators as well."""

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self._python = random.getstate()
        self._numpy = np.random.get_state()

    @override
    def restore(self) -> None:
        super().restore()
        random.setstate(self._python)
        np.random.set_state(self._numpy)

    @override
    def has_moved(self) -> bool:
        now = np.random.get_state()
        same = all(np.array_equal(a, b) for a, b in zip(self._numpy, now, strict=True))
        return super().has_moved() or not same or random.getstate() != self._python


class SameDraws(OperationFilter):
    """Gives every row the same draw, so that rows can be compared together and apart."""

    @override
    def handle(
        self, name: str, operation: Operation, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> Any:
        if not is_random(operation):
            return operation(*args, **kwargs)
        name = name.removeprefix("aten::").rstrip("_")
        arguments = named_arguments(operation, args, kwargs)
        # Dropout, also inside attention and recurrent kernels.
        for rate in ("dropout_p", "dropout", *(["p"] if "dropout" in name else [])):
            if arguments.get(rate):
                position = list(arguments).index(rate)
                if position < len(args):
                    return operation(*args[:position], 0.0, *args[position + 1 :], **kwargs)
                return operation(*args, **{**kwargs, rate: 0.0})
        result = operation(*args, **kwargs)
        if name in ("randn", "randn_like", "normal") and not any(
            isinstance(arguments.get(key), Tensor) for key in ("mean", "std")
        ):
            result.fill_(arguments.get("mean", 0.0) + 0.3 * arguments.get("std", 1.0))
        elif name == "normal":
            result.copy_(torch.as_tensor(arguments["mean"]).expand_as(result))
        elif name in ("rand", "rand_like", "uniform"):
            # Low, so that a mask such as `rand < 0.15` selects something.
            result.fill_(0.9 * arguments.get("from", 0.0) + 0.1 * arguments.get("to", 1.0))
        elif name in ("randint", "randint_like", "random"):
            low, high = (arguments.get(a, arguments.get(b)) for a, b in _BOUNDS)
            result.fill_(((low or 0) + (high or 1)) // 2)
        elif name in ("bernoulli", "exponential", "poisson", "_standard_gamma"):
            result.fill_(1)
        elif name == "multinomial" and result.shape[-1] == 1:
            result.copy_(args[0].argmax(-1, keepdim=True))
        return result


_BOUNDS = (("low", "from"), ("high", "to"))
