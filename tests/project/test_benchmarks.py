"""The benchmark runs, and notices a wrong answer. Nothing here depends on speed.

Its workers fork from a parent that has not computed, so each test starts a new interpreter.
"""

import json
import os
import subprocess
import sys

import pytest

from tests.pages import ROOT

RIGGED = """
import json, os, torch
from benchmarks.race import race
from benchmarks.workers import Contender, Run, Unavailable

def answering(*values):
    return Contender(lambda _: Run(lambda: torch.ones(9), lambda: [torch.tensor(values)]))

def unavailable(_):
    raise Unavailable("no such device")

contenders = {
    "first": answering(1.0, 2.0),
    "rounded": answering(1.0, 2.000001),
    "doubled": answering(2.0, 4.0),
    "swapped": answering(2.0, 1.0),
    "nan": answering(1.0, float("nan")),
    "raises": Contender(lambda _: 1 / 0),
    "dies": Contender(lambda _: os._exit(1)),
    "absent": Contender(unavailable),
}
print(json.dumps(race(contenders, "rigged", rounds=2, budget=60)))
"""


def python(*args):
    env = os.environ | {"OMP_WAIT_POLICY": "PASSIVE"}  # Spinning threads crawl on a busy machine.
    done = subprocess.run(
        [sys.executable, *args], cwd=ROOT, env=env, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.slow
def test_only_contenders_that_agree_are_timed():
    results = json.loads(python("-c", RIGGED))
    assert [name for name in results if "seconds" in results[name]] == ["first", "rounded"]
    for name in "doubled", "swapped", "nan":
        assert "differs from first" in results[name]["failed"]
    assert "ZeroDivisionError" in results["raises"]["failed"]
    assert "died" in results["dies"]["failed"]
    assert results["absent"] == {"skipped": "no such device"}


@pytest.mark.slow
def test_a_partial_run_reports_its_targets_and_keeps_earlier_results(tmp_path):
    path = tmp_path / "results.json"
    earlier = {"section": "overhead", "glibc": "default", "workload": "psum", "contender": "jax"}
    path.write_text(json.dumps([{**earlier, "run": "0"}]))
    selection = ["-w", "tiny-mlp", "-c", "torch.func,fpar,data_parallel", "-g", "default"]
    report = python("-m", "benchmarks", *selection, "-r", "1", "--results", path)
    assert "| Tiny step's speed against torch.func | ≥ 1 | tiny-mlp " in report
    saved = [record["contender"] for record in json.loads(path.read_text())]
    assert saved == ["jax", "torch.func", "fpar", "data_parallel"]


# FSDP2 weights every process equally, so the batch must divide evenly over the cores.
ON_TWO_CORES = """
import os, runpy
os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
runpy.run_module("benchmarks", run_name="__main__")
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="needs os.sched_setaffinity")
def test_the_sharded_step_agrees_with_fsdp2_and_reports_time_and_memory(tmp_path):
    selection = ["-s", "sharded", "-w", "transformer", "-g", "default", "-r", "1"]
    report = python("-c", ON_TWO_CORES, *selection, "--results", tmp_path / "results.json")
    assert "| Sharded step's time over FSDP2's | ≤ 1 | transformer " in report
    assert "| Sharded peak memory over FSDP2's | ≤ 1.1 | transformer " in report
