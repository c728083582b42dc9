"""The examples that each release's docs and docstrings gave still run.

Never edit the files in `tests/stored/examples-*`. A new release adds a folder beside them.
"""

import doctest
import re
import sys

import pytest
import torch

import fpar
from tests.distributed.jobs import output_of, running
from tests.helpers import run_script
from tests.pages import ROOT, assert_demo_learns, assert_doctest_passes, code_of, run_page

RELEASES = sorted((ROOT / "tests/stored").glob("examples-*"))
PAGES = [page for release in RELEASES for page in sorted(release.glob("*.md"))]
each_release = pytest.mark.parametrize("release", RELEASES, ids=lambda release: release.name)


def docstrings(release):
    path = release / "docstrings.txt"
    _, *parts = re.split(r"^## (.*)$", path.read_text(encoding="utf-8"), flags=re.M)
    for name, text in zip(parts[::2], parts[1::2]):
        names = {"torch": torch, "fpar": fpar}
        yield doctest.DocTestParser().get_doctest(
            text, names, f"{release.name}/{name}", str(path), 0
        )


DOCSTRINGS = [test for release in RELEASES for test in docstrings(release)]


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_the_first_releases_examples_are_all_found():
    assert sum(page.parent.name == "examples-0.1" and bool(code_of(page)) for page in PAGES) == 13
    assert sum(test.name.startswith("examples-0.1/") for test in DOCSTRINGS) == 34


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if page.name != "distributed.md"],
    ids=lambda page: f"{page.parent.name}/{page.name}",
)
def test_page_runs(page):
    run_page(page)


@pytest.mark.parametrize("test", DOCSTRINGS, ids=lambda test: test.name)
def test_docstring_prints_what_it_showed(test):
    assert_doctest_passes(test)


@pytest.mark.slow
@each_release
def test_page_on_processes_prints_what_it_showed(release):
    lines = run_script(code_of(release / "distributed.md")).splitlines()
    assert sum(line.startswith("loss") for line in lines) == 2 and "[(0, 45), (1, 45)]" in lines


@pytest.mark.slow
@pytest.mark.timeout(300)
@each_release
def test_demo_learns_the_digits(release):
    assert_demo_learns(release / "digits.py")


@pytest.mark.slow
@each_release
def test_resumable_run_trains_to_its_end(release, tmp_path):
    command = [sys.executable, release / "resume.py", tmp_path]
    with running(command) as script:
        assert "saved step 200" in output_of(script)
    assert all(tensor.isfinite().all() for tensor in torch.load(tmp_path / "final.pt").values())
