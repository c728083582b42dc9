"""Where the lanes of one process wait for each other, and find out if they disagree."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch

from fpar._comm.signature import Signature, describe_absence, describe_error, describe_mismatch
from fpar._lanes.lane import Lane
from fpar._lanes.lock import AWAY, FREE, HOLDING
from fpar._spans import span
from fpar._threads.ownership import GraphOwners
from fpar._workers.event import SpinEvent

Payload = TypeVar("Payload")
Result = TypeVar("Result")
_Waiting = dict[int, tuple[Any, SpinEvent | None]]  # By rank, the payload and the event to set.


class Rendezvous:
    """A reusable barrier at which the last lane to arrive does the work for all of them.

    That way each collective costs one wake-up.

    Attributes:
        failure: Why the lanes can no longer meet.
        graph_owners: What the collectives have found out about the lanes' autograd graphs.
    """

    failure: str | None = None
    graph_owners: GraphOwners | None = None
    _first: tuple[int, Signature] | None = None  # The first lane to arrive, and what it said.
    _left: tuple[int, str | None] | None = None  # The first lane to end, and its error.

    def __init__(self, size: int) -> None:
        self.size, self._spin = size, size <= torch.get_num_threads()
        self._lock = threading.Lock()
        self._waiting: _Waiting = {}
        self._results: dict[int, Any] = {}

    def meet(
        self,
        lane: Lane,
        signature: Signature,
        payload: Payload,
        combine: Callable[[list[Payload]], Sequence[Result]],
    ) -> Result:
        """Wait for all lanes, and return this lane's entry in `combine(payloads)`."""
        rank, statuses = lane.communicator.rank, lane.lock_statuses
        with span("wait", signature.action, lane):
            before, statuses[lane.index] = statuses[lane.index], AWAY
            try:
                self._arrive(lane, rank, signature, payload, combine)
            finally:
                if before == HOLDING:
                    lane.acquire_lock()
                else:
                    statuses[lane.index] = before
        if rank not in self._results:
            lane.communicator.failed_elsewhere = True
            raise RuntimeError(self.failure)
        return self._results.pop(rank)

    def leave(self, rank: int, error: BaseException | None) -> None:
        """Note that a lane has ended, and fail any lane that waits for it."""
        if self._left is None:
            self._left = rank, None if error is None else describe_error(error)
            self.graph_owners = None  # No collective can succeed now, and it holds tensors.
        if self._first is not None:  # A lane that arrives later will see `_left` for itself.
            with self._lock:
                self._check_nobody_left()

    def _arrive(
        self,
        lane: Lane,
        rank: int,
        signature: Signature,
        payload: Payload,
        combine: Callable[[list[Payload]], Sequence[Result]],
    ) -> None:
        with self._lock:
            if self._first is None:
                self._first = rank, signature
            elif signature != self._first[1]:
                self._fail(describe_mismatch(*self._first, rank, signature))
            if self._left is not None:
                self._check_nobody_left()
            if self.failure is not None:
                return
            arrived = self._waiting
            event = SpinEvent() if len(arrived) + 1 < self.size else None
            arrived[rank] = payload, event
            if event is None:
                self._waiting, self._first = {}, None
        if event is not None:
            return event.wait(self._spin, lane.callers_event)
        # The others may not wake at once, and no lane must take the lock ahead of them.
        lane.lock_statuses.update(dict.fromkeys(arrived.keys() - {rank}, FREE))
        try:
            self._results.update(enumerate(combine([arrived[i][0] for i in range(self.size)])))
        except BaseException as error:
            self.failure = f"{signature.action}: lane {rank} raised {describe_error(error)}"
            raise
        finally:
            _wake(arrived)

    def _check_nobody_left(self) -> None:
        if self._left is not None and self._first is not None:
            self._fail(describe_absence(*self._first, *self._left))

    def _fail(self, message: str) -> None:
        self.failure = self.failure or message
        _wake(self._waiting)


def _wake(waiting: _Waiting) -> None:
    while waiting:
        if event := waiting.popitem()[1][1]:
            event.set()
