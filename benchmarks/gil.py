"""Measure the share of a lane's step for which it holds the GIL: `python -m benchmarks.gil`.

One lane computes the gradient of its shard on one core. A second thread sleeps for random times.
Each sleep is one context switch, and waiting for the GIL afterwards is another, so the share of
sleeps with a second switch is the share of the time for which the lane holds the GIL. Linux only.
"""

import random
import resource
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import torch

import fpar
from benchmarks.workers import CORES
from benchmarks.workloads import WORKLOADS, load

SAMPLES = 2000


def switches() -> int:
    return resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw


def finds_gil_held() -> bool:
    before = switches()
    time.sleep(random.uniform(0.001, 0.005))
    return switches() - before > 1


def share_held(step: Callable[[], object]) -> float:
    step()
    with ThreadPoolExecutor(1) as sampler:
        count = sampler.submit(lambda: sum(finds_gil_held() for _ in range(SAMPLES)))
        while not count.done():
            step()
    return count.result() / SAMPLES


def measure(name: str, compile: bool) -> float:
    work = load(name)
    params, shard = work.detached, work.share(0, CORES)
    step = fpar.grad_and_value(work.functional_loss, devices=["cpu"], compile=compile)
    return share_held(lambda: step(params, shard))


if __name__ == "__main__":
    torch.set_num_threads(1)
    for name in sys.argv[1:] or WORKLOADS:
        print(f"{name}: {measure(name, False):.1%} eager, {measure(name, True):.1%} compiled")
