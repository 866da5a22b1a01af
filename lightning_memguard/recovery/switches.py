"""Puts back the switches that a step was interrupted in flipping."""

from collections.abc import Sequence

from torch import Tensor, nn

from lightning_memguard._compat.modules import is_bare_layer

_SAME_IN_BOTH_MODES = frozenset(
    {nn.Linear, nn.Embedding, nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose2d}
    | {nn.LayerNorm, nn.GroupNorm, nn.RMSNorm, nn.Identity, nn.Flatten}
    | {nn.MaxPool2d, nn.AvgPool2d, nn.AdaptiveAvgPool2d}
    | {nn.ReLU, nn.LeakyReLU, nn.GELU, nn.SiLU, nn.Tanh, nn.Sigmoid, nn.Softmax}
)


def reads_mode(module: nn.Module) -> bool:
    """Whether ``train()`` and ``eval()`` can change what a module does."""
    return type(module) not in _SAME_IN_BOTH_MODES or not is_bare_layer(module)


class Switches:
    """Each module's ``training`` and each parameter's ``requires_grad``, as they are now."""

    def __init__(self, modules: Sequence[nn.Module], parameters: Sequence[Tensor]) -> None:
        self._modules, self._parameters = modules, parameters
        self.read()

    def read(self) -> None:
        """Take them as they are now."""
        self._training = [module.training for module in self._modules]
        self._trainable = [parameter.requires_grad for parameter in self._parameters]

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
