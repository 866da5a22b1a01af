"""Puts back the switches that a step was interrupted in flipping."""

from collections.abc import Sequence
from operator import attrgetter

from torch import Tensor, nn

_TRAINING, _TRAINABLE = attrgetter("training"), attrgetter("requires_grad")


class Switches:
    """Each module's ``training`` and each parameter's ``requires_grad``, as they are now."""

    def __init__(self, modules: Sequence[nn.Module], parameters: Sequence[Tensor]) -> None:
        self._modules, self._parameters = modules, parameters
        self._training = tuple(map(_TRAINING, modules))
        self._trainable = tuple(map(_TRAINABLE, parameters))

    @classmethod
    def of(cls, root: nn.Module) -> "Switches":
        """Those of everything under ``root``."""
        return cls(list(root.modules()), list(root.parameters()))

    def restore(self) -> None:
        """Flip them back."""
        for module, training in zip(self._modules, self._training, strict=True):
            if module.training != training:
                module.training = training
        for parameter, trainable in zip(self._parameters, self._trainable, strict=True):
            if parameter.requires_grad != trainable:
                parameter.requires_grad = trainable
