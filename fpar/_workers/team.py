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
from typing import Protocol

import torch

from fpar._torch.here import here
from fpar._torch.native import blocking, holding, set_thread_count


class Members(Protocol):
    """What a team's threads do."""

    def serve_in_team(self, i: int) -> None: ...

    def has_ended(self) -> bool: ...


_pid = os.getpid()  # The process in which OpenMP's record of its threads is true.
_released = False
_thread = threading.local()
_kept = 0
_MOST_KEPT = 512  # OpenMP may replace its threads, and each kept state then leaks.
running: dict[int, Members] = {}  # By the thread that leads each team.


def available() -> bool:
    # A forked child inherits OpenMP's record of threads that it does not have.
    return _supported() and os.getpid() == _pid and not holding.omp_get_level()


def start(size: int, members: Members) -> int:
    """Set the team's other threads to work, and return how many the team has.

    This thread goes on as member 0, with one intra-op thread, until the team ends.
    """
    leader = threading.get_ident()
    running[leader] = members
    holding.GOMP_parallel_start(_enter, ctypes.c_void_p(leader), size)
    return holding.omp_get_num_threads()


def end_if_finished() -> None:
    """End a team that an interrupt left this thread leading."""
    members = running.get(threading.get_ident())
    if members is not None and here.lane is None and members.has_ended():
        _end()


def end_soon() -> None:
    """End the team, now or once a member that cannot be interrupted, as in a sleep, is back."""
    if (members := running.get(threading.get_ident())) is None:
        return
    if members.has_ended() or threading.current_thread() is not threading.main_thread():
        _end()
    else:
        threading.Thread(None, _watch, "fpar-interrupted", [members], daemon=True).start()


def _watch(members: Members) -> None:
    while not members.has_ended():
        time.sleep(0.01)
    ctypes.pythonapi.Py_AddPendingCall(_end_in_main_thread, None)


def _end() -> None:
    if holding.omp_get_level():
        blocking.GOMP_parallel_end()
    set_thread_count(torch.get_num_threads())  # OpenMP has restored its own count, but not MKL's.
    del running[threading.get_ident()]


@ctypes.CFUNCTYPE(None, ctypes.c_void_p)
def _enter(leader: int) -> None:
    if not hasattr(_thread, "kept"):
        _keep_state()
    running[leader].serve_in_team(holding.omp_get_thread_num())


def _keep_state() -> None:
    """Make Python keep this thread's state, rather than rebuild it for each call."""
    global _kept
    if _kept < _MOST_KEPT:
        _kept, _thread.kept = _kept + 1, True
        ctypes.pythonapi.PyGILState_Ensure()  # Never released.


@ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p)
def _end_in_main_thread(_: None) -> int:
    end_if_finished()
    return 0


@functools.cache
def _supported() -> bool:
    if sys.platform != "linux" or not holding.GOMP_parallel_start:
        return False
    if blocking.omp_pause_resource_all:
        os.register_at_fork(before=_release, after_in_child=_start_afresh)
    return True


def _release() -> None:
    """Let the team go before a fork, or the child's first parallel op would wait for it."""
    global _released
    _released = available() and blocking.omp_pause_resource_all(1) == 0


def _start_afresh() -> None:
    global _pid
    if _released:
        _pid = os.getpid()
