"""Walks the containers that batches and outputs come in, and rebuilds them with their type."""

import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from types import SimpleNamespace
from typing import Any

from torch import Tensor

from lightning_memguard.user_text import private

Path = tuple[Any, ...]

# A Hugging Face `BatchEncoding` keeps each row's offsets beside its items.
_ENCODINGS = "<encodings>"
_COMMON_LEAVES = frozenset({Tensor, str, int, float, bool, type(None)})


def children(node: Any) -> dict[Any, Any] | None:
    """What a container holds, by key or position. ``None`` for a leaf."""
    if type(node) in _COMMON_LEAVES:
        return None
    if isinstance(node, list | tuple):
        return dict(enumerate(node))
    if isinstance(node, Mapping):
        items = dict(node)
        if isinstance(encodings := getattr(node, "__dict__", {}).get("_encodings"), list):
            items[_ENCODINGS] = encodings
        return items
    if isinstance(node, SimpleNamespace):
        return dict(vars(node))
    if dataclasses.is_dataclass(node) and not isinstance(node, type):
        names = [field.name for field in dataclasses.fields(node)]
        names += getattr(node, "__dict__", ())  # Such as those from `__post_init__`.
        return {name: getattr(node, name) for name in names if hasattr(node, name)}
    return None


def rebuild(node: Any, items: dict[Any, Any]) -> Any:
    """A container like ``node`` that holds ``items``."""
    if type(node) is dict:
        return items
    if isinstance(node, tuple) and hasattr(node, "_fields"):
        return type(node)(*items.values())
    if isinstance(node, tuple) or type(node) is list:
        return type(node)(items.values())
    if isinstance(node, Mapping) and not isinstance(node, MutableMapping):
        return type(node)(items)  # type: ignore[call-arg]
    built = copy.copy(node)
    if isinstance(node, list):
        built[:] = items.values()
    elif isinstance(node, Mapping):
        # A shallow copy of a mapping that wraps a dict would write through to the original.
        for name, value in getattr(built, "__dict__", {}).items():
            if _is_wrapped(value, node):
                vars(built)[name] = copy.copy(value)
            elif name in items and name in node and node[name] is value:
                vars(built)[name] = items[name]
        for key, value in items.items():
            if key is _ENCODINGS:
                built._encodings = value
            else:
                built[key] = value
    else:
        for name, value in items.items():
            object.__setattr__(built, name, value)
    return built


def _is_wrapped(value: Any, node: Any) -> bool:
    is_table = isinstance(value, dict) and isinstance(node, Mapping)
    return is_table and value is not node and value.keys() == node.keys()


def lost_attribute(node: Any) -> str | None:
    """A public attribute of a tensor or a container in the tree that ``children`` leaves out."""
    items = children(node)
    if items is not None or isinstance(node, Tensor):
        for name, value in getattr(node, "__dict__", {}).items():
            is_child = (items or {}).get(name) is value or _is_wrapped(value, node)
            if not (is_child or value is None or str(name).startswith("_")):
                return str(name)
    return next(filter(None, map(lost_attribute, (items or {}).values())), None)


def map_leaves(function: Callable[[Any], Any], node: Any) -> Any:
    """A copy of all the containers, with ``function`` applied to each leaf."""
    items = children(node)
    if items is None:
        return function(node)
    return rebuild(node, {key: map_leaves(function, child) for key, child in items.items()})


def leaves(node: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """Each leaf, with the keys that lead to it."""
    items = children(node)
    if items is None:
        yield path, node
    else:
        for key, child in items.items():
            yield from leaves(child, (*path, key))


def detached(node: Any) -> Any:
    """The same values, holding no graph."""
    if not any(isinstance(leaf, Tensor) and leaf.grad_fn is not None for _, leaf in leaves(node)):
        return node
    return map_leaves(lambda leaf: leaf.detach() if isinstance(leaf, Tensor) else leaf, node)


def format_path(root: str, path: Path) -> str:
    """A path as the user would index it, such as ``batch['x'][0]``."""
    return root + "".join(
        f"[{key if isinstance(key, int) else private(repr(key))}]" for key in path
    )
