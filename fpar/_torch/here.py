"""Which lane the current thread is running, for the patches that behave differently in a lane."""

from __future__ import annotations

import threading
from typing import Protocol

import torch


class RunningLane(Protocol):
    """What this layer may use of a lane. Higher layers get the `Lane` from `current_lane()`."""

    @property
    def device(self) -> torch.device: ...


class _Here(threading.local):
    def __init__(self) -> None:
        # Not a class attribute: the compiler's guard on that would pass in every thread.
        self.lane: RunningLane | None = None
        self.replaying = False  # Whether a checkpoint is running a lane's code again.


here = _Here()
