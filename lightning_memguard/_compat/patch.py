"""Replaces a method on one object, and puts it back."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any


class Patch(partial[Any]):
    """Stands in for a method of one object. ``function`` gets the original, then the arguments."""

    _owner: Any
    _name: str
    _shadowed: Any
    __wrapped__: Any

    def __new__(cls, owner: Any, name: str, function: Callable[..., Any]) -> "Patch":
        original = getattr(owner, name)
        self = super().__new__(cls, function, original)
        # Not by `vars(owner)`, which makes Python 3.11 slower at all of an object's attributes.
        is_own = getattr(original, "__func__", None) is not getattr(type(owner), name, self)
        self._owner, self._name, self._shadowed = owner, name, original if is_own else None
        # Lightning reads some hooks' signatures, and asks whether they are overridden.
        self.__wrapped__ = original
        setattr(owner, name, self)
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        # A spawned loader worker may get the Trainer through its datamodule, and runs no step.
        if self._shadowed is not None:
            return partial, (self._shadowed,)
        return partial, (getattr(type(self._owner), self._name), self._owner)

    def remove(self) -> None:
        """Put the method back."""
        if self._shadowed is None:
            with suppress(AttributeError):
                delattr(self._owner, self._name)
        else:
            setattr(self._owner, self._name, self._shadowed)
