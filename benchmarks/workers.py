"""Give a contender processes of its own, which sleep until it is their turn.

Contenders in one process would disturb each other: extra threads stop OpenMP's workers spinning,
and glibc tunes its thresholds to whatever ran before. The workers are forked from a parent that
has imported torch but never computed with it, so each starts as a new script would. Nor has it
imported fpar, which would then see the fork and keep its lanes off OpenMP's threads.
"""

import multiprocessing
import os
import resource
import statistics
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from typing import Any

import numpy as np
import torch
import torch._dynamo  # Every optimizer imports this; doing so before the fork saves seconds.
import torch.distributed as dist

CORES = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
PATIENCE = 600  # Seconds to wait for a reply, a model's download included.


class Unavailable(Exception):
    """This machine lacks something that the contender needs."""


class Failed(Exception):
    """The contender raised, died or gave a wrong answer."""


@dataclass
class Run:
    """A step to time, and the arrays on which it must agree with its rivals, if there are any."""

    step: Callable[[], object]
    answer: Callable[[], Iterable[Any]] = tuple


@dataclass
class Contender:
    """Builds a `Run` from a workload's name; `gloo` does so in one process for each core."""

    build: Callable[[str], Run]
    gloo: bool = False


def peak_bytes() -> int:
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def page_faults() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt


def digest(array: Any) -> tuple[float, np.ndarray]:
    """An array's norm and about a thousand of its entries: whole gradients are slow to send."""
    if isinstance(array, torch.Tensor):
        array = array.detach().cpu()
    flat = np.asarray(array).reshape(-1)
    squares = np.einsum("i,i", flat, flat, dtype=np.float64)
    return float(np.sqrt(squares)), flat[:: len(flat) // 1000 | 1].copy()


def time_steps(step: Callable[[], object], count: int) -> tuple[float, float]:
    """The median seconds and mean page faults of a step."""
    if count > 4:
        step()  # Wakes the threads and refills the caches, which only short steps notice.
    times, faults = [], page_faults()
    for _ in range(count):
        start = time.perf_counter()
        step()
        times.append(time.perf_counter() - start)
    return statistics.median(times), (page_faults() - faults) / count


def join_gloo(rank: int, folder: str) -> None:
    torch.set_num_threads(1)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo" if sys.platform == "linux" else "lo0"
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=CORES)


def serve(pipe: Connection, contender: Contender, workload: str, rank: int, folder: str) -> None:
    try:
        assert "fpar" not in sys.modules, "fpar was imported before the fork"
        if contender.gloo:
            join_gloo(rank, folder)
        run = contender.build(workload)
        built = peak_bytes()
        pipe.send([digest(array) for array in run.answer()])
        parent = multiprocessing.parent_process()
        assert parent is not None
        while pipe in wait([pipe, parent.sentinel]):
            seconds, faults = time_steps(run.step, pipe.recv())
            pipe.send((seconds, faults, peak_bytes(), peak_bytes() - built))
    except Unavailable as error:
        pipe.send(error)
    except Exception:
        pipe.send(Failed(traceback.format_exc()))


@dataclass
class Sample:
    """One turn: the slowest process's step time, and totals over the processes."""

    seconds: float
    faults: float
    peak: int
    growth: int


class Team:
    """The processes of one contender."""

    def __init__(self, contender: Contender, workload: str) -> None:
        context = multiprocessing.get_context("fork")
        self.folder = tempfile.TemporaryDirectory()
        self.pipes, self.processes = [], []
        for rank in range(CORES if contender.gloo else 1):
            ours, theirs = context.Pipe()
            args = theirs, contender, workload, rank, self.folder.name
            process = context.Process(target=serve, args=args, daemon=True)
            process.start()
            theirs.close()
            self.pipes.append(ours)
            self.processes.append(process)

    def replies(self) -> list[Any]:
        """One reply from each process. The first ones are the digests of their answers."""
        replies = []
        pending: list[Any] = list(self.pipes)
        while pending:
            ready = wait(pending, PATIENCE)
            if not ready:
                raise Failed(f"no reply in {PATIENCE} s")
            pipe = pending.pop(pending.index(ready[0]))
            try:
                reply = pipe.recv()
            except EOFError:
                raise Failed("its process died") from None
            if isinstance(reply, Exception):
                raise reply
            replies.append(reply)
        return replies

    def time(self, count: int) -> Sample:
        for pipe in self.pipes:
            pipe.send(count)
        seconds, *amounts = zip(*self.replies())
        return Sample(max(seconds), *map(sum, amounts))

    def close(self) -> None:
        for process in self.processes:
            process.kill()
            process.join()
        self.folder.cleanup()
