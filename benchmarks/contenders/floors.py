"""What is left of a step's time with none of fpar's code, or with nothing shared at all."""

import copy
import ctypes
import functools
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.func import functional_call

from benchmarks.contenders.training import training
from benchmarks.workers import CORES, Run, Unavailable
from benchmarks.workloads import load


def on_team(job: Callable[[int], Any]) -> Callable[[], list[Any]]:
    """A function that runs `job` once on each OpenMP thread, with no checks and no context."""
    try:
        omp = ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / "libtorch_cpu.so"))
        parallel, quick = omp.GOMP_parallel, ctypes.PyDLL(omp._name)
    except (OSError, AttributeError) as error:
        raise Unavailable("torch does not use GNU OpenMP here") from error
    results: dict[int, Any] = {}
    known: set[int] = {0}

    @ctypes.CFUNCTYPE(None, ctypes.c_void_p)
    def member(_: None) -> None:
        if (lane := quick.omp_get_thread_num()) not in known:
            known.add(lane)
            ctypes.pythonapi.PyGILState_Ensure()  # Keeps the thread's Python state between calls.
        torch.get_num_threads()  # Lets torch set the thread up first.
        quick.omp_set_num_threads(1)
        results[lane] = job(lane)

    def run() -> list[Any]:
        parallel(member, None, CORES, 0)
        return [results.pop(lane) for lane in range(CORES)]

    return run


def bare_lanes(name: str, *, functional: bool = False, twice: bool = False) -> Run:
    """A training step on threads, with a twin of the model and a shard made ready for each.

    Args:
        functional: Run the function that fpar and torch.func are given, through torch's own
            `functional_call`, on a copy of the shard.
        twice: Wait for all lanes between forward and backward, as a later `.backward()` must.
    """
    work = load(name)
    named, params = work.params, list(work.model.parameters())
    twins = [copy.deepcopy(work.model, {id(p): p for p in params}) for _ in range(CORES)]
    shares = [work.share(lane, CORES) for lane in range(CORES)]
    losses: list[Tensor] = []

    def loss(lane: int) -> Tensor:
        if (twin := twins[lane]).training != work.model.training:
            twin.train(work.model.training)
        if not functional:
            return work.loss(twin, shares[lane]) / CORES
        forward = lambda *args, **kwargs: functional_call(twin, named, args, kwargs)
        return work.loss(forward, tuple(x.clone() for x in shares[lane])) / CORES

    forward = on_team(loss)
    run = on_team(lambda lane: torch.autograd.grad(losses[lane] if twice else loss(lane), params))

    def backward() -> None:
        if twice:
            losses[:] = forward()
        for param, first, *others in zip(params, *run()):
            for other in others:
                first.add_(other)
            param.grad = first

    return training(work, backward)


def bare_call(name: str) -> Run:
    """Wake the threads to do nothing, or to meet once while the last of them adds and copies."""
    shards = torch.arange(CORES * 4.0).chunk(CORES)
    sums: list[Tensor] = []

    def add() -> None:
        total = functools.reduce(torch.add, shards)
        sums[:] = total, *(total.clone() for _ in shards[1:])

    meeting = threading.Barrier(CORES, add)
    return Run(on_team(lambda lane: meeting.wait() if name == "psum" else None))


def limit(name: str) -> Run:
    """The gradient of one lane's share on one core."""
    torch.set_num_threads(1)
    work = load(name)
    share = work.share(0, CORES)
    return Run(training(work, lambda: work.loss(work.model, share).backward(), optimize=False).step)
