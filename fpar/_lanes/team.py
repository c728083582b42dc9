"""Run lanes on torch's own OpenMP threads.

After a multi-threaded op, such as an optimizer's, those threads spin for a while and would take
the cores from lanes on other threads. As lanes themselves, they are awake and ready instead.
"""

from __future__ import annotations

import ctypes
import functools
import os
import sys
import threading
import time
from collections.abc import Callable

from fpar._torch.native import function

_PID = os.getpid()
_members: dict[int, Callable[[int], None]] = {}  # By the thread that leads the team.


def available() -> bool:
    # A forked child inherits OpenMP's record of threads that it does not have.
    return _supported() and os.getpid() == _PID and not function("omp_get_level")()


def start(size: int, member: Callable[[int], None]) -> int:
    """Call `member(i)` on the team's other threads, and return how many the team has.

    This thread goes on as member 0, and must call `end`.
    """
    leader = threading.get_ident()
    _members[leader] = member
    function("GOMP_parallel_start")(_enter, ctypes.c_void_p(leader), size)
    return function("omp_get_num_threads")()


def end() -> None:
    """Wait for the other members, if there is a team, and get this thread's full count back."""
    if function("omp_get_level")():
        function("GOMP_parallel_end", blocking=True)()
    _members.pop(threading.get_ident(), None)


def end_when(finished: Callable[[], bool]) -> None:
    """`end`, without waiting for a member that cannot be interrupted, as in a long sleep."""
    if finished() or threading.current_thread() is not threading.main_thread():
        end()
        return

    def watch() -> None:
        while not finished():
            time.sleep(0.01)
        ctypes.pythonapi.Py_AddPendingCall(_end_in_main_thread, None)

    threading.Thread(target=watch, name="fpar-interrupted", daemon=True).start()


@ctypes.CFUNCTYPE(None, ctypes.c_void_p)
def _enter(leader: int) -> None:
    _members[leader](function("omp_get_thread_num")())


@ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p)
def _end_in_main_thread(_: None) -> int:
    end()
    return 0


@functools.cache
def _supported() -> bool:
    if sys.platform != "linux" or not function("GOMP_parallel_start"):
        return False
    if pause := function("omp_pause_resource_all", blocking=True):
        # Let the team go before a fork, or the child's first parallel op would wait for it.
        os.register_at_fork(before=lambda: available() and pause(1))
    return True
