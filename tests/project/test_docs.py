"""Every Python block in the README and the docs runs, in order, in one namespace a page."""

import pytest

from tests.compiling import without_inductor
from tests.helpers import run_script
from tests.pages import ROOT, assert_demo_learns, code_of, run_page

# Other tests run these. They need processes or a compiler, or are checked against one device.
ELSEWHERE = {"distributed.md", "recipes.md", "mesh-recipes.md", "compile.md"}
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize(
    "page", [p for p in PAGES if p.name not in ELSEWHERE], ids=lambda p: p.name
)
def test_page_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with without_inductor():
        run_page(page)


@pytest.mark.inductor
@pytest.mark.timeout(300)
def test_the_page_on_compiling_runs():
    printed = run_script(code_of(ROOT / "docs/compile.md"), timeout=280)
    assert "of the lanes' computing, in loss" in printed


@pytest.mark.slow
@pytest.mark.timeout(300)
def test_demo_learns_the_digits_with_the_one_device_gradient():
    assert_demo_learns(ROOT / "docs/examples/digits.py")
