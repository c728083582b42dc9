"""Which lane this thread is serving, for the patches that behave differently in one."""

from __future__ import annotations

import threading
from typing import Any


class _Here(threading.local):
    def __init__(self) -> None:
        # Not a class attribute: the compiler's guard on that would pass in every thread.
        self.lane: Any = None
        self.replaying = False  # Whether a checkpoint is running a lane's code again.


here = _Here()
