"""A pool of threads that run lanes. It grows to the largest number of lanes ever run at once."""

from __future__ import annotations

import heapq
import itertools
import os
import threading
from collections.abc import Callable, Sequence
from queue import SimpleQueue

LaneFunction = Callable[[int], None]
_Task = tuple[int, LaneFunction, LaneFunction]  # A lane, and the `run` and `finish` of `submit`.


class _Pool:
    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.numbers = itertools.count()
        # A heap of the idle threads' numbers and queues. The lowest numbers are taken first, so
        # that a lane gets the same thread, with its warm caches, in every call.
        self.idle: list[tuple[int, SimpleQueue[_Task]]] = []

    def serve(self, number: int, queue: SimpleQueue[_Task]) -> None:
        """Run the tasks that arrive in one thread's queue, for ever."""
        while True:
            lane, run, finish = queue.get()
            run(lane)
            # Become idle before `finish` wakes the caller. Otherwise the caller's next call could
            # find no idle thread, and would start a new one.
            with self.lock:
                heapq.heappush(self.idle, (number, queue))
            finish(lane)
            del run, finish  # An idle thread must not keep the call alive.


_pool = _Pool()


def submit(lanes: Sequence[int], run: LaneFunction, finish: LaneFunction) -> None:
    """Call `run(lane)` and then `finish(lane)` on a separate thread for each lane.

    This returns without waiting. Neither function may raise.
    """
    queues: list[SimpleQueue[_Task]] = []
    with _pool.lock:
        while _pool.idle and len(queues) < len(lanes):
            queues.append(heapq.heappop(_pool.idle)[1])
    while len(queues) < len(lanes):
        queues.append(SimpleQueue())
        number = next(_pool.numbers)
        args = number, queues[-1]
        threading.Thread(target=_pool.serve, args=args, name=f"fpar-{number}", daemon=True).start()
    for queue, lane in zip(queues, lanes):
        queue.put((lane, run, finish))


if hasattr(os, "register_at_fork"):
    # A forked child has none of the parent's threads, so it starts with an empty pool.
    os.register_at_fork(after_in_child=_pool.__init__)  # type: ignore[misc]
