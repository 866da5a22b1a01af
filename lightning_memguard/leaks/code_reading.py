"""Reads from bytecode what hooks empty, and what makes a dataset's workers grow.

A worker's objects cannot be seen from outside, so this reads the parent's copy and its code.
"""

import dis
import gc
import inspect
import re
import time
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import pairwise
from types import CodeType, FunctionType
from typing import Any

import numpy as np

from lightning_memguard.leaks import objects

SOME_CONTAINER, SOME_METRIC = "*clear", "*reset"

_EPOCH_HOOK = re.compile(r"on_\w+_epoch_(start|end)|on_(validation|test|predict)_(start|end)")
_BATCH_HOOK = re.compile(r"\w+_step|on_\w+_batch_(start|end)")
_FETCHERS = {"__getitem__", "__getitems__", "__iter__", "__next__", "__call__", "forward"}
_NAMED_LOADS = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_GLOBAL")
_FILLING = ("append", "appendleft", "extend", "add", "setdefault", "update", "insert")
_MOST_FUNCTIONS, _MOST_PARTS, _SEARCH_SECONDS = 200, 300, 1.0
_MANY_OBJECTS = 20_000


def emptied_names(owners: Iterable[object], *, each_epoch: bool) -> Iterator[str]:
    """The attributes and globals that the owners' epoch hooks, or else their steps, empty.

    In a step only ``name.clear()`` or ``reset()`` counts, since assigning may be adding. What an
    epoch hook empties without a name, as in a loop, is ``SOME_CONTAINER`` or ``SOME_METRIC``.
    """
    hooks = _EPOCH_HOOK if each_epoch else _BATCH_HOOK
    calls = ("clear", "reset", "close") if each_epoch else ("clear", "reset")
    for methods in map(_methods_of, owners):
        for code in _codes(_reachable(methods, filter(hooks.fullmatch, methods))):
            for previous, now in pairwise(dis.get_instructions(code)):
                if now.opname in _NAMED_LOADS and now.argval in calls:
                    is_named = previous.opname in (*_NAMED_LOADS, "LOAD_DEREF")
                    yield previous.argval if is_named else f"*{now.argval}"
                elif each_epoch and now.opname in ("STORE_ATTR", "STORE_GLOBAL", "DELETE_ATTR"):
                    yield now.argval
                elif each_epoch and now.opname == "DELETE_SUBSCR":
                    yield from code.co_names


def dataset_caches(dataset: object) -> list[str]:
    """The containers that fetching a sample adds to, and the cached functions that it calls."""
    certain, empty = [], []
    for owner, functions in _parts(dataset):
        filled, used = set(_filled_names(functions)), _mentioned_names(functions) | _FETCHERS
        for holder, value in _variables(owner, functions):
            if (name := holder.rpartition(".")[2]) not in used:
                continue
            is_mutable = objects.container_type(value) in (list, dict, set, deque)
            if type(value) is objects.CACHED_FUNCTION or (is_mutable and name in filled):
                certain.append(holder)
            elif (is_mutable and not objects.length(value)) or _closes_over_empty_dict(value):
                empty.append(holder)  # It may be filled under another name.
    return list(dict.fromkeys(certain or empty))


def dataset_classes(dataset: object) -> set[str]:
    """The classes of a dataset and of the datasets that it wraps, with their bases."""
    parts = (part for part, _ in _parts(dataset))
    wrapped = [part for part in parts if _methods_of(part).keys() & {"__getitem__", "__iter__"}]
    classes = [cls for owner in (dataset, *wrapped) for cls in objects.own_classes(type(owner))]
    return set(map(objects.class_name, [type(dataset), *classes]))


def largest_collection(dataset: object) -> tuple[int, str] | None:
    """The size and name of the largest collection of Python objects, if it is large at all."""
    sizes = ((_count(value), name) for part in _parts(dataset) for name, value in _variables(*part))
    return max((size for size in sizes if size[0] >= _MANY_OBJECTS), default=None)


def _closes_over_empty_dict(value: Any) -> bool:
    """Whether a function looks like the wrapper of a memoizing decorator."""
    cells = value.__closure__ if type(value) is FunctionType else None
    contents = gc.get_referents(*cells or ())  # `cell_contents` raises for an empty cell.
    return any(issubclass(type(each), dict) and not objects.length(each) for each in contents)


