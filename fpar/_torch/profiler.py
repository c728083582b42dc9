"""Let the lanes' threads report to the profiler that their caller started.

A profiler consists of two pieces of thread-local C++ state: its callbacks, and the "debug info" in
which the callbacks find the profiler. torch copies both to its own worker threads, but has no
Python binding for doing so. Its `enableProfilerInChildThread` is not usable here, because the
threads overwrite each other's callback handle. So this module calls the C++ functions by their
mangled names.

A mangled name includes the types of the parameters, so a function whose parameters have changed is
simply not found. If a function is missing, or if the debug info turns out not to carry the
profiler, lanes in other threads run without being profiled.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import threading
import weakref
from collections.abc import Iterator
from ctypes import byref, c_void_p

import torch

from fpar._torch.native import with_gil

_function = functools.partial(getattr, with_gil)
_profiler_enabled = torch._C._autograd._profiler_enabled

# at::get_record_function_tls_, set_record_function_tls_, clearThreadLocalCallbacks and
# enableRecordFunction.
_GET_CALLBACKS = "_ZN2at24get_record_function_tls_Ev"
_SET_CALLBACKS = "_ZN2at24set_record_function_tls_ERKNS_17RecordFunctionTLSE"
_CLEAR_CALLBACKS = "_ZN2at25clearThreadLocalCallbacksEv"
_ENABLE_CALLBACKS = "_ZN2at20enableRecordFunctionEb"
# c10::ThreadLocalDebugInfo::current, and the constructor and destructor of c10::DebugInfoGuard.
_GET_INFO = "_ZN3c1020ThreadLocalDebugInfo7currentEv"
_PUSH_INFO = "_ZN3c1014DebugInfoGuardC1ESt10shared_ptrINS_20ThreadLocalDebugInfoEE"
_POP_INFO = "_ZN3c1014DebugInfoGuardD1Ev"
_NEEDED = (
    *(_GET_CALLBACKS, _SET_CALLBACKS, _CLEAR_CALLBACKS, _ENABLE_CALLBACKS),
    *(_GET_INFO, _PUSH_INFO, _POP_INFO),
)


class _Object(ctypes.Structure):
    """Memory for a small C++ object, with room to spare.

    A C struct of this size is returned through a hidden pointer, just as those objects are.
    """

    _fields_ = (("words", c_void_p * 16),)


class SharedProfiler:
    """The profiler of the thread that creates this object, for other threads to join."""

    def __init__(self) -> None:
        self._available = all(map(_function, _NEEDED))
        if self._available:
            _function(_GET_CALLBACKS).restype, _function(_GET_INFO).restype = c_void_p, _Object
            self._callbacks = c_void_p(_function(_GET_CALLBACKS)())
            self._info = [_function(_GET_INFO)()]
            self._lock = threading.Lock()
            weakref.finalize(self, _release, self._info)

    @contextlib.contextmanager
    def joined(self) -> Iterator[None]:
        """Report this thread's ops to the profiler while the context is open."""
        if not self._available or _profiler_enabled():
            yield
            return
        guard = _Object()
        with self._lock:  # The guard consumes our reference, so get another for the next lane.
            _function(_PUSH_INFO)(byref(guard), byref(self._info[0]))
            self._info[0] = _function(_GET_INFO)()
        try:
            if _profiler_enabled():  # Otherwise the callbacks would not find their profiler.
                _function(_SET_CALLBACKS)(self._callbacks)
                # The caller may be inside a callback, and torch pauses all callbacks there.
                _function(_ENABLE_CALLBACKS)(True)
            yield
        finally:
            _function(_CLEAR_CALLBACKS)()
            _function(_POP_INFO)(byref(guard))


def _release(info: list[_Object]) -> None:
    """Drop our reference to the debug info, by handing it to a guard and destroying the guard."""
    guard = _Object()
    _function(_PUSH_INFO)(byref(guard), byref(info[0]))
    _function(_POP_INFO)(byref(guard))
