"""Run one job for each lane concurrently, and stop the jobs on Ctrl-C."""

from __future__ import annotations

import atexit
import ctypes
import functools
import threading
import time
import warnings
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from fpar._torch import native
from fpar._workers import pool, team
from fpar._workers.event import SpinEvent

A = TypeVar("A")
T = TypeVar("T")

# A lane cannot be interrupted while it is inside an op. An interrupted call waits this long for
# such lanes, and then leaves them to finish in the background.
GRACE_SECONDS = 0.5
_interrupted: weakref.WeakSet[Executor] = weakref.WeakSet()
_has_warned_of_threads = False


class Executor:
    """Runs the lanes of one call, each on its own thread.

    Where possible, lane 0 runs on the caller's thread and the other lanes run on that thread's
    OpenMP team. The thread pool runs the remaining lanes.

    Args:
        job: Called as `job(executor, i, in_callers_thread)` for each lane `i`.
        count: The number of lanes.
        on_cpu: How many of the lanes compute on the CPU. They divide the intra-op threads.

    Attributes:
        results: What each job returned, or None if it raised.
        errors: The exceptions that the jobs raised, by lane.
        finished: The event on which the caller waits for the lanes on other threads.
    """

    def __init__(self, job: Callable[[Executor, int, bool], Any], count: int, on_cpu: int) -> None:
        self._job, self._count, self._on_cpu = job, count, on_cpu
        self.results: list[Any] = [None] * count
        self.errors: dict[int, BaseException] = {}
        self.finished = SpinEvent()
        self._lock = threading.Lock()
        self._threads_per_lane = 1
        self._is_over_limit = False  # Whether a lane's number of threads could not be set.
        self._unfinished = 0  # The number of lanes on other threads that are not done yet.
        self._running: set[int] = set()  # Those of the unfinished lanes that have started.
        self._interruptible: dict[int, int] = {}  # The thread id of each lane in `interruptible`.
        self._stopped = False
        # Whether a job called `torch.set_num_threads`, which also affects threads created later.
        self._threads_changed = False

    def run(self, abort: Callable[[], None]) -> None:
        """Run all the jobs and wait for them.

        On an interrupt this calls `abort`, which must wake any lanes that are waiting for each
        other. It then raises `KeyboardInterrupt` in the lanes, and re-raises in the caller.
        """
        if team.running:
            team.end_if_finished()
        count, threads = self._count, torch.get_num_threads()
        self._threads_per_lane, callers_threads = _divide_threads(threads, count, self._on_cpu)
        use_team = 0 < callers_threads < threads and team.available()
        first_pooled = 1 if callers_threads else 0
        self._unfinished = count - first_pooled
        try:
            if use_team:
                first_pooled = team.start(threads, self)
                if first_pooled >= count:
                    # Let the team's threads take the GIL while they are still awake. Otherwise they
                    # would fall asleep while lane 0 starts up.
                    self.finished.yield_gil()
            if first_pooled < count:
                pool.submit(range(first_pooled, count), self._run_job, self._finish_job)
            if callers_threads:
                self._run_job(0, callers_threads)
                if self.errors and isinstance(self.errors.get(0), KeyboardInterrupt):
                    raise self.errors.pop(0)
            if self._unfinished:
                self.finished.wait(spin=callers_threads > 0 and count <= threads)
        except BaseException:
            self._stop(abort)
            raise
        finally:
            if use_team:
                team.end_soon()
            elif 0 < callers_threads < threads:
                native.set_thread_count(threads)
            if self._threads_changed:
                torch.set_num_threads(threads)
        if self._is_over_limit and self._on_cpu:
            _warn_of_threads(count, threads)

    def interruptible(self, i: int, work: Callable[[A], T], lane: A) -> T:
        """Return `work(lane)`, and allow Ctrl-C to raise in lane `i` while it runs.

        An interrupt is forwarded to a lane only inside this method, so it cannot cut short the
        job's clean-up.
        """
        try:
            self._interruptible[i] = threading.get_ident()
            if self._stopped:
                raise KeyboardInterrupt
            return work(lane)
        finally:
            with self._lock:
                self._interruptible.pop(i, None)

    def run_member(self, i: int) -> None:
        """Run lane `i` on thread `i` of the OpenMP team, which may have threads to spare."""
        if i < self._count:
            self._run_job(i)
            self._finish_job(i)

    def has_ended(self) -> bool:
        """Return whether all other threads are done, or after an interrupt, none is running."""
        return not self._unfinished or (self._stopped and not self._running)

    def clear(self) -> None:
        """Drop the results and errors, so that the executor does not keep them alive."""
        self.results = [None] * self._count
        self.errors.clear()

    def wait(self, seconds: float) -> None:
        """Wait at most `seconds` for the lanes that are still running after an interrupt."""
        deadline = time.monotonic() + seconds
        while self._running and time.monotonic() < deadline:
            time.sleep(0.001)

    def _run_job(self, i: int, callers_threads: int = 0) -> None:
        """Run lane `i`'s job on the current thread, and store its result or its exception.

        `callers_threads` is the number of intra-op threads to use if this is the caller's thread.
        It is 0 on any other thread.
        """
        if not callers_threads:
            self._running.add(i)
        threads = callers_threads or self._threads_per_lane
        try:
            if self._count > 1 and not native.set_thread_count(threads):
                threads, self._is_over_limit = torch.get_num_threads(), True
            self.results[i] = self._job(self, i, callers_threads > 0)
        except BaseException as error:
            self.errors[i] = error
        if torch.get_num_threads() != threads:
            self._threads_changed = True

    def _finish_job(self, i: int) -> None:
        """Count a lane on another thread as done, and wake the caller if it was the last."""
        if self._stopped:
            self.clear()
        with self._lock:
            self._running.discard(i)
            unfinished = self._unfinished = self._unfinished - 1
        if not unfinished:
            self.finished.set()

    def _stop(self, abort: Callable[[], None]) -> None:
        """Raise `KeyboardInterrupt` in the lanes on other threads, and give them time to end."""
        self._stopped = True
        abort()
        with self._lock:
            for thread in set(self._interruptible.values()) - {threading.get_ident()}:
                raise_in = ctypes.pythonapi.PyThreadState_SetAsyncExc
                raise_in(ctypes.c_ulong(thread), ctypes.py_object(KeyboardInterrupt))
        _interrupted.add(self)
        self.wait(GRACE_SECONDS)


