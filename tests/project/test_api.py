"""The public API may grow, but a program that was written for a release keeps working."""

import re

import pytest

import fpar
from tests.helpers import public_names
from tests.pages import ROOT
from tests.project import api


def test_public_api_is_the_stored_one():
    """Record an addition in the stored list. Mend a break in the package, never in the list."""
    stored = (ROOT / "tests/stored/api.txt").read_text().splitlines()
    if found := api.differences(stored, api.current()):
        pytest.fail("\n".join(found), pytrace=False)


def test_nothing_else_looks_public():
    assert {name for name in vars(fpar) if not name.startswith("_")} == set(fpar.__all__)


def test_the_reference_lists_every_public_name():
    listed = re.findall(r"^::: (\S+)", (ROOT / "docs/reference.md").read_text(), re.M)
    assert sorted(listed) == sorted(name for name, _ in public_names())


@pytest.mark.parametrize(
    ("stored", "current", "cause"),
    [
        ("f(a)", "g(a)", "f was removed or renamed"),
        ("C.size", "C.length", "C.size was removed or renamed"),
        ("C.size", "C.size(self)", "between an attribute and a function"),
        ("f(a, b=1)", "f(a)", "b was removed or renamed"),
        ("f(a, *, b=1)", "f(a, *, c=1)", "b was removed or renamed"),
        ("f(a, *rest)", "f(a)", "*args was removed"),
        ("f(a, **options)", "f(a)", "**kwargs was removed"),
        ("f(a, b)", "f(b, a)", "a is no longer at position 0"),
        ("f(a, b=1)", "f(a, c=2, b=1)", "b is no longer at position 1"),
        ("f(a, b=1)", "f(a, *, b=1)", "b is no longer at position 1"),
        ("f(a, *rest)", "f(a, b=1, *rest)", "*args is no longer at position 1"),
        ("f(a)", "f(a, /)", "a can no longer be passed by name"),
        ("f(*, a=None)", "f(*, a=0)", "the default of a was None, and is 0"),
        ("f(a='sum')", "f(a)", "the default of a was 'sum', and is gone"),
        ("f(a)", "f(a, b)", "b is new and required"),
        ("f(a)", "f(a, *, b)", "b is new and required"),
    ],
)
def test_a_break_is_called_one(stored, current, cause):
    report = "\n".join(api.differences([stored], [current, "new(a)"]))
    assert "break" in report and cause in report and "api.txt" not in report


@pytest.mark.parametrize(
    ("stored", "current"),
    [
        (["f(a)"], ["f(a)", "g(a)"]),
        (["C(a)"], ["C(a)", "C.method(self, a)"]),
        (["f(a)"], ["f(a, b=1)"]),
        (["f(a)"], ["f(a=1)"]),
        (["f(a)"], ["f(a, *rest, **options)"]),
        (["f(*, a=1)"], ["f(*, b=2, a=1)"]),
        (["f(*, a=1)"], ["f(a=1)"]),
    ],
)
def test_an_addition_only_asks_to_be_stored(stored, current):
    (report,) = api.differences(stored, current)
    assert report.endswith(f"Add it to tests/stored/api.txt: {current[-1]}")
    assert "break" not in report and api.differences(current, current) == []


def test_public_methods_of_a_class_are_listed_with_those_it_inherits():
    class Base:
        def inherited(self, a: int = 1) -> None: ...

    class Public(Base):
        size = property()

        def __len__(self): ...
        def _private(self): ...

    assert list(api.members("C", Public)) == ["C.__len__", "C.inherited(self, a=1)", "C.size"]
