"""The notebooks run, and what is committed of their outputs is fit to read.

`pytest -m notebooks` executes them. To renew one's outputs, on an idle machine:
`python -m tests.project.test_notebooks notebooks/1-tour.ipynb`.
"""

import re
import sys
from pathlib import Path

import pytest

from tests.helpers import public_names
from tests.jupyter import kernel_manager
from tests.pages import ROOT

nbclient = pytest.importorskip("nbclient")
nbformat = pytest.importorskip("nbformat")

NOTEBOOKS = sorted((ROOT / "notebooks").glob("*.ipynb"))
each_notebook = pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)


def execute(path):
    notebook = nbformat.read(path, as_version=4)
    with kernel_manager(asynchronous=True) as manager:
        client = nbclient.NotebookClient(
            notebook, manager, timeout=300, record_timing=False, coalesce_streams=True
        )
        return client.execute(cleanup_kc=True, cwd=path.parent)


def outputs_of(notebook):
    """Having checked that every cell ran, in order, and that one drew a plot."""
    cells = [cell for cell in notebook.cells if cell.cell_type == "code"]
    assert [cell.execution_count for cell in cells] == list(range(1, len(cells) + 1))
    outputs = [output for cell in cells for output in cell.outputs]
    assert any("image/png" in output.get("data", ()) for output in outputs)
    return outputs


def test_the_notebooks_use_every_public_name():
    cells = [cell for path in NOTEBOOKS for cell in nbformat.read(path, as_version=4).cells]
    code = "\n".join(cell.source for cell in cells if cell.cell_type == "code")
    words = set(re.findall(r"\w+", code))
    assert [name for name, _ in public_names() if name.rpartition(".")[2] not in words] == []


@each_notebook
def test_committed_outputs_are_whole_and_clean(path):
    for output in outputs_of(nbformat.read(path, as_version=4)):
        assert output.output_type != "error" and output.get("name") != "stderr", output
        text = output.get("text") or output.data["text/plain"]
        assert not re.search(r"site-packages|/(home|root|tmp|Users)/| at 0x|Warning|it/s", text)


@pytest.mark.notebooks
@pytest.mark.timeout(600)
@each_notebook
def test_notebook_runs_without_warnings(path):
    for output in outputs_of(execute(path)):
        assert "Warning" not in output.get("text", ""), output.text


if __name__ == "__main__":
    for path in map(Path, sys.argv[1:]):
        nbformat.write(execute(path), path)
