"""The public names are kept for ever, and the package keeps its shape."""

import ast
import graphlib
import inspect
import re

import fpar
from tests.helpers import public_names
from tests.pages import ROOT

SOURCES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in (ROOT / "fpar").rglob("*.py")
}
# From the bottom up. A module belongs to the longest name that it starts with.
LAYERS = [
    ["_torch"],
    ["_devices", "_trees", "_display", "_layout", "_shards", "_spans", "_reductions"],
    ["_streams", "_packing", "_copies", "_crossing", "_transfer", "_alerts"],
    ["_group"],
    ["_trees.split", "_trees.join", "_trees.checks", "_weights"],
    ["_lanes"],
    [""],
    ["distributed", "testing", "_testing"],
]


def bare_signature(function):
    parameters = inspect.signature(function).parameters.values()
    return inspect.Signature([p.replace(annotation=p.empty) for p in parameters])


def test_public_names_and_signatures_are_as_released():
    """Add a line or a keyword to the stored list if need be, but never change or remove one."""
    released = (ROOT / "tests/stored/api.txt").read_text().splitlines()
    current = [f"{name}{bare_signature(value)}" for name, value in public_names()]
    assert sorted(current) == sorted(released)


def test_nothing_else_looks_public():
    assert {name for name in vars(fpar) if not name.startswith("_")} == set(fpar.__all__)


def test_the_reference_lists_every_public_name():
    listed = re.findall(r"^::: (\S+)", (ROOT / "docs/reference.md").read_text(), re.M)
    assert sorted(listed) == sorted(name for name, _ in public_names())


def imports(module):
    for node in ast.walk(ast.parse(SOURCES[module].read_text())):
        if isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{module} has a relative import"
            for alias in node.names:
                inner = f"{node.module}.{alias.name}"
                yield from {inner if inner in SOURCES else node.module} & SOURCES.keys()


def layer(module):
    named = [(name, i) for i, names in enumerate(LAYERS) for name in names]
    return max((len(name), i) for name, i in named if module.startswith(f"fpar.{name}"))[1]


def test_imports_run_one_way():
    graph = {module: set(imports(module)) for module in SOURCES if module != "fpar"}
    graphlib.TopologicalSorter(graph).prepare()
    assert [(a, b) for a in graph for b in graph[a] if layer(b) > layer(a)] == []


def test_private_torch_names_stay_in_one_package():
    private = re.compile(r"torch(\.[a-z_]+)*\._[a-zA-Z]|from torch[a-z_.]* import _")
    outside = [name for name in SOURCES if not name.startswith("fpar._torch")]
    assert [name for name in outside if private.search(SOURCES[name].read_text())] == []
