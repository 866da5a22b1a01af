"""Puts back the switches that a step was interrupted in flipping."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn


class _Attributes:
    def __init__(self, module: nn.Module) -> None:
        self._module = module

    def __getitem__(self, name: str) -> Any:
        return getattr(self._module, name)


def _table_of(module: nn.Module) -> dict[str, Any] | _Attributes:
    """Scripted and compiled modules keep their mode elsewhere."""
    is_plain = "training" in vars(module) and not hasattr(type(module), "training")
    return vars(module) if is_plain else _Attributes(module)


class ModuleModes:
    """Each module's ``training`` and each parameter's ``requires_grad``, as they are now."""

    def __init__(self, modules: Sequence[nn.Module], parameters: Sequence[Tensor]) -> None:
        self._modules, self._parameters = modules, list(parameters)
        # A module's attributes are slow to read, and its table is not.
        self._tables = [_table_of(module) for module in modules]
        self.read()

    def read(self) -> None:
        """Take them as they are now."""
        # Copying touches all the objects in one tight loop, where their cache misses overlap.
        self._training = [table["training"] for table in self._tables.copy()]
        self._trainable = [parameter.requires_grad for parameter in self._parameters.copy()]

    @classmethod
    def of(cls, root: nn.Module) -> "ModuleModes":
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
