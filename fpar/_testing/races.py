"""Make a race between lanes show on every run.

Left to themselves, lanes often run one after another, which hides a race. So the split call
switches lanes at every op, in a fixed order. That cannot show a flag which all lanes set and clear
in step, so the unsplit call is also watched for shared objects that it changes for a while.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from fpar._lanes.lane import Lane, current_lane
from fpar._lanes.lock import ASKING, AWAY, FREE
from fpar._testing.state import Change, SharedState, is_same
from fpar._torch.callers import called_by_fpar
from fpar._torch.compiling import never_compiled
from fpar._torch.modules.objects import are_same

_POLL_SECONDS = 0.001
_PATIENCE_SECONDS = 0.5  # A lane that takes longer over one op may be waiting for another's lock.
_REFERENCES_PER_OP = 5000  # With more than this to watch, only some ops are checked.


class _BeforeEachOp(TorchFunctionMode):
    """Calls `action` before each op that the user's code runs while this lane is not alone."""

    def __init__(self, action: Callable[[Lane], None]) -> None:
        super().__init__()
        self._action, self._lane = action, current_lane()

    @never_compiled  # For the reason given in `sync_batch_norm`.
    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        lane = None if torch.compiler.is_dynamo_compiling() else current_lane()
        if lane and lane is self._lane and lane.turns[lane.index] == FREE and not called_by_fpar():
            self._action(lane)
        return func(*args, **(kwargs or {}))


class Lockstep:
    """Runs the lanes of one call one at a time, each up to its next op."""

    def __init__(self, fn: Callable[..., Any]) -> None:
        self._fn, self._condition = fn, threading.Condition()
        self._running, self._since = 0, time.monotonic()
        self._absent: set[int] = set()  # The lanes that have returned or are blocked.
        self._started: set[int] = set()

    def __call__(self, *args: Any) -> Any:
        lane = current_lane()
        if lane is None or len(lane.turns) == 1:  # A process has no other lane to race with.
            return self._fn(*args)
        self._started.add(lane.index)
        try:
            with self._condition:
                self._wait(lane)
            with _BeforeEachOp(self._switch):
                return self._fn(*args)
        finally:
            with self._condition:
                self._absent.add(lane.index)
                self._pass_on(lane.index, lane)

    def _switch(self, lane: Lane) -> None:
        with self._condition:
            self._absent.discard(lane.index)
            self._pass_on(lane.index, lane)
            self._wait(lane)

    def _pass_on(self, holder: int, lane: Lane) -> None:
        if self._running == holder:
            count = len(lane.turns)
            following = ((holder + step) % count for step in range(1, count + 1))
            self._running = next((i for i in following if i not in self._absent), holder)
            self._since = time.monotonic()
            self._condition.notify_all()

    def _wait(self, lane: Lane) -> None:
        self._absent.discard(lane.index)
        while (other := self._running) != lane.index:
            blocked = other in self._started and lane.turns[other] in (AWAY, ASKING)
            if blocked or time.monotonic() - self._since > _PATIENCE_SECONDS:
                self._absent.add(other)
                self._pass_on(other, lane)
            else:
                self._condition.wait(_POLL_SECONDS)


class Watch:
    """Finds the shared objects that a function changes for a while, and then changes back."""

    def __init__(self, fn: Callable[..., Any], state: SharedState) -> None:
        self._fn, self._state = fn, state
        self._references, self._ops = state.references(), 0
        self._seen: dict[str, Change] = {}

    def __call__(self, *args: Any) -> Any:
        with _BeforeEachOp(self._look):
            return self._fn(*args)

    def _look(self, _: Lane) -> None:
        self._ops += 1
        if self._ops % (1 + len(self._references) // _REFERENCES_PER_OP):
            return
        if not are_same(references := self._state.references(), self._references):
            self._references = references
            self._seen = dict(self._state.assignments()) | self._seen

    def temporary_changes(self, final: dict[str, Change]) -> list[str]:
        """The paths of those objects, given the changes that are left at the end."""

        def is_temporary(path: str, change: Change) -> bool:
            if path not in final:
                return True
            return isinstance(change.new, bool) and not is_same(change.new, final[path].new)

        return [path for path, change in self._seen.items() if is_temporary(path, change)]
