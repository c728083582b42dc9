"""One thread waits for another: first on its core, and then asleep."""

from __future__ import annotations

import ctypes
import os
import sys
import threading
from typing import Any

# Turns of a loop, at about 2 ns each. A sleep and a wake-up take as long as the brief one.
_LONG, _BRIEF = (ctypes.byref(ctypes.c_size_t(turns)) for turns in (300_000, 35_000))
_SAME_PLACE = ctypes.c_size_t(0)
_LOOK = b"x"
_Sign = ctypes.c_char * 2

# A loop in Python would hold the GIL that the other thread needs, and OpenMP's own waits cannot be
# interrupted. `lfind` over elements of no size is a bounded loop in C, which here ends once
# `strcmp` finds that a sign says to look.
_libc: Any = None
if sys.platform == "linux" and os.environ.get("OMP_WAIT_POLICY", "").lower() != "passive":
    _libc = ctypes.CDLL(None)


class SpinEvent:
    """It starts shut, opens once, and lets one thread through.

    The lock decides. The sign only tells a thread that spins when to stop.
    """

    __slots__ = ("_lock", "_sign")

    def __init__(self) -> None:
        self._lock, self._sign = threading.Lock(), _Sign()
        self._lock.acquire()

    def open(self) -> None:
        self._lock.release()
        self._sign.value = _LOOK

    def linger(self) -> None:
        """Leave the GIL to other threads briefly, or until this opens or one of them waits."""
        if _libc:
            _libc.lfind(self._sign, _LOOK, _BRIEF, _SAME_PLACE, _libc.strcmp)

    def wait(self, spin: bool, lingering: SpinEvent | None = None) -> None:
        """Return once it is open.

        Args:
            spin: Whether no other lane needs this thread's core.
            lingering: A gate at which another thread may be waiting for this one to leave the GIL.
        """
        self._sign.value = b""
        if lingering is not None:
            lingering._sign.value = _LOOK
        if spin and _libc and self._lock.locked():
            _libc.lfind(self._sign, _LOOK, _LONG, _SAME_PLACE, _libc.strcmp)
        # In slices, since not every kind of interrupt wakes a thread that waits for a lock.
        while not self._lock.acquire(True, 0.05):
            pass
