"""Show that the tests notice the loss of any one wait or `record_stream` in the package.

    python -m tests.simulator.mutations

Each such call is disabled in turn in a temporary copy. One that no test misses is either needless
or untested, and makes this script fail. So does finding fewer calls than there should be.
"""

import ast
import re
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.pages import ROOT
from tests.simulator.native import build
from tests.sources import Package

TORCH_METHODS = ("wait_stream", "wait_event", "record_stream", "synchronize")
# The package's own functions for ordering streams. Unrelated functions have these names too.
WRAPPERS = ("wait", "record", "hand_off")
# Lower this only in a commit that removes a call from the package, and says why that is safe.
MINIMUM_SITES = 30
TESTS = ["tests/simulator/test_ordering.py", "tests/simulator/test_job_ordering.py"]
TESTS_FAILED = 1  # pytest's exit code. Others mean that the tests did not run.
AT_ONCE = 2  # Each run is a process that has imported torch.


def _uses(package, source, scope, wrappers, hidden=frozenset()):
    """The expressions in `scope` that name an ordering function, whether or not they call it."""
    if isinstance(scope, (ast.FunctionDef, ast.Lambda)):  # Its parameters hide the module's names.
        hidden |= {node.arg for node in ast.walk(scope.args) if isinstance(node, ast.arg)}
    for node in ast.iter_child_nodes(scope):
        if isinstance(node, (ast.Name, ast.Attribute)) and isinstance(node.ctx, ast.Load):
            full, first = package.definition(source, node), ast.unparse(node).partition(".")[0]
            if (full or ast.unparse(node)).rpartition(".")[2] in TORCH_METHODS or (
                full in wrappers and first not in hidden
            ):
                yield node
                continue
        yield from _uses(package, source, node, wrappers, hidden)


def _find_wrappers(package):
    """The full names of the `WRAPPERS`, in whichever modules they are."""
    functions = {
        f"{source.name}.{node.name}": (source, node)
        for source in package
        for node in source.tree.body
        if isinstance(node, ast.FunctionDef) and node.name in WRAPPERS
    }
    found = set()
    for _ in WRAPPERS:  # One may do its work through another.
        found |= {name for name, place in functions.items() if any(_uses(package, *place, found))}
    if missing := set(WRAPPERS) - {name.rpartition(".")[2] for name in found}:
        raise LookupError(f"No function named {sorted(missing)} orders streams. Update WRAPPERS.")
    return found


def sites(package, minimum=MINIMUM_SITES):
    """Each use of an ordering function, with its module."""
    wrappers = _find_wrappers(package)
    found = [(s, node) for s in package for node in _uses(package, s, s.tree, wrappers)]
    if len(found) < minimum:
        listed = "\n".join(package.where(*site) for site in found)
        raise LookupError(f"Only {len(found)} of at least {minimum} sites were found:\n{listed}")
    return found


def without(source, node):
    """The module's text, with a function that does nothing in place of the one at `node`."""
    lines = source.text.encode().splitlines(keepends=True)  # Columns are counted in bytes.
    before = [*lines[: node.lineno - 1], lines[node.lineno - 1][: node.col_offset]]
    after = [lines[node.end_lineno - 1][node.end_col_offset :], *lines[node.end_lineno :]]
    return b"".join([*before, b"(lambda *_, **__: None)", *after]).decode()


def run_tests(site=None):
    """Run the tests on a copy of the package, in which `site` is disabled."""
    with tempfile.TemporaryDirectory() as scratch:
        tree = Path(scratch)
        for name in "fpar", "tests":
            shutil.copytree(ROOT / name, tree / name, ignore=shutil.ignore_patterns("__pycache__"))
        shutil.copy(ROOT / "pyproject.toml", tree)
        if site:
            (tree / site[0].path.relative_to(ROOT)).write_text(without(*site), encoding="utf-8")
        options = ["--backend=sim", "-xq", "--tb=no", f"--basetemp={tree / 'tmp'}"]
        command = [sys.executable, "-m", "pytest", *options, *TESTS]
        return subprocess.run(command, cwd=tree, capture_output=True, text=True, timeout=300)


def first_failure(site):
    done = run_tests(site)
    failure = re.search(r"^(?:FAILED|ERROR) \S+::(\w+)", done.stdout, re.MULTILINE)
    return failure[1] if failure and done.returncode == TESTS_FAILED else None


def main():
    package = Package(ROOT / "fpar")
    found, caught = sites(package), 0
    build()
    if (done := run_tests()).returncode:
        sys.exit(f"The tests fail with nothing removed:\n{done.stdout}{done.stderr}")
    with ThreadPoolExecutor(AT_ONCE) as pool:
        for (source, node), failure in zip(found, pool.map(first_failure, found)):
            where = f"{package.where(source, node)} {ast.unparse(node)}"
            print(f"{where:<68} {failure or 'NOT CAUGHT'}", flush=True)
            caught += failure is not None
    print(f"{caught} of {len(found)} removals were caught.")
    sys.exit(caught < len(found))


if __name__ == "__main__":
    main()
