"""Let lanes' threads report to the profiler that their caller started.

A profiler is two pieces of thread-local C++ state: its callbacks, and the "debug info" in which
they find it. torch copies both to its own worker threads, but has no binding for that. Its
`enableProfilerInChildThread` will not do: the threads overwrite each other's callback handle.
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

from fpar._torch.native import holding

function = functools.partial(getattr, holding)

_GET_CALLBACKS = "_ZN2at24get_record_function_tls_Ev"
_SET_CALLBACKS = "_ZN2at24set_record_function_tls_ERKNS_17RecordFunctionTLSE"
_CLEAR_CALLBACKS = "_ZN2at25clearThreadLocalCallbacksEv"
_ENABLE_CALLBACKS = "_ZN2at20enableRecordFunctionEb"
_GET_INFO = "_ZN3c1020ThreadLocalDebugInfo7currentEv"
_PUSH_INFO = "_ZN3c1014DebugInfoGuardC1ESt10shared_ptrINS_20ThreadLocalDebugInfoEE"
_POP_INFO = "_ZN3c1014DebugInfoGuardD1Ev"
_NEEDED = (
    *(_GET_CALLBACKS, _SET_CALLBACKS, _CLEAR_CALLBACKS, _ENABLE_CALLBACKS),
    *(_GET_INFO, _PUSH_INFO, _POP_INFO),
)


class _Object(ctypes.Structure):
    """Room for a small C++ object. At this size it is returned through a pointer, as those are."""

    _fields_ = (("words", c_void_p * 16),)


class SharedProfiler:
    """This thread's profiler. Where torch lacks a function that it takes, lanes go unprofiled."""

    def __init__(self) -> None:
        self._available = all(map(function, _NEEDED))
        if self._available:
            function(_GET_CALLBACKS).restype, function(_GET_INFO).restype = c_void_p, _Object
            self._callbacks = c_void_p(function(_GET_CALLBACKS)())
            self._info = [function(_GET_INFO)()]
            self._lock = threading.Lock()
            weakref.finalize(self, _release, self._info)

    @contextlib.contextmanager
    def joined(self) -> Iterator[None]:
        if not self._available or torch._C._autograd._profiler_enabled():
            yield
            return
        guard = _Object()
        with self._lock:  # The guard takes our reference, so get another for the next lane.
            function(_PUSH_INFO)(byref(guard), byref(self._info[0]))
            self._info[0] = function(_GET_INFO)()
        try:
            function(_SET_CALLBACKS)(self._callbacks)
            function(_ENABLE_CALLBACKS)(True)  # The caller may be inside one, which pauses them.
            yield
        finally:
            function(_CLEAR_CALLBACKS)()
            function(_POP_INFO)(byref(guard))


def _release(info: list[_Object]) -> None:
    guard = _Object()
    function(_PUSH_INFO)(byref(guard), byref(info[0]))
    function(_POP_INFO)(byref(guard))
