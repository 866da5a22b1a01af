"""Reads from an object's methods, without running them, what they empty and what they fill."""

import dis
import inspect
import re
from collections.abc import Iterable, Iterator
from types import CodeType, FunctionType
from typing import Any

from lightning_memguard.diagnosis import objects

ANYTHING = "*"

_EPOCH_HOOK = re.compile(r"on_\w+_epoch_(start|end)|on_(validation|test|predict)_(start|end)")
_NAMED_LOADS = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_GLOBAL")
_EMPTYING = ("clear", "reset")
_FILLING = (
    "append",
    "appendleft",
    "extend",
    "add",
    "setdefault",
    "update",
    "insert",
    "STORE_SUBSCR",
)
_MOST_FUNCTIONS = 200


def emptied_each_epoch(owners: Iterable[object]) -> set[str]:
    """The attributes and globals that the owners' epoch hooks clear, reset or assign anew.

    ``ANYTHING`` stands for one that has no name where it is cleared, as in a loop over metrics.
    """
    names = set()
    for owner in owners:
        methods = methods_of(owner)
        for function in reachable(methods, filter(_EPOCH_HOOK.fullmatch, methods)):
            for code in _codes(function.__code__):
                previous = None
                for now in dis.get_instructions(code):
                    if now.opname in ("STORE_ATTR", "STORE_GLOBAL", "DELETE_ATTR"):
                        names.add(now.argval)
                    elif now.opname in _NAMED_LOADS and now.argval in (*_EMPTYING, "close"):
                        names.add(previous or (ANYTHING if now.argval in _EMPTYING else "close"))
                    elif now.opname == "DELETE_SUBSCR":
                        names.update(code.co_names)
                    previous = now.argval if now.opname in _NAMED_LOADS else None
    return names


def filled_names(function: FunctionType) -> set[str]:
    """The names that a function uses in the statements that add to some container."""
    names: set[str] = set()
    for code in _codes(function.__code__):
        lines: dict[int | None, list[dis.Instruction]] = {}
        starts, line = dict(dis.findlinestarts(code)), None
        for now in dis.get_instructions(code):
            line = starts.get(now.offset, line)
            lines.setdefault(line, []).append(now)
        for instructions in lines.values():
            used = {i.argval for i in instructions if i.opname in (*_NAMED_LOADS, "LOAD_DEREF")}
            if (used | {i.opname for i in instructions}).intersection(_FILLING):
                names |= used
    return names


def methods_of(owner: object) -> dict[str, list[Any]]:
    """What an object's classes define under each name, apart from those of torch and Lightning."""
    methods: dict[str, list[Any]] = {}
    for cls in objects.ancestors(type(owner)):
        module = objects.home(cls)
        package = module.partition(".")[0]
        if package not in (
            "builtins",
            "torch",
            "lightning",
            "pytorch_lightning",
        ) and not objects.is_ours(module):
            for name, value in objects.class_attributes(cls).items():
                methods.setdefault(name, []).append(value)
    return methods


def reachable(methods: dict[str, list[Any]], starts: Iterable[str]) -> list[FunctionType]:
    """Some methods, and the methods and functions of the same module that they mention."""
    queue = [value for name in starts for value in methods.get(name, ())]
    found: list[FunctionType] = []
    while queue and len(found) < _MOST_FUNCTIONS:
        value = queue.pop()
        if type(value) is staticmethod or type(value) is classmethod:
            value = value.__func__
        if type(value) is not FunctionType or (function := inspect.unwrap(value)) in found:
            continue
        if type(function) is FunctionType:
            found.append(function)
            for name in mentioned_names(function):
                queue.extend(methods.get(name, ()))
                helper = function.__globals__.get(name)
                if type(helper) is FunctionType and helper.__globals__ is function.__globals__:
                    queue.append(helper)
    return found


def mentioned_names(function: FunctionType) -> set[str]:
    """The attributes and globals that a function mentions."""
    return {name for code in _codes(function.__code__) for name in code.co_names}


def _codes(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if type(constant) is CodeType:
            yield from _codes(constant)
