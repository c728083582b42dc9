"""An event whose waiter spins for a short time before it sleeps."""

from __future__ import annotations

import ctypes
import os
import sys
import threading

# The lengths of the two spins, in iterations of about 2 ns each. The brief spin takes about as long
# as putting a thread to sleep and waking it up again.
_LONG_SPIN, _BRIEF_SPIN = (ctypes.byref(ctypes.c_size_t(count)) for count in (300_000, 35_000))
_ELEMENT_SIZE = ctypes.c_size_t(0)
_STOP = b"x"
_Flag = ctypes.c_char * 2  # A C string that is either empty or equal to `_STOP`.

# The spin has to run in C. A loop in Python would hold the GIL, which the other thread needs, and
# OpenMP's own waits cannot be interrupted. libc's linear search, `lfind`, serves as a bounded loop:
# with an element size of zero it compares the flag with `_STOP` again and again, until they are
# equal or the iterations run out. ctypes releases the GIL for the duration of the call.
_libc: ctypes.CDLL | None = None
if sys.platform == "linux" and os.environ.get("OMP_WAIT_POLICY", "").lower() != "passive":
    _libc = ctypes.CDLL(None)


class SpinEvent:
    """A one-shot event for a single waiter.

    The lock holds the event's state, and is released when the event is set. The flag is only a hint
    that tells a spinning thread to stop and try the lock.
    """

    __slots__ = ("_flag", "_lock")

    def __init__(self) -> None:
        self._flag = _Flag()
        self._lock = threading.Lock()
        self._lock.acquire()

    def set(self) -> None:
        """Set the event. This may be called only once."""
        self._lock.release()
        self._flag.value = _STOP

    def yield_gil(self) -> None:
        """Release the GIL for a moment, so that other threads can run.

        This returns early if the event is set, or if another thread passes this event to `wait`.
        """
        if _libc:
            _libc.lfind(self._flag, _STOP, _BRIEF_SPIN, _ELEMENT_SIZE, _libc.strcmp)

    def wait(self, spin: bool, yielding: SpinEvent | None = None) -> None:
        """Block until the event is set.

        Args:
            spin: Whether to spin before sleeping. Pass True only if no other lane needs this
                thread's core.
            yielding: An event on which another thread may be spinning in `yield_gil`. That thread
                is told to stop, because this one is about to release the GIL.
        """
        self._flag.value = b""
        if yielding is not None:
            yielding._flag.value = _STOP
        if spin and _libc and self._lock.locked():
            _libc.lfind(self._flag, _STOP, _LONG_SPIN, _ELEMENT_SIZE, _libc.strcmp)
        # Wait with a timeout, because some kinds of interrupt do not wake a thread that is blocked
        # on a lock.
        while not self._lock.acquire(True, 0.05):
            pass
