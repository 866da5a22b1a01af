"""Reads a release's public interface, in plain values that can be stored and compared."""

import ast
import contextlib
import dataclasses
import inspect
import io
import re
from importlib import import_module

from lightning.pytorch import Callback


def describe(thing):
    """A function's or a class's parameters, and the public attributes that a class adds."""
    described = {"parameters": parameters(thing)}
    if inspect.isclass(thing):
        names = sorted(name for name in {*dir(thing)} - {*dir(Callback)} if name[0] != "_")
        members = {name: getattr(thing, name) for name in names}
        if dataclasses.is_dataclass(thing):
            members |= dict.fromkeys(field.name for field in dataclasses.fields(thing))
        described["attributes"] = {
            name: parameters(member) if inspect.isfunction(member) else []
            for name, member in members.items()
        }
    return described


def parameters(function):
    return [
        {
            "name": each.name,
            "positional": each.kind is not each.KEYWORD_ONLY,
            "default": None if each.default is each.empty else repr(each.default),
        }
        for each in inspect.signature(function).parameters.values()
    ]


def command(*arguments):
    """The exit status and the output of `lightning-memguard`."""
    main = import_module("lightning_memguard.cli.main").main
    with contextlib.redirect_stdout(io.StringIO()) as output:
        try:
            status = main([str(argument) for argument in arguments])
        except SystemExit as stop:
            status = stop.code
    return status, output.getvalue()


def flags(name):
    status, text = command(name, "--help")
    assert status == 0, f"there is no command {name}"
    return sorted(set(re.findall(r"(?<![\w-])--?[a-z][\w-]*", text)))


def documented_metrics(root):
    text = (root / "docs/metrics.md").read_text(encoding="utf-8")
    return sorted(set(re.findall(r"`(\w+_(?:mib|count|pct|flag|rows))`", text)))


def imported_by_examples(root):
    """As `module:name`."""
    return sorted(
        {
            f"{node.module}:{alias.name}"
            for path in (root / "examples").glob("*.py")
            for node in ast.walk(ast.parse(path.read_text(encoding="utf-8")))
            if isinstance(node, ast.ImportFrom) and node.module.startswith("lightning_memguard")
            for alias in node.names
        }
    )
