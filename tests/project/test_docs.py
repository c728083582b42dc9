"""Every Python block in the README and the docs runs, in order, in one namespace a page."""

import pytest

from tests.pages import ROOT, assert_demo_learns, run_page

# These need several processes, or are checked against one device, so other tests run them.
ELSEWHERE = {"distributed.md", "recipes.md"}
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize(
    "page", [p for p in PAGES if p.name not in ELSEWHERE], ids=lambda p: p.name
)
def test_page_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_page(page)


@pytest.mark.slow
@pytest.mark.timeout(300)
def test_demo_learns_the_digits_with_the_one_device_gradient():
    assert_demo_learns(ROOT / "docs/examples/digits.py")
