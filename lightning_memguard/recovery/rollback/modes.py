"""Puts back the modes that a step was interrupted in changing, as with ``eval()`` and back."""

from collections.abc import Sequence

from torch import Tensor, nn


class ModuleModes:
    """Each module's ``training`` and each parameter's ``requires_grad``, as they are now."""

    def __init__(self, modules: Sequence[nn.Module], parameters: Sequence[Tensor]) -> None:
        self._modules, self._parameters = modules, parameters
        self._training = [module.training for module in modules]
        self._trainable = [parameter.requires_grad for parameter in parameters]

    def restore(self) -> None:
        """Set them back."""
        for module, training in zip(self._modules, self._training, strict=True):
            if module.training != training:
                module.training = training
        for parameter, trainable in zip(self._parameters, self._trainable, strict=True):
            if parameter.requires_grad != trainable:
                parameter.requires_grad = trainable
