"""Which lane the current thread is running, for the patches that behave differently in a lane."""

from __future__ import annotations

import threading
from collections.abc import Mapping
from typing import TYPE_CHECKING, Literal, Protocol

import torch

if TYPE_CHECKING:  # At run time, importing that package imports this module.
    from fpar._torch.modules.protocols import ModuleState


class RunningLane(Protocol):
    """What this layer may use of a lane. Higher layers get the `Lane` from `current_lane()`."""

    @property
    def device(self) -> torch.device: ...

    @property
    def leaf_sources(self) -> Mapping[int, torch.Tensor]: ...

    @property
    def module_state(self) -> ModuleState: ...


class _Here(threading.local):
    def __init__(self) -> None:
        # This must be an instance attribute. If it were a class attribute, the guard that
        # torch.compile puts on it would pass in every thread.
        self.lane: RunningLane | None = None
        self.replaying = False  # Whether a checkpoint is recomputing a lane's code.
        # How much of a lane's function Dynamo is now tracing for `compile=True`, if any.
        self.capturing: Literal["whole", "part"] | None = None


here = _Here()
