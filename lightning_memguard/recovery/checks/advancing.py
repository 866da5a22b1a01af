"""Finds what a step advances on its module beyond a rollback's reach, even if no loss shows it."""

from collections.abc import Iterator
from contextlib import contextmanager
from types import FunctionType, NoneType
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_memguard._compat.modules import BUILT_IN_ATTRIBUTES

# An object with any other attribute, such as a lock or a file, is taken for a logger or a client.
_DATA = (int, float, str, NoneType, tuple, list, dict, Tensor, np.ndarray, np.generic)
_DATA_OR_MODEL = (*_DATA, FunctionType, nn.Module, Optimizer)


def _attributes(root: nn.Module) -> Iterator[tuple[str, dict[str, Any], str]]:
    """The full name of each of the user's attributes, the table that holds it, and its key."""
    for prefix, module in root.named_modules():
        for key in sorted(vars(module).keys() - BUILT_IN_ATTRIBUTES):
            yield f"{prefix}.{key}".lstrip("."), vars(module), key


def iterator_names(root: nn.Module) -> list[str]:
    """The attributes that are iterators."""
    return [name for name, table, key in _attributes(root) if isinstance(table[key], Iterator)]


def numbers_in_objects(root: nn.Module) -> dict[str, str]:
    """The numbers in plain objects, such as a hand-written schedule. As text, NaN equals NaN."""
    numbers = {}
    for name, table, key in _attributes(root):
        fields = {} if isinstance(table[key], _DATA) else getattr(table[key], "__dict__", {})
        if all(isinstance(value, _DATA_OR_MODEL) for value in fields.values()):
            for field, value in fields.items():
                if isinstance(value, int | float | np.number):
                    numbers[f"{name}.{field}"] = repr(value)
    return numbers


class _NotingIterator:
    def __init__(self, iterator: Iterator[Any], name: str, used: set[str]) -> None:
        self._iterator, self._name, self._used = iterator, name, used

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        self._used.add(self._name)
        return next(self._iterator)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._iterator, name)  # An open file is an iterator too.


@contextmanager
def noting_iterators(root: nn.Module) -> Iterator[set[str]]:
    """Collect the names of the iterators that are advanced meanwhile."""
    used: set[str] = set()
    replaced = []
    for name, table, key in _attributes(root):
        if isinstance(iterator := table[key], Iterator):
            replaced.append((table, key, iterator))
            table[key] = _NotingIterator(iterator, name, used)
    try:
        yield used
    finally:
        for table, key, iterator in replaced:
            table[key] = iterator
