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

import torch

from fpar._torch.here import here
from fpar._torch.native import function, set_thread_count

_pid = os.getpid()  # The process in which OpenMP's record of its threads is true.
_released = False
_known: set[int] = set()
_MOST_KNOWN = 512  # OpenMP may replace its threads, and each kept state then leaks.
# By the thread that leads a team: what its members run, and whether they have finished.
_teams: dict[int, tuple[Callable[[int], None], Callable[[], bool]]] = {}


def available() -> bool:
    # A forked child inherits OpenMP's record of threads that it does not have.
    return _supported() and os.getpid() == _pid and not function("omp_get_level")()


def start(size: int, member: Callable[[int], None], finished: Callable[[], bool]) -> int:
    """Call `member(i)` on the team's other threads, and return how many the team has.

    This thread goes on as member 0, with one intra-op thread, until the team ends.
    """
    leader = threading.get_ident()
    _teams[leader] = member, finished
    function("GOMP_parallel_start")(_enter, ctypes.c_void_p(leader), size)
    return function("omp_get_num_threads")()


def end_if_finished() -> None:
    """End a team that an interrupt left this thread leading."""
    team = _teams.get(threading.get_ident())
    if team is not None and here.lane is None and team[1]():
        _end()


def end_soon() -> None:
    """End the team, now or once a member that cannot be interrupted, as in a sleep, is back."""
    if (team := _teams.get(threading.get_ident())) is None:
        return
    if team[1]() or threading.current_thread() is not threading.main_thread():
        _end()
        return

    def watch() -> None:
        while not team[1]():
            time.sleep(0.01)
        ctypes.pythonapi.Py_AddPendingCall(_end_in_main_thread, None)

    threading.Thread(target=watch, name="fpar-interrupted", daemon=True).start()


def _end() -> None:
    if function("omp_get_level")():
        function("GOMP_parallel_end", blocking=True)()
    set_thread_count(torch.get_num_threads())  # OpenMP has restored its own count, but not MKL's.
    del _teams[threading.get_ident()]


@ctypes.CFUNCTYPE(None, ctypes.c_void_p)
def _enter(leader: int) -> None:
    if len(_known) < _MOST_KNOWN and (thread := threading.get_native_id()) not in _known:
        # Never released, so that Python keeps this thread's state rather than rebuild it each time.
        _known.add(thread)
        ctypes.pythonapi.PyGILState_Ensure()
    _teams[leader][0](function("omp_get_thread_num")())


@ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p)
def _end_in_main_thread(_: None) -> int:
    end_if_finished()
    return 0


@functools.cache
def _supported() -> bool:
    if sys.platform != "linux" or not function("GOMP_parallel_start"):
        return False
    if function("omp_pause_resource_all"):
        os.register_at_fork(before=_release, after_in_child=_start_afresh)
    return True


def _release() -> None:
    """Let the team go before a fork, or the child's first parallel op would wait for it."""
    global _released
    _released = available() and function("omp_pause_resource_all", blocking=True)(1) == 0


def _start_afresh() -> None:
    global _pid
    if _released:
        _pid = os.getpid()
        _known.clear()
