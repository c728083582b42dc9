"""Run the examples of the docs: pages, docstrings and the demo."""

import doctest
import re
from pathlib import Path

from tests.helpers import run_script

ROOT = Path(__file__).parent.parent


def code_of(page):
    """The page's Python blocks as one program, with the page's own line numbers."""
    text, program = page.read_text(encoding="utf-8"), ""
    for block in re.finditer(r"^```python[^\n]*\n(.*?)^```", text, re.M | re.S):
        program += "\n" * (text.count("\n", 0, block.start(1)) - program.count("\n")) + block[1]
    return program


def run_page(page):
    namespace = {"__name__": "__main__"}
    exec(compile(code_of(page), str(page), "exec"), namespace)
    return namespace


def assert_doctest_passes(test):
    report = []
    results = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS).run(test, out=report.append)
    assert results.attempted and not results.failed, "".join(report)


def assert_demo_learns(script):
    out = run_script(script.read_text(), timeout=280)
    assert float(re.search(r"accuracy: ([\d.]+)%", out)[1]) >= 97
    assert float(re.search(r"gradient: (\S+)", out)[1]) < 1e-4
