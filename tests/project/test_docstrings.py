"""The examples in the docstrings of public names run, and print what they show."""

import doctest

import pytest
import torch

import fpar
from tests.helpers import public_names
from tests.pages import ROOT, assert_doctest_passes

FIND = doctest.DocTestFinder().find
EXAMPLES = [
    test
    for name, value in public_names()
    for test in FIND(value, name, globs={"torch": torch, "fpar": fpar})
    if test.examples
]


@pytest.mark.parametrize("test", EXAMPLES, ids=lambda test: test.name)
def test_example_prints_what_it_shows(test):
    assert_doctest_passes(test)


def test_no_example_is_left_out():
    prompts = sum(path.read_bytes().count(b">>> ") for path in (ROOT / "fpar").rglob("*.py"))
    assert sum(len(test.examples) for test in EXAMPLES) == prompts
