"""Test fpar on this machine's NVIDIA GPUs, in under ten minutes and with no downloads.

It runs from the checkout, and needs torch, NumPy, pytest, pytest-timeout and pytest-xdist. Every
stage runs, even after one has failed. The exit status is 1 if any failed or ran out of time, and 2
if nothing could run. A missed speed target is only reported.
"""

import argparse
import importlib.util
import os
import platform
import sys
import time
from pathlib import Path

from tests.gpu.stages import ROOT, Stage, run_together

TOTAL_SECONDS = 570
REQUIRED = ["torch", "numpy", "pytest", "pytest_timeout", "xdist"]


def tests(name, *arguments, workers=0, **env):
    # Other installed plugins may warn as they start, and warnings are errors.
    plugins = ["-p", "pytest_timeout", "-p", "xdist.plugin", "-p", "no:cacheprovider"]
    # A signal cannot interrupt a wait for the card, but a worker that exits is replaced.
    timeouts = ["--timeout-method=thread"] if workers else []
    report = ["-q", "--tb=short", "--maxfail=200", "--show-capture=stderr", "--color=no"]
    options = [*plugins, *timeouts, *report, f"-n{workers}"]
    command = [sys.executable, "-m", "pytest", *options, *arguments]
    env = {
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "HF_HUB_OFFLINE": "1",
        # Many processes share the cores.
        "OMP_NUM_THREADS": "2",
        "TORCHINDUCTOR_COMPILE_THREADS": "1",
        **env,
    }
    details = r"^(FAILED|ERROR) |^SKIPPED .*(tests/gpu|could not import)(?!.*more than one card)"
    return Stage(name, command, r"^\d+ \w+.* in [\d.]+s", details, env)


def benchmark(logs):
    options = ["-s", "one-lane,one-lane-queued", "-g", "default", "-r", "5"]
    results = ["--results", logs / "benchmark.json"]
    command = [sys.executable, "-m", "benchmarks", *options, *results]
    return Stage("benchmark", command, r"^\| One accelerator lane", r"^- .*(skipped|failed): ")


def plan(logs):
    """Return groups of stages that may share the cards, each with its time limit in seconds.

    The last group gets all the time that the others have left.
    """
    cores = os.cpu_count() or 1
    # Streams that share one of the card's queues, of which there are 8 by default, cannot race.
    ordering = tests("ordering", "tests/gpu/test_ordering.py", CUDA_DEVICE_MAX_CONNECTIONS="32")
    # Each process of a job has a log in this folder, even if the stage runs out of time.
    nccl = tests("nccl", "tests/gpu/test_nccl.py", f"--basetemp={logs / 'nccl-jobs'}", workers=4)
    others = [
        tests("contract", "tests/contract", workers=max(1, min(8, cores // 2))),
        tests("checkpointing", "tests/gpu/test_checkpointing.py", workers=1),
        tests("host-waits", "tests/gpu/test_host_waits.py", workers=1),
        tests("compile", "tests/gpu/test_compile.py", workers=max(1, min(3, cores // 4))),
        tests("graphs", "tests/gpu/test_graphs.py", workers=1),
    ]
    return [
        ([ordering], 70),
        ([nccl], 140),
        ([benchmark(logs)], 120),
        (others, TOTAL_SECONDS),
    ]


def why_nothing_can_run():
    if missing := [name for name in REQUIRED if importlib.util.find_spec(name) is None]:
        return f"{sys.executable} cannot import {', '.join(missing)}."
    import torch

    if not torch.cuda.is_available():
        return f"torch {torch.__version__} sees no CUDA card."
    return None


def machine():
    import torch

    cards = [torch.cuda.get_device_name(i) for i in range(torch.cuda.device_count())]
    counts = ", ".join(f"{cards.count(name)} x {name}" for name in dict.fromkeys(cards))
    nccl = ".".join(map(str, torch.cuda.nccl.version()))
    return (
        f"{counts}; {os.cpu_count()} cores; {platform.system()} {platform.release()}\n"
        f"Python {platform.python_version()}, torch {torch.__version__}, "
        f"CUDA {torch.version.cuda}, cuDNN {torch.backends.cudnn.version()}, NCCL {nccl}"
    )


def run(groups, logs, deadline):
    """Run the groups in turn, print their output, and return the outcomes."""
    outcomes = []
    for stages, limit in groups:
        print(f"Running {', '.join(stage.name for stage in stages)}", flush=True)
        for outcome in run_together(stages, min(limit, deadline - time.monotonic()), logs):
            print(f"==== {outcome.stage.name} ====\n{outcome.output}", flush=True)
            outcomes.append(outcome)
    return outcomes


def main():
    deadline = time.monotonic() + TOTAL_SECONDS
    names = [stage.name for stages, _ in plan(ROOT) for stage in stages]
    parser = argparse.ArgumentParser("python -m tests.gpu", description=__doc__)
    parser.add_argument("stages", nargs="*", help=f"run only these of: {', '.join(names)}")
    parser.add_argument("--logs", type=Path, default=ROOT / "build" / "gpu", help="a folder")
    args = parser.parse_args()
    if unknown := [name for name in args.stages if name not in names]:
        parser.error(f"{unknown[0]!r} is not one of: {', '.join(names)}")
    if reason := why_nothing_can_run():
        parser.exit(2, f"No GPU test has run: {reason}\n")
    (logs := args.logs.resolve()).mkdir(parents=True, exist_ok=True)
    print(description := machine(), flush=True)
    groups = [
        (chosen, limit)
        for stages, limit in plan(logs)
        if (chosen := [stage for stage in stages if stage.name in (args.stages or names)])
    ]
    outcomes = run(groups, logs, deadline)
    print("==== summary ====", description, *(each.summary() for each in outcomes), sep="\n")
    failed = [each.stage.name for each in outcomes if not each.passed]
    print(f"FAILED: {', '.join(failed)}." if failed else "No stage failed.", f"Logs are in {logs}")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
