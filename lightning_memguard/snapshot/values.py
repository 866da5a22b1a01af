"""Saves and restores what one object holds, without looking inside its children."""

import random
from collections import OrderedDict, deque
from collections.abc import Callable
from functools import partial
from operator import eq, is_
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_memguard._compat.dispatch import unobserved
from lightning_memguard._compat.tensors import is_alias
from lightning_memguard.snapshot.generators import as_generator

ABSENT: Any = object()
# Stands for `vars(obj)` among a location's keys.
VARS: Any = object()

CONTAINERS = (dict, list, set, deque)
GENERATORS = (torch.Generator, random.Random, np.random.Generator, np.random.RandomState)
PLAIN = frozenset({bool, int, float, complex, str, bytes, type(None)})
_COMPARED = PLAIN | {torch.device, torch.Size}


class Location(NamedTuple):
    """How to find a value again, also after the objects on the way to it have been replaced."""

    anchor: Any
    keys: tuple[Any, ...]

    @property
    def identity(self) -> tuple[int, tuple[Any, ...]]:
        """Can be hashed and compared, whatever the anchor is."""
        return id(self.anchor), self.keys

    def resolve(self) -> Any:
        """The value that is there now, or ``ABSENT``."""
        value = self.anchor
        try:
            for key in self.keys:
                if key is VARS:
                    value = vars(value)
                elif isinstance(value, type):  # `getattr` would unwrap a static method.
                    value = vars(value)[key]
                elif isinstance(value, dict) and key not in value:  # A defaultdict would add it.
                    return ABSENT
                elif isinstance(value, (dict, list, tuple, deque)):
                    value = value[key]
                else:
                    value = getattr(value, key)
        except (LookupError, AttributeError, TypeError, ValueError):
            return ABSENT
        return value


class Saved(NamedTuple):
    """One object's contents at some moment."""

    has_changed: Callable[[], bool]
    restore: Callable[[], Any]
    has_only_grown: Callable[[], bool] = lambda: False


def is_same(a: Any, b: Any) -> bool:
    """Whether binding a name to ``b`` in place of ``a`` changes nothing."""
    return a is b or (type(a) is type(b) and type(a) in _COMPARED and a == b) or is_alias(b, a)


def bind(holder: Any, key: Any, value: Any) -> None:
    """Set or delete an attribute, given its object or that object's ``__dict__``."""
    if not isinstance(holder, dict):
        delattr(holder, key) if value is ABSENT else setattr(holder, key, value)
    elif value is ABSENT:
        holder.pop(key, None)
    else:
        holder[key] = value


def overwrite(tensor: Tensor, values: Tensor) -> None:
    """Give a tensor other values, unseen by autograd and by dispatch modes."""
    with unobserved(), torch.inference_mode(tensor.is_inference()):
        if tensor.shape == values.shape:
            tensor.data.copy_(values)
        else:
            tensor.data = values.to(tensor.device, copy=True)


def save(value: Any) -> Saved:
    """Copy the contents of a container, a random generator or a NumPy array."""
    if isinstance(value, np.ndarray):
        copy = value.copy()
        return Saved(lambda: value.tobytes() != copy.tobytes(), partial(np.copyto, value, copy))
    if generator := as_generator(value):
        state = generator.get()
        are_equal = torch.equal if isinstance(state, Tensor) else eq
        return Saved(lambda: not are_equal(generator.get(), state), partial(generator.set, state))
    before = _items(value)
    return Saved(
        partial(_differs, value, before),
        partial(_refill, value, before),
        lambda: isinstance(value, list) and not _differs(value[: len(before)], before),
    )


def _items(container: Any) -> list[Any]:
    return [*container, *container.values()] if isinstance(container, dict) else list(container)


def _differs(container: Any, before: list[Any]) -> bool:
    now = _items(container)
    if len(now) != len(before):
        return True
    return not (all(map(is_, now, before)) or all(map(is_same, now, before)))


def _refill(container: Any, items: list[Any]) -> None:
    """With the built-in methods, since a subclass's may do more than store."""
    base: Any = next(kind for kind in (OrderedDict, *CONTAINERS) if isinstance(container, kind))
    base.clear(container)
    if isinstance(container, dict):
        for key, value in zip(items, items[len(items) // 2 :], strict=False):
            base.__setitem__(container, key, value)
    else:
        (base.update if base is set else base.extend)(container, items)
