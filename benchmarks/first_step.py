"""Time the first step with `compile=True` in a new process: `python -m benchmarks.first_step`.

Each workload runs with an empty cache on disk, and then again with the cache that this has left.
"""

import multiprocessing
import os
import sys
import tempfile
import time

import fpar
from benchmarks.workloads import WORKLOADS, load


def first_step(name: str) -> float:
    work = load(name)
    step = fpar.grad_and_value(work.functional_loss, devices=fpar.devices("cpu"), compile=True)
    start = time.perf_counter()
    step(work.detached, work.batch)
    return time.perf_counter() - start


def in_new_process(name: str) -> float:
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(first_step, (name,))


if __name__ == "__main__":
    for name in sys.argv[1:] or WORKLOADS:
        with tempfile.TemporaryDirectory() as cache:
            # Inductor keeps its precompiled headers in the folder for temporary files.
            os.environ["TORCHINDUCTOR_CACHE_DIR"] = os.environ["TMPDIR"] = cache
            print(f"{name}: {in_new_process(name):.0f} s cold, {in_new_process(name):.1f} s warm")
