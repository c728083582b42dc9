"""Where the lanes of one process wait for each other, and find out if they disagree."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch

from fpar._comm.signature import (
    Signature,
    describe_absence,
    describe_deadlock,
    describe_error,
    describe_mismatch,
)
from fpar._lanes.lane import Lane
from fpar._lanes.lock import AWAY, FREE, HOLDING
from fpar._spans import span
from fpar._threads.ownership import GraphOwners
from fpar._workers.event import SpinEvent

Payload = TypeVar("Payload")
Result = TypeVar("Result")


class _Meeting(NamedTuple):
    """A collective that some lanes of a group have reached."""

    first: int  # The first lane to arrive.
    signature: Signature  # What that lane said.
    arrived: dict[int, tuple[Any, SpinEvent | None]]  # By lane, the payload and the event to set.


class Rendezvous:
    """Reusable barriers for groups of one call's lanes, where the last to arrive does all the work.

    That way each collective costs one wake-up. A failure in one group is a failure in all.

    Attributes:
        failure: Why the lanes can no longer meet.
        failed_elsewhere: The lanes that have raised for that reason.
        graph_owners: What the collectives have found out about the lanes' autograd graphs.
    """

    failure: str | None = None
    graph_owners: GraphOwners | None = None

    def __init__(self, size: int) -> None:
        self.size, self._spin = size, size <= torch.get_num_threads()
        self._lock = threading.Lock()
        self._meetings: dict[frozenset[int], _Meeting] = {}
        self._waiting = 0  # The number of lanes in those meetings.
        self._left: dict[int, str | None] = {}  # The lanes that have ended, and their errors.
        self._results: dict[int, Any] = {}
        self.failed_elsewhere: list[int] = []

    def meet(
        self,
        lane: Lane,
        group: Sequence[int],
        signature: Signature,
        payload: Payload,
        combine: Callable[[list[Payload]], Sequence[Result]],
    ) -> Result:
        """Wait for the lanes of `group`, and return this lane's entry in `combine(payloads)`."""
        index, statuses = lane.index, lane.lock_statuses
        with span("wait", signature.action, lane, group):
            before, statuses[index] = statuses[index], AWAY
            try:
                self._arrive(lane, group, signature, payload, combine)
            finally:
                if before == HOLDING:
                    lane.acquire_lock()
                else:
                    statuses[index] = before
        if index not in self._results:
            self.failed_elsewhere.append(index)
            raise RuntimeError(self.failure)
        return self._results.pop(index)

    def leave(self, lane: int, error: BaseException | None) -> None:
        """Note that a lane has ended, and fail any lane that waits for it."""
        if error is None:
            self._left.setdefault(lane, None)
        else:
            self._left[lane] = describe_error(error)
        if error is not None or len(self._left) == self.size:
            self.graph_owners = None  # No collective can succeed now, and it holds tensors.
        if self._meetings:  # A lane that arrives later will see `_left` for itself.
            with self._lock:
                self._check_can_finish()

    def _arrive(
        self,
        lane: Lane,
        group: Sequence[int],
        signature: Signature,
        payload: Payload,
        combine: Callable[[list[Payload]], Sequence[Result]],
    ) -> None:
        index, members = lane.index, frozenset(group)
        with self._lock:
            if self.failure is not None:
                return
            if (meeting := self._meetings.get(members)) is None:
                meeting = self._meetings[members] = _Meeting(index, signature, {})
            elif signature != meeting.signature:
                return self._fail(describe_mismatch(*meeting[:2], index, signature))
            arrived = meeting.arrived
            event = SpinEvent() if len(arrived) + 1 < len(members) else None
            arrived[index] = payload, event
            self._waiting += 1
            if event is None:
                del self._meetings[members]
                self._waiting -= len(members)
            if self._left or self._waiting == self.size:
                self._check_can_finish()
        if event is not None:
            return event.wait(self._spin, lane.callers_event)
        # The others may not wake at once, and no lane must take the lock ahead of them.
        lane.lock_statuses.update(dict.fromkeys(members - {index}, FREE))
        try:
            self._results.update(zip(group, combine([arrived[i][0] for i in group])))
        except BaseException as error:
            with self._lock:
                self._fail(f"{signature.action}: lane {index} raised {describe_error(error)}")
            raise
        finally:
            _wake(meeting)

    def _check_can_finish(self) -> None:
        """Fail if a lane has raised, or if the lanes that are waiting would wait for ever."""
        left = self._left.copy()
        for members, meeting in self._meetings.items():
            for lane, error in left.items():
                if lane in members or error is not None:
                    return self._fail(describe_absence(*meeting[:2], lane, error))
        if self._meetings and self._waiting + len(left) == self.size:
            waits = [(m.first, m.signature.action) for m in self._meetings.values()]
            self._fail(describe_deadlock(waits))

    def _fail(self, message: str) -> None:
        self.failure = self.failure or message
        while self._meetings:
            _wake(self._meetings.popitem()[1])


def _wake(meeting: _Meeting) -> None:
    while meeting.arrived:
        if event := meeting.arrived.popitem()[1][1]:
            event.set()
