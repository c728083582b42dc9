"""Start a job on this machine from a running program, such as a notebook's kernel."""

from __future__ import annotations

import ctypes
import os
import pickle
import shutil
import signal
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection as Pipe
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess
from typing import Any, NamedTuple, TypeVar, cast

from fpar._devices.discovery import accelerators, devices
from fpar._trees.leaves import is_integer
from fpar.distributed import _job as job
from fpar.distributed import _rendezvous as rendezvous
from fpar.distributed._connection import JobError

T = TypeVar("T")

MAX_PROCESSES = 256
# How long to wait for a process to exit, or for it to report the error that caused another's.
_GRACE_SECONDS = 3.0
# The name of the loopback interface, where it is not "lo0" as on macOS and the BSDs.
_LOOPBACK = {"linux": "lo", "win32": "Loopback Pseudo-Interface 1"}
_PR_SET_PDEATHSIG = 1


class _Outcome(NamedTuple):
    """What a process sends to its parent when it has finished."""

    value: bytes | None  # The pickled result or exception. None if the exception was not pickled.
    trace: str | None = None  # The formatted traceback if the process failed, and otherwise None.
    secondary: bool = False  # Whether it failed only because another process did.


def launch(fn: Callable[..., T], *args: Any, processes: int) -> list[T]:
    """Run `fn(*args)` in new processes that form one job, and return a list of their results.

    >>> total = lambda x: fpar.reduce(fpar.scatter(x)).item()
    >>> fpar.distributed.launch(total, torch.tensor([1, 2]), processes=2)
    [3, 3]

    Use this to start a job on this machine without `torchrun`, for example from a notebook. The
    results are in the order of `process_index`.

    Each process has already joined the job when `fn` starts. The job listens only on the loopback
    interface. If a process raises, the others are stopped and its exception is raised here. No
    process outlives this call or the calling process.

    This needs the `launch` extra: `pip install cloudpickle loky`.

    Args:
        fn: The function to run. It is sent by value, so it may be a lambda or come from a
            notebook's cell.
        *args: The function's arguments. Each process gets a copy.
        processes: The number of processes, from 1 to 256. Each gets an accelerator if there are
            enough for all, and otherwise a share of the CPU's cores.
    """
    if not callable(fn):
        raise TypeError(f"launch: fn must be callable, not a {type(fn).__name__}.")
    if not is_integer(processes) or not 1 <= processes <= MAX_PROCESSES:
        error = ValueError if is_integer(processes) else TypeError
        raise error(f"launch: processes is {processes!r:.60}. Use 1 to {MAX_PROCESSES}.")
    try:
        import cloudpickle
        from loky.backend import get_context
    except ImportError as missing:
        raise ImportError(f"launch: {missing}. Run pip install cloudpickle loky.") from missing
    task = cloudpickle.dumps((fn, args))
    # Unlike multiprocessing, loky neither forks nor runs the main script again in each process.
    context = get_context("loky")
    workers: dict[Pipe, BaseProcess] = {}  # In order of rank, keyed by the parent's end of a pipe.
    with tempfile.TemporaryDirectory(prefix="fpar-", ignore_cleanup_errors=True) as folder:
        with open(os.path.join(folder, "task"), "wb") as file:
            file.write(task)
        try:
            for rank in range(processes):
                ours, theirs = context.Pipe()
                env = _environment(rank, processes)
                workers[ours] = context.Process(target=_worker_main, args=(theirs, folder), env=env)
                workers[ours].start()
                theirs.close()
            results = _results(workers)
            for worker in workers.values():
                worker.join(_GRACE_SECONDS)
            return results
        finally:
            _stop(workers)


def _environment(rank: int, size: int) -> dict[str, str]:
    """Return the environment variables for one process, with the names that `torchrun` uses."""
    threads = max(1, len(devices("cpu")) // size)
    loopback = _LOOPBACK.get(sys.platform, "lo0")
    return {
        **dict.fromkeys(["RANK", "LOCAL_RANK"], str(rank)),
        **dict.fromkeys(["WORLD_SIZE", "LOCAL_WORLD_SIZE"], str(size)),
        **dict.fromkeys(["GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"], loopback),
        "OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", str(threads)),
    }


