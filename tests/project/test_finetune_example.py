"""The fine-tuning example gives the same weights however its run is split between commands."""

import math
import re
import shutil
import sys

import pytest
import torch

import fpar
from tests.distributed.jobs import output_of, running, torchrun
from tests.pages import ROOT

MODEL = "distilbert/distilgpt2"


def finetune(launcher, folder, steps):
    """What the example prints, on batches that do not divide evenly over two devices."""
    options = "--steps", steps, "--batch", 3, "--length", 32
    command = [*launcher, ROOT / "docs/examples/finetune.py", folder, *options]
    with running(command, OMP_WAIT_POLICY="PASSIVE") as process:
        return output_of(process)


def held_out_losses(output):
    return [float(x) for x in re.findall(r"Held-out loss after step \d+: ([\d.]+)", output)]


def take_weights(folder, like):
    """The checkpoint's weights. It is then deleted, because it takes a gigabyte."""
    weights = fpar.load(folder, {"params": fpar.tree_map(torch.empty_like, like)})["params"]
    shutil.rmtree(folder)
    return weights


def distance(a, b):
    return math.hypot(*(float((a[name] - b[name]).norm()) for name in a))


@pytest.mark.pretrained
@pytest.mark.timeout(300)
def test_a_run_started_under_python_and_resumed_under_torchrun_ends_as_an_unbroken_one(tmp_path):
    transformers = pytest.importorskip("transformers")
    try:
        model = transformers.AutoModelForCausalLM.from_pretrained(MODEL)
    except OSError as error:
        pytest.skip(f"{MODEL} could not be fetched: {str(error).splitlines()[0]}")
    start = {name: p.detach() for name, p in model.named_parameters()}

    before, after = held_out_losses(finetune([sys.executable], tmp_path / "unbroken", 3))
    want = take_weights(tmp_path / "unbroken", start)
    assert after < before

    _, paused = held_out_losses(finetune([sys.executable], tmp_path / "resumed", 1))
    output = finetune(torchrun("--nproc-per-node=2"), tmp_path / "resumed", 3)
    got = take_weights(tmp_path / "resumed", start)
    assert output.count("Resumed after step 1") == 1
    assert held_out_losses(output) == pytest.approx([paused, after], abs=2e-4)
    # Not entry by entry: AdamW turns the rounding error of a zero gradient into a whole step.
    assert distance(got, want) < 1e-2 * distance(start, want)
