"""The package works when installed, from outside the checkout."""

import os
import subprocess
import sys

import pytest

from tests.pages import ROOT, code_of

pytestmark = [pytest.mark.package, pytest.mark.timeout(600)]


def python(*args, **options):
    subprocess.run([sys.executable, *map(str, args)], check=True, **options)


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_readme_example_runs_on_the_installed_package(source, tmp_path):
    site, requirement = tmp_path / "site", f"git+{ROOT.as_uri()}"
    if source == "wheel":
        python("-m", "build", "--outdir", tmp_path, ROOT)
        (requirement,) = tmp_path.glob("*.whl")
    python("-m", "pip", "install", "-q", "--no-deps", "--target", site, requirement)
    assert (site / "fpar/py.typed").exists()
    where = f"assert fpar.__file__.startswith({str(site)!r})"
    environment = {**os.environ, "PYTHONPATH": str(site)}
    python("-c", f"{code_of(ROOT / 'README.md')}\n{where}", cwd=tmp_path, env=environment)
