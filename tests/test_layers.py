"""Imports run downward only."""

import ast
from pathlib import Path

import lightning_memguard

PACKAGE = Path(lightning_memguard.__file__).parent
LAYERS = [
    ["__init__", "__main__"],
    ["cli"],
    ["callbacks"],
    ["forecast"],
    ["stalls"],
    ["host"],
    ["trainer"],
    ["recovery"],
    ["offloading"],
    ["snapshot"],
    ["leaks"],
    ["reporting"],
    ["diagnosis"],
    ["memory"],
    ["probes"],
    ["_compat"],
    ["containers", "events", "options", "units", "user_text"],
]
DEPTH = {name: depth for depth, names in enumerate(LAYERS) for name in names}


def imported_parts(path):
    """The top-level parts of the package that a file imports, also inside its functions."""
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            names = [f"{node.module}.{alias.name}" for alias in node.names]
        else:
            names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
        for name in names:
            package, part, *_ = *name.split("."), "__init__"
            if package == PACKAGE.name:
                yield part if part in DEPTH else "__init__"


def test_no_module_imports_from_a_layer_above_its_own():
    imports = [
        (path.relative_to(PACKAGE).with_suffix("").parts, part)
        for path in PACKAGE.rglob("*.py")
        for part in imported_parts(path)
    ]
    assert (("callbacks", "base"), "events") in imports
    assert [(module, part) for module, part in imports if DEPTH[part] < DEPTH[module[0]]] == []