def _results(workers: dict[Pipe, BaseProcess]) -> list[Any]:
    """Wait for every process's result, or raise the error that caused the job to fail."""
    outcomes: dict[int, _Outcome] = {}
    pending, deadline = {pipe: rank for rank, pipe in enumerate(workers)}, float("inf")
    while pending and time.monotonic() < deadline:
        for pipe in cast("list[Pipe]", wait(list(pending), 0.1)):
            rank = pending.pop(pipe)
            outcome = outcomes[rank] = _receive(pipe, workers[pipe], rank)
            if outcome.trace is not None:
                # Stop at once for an original error. For a secondary one, wait for its cause.
                deadline = min(deadline, time.monotonic() + _GRACE_SECONDS * outcome.secondary)
    if failed := [rank for rank, outcome in outcomes.items() if outcome.trace is not None]:
        rank = min(failed, key=lambda rank: (outcomes[rank].secondary, rank))
        raise _exception(outcomes[rank], rank)
    return [pickle.loads(outcomes[rank].value or b"") for rank in range(len(workers))]


def _receive(pipe: Pipe, worker: BaseProcess, rank: int) -> _Outcome:
    try:
        return pipe.recv()
    except (EOFError, OSError):
        worker.join(_GRACE_SECONDS)
        raise RuntimeError(
            f"launch: process {rank} died, with exit code {worker.exitcode}."
        ) from None


def _exception(outcome: _Outcome, rank: int) -> BaseException:
    """Return a process's exception with its traceback as a note, or else a `RuntimeError`."""
    note = f"launch: raised in process {rank}:\n{outcome.trace}"
    try:
        error = pickle.loads(outcome.value or b"")
    except Exception:
        return RuntimeError(note)
    error.__notes__ = [*getattr(error, "__notes__", ()), note]
    return error


def _stop(workers: dict[Pipe, BaseProcess]) -> None:
    """Kill the processes that are still running, and release their resources."""
    started = [worker for worker in workers.values() if worker.pid is not None]
    for worker in started:
        if worker.exitcode is None:
            assert worker.pid is not None
            # Windows has no SIGKILL, and ends a process at once on SIGTERM. It denies access to
            # one that is already exiting.
            with suppress(ProcessLookupError, PermissionError):
                os.kill(worker.pid, getattr(signal, "SIGKILL", signal.SIGTERM))
    for worker in started:
        worker.join()
    for pipe in workers:
        pipe.close()


def _worker_main(pipe: Pipe, folder: str) -> None:
    """Join the job, run the task that is stored in `folder`, and send the outcome to the parent."""
    import cloudpickle

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent gets Ctrl-C too, and stops us.
    _die_with_parent(pipe, folder)
    size, failure = int(os.environ["WORLD_SIZE"]), None
    try:
        rendezvous.use_file(os.path.join(folder, "store"), size)
        job.init(backend=None if size <= len(accelerators()) else "gloo")
        with open(os.path.join(folder, "task"), "rb") as file:
            fn, args = pickle.load(file)
        outcome = _Outcome(cloudpickle.dumps(fn(*args)))
        job.shutdown()  # It may have an error to report from the last calls.
    except BaseException as error:
        failure, value = error, None
        with suppress(Exception):
            value = cloudpickle.dumps(error) if isinstance(error, Exception) else None
        secondary = isinstance(error, JobError) or hasattr(error, "raised_in_process")
        outcome = _Outcome(value, traceback.format_exc(), secondary)
    sys.stdout.flush()
    pipe.send(outcome)
    job.leave(failure)


def _die_with_parent(pipe: Pipe, folder: str) -> None:
    """Make this process exit if its parent dies."""

    def watch() -> None:
        wait([pipe])  # The parent never writes, so this returns only when its end has closed.
        shutil.rmtree(folder, ignore_errors=True)
        os._exit(1)

    threading.Thread(target=watch, name="fpar-parent", daemon=True).start()
    if sys.platform == "linux":  # Unlike the thread, this works while a C call holds the GIL.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
