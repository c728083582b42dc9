"""Run lanes on torch's own OpenMP threads.

After a multi-threaded op, such as an optimizer step, the OpenMP threads keep spinning for a while.
They would compete for the cores with lanes on other threads. Running the lanes on the OpenMP
threads avoids that, and the threads are already awake when a call starts.

A *team* is OpenMP's term for the threads of one parallel region. The thread that opens the region
is the team's *leader*.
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
from fpar._torch.native import openmp, openmp_without_gil, set_thread_count


class Work(Protocol):
    """The work that a team runs. `Executor` implements this."""

    def run_member(self, i: int) -> None:
        """Do the work of the team's thread `i`. This must not raise."""

    def has_ended(self) -> bool:
        """Return whether the team can be ended without a long wait for its threads."""


_valid_pid = os.getpid()  # The process in which OpenMP's record of its threads is accurate.
_released = False  # Whether OpenMP's threads were shut down before the latest fork.
_thread = threading.local()
_kept_states = 0
_MAX_KEPT_STATES = 512  # A kept thread state leaks if OpenMP replaces its thread.
running: dict[int, Work] = {}  # The work of each open team, by its leader's thread id.


def available() -> bool:
    """Return whether this thread can start a team."""
    # A forked child inherits OpenMP's record of the parent's threads, but not the threads.
    return _supported() and os.getpid() == _valid_pid and not openmp.omp_get_level()


def start(size: int, work: Work) -> int:
    """Start `work` on a team of up to `size` threads, and return the team's actual size.

    The calling thread is the team's thread 0, and returns at once to do its own part. It has one
    intra-op thread until the team ends.
    """
    leader = threading.get_ident()
    running[leader] = work
    openmp.GOMP_parallel_start(_member_main, ctypes.c_void_p(leader), size)
    return openmp.omp_get_num_threads()


def end_if_finished() -> None:
    """End the team that this thread still leads after an interrupt, if its work has ended."""
    work = running.get(threading.get_ident())
    if work is not None and here.lane is None and work.has_ended():
        _end()


def end_soon() -> None:
    """End this thread's team, either now or as soon as its work has ended.

    After Ctrl-C, a team's thread may be in a call that cannot be interrupted, such as a sleep. The
    main thread does not wait for it, so that the user gets control back.
    """
    if (work := running.get(threading.get_ident())) is None:
        return
    if work.has_ended() or threading.current_thread() is not threading.main_thread():
        _end()
    else:
        threading.Thread(None, _end_when_finished, "fpar-interrupted", [work], daemon=True).start()


def _end_when_finished(work: Work) -> None:
    """Wait for the work to end, and then have the main thread end its team."""
    while not work.has_ended():
        time.sleep(0.01)
    ctypes.pythonapi.Py_AddPendingCall(_end_in_main_thread, None)


def _end() -> None:
    """Close the parallel region, which waits for all the team's threads."""
    if openmp.omp_get_level():
        openmp_without_gil.GOMP_parallel_end()
    set_thread_count(torch.get_num_threads())  # OpenMP has restored its own count, but not MKL's.
    del running[threading.get_ident()]


@ctypes.CFUNCTYPE(None, ctypes.c_void_p)
def _member_main(leader: int) -> None:
    """The function that OpenMP calls on each of the team's threads except the leader."""
    if not hasattr(_thread, "kept"):
        _keep_thread_state()
    running[leader].run_member(openmp.omp_get_thread_num())


def _keep_thread_state() -> None:
    """Make Python keep this thread's state, which it would otherwise rebuild for each callback."""
    global _kept_states
    if _kept_states < _MAX_KEPT_STATES:
        _kept_states, _thread.kept = _kept_states + 1, True
        ctypes.pythonapi.PyGILState_Ensure()  # This is deliberately never released.


@ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p)
def _end_in_main_thread(_: None) -> int:
    end_if_finished()
    return 0


@functools.cache
def _supported() -> bool:
    """Return whether torch uses GNU OpenMP. If so, the first call registers the fork handlers."""
    # The runtimes of Intel and LLVM, which have the `kmp` functions, only imitate GNU's interface.
    if sys.platform != "linux" or not openmp.GOMP_parallel_start or openmp.kmp_get_blocktime:
        return False
    if openmp_without_gil.omp_pause_resource_all:
        os.register_at_fork(before=_release_before_fork, after_in_child=_resume_in_child)
    return True


def _release_before_fork() -> None:
    """Shut down OpenMP's threads. Otherwise the child's first parallel op would wait for them."""
    global _released
    _released = available() and openmp_without_gil.omp_pause_resource_all(1) == 0


def _resume_in_child() -> None:
    """Allow teams in a forked child, provided that OpenMP's threads were shut down in time."""
    global _valid_pid
    if _released:
        _valid_pid = os.getpid()
