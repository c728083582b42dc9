"""Show that the tests notice the loss of any one wait or `record_stream` in the package.

    python -m tests.simulator.mutations

Each such call is removed in turn from a temporary copy. One that no test misses is either needless
or untested, and makes this script fail.
"""

import ast
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from .native import build

ROOT = Path(__file__).parents[2]
TORCHS = ("wait_stream", "wait_event", "record_stream", "synchronize")
OURS = ("wait", "record", "hand_off")  # From _streams.py. Others have functions of these names.
TESTS = ["tests/simulator/test_ordering.py"]
TESTS_FAILED = 1  # pytest's exit code. Others mean that the tests did not run.


def ordering_calls(path):
    nodes = list(ast.walk(ast.parse(path.read_text())))
    ours = {f"{module}.{name}" for module in ("streams", "_streams") for name in OURS}
    if path.name == "streams.py":
        ours.update(OURS)
    for node in nodes:
        if isinstance(node, ast.ImportFrom) and node.module == "fpar._devices.streams":
            ours.update(alias.name for alias in node.names if alias.name in OURS)
    orders = lambda name: name in ours or name.rpartition(".")[2] in TORCHS
    found = (
        node for node in nodes if isinstance(node, ast.Call) and orders(ast.unparse(node.func))
    )
    return sorted(found, key=lambda call: call.lineno)


def without(call, source):
    lines = source.encode().splitlines(keepends=True)  # Columns are counted in bytes.
    before = [*lines[: call.lineno - 1], lines[call.lineno - 1][: call.col_offset]]
    after = [lines[call.end_lineno - 1][call.end_col_offset :], *lines[call.end_lineno :]]
    return b"".join([*before, b"None", *after]).decode()


def run_tests(tree):
    # No bytecode, which would be reused for a mutant of the same size in the same second.
    command = [sys.executable, "-B", "-m", "pytest", "--backend=sim", "-xq", "--tb=no", *TESTS]
    return subprocess.run(command, cwd=tree, capture_output=True, text=True, timeout=300)


def mutate(tree):
    """For each call, where it is and the first test that fails without it, if any."""
    for path in sorted((tree / "fpar").rglob("*.py")):
        source = path.read_text()
        for call in ordering_calls(path):
            path.write_text(without(call, source))
            done = run_tests(tree)
            path.write_text(source)
            failure = re.search(r"^(?:FAILED|ERROR) \S+::(\w+)", done.stdout, re.MULTILINE)
            caught = done.returncode == TESTS_FAILED and failure and failure[1]
            yield f"{path.relative_to(tree)}:{call.lineno} {ast.unparse(call.func)}", caught


def main():
    build()
    with tempfile.TemporaryDirectory() as scratch:
        tree = Path(scratch)
        for name in "fpar", "tests":
            shutil.copytree(ROOT / name, tree / name, ignore=shutil.ignore_patterns("__pycache__"))
        shutil.copy(ROOT / "pyproject.toml", tree)
        if (done := run_tests(tree)).returncode:
            sys.exit(f"The tests fail with nothing removed:\n{done.stdout}{done.stderr}")
        results = []
        for where, caught in mutate(tree):
            print(f"{where:<68} {caught or 'NOT CAUGHT'}", flush=True)
            results.append(bool(caught))
    print(f"{sum(results)} of {len(results)} removals were caught.")
    sys.exit(not (results and all(results)))


if __name__ == "__main__":
    main()
