"""Each layer of the package depends only on those below it, and each check of that can fail."""

import importlib
import json
import subprocess
import sys
import threading

import pytest

from tests.pages import ROOT
from tests.project import layers
from tests.project.upward_calls import UpwardCalls
from tests.sources import Package


@pytest.fixture(scope="module")
def fpar_source():
    return Package(ROOT / "fpar")


def assert_none(violations):
    assert not violations, "\n".join(["", *violations])


def test_every_module_belongs_to_a_layer(fpar_source):
    assert_none(layers.unplaced(fpar_source))


def test_no_layer_imports_a_higher_one(fpar_source):
    assert_none(layers.upward_imports(fpar_source))


def test_no_modules_import_each_other(fpar_source):
    assert_none(layers.import_cycle(fpar_source))


def test_no_lane_call_or_back_end_is_typed_as_any(fpar_source):
    assert_none(layers.untyped_objects(fpar_source))


def test_private_torch_names_stay_in_one_folder(fpar_source):
    assert_none(layers.private_torch_names(fpar_source))


def test_patches_of_torch_stay_in_one_folder(fpar_source):
    assert_none(layers.stray_patches(fpar_source))


@pytest.mark.parametrize(
    ("backend", "threads"), [("threads", 3), pytest.param("processes", 1, marks=pytest.mark.slow)]
)
def test_layers_call_upward_only_through_declared_interfaces(backend, threads):
    command = [sys.executable, "-m", "tests.project.typical_calls", backend]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=110)
    assert done.returncode == 0, done.stderr
    declared, undeclared, threads_watched = json.loads(done.stdout)
    assert_none(undeclared)
    assert declared and threads_watched >= threads


def test_a_module_in_no_layer_is_found(toy):
    assert layers.unplaced(toy({"_trees/a": "", "_trees_too": ""})) == ["toy._trees_too"]


@pytest.mark.parametrize(
    "text",
    [
        "import toy._lanes.lane",
        "import toy._lanes.lane as other",
        "import toy",
        "from toy import psum",
        "from toy._lanes import lane",
        "from toy._lanes.lane import Lane as Other",
        "from .._lanes import lane",
        "def f():\n    from toy._lanes.lane import Lane",
        "from typing import TYPE_CHECKING\nif TYPE_CHECKING:\n    import toy._lanes.lane",
        "from importlib import import_module as load\nload('toy._lanes.lane')",
        "import sys\nsys.modules['toy._lanes.lane']",
    ],
)
def test_an_upward_import_is_found_in_any_form(toy, text):
    (found,) = layers.upward_imports(toy({"_trees/a": text, "_lanes/lane": ""}))
    assert found.startswith("toy/_trees/a.py:")


@pytest.mark.parametrize(
    ("user", "used", "allowed"),
    [
        ("_threads", "distributed", False),
        ("distributed", "_threads", False),
        ("_lanes", "_threads", False),
        ("_collectives", "distributed", False),
        ("_collectives", "_backends", False),
        ("_collectives", "_lanes", True),
        ("_backends", "distributed", True),
        ("_trace", "_display", True),
    ],
)
def test_back_ends_are_kept_apart(toy, user, used, allowed):
    found = layers.upward_imports(toy({user: f"from toy import {used}", used: ""}))
    assert found == ([] if allowed else [f"toy/{user}.py:1 imports toy.{used}"])


def test_a_cycle_within_a_layer_is_found_unless_only_mypy_sees_it(toy):
    cycle = {"_trees/a": "import toy._trees.b", "_trees/b": "import toy._trees.a"}
    assert set(layers.import_cycle(toy(cycle))) == {"toy._trees.a", "toy._trees.b"}
    guarded = "import typing\nif typing.TYPE_CHECKING:\n    import toy._trees.a"
    assert layers.import_cycle(toy({**cycle, "_trees/b": guarded})) == []


