"""Run one job for each lane, all at once, and stop them on Ctrl-C."""

from __future__ import annotations

import atexit
import ctypes
import functools
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from fpar._torch import native
from fpar._workers import pool, team
from fpar._workers.event import SpinEvent

T = TypeVar("T")

# How long an interrupted call waits for lanes that are inside an op, before leaving them to end.
GRACE_SECONDS = 0.5
_abandoned: weakref.WeakSet[Executor] = weakref.WeakSet()


class Executor:
    """The threads of one call. The caller's is one of them where it can be.

    Args:
        job: Called as `job(crew, i, in_callers_thread)` for each lane.
        on_cpu: How many of the lanes share out the intra-op threads.
    """

    _stopped = False
    _threads_changed = False  # A lane called set_num_threads, which reaches later threads.

    def __init__(self, job: Callable[[Executor, int, bool], Any], count: int, on_cpu: int) -> None:
        self._job, self._count, self._on_cpu = job, count, on_cpu
        self.results: list[Any] = [None] * count
        self.errors: dict[int, BaseException] = {}
        self._busy: set[int] = set()  # Lanes on other threads that have started and are not done.
        self._interruptible: dict[int, int] = {}
        self._lock, self.finished = threading.Lock(), SpinEvent()

    def run(self, abort: Callable[[], None]) -> None:
        """Do the jobs, and call `abort` on an interrupt."""
        if team.running:
            team.end_if_finished()
        count, threads = self._count, torch.get_num_threads()
        self._each, own = _share_out(threads, count, self._on_cpu)
        teamed = own and own < threads and team.available()
        first = 1 if own else 0
        self._expected = count - first  # Lanes on other threads that are not done, started or not.
        try:
            if teamed:
                first = team.start(threads, self)
                if first >= count:  # They are awake now, and would sleep while this lane began.
                    self.finished.linger()
            if first < count:
                partial, rest = functools.partial, range(first, count)
                pool.submit([(partial(self._serve, i), partial(self._done, i)) for i in rest])
            if own:
                self._serve(0, own)
                if self.errors and isinstance(self.errors.get(0), KeyboardInterrupt):
                    raise self.errors.pop(0)
            if self._expected:
                self.finished.wait(spin=own > 0 and count <= threads)
        except BaseException:
            self._stop(abort)
            raise
        finally:
            if teamed:
                team.end_soon()
            elif own and own < threads:
                native.set_thread_count(threads)
            if self._threads_changed:
                torch.set_num_threads(threads)

    def interruptible(self, i: int, work: Callable[[Any], T], lane: Any) -> T:
        """Call `work` so that `_stop` can raise in it, and in none of the clean-up around it."""
        try:
            self._interruptible[i] = threading.get_ident()
            if self._stopped:
                raise KeyboardInterrupt
            return work(lane)
        finally:
            with self._lock:
                self._interruptible.pop(i, None)

    def serve_in_team(self, i: int) -> None:
        if i < self._count:
            self._serve(i)
            self._done(i)

    def has_ended(self) -> bool:
        return not self._expected or (self._stopped and not self._busy)

    def forget(self) -> None:
        """Let go of the results and errors."""
        self.results = [None] * self._count
        self.errors.clear()

    def _serve(self, i: int, own: int = 0) -> None:
        """Do a job: in the caller's thread, with `own` intra-op threads, or else in another."""
        if not own:
            self._busy.add(i)
        threads = own or self._each
        try:
            if self._count > 1:
                threads = native.set_thread_count(threads)
            self.results[i] = self._job(self, i, own > 0)
        except BaseException as error:
            self.errors[i] = error
        if torch.get_num_threads() != threads:
            self._threads_changed = True

    def _done(self, i: int) -> None:
        if self._stopped:
            self.forget()
        with self._lock:
            self._busy.discard(i)
            left = self._expected = self._expected - 1
        if not left:
            self.finished.open()

    def _stop(self, abort: Callable[[], None]) -> None:
        self._stopped = True
        abort()
        with self._lock:
            for thread in set(self._interruptible.values()) - {threading.get_ident()}:
                raise_in = ctypes.pythonapi.PyThreadState_SetAsyncExc
                raise_in(ctypes.c_ulong(thread), ctypes.py_object(KeyboardInterrupt))
        _abandoned.add(self)
        self.wait(GRACE_SECONDS)

    def wait(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while self._busy and time.monotonic() < deadline:
            time.sleep(0.001)


@functools.lru_cache(maxsize=64)
def _share_out(threads: int, count: int, on_cpu: int) -> tuple[int, int]:
    """The intra-op threads for each lane, and for the caller's thread as one, or 0 if it is not."""
    each = max(1, threads // (on_cpu or count))
    if count == 1 or not on_cpu:
        return each, threads
    # With more than one thread each, the caller's team would shrink and regrow at every call.
    return each, int(each == 1)


@atexit.register
def _wait_for_abandoned() -> None:
    """A thread that comes back from an op while the interpreter shuts down aborts the process."""
    for executor in list(_abandoned):
        executor.wait(4 * GRACE_SECONDS)
