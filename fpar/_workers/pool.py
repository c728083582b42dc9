"""Threads that wait for lanes to run. The pool grows to the most lanes ever run at once."""

from __future__ import annotations

import heapq
import itertools
import os
import threading
from collections.abc import Callable
from queue import SimpleQueue

Job = Callable[[], None]


class _Pool:
    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.numbers = itertools.count()
        # Lowest first, so that a lane meets the same thread, and its caches, in each call.
        self.idle: list[tuple[int, SimpleQueue[tuple[Job, Job]]]] = []

    def serve(self, number: int, inbox: SimpleQueue[tuple[Job, Job]]) -> None:
        while True:
            job, done = inbox.get()
            job()
            with self.lock:  # Before `done`, or the next call would find no thread and start one.
                heapq.heappush(self.idle, (number, inbox))
            del job
            done()
            del done


_pool = _Pool()


def submit(jobs: list[tuple[Job, Job]]) -> None:
    """Start each job on a thread of its own, and call its partner afterwards. Neither may raise."""
    with _pool.lock:
        inboxes = [heapq.heappop(_pool.idle)[1] for _ in range(min(len(jobs), len(_pool.idle)))]
    while len(inboxes) < len(jobs):
        inboxes.append(SimpleQueue())
        number = next(_pool.numbers)
        args = number, inboxes[-1]
        threading.Thread(target=_pool.serve, args=args, name=f"fpar-{number}", daemon=True).start()
    for inbox, job in zip(inboxes, jobs):
        inbox.put(job)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pool.__init__)  # type: ignore[misc]
