"""Imports run one way. The source is read and not run, so imports inside functions count too."""

import ast
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
FILES = {
    ".".join(file.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): file
    for file in (ROOT / "tgplug").rglob("*.py")
}
# From the top down. A part imports only from the lines below its own.
LAYERS = {
    "tgplug": [
        "__main__",
        "cli",
        "plots",
        "deployment",
        "evaluation",
        "online continual",
        "models",
        "adapters",
        "core datasets",
        "graph io storage",
        "_common",
        "_defaults errors",
    ],
    "tgplug.online": [
        "wrapper",
        "checkpoint node_updates",
        "learner",
        "update",
        "train serving",
        "weights",
        "settings",
        "reducer",
    ],
}


def imports_of(module):
    found = set()
    for node in ast.walk(ast.parse(FILES[module].read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            found |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{module} has a relative import"
            inner = (f"{node.module}.{alias.name}" for alias in node.names)
            found |= {name if name in FILES else node.module for name in inner}
    return found & FILES.keys()


# The package itself loads nothing until a name is asked for.
IMPORTS = {module: imports_of(module) for module in FILES if module != "tgplug"}


def test_there_is_no_import_cycle():
    assert set(TopologicalSorter(IMPORTS).static_order()) >= IMPORTS.keys()  # Or a CycleError.


@pytest.mark.parametrize("package", LAYERS)
def test_each_layer_imports_only_those_below_it(package):
    depth = {part: row for row, line in enumerate(LAYERS[package]) for part in line.split()}
    parts = {
        module: module.removeprefix(f"{package}.").split(".")[0]
        for module in FILES
        if module.startswith(f"{package}.")
    }
    upwards = [
        (module, imported)
        for module, part in parts.items()
        for imported in IMPORTS[module] & parts.keys()
        if parts[imported] != part and depth[parts[imported]] <= depth[part]
    ]
    assert not upwards
