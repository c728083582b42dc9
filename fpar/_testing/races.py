"""Make a race between lanes show up on every run.

Lanes often happen to run one after another, which hides a race. So `Lockstep` makes the split call
switch lanes at every op, in a fixed order. That cannot expose a flag that all lanes set and clear
at the same points. So `TemporaryChangeWatcher` also watches the unsplit call for shared objects
that it changes and then changes back.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Sequence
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
# A lane that takes longer than this over one op is skipped, since it may be waiting for a lock that
# another lane holds.
_OP_TIMEOUT_SECONDS = 0.5
_REFERENCES_PER_OP = 5000  # With more references than this to watch, only some ops are checked.


class _BeforeEachOp(TorchFunctionMode):
    """Calls `action` before each op of the user's code, unless the lane is running exclusively."""

    def __init__(self, action: Callable[[Lane], None]) -> None:
        super().__init__()
        self._action, self._lane = action, current_lane()

    @never_compiled  # For the reason given in `sync_batch_norm`.
    def __torch_function__(
        self,
        func: Callable[..., Any],
        _: object,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        lane = None if torch.compiler.is_dynamo_compiling() else current_lane()
        if (
            lane
            and lane is self._lane
            and lane.lock_statuses[lane.index] == FREE
            and not called_by_fpar()
        ):
            self._action(lane)
        return func(*args, **(kwargs or {}))


class Lockstep:
    """Wraps a function so that the lanes of one call run it in rotation, one op at a time."""

    def __init__(self, fn: Callable[..., Any]) -> None:
        self._fn, self._condition = fn, threading.Condition()
        self._running, self._since = 0, time.monotonic()
        self._skipped: set[int] = set()  # The lanes that have returned or are blocked.
        self._started: set[int] = set()

    def __call__(self, *args: Any) -> Any:
        lane = current_lane()
        if lane is None or len(lane.lock_statuses) == 1:  # A single lane has nothing to race with.
            return self._fn(*args)
        self._started.add(lane.index)
        try:
            with self._condition:
                self._wait(lane)
            with _BeforeEachOp(self._switch):
                return self._fn(*args)
        finally:
            with self._condition:
                self._skipped.add(lane.index)
                self._schedule_next(lane.index, lane)

    def _switch(self, lane: Lane) -> None:
        """Let the other lanes run one op each."""
        with self._condition:
            self._skipped.discard(lane.index)
            self._schedule_next(lane.index, lane)
            self._wait(lane)

    def _schedule_next(self, current: int, lane: Lane) -> None:
        """If lane `current` is the running one, hand over to the next lane that can run."""
        if self._running == current:
            count = len(lane.lock_statuses)
            following = ((current + step) % count for step in range(1, count + 1))
            self._running = next((i for i in following if i not in self._skipped), current)
            self._since = time.monotonic()
            self._condition.notify_all()

    def _wait(self, lane: Lane) -> None:
        """Wait until this lane is scheduled, skipping any lane that is blocked or too slow."""
        self._skipped.discard(lane.index)
        while (other := self._running) != lane.index:
            blocked = other in self._started and lane.lock_statuses[other] in (AWAY, ASKING)
            if blocked or time.monotonic() - self._since > _OP_TIMEOUT_SECONDS:
                self._skipped.add(other)
                self._schedule_next(other, lane)
            else:
                self._condition.wait(_POLL_SECONDS)


class TemporaryChangeWatcher:
    """Wraps a function to find the shared objects that it changes and then changes back."""

    def __init__(self, fn: Callable[..., Any], state: SharedState) -> None:
        self._fn, self._state = fn, state
        self._references, self._ops = state.references(), 0
        self._seen: dict[str, Change] = {}

    def __call__(self, *args: Any) -> Any:
        with _BeforeEachOp(self._check):
            return self._fn(*args)

    def _check(self, _: Lane) -> None:
        self._ops += 1
        if self._ops % (1 + len(self._references) // _REFERENCES_PER_OP):
            return
        if not are_same(references := self._state.references(), self._references):
            self._references = references
            self._seen = dict(self._state.assignments()) | self._seen

    def temporary_changes(self, final: dict[str, Change]) -> list[str]:
        """Return the paths of those objects, given the changes that remain after the call."""

        def is_temporary(path: str, change: Change) -> bool:
            if path not in final:
                return True
            return isinstance(change.new, bool) and not is_same(change.new, final[path].new)

        return [path for path, change in self._seen.items() if is_temporary(path, change)]
