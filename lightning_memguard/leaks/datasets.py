"""Finds in a dataset what makes its workers grow.

A worker's objects cannot be seen from outside, so this reads the parent's copy and its code.
"""

import gc
import time
from collections import deque
from collections.abc import Iterator
from types import FunctionType
from typing import Any

import numpy as np

from lightning_memguard.leaks import bytecode, objects

_FETCHERS = ("__getitem__", "__getitems__", "__iter__", "__next__", "__call__", "forward")
_MANY_OBJECTS = 20_000
_MOST_PARTS = 300
_SEARCH_SECONDS = 1.0


def caches(dataset: object) -> list[str]:
    """The containers that fetching a sample adds to, and the cached functions that it calls."""
    certain, empty = [], []
    for owner, attributes, functions in _parts(dataset):
        filled = {name for function in functions for name in bytecode.filled_names(function)}
        used = {name for function in functions for name in bytecode.mentioned_names(function)}
        for name, holder, value in _variables(owner, attributes, functions):
            base = objects.container_type(value)
            is_called = name in used or name in _FETCHERS
            if is_called and type(value) is objects.CACHED_FUNCTION:
                certain.append(holder)
            elif is_called and _closes_over_empty_dict(value):
                empty.append(holder)
            elif base in (list, dict, set, deque) and name in used:
                if name in filled:
                    certain.append(holder)
                elif not base.__len__(value):  # It may be filled under another name.
                    empty.append(holder)
    return list(dict.fromkeys(certain or empty))


def class_names(dataset: object) -> set[str]:
    """The classes of a dataset and of the datasets that it wraps, with their bases."""
    wrapped = [
        owner
        for owner, _, _ in _parts(dataset)
        if not bytecode.methods_of(owner).keys().isdisjoint(("__getitem__", "__iter__"))
    ]
    classes = [cls for owner in (dataset, *wrapped) for cls in objects.own_classes(type(owner))]
    return set(map(objects.class_name, [type(dataset), *classes]))


def largest_collection(dataset: object) -> tuple[str, int] | None:
    """The name and size of the largest collection of Python objects, if it is large at all."""
    sizes = [
        (holder, _count(value))
        for owner, attributes, functions in _parts(dataset)
        for _, holder, value in _variables(owner, attributes, functions)
    ]
    return max(
        (size for size in sizes if size[1] >= _MANY_OBJECTS), key=lambda size: size[1], default=None
    )


def _closes_over_empty_dict(value: Any) -> bool:
    """Whether a function looks like the wrapper of a memoizing decorator."""
    cells = value.__closure__ if type(value) is FunctionType else None
    contents = gc.get_referents(*cells or ())  # `cell_contents` raises for an empty cell.
    return any(objects.container_type(each) is dict and not dict.__len__(each) for each in contents)


def _count(value: Any) -> int:
    if issubclass(type(value), np.ndarray):
        plain = np.ndarray.view(value, np.ndarray)
        return int(plain.size) if plain.dtype.hasobject else 0
    base = objects.container_type(value)
    if base is None:
        return 0
    inner = [(objects.container_type(entry), entry) for entry in objects.entries(value, 8)]
    widths = [kind.__len__(entry) if kind else 1 for kind, entry in inner]
    return int(base.__len__(value) * sum(widths) / max(1, len(widths)))


def _parts(dataset: object) -> Iterator[tuple[object, dict[str, Any], list[FunctionType]]]:
    """The dataset and what it wraps or uses: subsets, transforms, readers."""
    read = objects.AttributeReader()
    queue, seen = deque([(dataset, set(_FETCHERS))]), {id(dataset)}
    deadline = time.thread_time() + _SEARCH_SECONDS
    while queue and time.thread_time() < deadline:
        owner, called = queue.popleft()
        attributes = read(owner)
        functions = bytecode.reachable(bytecode.methods_of(owner), sorted(called))
        yield owner, attributes, functions
        called = set(_FETCHERS).union(*map(bytecode.mentioned_names, functions))
        for value in attributes.values():
            for part in objects.entries(value, 8) if objects.container_type(value) else [value]:
                is_part = objects.home(type(part)) not in ("builtins", "numpy", "torch", "abc")
                if is_part and id(part) not in seen and len(seen) < _MOST_PARTS:
                    seen.add(id(part))
                    queue.append((part, called))


def _variables(
    owner: object, attributes: dict[str, Any], functions: list[FunctionType]
) -> Iterator[tuple[str, str, Any]]:
    """What fetching can reach by name: the name, the name in full, and the value."""
    cls = objects.class_name(type(owner))
    methods = bytecode.methods_of(owner)
    shared = {name: values[0] for name, values in methods.items()}
    for name, value in (shared | attributes).items():
        yield name, f"{cls}.{name}", value
    for name, (_, *overridden) in methods.items():  # Reached through `super()`.
        yield from ((name, f"{cls}.{name}", value) for value in overridden if callable(value))
    for function in functions:
        for name in sorted(bytecode.mentioned_names(function) & function.__globals__.keys()):
            yield name, f"{function.__module__}.{name}", function.__globals__[name]
