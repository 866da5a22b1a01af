"""Notices a step that changes parameters, as an EMA teacher's update does."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from lightning_memguard.recovery.errors import can_retry

_SAMPLED_ELEMENTS = 32


class ParameterSamples:
    """A few values of each parameter. Version counters would miss an update through ``.data``."""

    def __init__(self, parameters: Mapping[str, nn.Parameter]) -> None:
        self._parameters = {
            name: parameter
            for name, parameter in parameters.items()
            if type(parameter) is nn.Parameter and parameter.layout == torch.strided
        }
        self._samples = self._take()
        self._lazy = [parameter for parameter in parameters.values() if is_lazy(parameter)]

    def has_initialised(self) -> bool:
        """Whether a lazy layer has drawn its weights since."""
        return not all(map(is_lazy, self._lazy))

    def changed(self) -> dict[str, nn.Parameter]:
        """The parameters whose values have changed since."""
        try:
            now = self._take()
        except RuntimeError as error:
            if not can_retry(error):
                raise
            return {}  # A rollback must not fail. The next look will show the change.
        return {name: p for name, p in self._parameters.items() if now[name] != self._samples[name]}

    def _take(self) -> dict[str, bytes]:
        groups: dict[object, dict[str, Tensor]] = {}
        for name, parameter in self._parameters.items():
            groups.setdefault((parameter.device, parameter.dtype), {})[name] = _sample(parameter)
        samples = {}
        for group in groups.values():
            # One transfer for all, and as bytes, so that NaN equals NaN.
            joined = torch.cat(list(group.values())).cpu().view(torch.uint8).numpy().tobytes()
            start = 0
            for name, sample in group.items():
                samples[name] = joined[start : (start := start + sample.nbytes)]
        return samples


def _sample(parameter: Tensor) -> Tensor:
    count = min(parameter.numel(), _SAMPLED_ELEMENTS)
    # Odd, so that it does not hit the same column of every row.
    stride = max(1, (parameter.numel() // max(count, 1) - 1) | 1)
    return parameter.detach().as_strided((count,), (stride if all(parameter.stride()) else 0,))