def _count(value: Any) -> int:
    if issubclass(type(value), np.ndarray):
        plain = np.ndarray.view(value, np.ndarray)
        return int(plain.size) if plain.dtype.hasobject else 0
    if not (length := objects.length(value)):
        return 0
    widths = [objects.length(entry) or 1 for entry in objects.entries(value, 8)]
    return length * sum(widths) // len(widths)


def _parts(dataset: object) -> Iterator[tuple[object, list[FunctionType]]]:
    """The dataset and what it wraps or uses, each with the methods that fetching can call."""
    read, deadline = objects.AttributeReader(), time.thread_time() + _SEARCH_SECONDS
    queue, seen = deque([(dataset, _FETCHERS)]), {id(dataset)}
    while queue and time.thread_time() < deadline:
        owner, called = queue.popleft()
        yield owner, (functions := _reachable(_methods_of(owner), sorted(called)))
        called = _FETCHERS | _mentioned_names(functions)
        for value in read(owner).values():
            for part in objects.entries(value, 8) if objects.container_type(value) else [value]:
                is_part = objects.home(type(part)) not in ("builtins", "numpy", "torch", "abc")
                if is_part and id(part) not in seen and len(seen) < _MOST_PARTS:
                    seen.add(id(part))
                    queue.append((part, called))


def _variables(owner: object, functions: list[FunctionType]) -> Iterator[tuple[str, Any]]:
    """What an object's methods can reach by name, also through ``super()``."""
    cls, attributes = objects.class_name(type(owner)), objects.AttributeReader()(owner)
    for name, values in _methods_of(owner).items():
        for value in () if name in attributes else (values[0], *filter(callable, values[1:])):
            yield f"{cls}.{name}", value
    yield from ((f"{cls}.{name}", value) for name, value in attributes.items())
    for function in functions:
        for name in sorted(_mentioned_names([function]) & function.__globals__.keys()):
            yield f"{function.__module__}.{name}", function.__globals__[name]


def _filled_names(functions: list[FunctionType]) -> Iterator[str]:
    """The attributes and globals in ``name[key] = value`` or ``name.append(...)``."""
    for code in _codes(functions):
        instructions = list(dis.get_instructions(code))
        for index, now in enumerate(instructions):
            if now.opname == "STORE_SUBSCR":
                pushed = 0
                while pushed < 1 and index > 1:  # Back over the key.
                    index -= 1
                    pushed += dis.stack_effect(instructions[index].opcode, instructions[index].arg)
            elif now.opname not in _NAMED_LOADS or now.argval not in _FILLING:
                continue
            if instructions[index - 1].opname in _NAMED_LOADS:
                yield instructions[index - 1].argval


def _methods_of(owner: object) -> dict[str, list[Any]]:
    """What an object's classes define under each name, apart from those of torch and Lightning."""
    methods: dict[str, list[Any]] = {}
    for cls in objects.own_classes(type(owner)):
        for name, value in list(objects.class_attributes(cls).items()):
            methods.setdefault(name, []).append(value)
    return methods


def _reachable(methods: dict[str, list[Any]], starts: Iterable[str]) -> list[FunctionType]:
    """Some methods, and the methods and functions of the same module that they mention."""
    queue = [value for name in starts for value in methods.get(name, ())]
    found: list[FunctionType] = []
    while queue and len(found) < _MOST_FUNCTIONS:
        function = queue.pop()
        if issubclass(type(function), FunctionType | staticmethod | classmethod):
            function = inspect.unwrap(function)
        if type(function) is FunctionType and function not in found:
            found.append(function)
            for name in _mentioned_names([function]):
                queue.extend(methods.get(name, ()))
                helper = function.__globals__.get(name)
                if type(helper) is FunctionType and helper.__globals__ is function.__globals__:
                    queue.append(helper)
    return found


def _mentioned_names(functions: list[FunctionType]) -> set[str]:
    return {name for code in _codes(functions) for name in code.co_names}


def _codes(functions: list[FunctionType]) -> list[CodeType]:
    codes = [function.__code__ for function in functions]
    for code in codes:  # It grows meanwhile.
        codes += [constant for constant in code.co_consts if type(constant) is CodeType]
    return codes
