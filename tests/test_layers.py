"""Imports run downward only."""

import ast
from pathlib import Path

import pytest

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
RECOVERY_LAYERS = [
    ["__init__", "offloading", "engine", "messages"],
    ["fallbacks"],
    ["situation"],
    ["attempts"],
    ["recompute", "rollback"],
    ["profile"],
    ["splitting"],
    ["gradients", "step"],
    ["state", "result"],
    ["batch", "errors", "options", "plan", "sizes"],
]


def imported_parts(path, package, known):
    """The parts of a package that a file imports, also inside its functions."""
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            names = [f"{node.module}.{alias.name}" for alias in node.names]
        else:
            names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
        for name in names:
            if name.startswith(f"{package}."):
                part = name.removeprefix(f"{package}.").partition(".")[0]
                yield part if part in known else "__init__"


@pytest.mark.parametrize(
    ("package", "layers"),
    [("lightning_memguard", LAYERS), ("lightning_memguard.recovery", RECOVERY_LAYERS)],
)
def test_no_module_imports_from_a_layer_above_its_own(package, layers):
    depths = {name: depth for depth, names in enumerate(layers) for name in names}
    folder = PACKAGE.parent.joinpath(*package.split("."))
    imports = [
        (path.relative_to(folder).with_suffix("").parts, part)
        for path in folder.rglob("*.py")
        for part in imported_parts(path, package, depths)
    ]
    assert len(imports) > 50
    assert [(module, part) for module, part in imports if depths[part] < depths[module[0]]] == []
