"""Reads Python objects without running their code: no property, ``__getattr__`` or ``__iter__``.

``isinstance`` is avoided too, because it asks an object for its ``__class__``.
"""

import functools
import sys
import sysconfig
from collections import deque
from collections.abc import Callable, Mapping
from itertools import islice
from types import FunctionType, GetSetDescriptorType, MemberDescriptorType, ModuleType
from typing import Any

_PACKAGE = __name__.partition(".")[0]
_FRAMEWORKS = ("builtins", "typing", "torch", "lightning", "pytorch_lightning", _PACKAGE)
CONTAINERS = (list, tuple, dict, deque, set, frozenset)
CACHED_FUNCTION: Any = type(functools.cache(len))
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")
_FIELDS = (GetSetDescriptorType, MemberDescriptorType)

# A class's own `__dict__`, `__mro__` and `__name__`, whatever its metaclass says.
class_attributes: Callable[[type], Mapping[str, Any]] = type.__dict__["__dict__"].__get__
ancestors: Callable[[type], tuple[type, ...]] = type.__dict__["__mro__"].__get__
class_name: Callable[[type], str] = type.__dict__["__name__"].__get__


def home(cls: type) -> str:
    """The name of the module that defines a class."""
    name = type.__dict__["__module__"].__get__(cls)
    return name if type(name) is str else ""


def is_ours(module_name: str) -> bool:
    return module_name.partition(".")[0] == _PACKAGE


def own_classes(cls: type) -> list[type]:
    """A class and its bases, apart from those of Python, torch, Lightning and this package."""
    return [base for base in ancestors(cls) if home(base).partition(".")[0] not in _FRAMEWORKS]


def container_type(value: object) -> Any:
    """The built-in container that a value is or extends. Its methods are safe to call."""
    if not issubclass(cls := type(value), CONTAINERS):
        return None
    return next(base for base in CONTAINERS if issubclass(cls, base))


def length(value: object) -> int | None:
    """How many entries it has, if it is a container."""
    return base.__len__(value) if (base := container_type(value)) else None


def entries(value: Any, most: int) -> list[Any]:
    """Up to ``most`` of a container's values, newest first, however many it has."""
    base = container_type(value)
    if base in (list, tuple):
        stride = max(1, -(-base.__len__(value) // most))
        # An odd stride does not fall into step with entries that alternate.
        return list(base.__getitem__(value, slice(None, None, -(stride | 1))))
    if base is dict:
        return list(islice(reversed(dict.values(value)), most))
    return list(islice(deque.__reversed__(value) if base is deque else base.__iter__(value), most))


class AttributeReader:
    """Reads instances' attributes, and remembers where each class keeps them."""

    def __init__(self) -> None:
        self._fields: dict[int, list[tuple[str, Any]]] = {}

    def __call__(self, value: object) -> dict[str, Any]:
        """A copy of an object's ``__dict__`` and slots; for a function, its variables too."""
        found: dict[str, Any] = {}
        for name, field in self._fields_of(type(value)):
            try:
                content = field.__get__(value)
            except AttributeError:  # An empty slot.
                continue
            if name != "__dict__":
                found[name] = content
            elif issubclass(type(content), dict):
                found.update(item for item in list(dict.items(content)) if type(item[0]) is str)
        if type(value) is FunctionType:
            found.update(zip(value.__code__.co_freevars, value.__closure__ or (), strict=True))
            found["__defaults__"] = value.__defaults__
        return found

    def _fields_of(self, cls: type) -> list[tuple[str, Any]]:
        if id(cls) not in self._fields:
            self._fields[id(cls)] = [
                (name, field)
                for own in map(class_attributes, ancestors(cls))
                for name, field in list(own.items())
                if (name == "__dict__" and type(field) in _FIELDS)
                or ("__slots__" in own and type(field) is MemberDescriptorType)
            ]
        return self._fields[id(cls)]


def loaded_modules() -> dict[str, dict[str, Any]]:
    """The live globals of every imported module. A lazy module is not made to load."""
    read = class_attributes(ModuleType)["__dict__"].__get__
    modules = list(sys.modules.items())
    return {name: read(module) for name, module in modules if issubclass(type(module), ModuleType)}


def is_installed(name: str, variables: dict[str, Any]) -> bool:
    """Whether a module is a library rather than the user's own code."""
    file = variables.get("__file__")
    if name in ("__main__", "__mp_main__"):
        return False
    if type(file) is not str:
        return True
    return file.startswith(_STANDARD_LIBRARY) or "site-packages" in file or "dist-packages" in file