@pytest.mark.parametrize(
    ("text", "count"),
    [
        ("def f(lane: Any): ...", 1),
        ("def f(*, backend: Any | None = None): ...", 1),
        ("def f(communicator: 'Any'): ...", 1),
        ("def f(self):\n    self._call: typing.Any = None", 1),
        ("class A:\n    lanes: list[Any]", 1),
        ("def current_lane() -> Any: ...", 1),
        ("Lane = Any\ndef f(lane: Lane): ...", 1),
        ("@property\ndef call(self) -> Any: ...", 1),
        ("def call() -> Any: ...", 0),
        ("typing.cast(Any, here.lane)", 1),
        ("def f(lane: int, tree: Any, call: typing.Callable[..., Any]): ...", 0),
    ],
)
def test_an_object_typed_as_any_is_found(toy, text, count):
    package = toy({"_trees": f"import typing\nfrom typing import Any\n{text}"})
    assert len(layers.untyped_objects(package)) == count


@pytest.mark.parametrize(
    "text",
    [
        "import torch\ntorch._C.f()",
        "import torch._dynamo",
        "from torch.utils import checkpoint, _pytree",
        "from torch import nn as layers\nlayers.modules.module._global_forward_hooks",
        "import sys\nsys.modules['torch._dynamo']",
    ],
)
def test_a_private_torch_name_is_found(toy, text):
    (found,) = layers.private_torch_names(toy({"_trees": text, "_torch/a": text}))
    assert found.startswith("toy/_trees.py:")


@pytest.mark.parametrize(
    "text",
    [
        "import torch\ntorch.rand = None",
        "from torch import nn\ndef f():\n    setattr(nn.Module, 'train', None)",
        "from torch.library import Library\nLibrary('aten', 'IMPL')",
    ],
)
def test_a_stray_patch_is_found(toy, text):
    (found,) = layers.stray_patches(toy({"_torch/a": text, "_torch/patches/a": text}))
    assert found.startswith("toy/_torch/a.py:")


LOWER = """
    import abc, functools, typing

    class Sized(typing.Protocol):
        def size(self): ...

    class Unrelated(typing.Protocol):
        def secret(self): ...
        def missing(self): ...

    class Base(abc.ABC):
        @abc.abstractmethod
        def run(self): ...

    def decorated(method):
        return functools.wraps(method)(lambda self: method(self))

    class Keeper:
        def __init__(self, callback):
            self.secret = callback
        def go(self):
            self.secret()

    def use(lane, callback):
        {}
"""
HIGHER = """
    import contextlib, typing
    from toy._trees import Base, decorated

    class TooHigh(typing.Protocol):
        def secret(self): ...

    class Lane(Base):
        def size(self): ...
        def run(self): ...
        def secret(self): ...
        @property
        def state(self): ...
        @decorated
        def wrapped(self): ...
        @contextlib.contextmanager
        def opened(self): yield
"""


@pytest.mark.parametrize(
    ("statement", "declared", "undeclared"),
    [
        ("lane.size(), lane.run()", ["run", "size"], []),
        ("callback()", [], []),
        ("Keeper(callback).go()", [], []),
        ("lane.secret()", [], ["secret"]),
        ("getattr(lane, 'secret')()", [], ["secret"]),
        ("lane.state", [], ["state"]),
        ("lane.wrapped()", [], ["wrapped"]),
        ("with lane.opened(): pass", [], ["opened"]),
    ],
)
def test_an_undeclared_upward_call_is_found_in_another_thread(
    toy, monkeypatch, statement, declared, undeclared
):
    package = toy({"_trees": LOWER.format(statement), "_lanes": HIGHER})
    monkeypatch.syspath_prepend(package.folder.parent)
    try:
        lane = importlib.import_module("toy._lanes").Lane()
        thread = threading.Thread(target=sys.modules["toy._trees"].use, args=(lane, lane.secret))
        with UpwardCalls("toy") as calls:
            thread.start()
            thread.join()
    finally:
        for name in "toy", "toy._trees", "toy._lanes":
            sys.modules.pop(name, None)
    described = lambda names: {f"toy._trees calls toy._lanes.Lane.{name}" for name in names}
    assert (calls.declared, calls.undeclared) == (described(declared), described(undeclared))
