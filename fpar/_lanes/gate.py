"""One thread waits for another: first on its core, and then asleep."""

from __future__ import annotations

import ctypes
import os
import sys
import threading
from typing import Any

# About half a millisecond. Falling asleep and being woken costs as much as a whole empty call.
_TRIES = ctypes.byref(ctypes.c_size_t(300_000))
_SAME_PLACE = ctypes.c_size_t(0)
_OPEN = b"x"
_Sign = ctypes.c_char * 2

# A loop in Python would hold the GIL that the other thread needs, and OpenMP's own waits cannot be
# interrupted. `lfind` over elements of no size is a bounded loop in C, here around `strcmp`.
_libc: Any = None
if sys.platform == "linux" and os.environ.get("OMP_WAIT_POLICY", "").lower() != "passive":
    _libc = ctypes.CDLL(None)


class Gate:
    """It starts shut, opens once, and lets one thread through."""

    __slots__ = ("_lock", "_sign")

    def __init__(self) -> None:
        self._lock, self._sign = threading.Lock(), _Sign()
        self._lock.acquire()

    def open(self) -> None:
        self._lock.release()
        self._sign.value = _OPEN

    def wait(self, spin: bool) -> None:
        """Only a thread whose core no other lane needs should `spin`."""
        if spin and _libc and self._lock.locked():
            _libc.lfind(self._sign, _OPEN, _TRIES, _SAME_PLACE, _libc.strcmp)
        # In slices, since not every kind of interrupt wakes a thread that waits for a lock.
        while not self._lock.acquire(True, 0.05):
            pass
