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

from fpar._lanes import pool, team
from fpar._torch import native

T = TypeVar("T")

# How long an interrupted call waits for lanes that are inside an op, before leaving them to end.
GRACE_SECONDS = 0.5
_abandoned: weakref.WeakSet[Crew] = weakref.WeakSet()


def acquire(lock: Any) -> None:
    """Wait in slices, since not every kind of interrupt wakes a thread that waits for a lock."""
    while not lock.acquire(timeout=0.05):
        pass


class Crew:
    """The threads of one call. The caller's is one of them where it can be."""

    def __init__(self, count: int, on_cpu: int) -> None:
        self.count, self.on_cpu = count, on_cpu
        self.results: dict[int, Any] = {}
        self.errors: dict[int, BaseException] = {}
        self.threads_changed = False  # A lane called set_num_threads, which reaches later threads.
        self._expected = 0  # Lanes on other threads that are not done, started or not.
        self._busy: set[int] = set()  # Those of them that have started.
        self._interruptible: dict[int, int] = {}
        self._stopped = False
        self._lock, self._finished = threading.Lock(), threading.Lock()

    def run(self, job: Callable[[int, bool], Any], abort: Callable[[], None]) -> None:
        """Call `job(i, in_callers_thread)` for each lane, and `abort` on an interrupt."""
        team.end_if_finished()
        threads = torch.get_num_threads()
        each = max(1, threads // (self.on_cpu or self.count))
        # With more than one thread each, the caller's team would shrink and regrow at every call.
        inline = self.count == 1 or each == 1 or not self.on_cpu
        own = 1 if self.count > 1 and self.on_cpu and each == 1 else threads
        teamed = own < threads and team.available()
        serve = functools.partial(self._serve, job, each)
        first = int(inline)
        self._finished.acquire()
        self._expected = self.count - first
        try:
            if teamed:
                member = functools.partial(self._serve_in_team, serve)
                first = team.start(threads, member, self._has_ended)
            if first < self.count:
                partial, rest = functools.partial, range(first, self.count)
                pool.submit([(partial(serve, i), partial(self._done, i)) for i in rest])
            if inline:
                self._serve(job, own, 0, inline=True)
                if isinstance(self.errors.get(0), KeyboardInterrupt):
                    raise self.errors.pop(0)
            if self._expected:
                acquire(self._finished)
        except BaseException:
            self._stop(abort)
            raise
        finally:
            if teamed:
                team.end_soon()
            elif own < threads:
                native.set_thread_count(threads)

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

    def _serve(
        self, job: Callable[[int, bool], Any], threads: int, i: int, inline: bool = False
    ) -> None:
        if not inline:
            self._busy.add(i)
        try:
            if self.count > 1:
                threads = native.set_thread_count(threads)
            self.results[i] = job(i, inline)
        except BaseException as error:
            self.errors[i] = error
        if torch.get_num_threads() != threads:
            self.threads_changed = True

    def _serve_in_team(self, serve: Callable[[int], None], i: int) -> None:
        if i < self.count:
            serve(i)
            self._done(i)

    def _done(self, i: int) -> None:
        if self._stopped:
            self.results.clear()
            self.errors.clear()
        with self._lock:
            self._busy.discard(i)
            self._expected -= 1
            if not self._expected:
                self._finished.release()

    def _has_ended(self) -> bool:
        return not self._expected or (self._stopped and not self._busy)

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


@atexit.register
def _wait_for_abandoned() -> None:
    """A thread that comes back from an op while the interpreter shuts down aborts the process."""
    for crew in list(_abandoned):
        crew.wait(4 * GRACE_SECONDS)
