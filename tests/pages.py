"""The code on a page of the docs."""

import re
from pathlib import Path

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
