"""Reads from an object's methods, without running them, what they empty and what they fill."""

import dis
import inspect
import re
from collections.abc import Iterable, Iterator
from itertools import pairwise
from types import CodeType, FunctionType
from typing import Any

from lightning_memguard.leaks import objects

SOME_CONTAINER, SOME_METRIC = "*clear", "*reset"

_EPOCH_HOOK = re.compile(r"on_\w+_epoch_(start|end)|on_(validation|test|predict)_(start|end)")
_BATCH_HOOK = re.compile(r"\w+_step|on_\w+_batch_(start|end)")
_NAMED_LOADS = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_GLOBAL")
_EMPTYING = ("clear", "reset", "close")
_FILLING = ("append", "appendleft", "extend", "add", "setdefault", "update", "insert")
_MOST_FUNCTIONS = 200


def emptied_each_epoch(owners: Iterable[object]) -> set[str]:
    """The attributes and globals that the owners' epoch hooks clear, reset, close or assign anew.

    What has no name where it is emptied, as in a loop, is ``SOME_CONTAINER`` or ``SOME_METRIC``.
    """
    codes = _hook_codes(owners, _EPOCH_HOOK)
    return {name for code in codes for name in _emptied(code, once_an_epoch=True)}


def emptied_in_steps(owners: Iterable[object]) -> set[str]:
    """The attributes and globals that the owners' steps and batch hooks clear or reset."""
    codes = _hook_codes(owners, _BATCH_HOOK)
    return {name for code in codes for name in _emptied(code, once_an_epoch=False)}


def _hook_codes(owners: Iterable[object], pattern: re.Pattern[str]) -> Iterator[CodeType]:
    for methods in map(methods_of, owners):
        for function in reachable(methods, filter(pattern.fullmatch, methods)):
            yield from _codes(function.__code__)


def _emptied(code: CodeType, *, once_an_epoch: bool) -> Iterator[str]:
    """In a step only a plain ``name.clear()`` or ``reset()`` counts: assigning may be adding."""
    for previous, now in pairwise(dis.get_instructions(code)):
        if now.opname in _NAMED_LOADS and now.argval in _EMPTYING:
            if previous.opname in (*_NAMED_LOADS, "LOAD_DEREF"):
                if once_an_epoch or now.argval != "close":
                    yield previous.argval
            elif once_an_epoch:
                yield f"*{now.argval}"
        elif once_an_epoch and now.opname in ("STORE_ATTR", "STORE_GLOBAL", "DELETE_ATTR"):
            yield now.argval
        elif once_an_epoch and now.opname == "DELETE_SUBSCR":
            yield from code.co_names


def filled_names(function: FunctionType) -> set[str]:
    """The attributes and globals in a function's ``name[key] = value`` or ``name.append(...)``."""
    names = set()
    for code in _codes(function.__code__):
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
                names.add(instructions[index - 1].argval)
    return names


def methods_of(owner: object) -> dict[str, list[Any]]:
    """What an object's classes define under each name, apart from those of torch and Lightning."""
    methods: dict[str, list[Any]] = {}
    for cls in objects.own_classes(type(owner)):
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