@functools.lru_cache(maxsize=64)
def _divide_threads(threads: int, count: int, on_cpu: int) -> tuple[int, int]:
    """Divide the caller's intra-op threads among `count` lanes.

    Returns the number of intra-op threads for a lane on another thread, and the number for the lane
    on the caller's thread. The second number is 0 if the caller's thread should not run a lane.
    """
    per_lane = max(1, threads // (on_cpu or count))
    if count == 1 or not on_cpu:
        return per_lane, threads
    # If the caller's thread ran a lane with several intra-op threads, its OpenMP team would shrink
    # and grow again in every call.
    return per_lane, 1 if per_lane == 1 else 0


def _warn_of_threads(lanes: int, threads: int) -> None:
    global _has_warned_of_threads
    if not _has_warned_of_threads:
        _has_warned_of_threads = True
        warnings.warn(
            f"fpar: this build of torch does not let fpar limit a lane's intra-op threads, so each "
            f"of the {lanes} CPU lanes may use all {threads} and they will compete for the cores. "
            "Results are not affected. Call torch.set_num_threads(1) before the first call, and "
            'pass devices=fpar.devices("cpu", 4) or another small number of lanes.',
            stacklevel=2,
        )


@atexit.register
def _wait_for_interrupted_lanes() -> None:
    """Give interrupted lanes time to end before the interpreter shuts down.

    A thread that returns from an op during the shutdown would abort the process.
    """
    for executor in list(_interrupted):
        executor.wait(4 * GRACE_SECONDS)
