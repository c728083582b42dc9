"""Where the lanes of one process wait for each other, and find out if they disagree."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any

import torch

from fpar._comm.communicator import Signature
from fpar._lanes.lane import Lane
from fpar._lanes.lock import AWAY, FREE, HOLDING
from fpar._spans import span
from fpar._workers.event import SpinEvent

Combine = Callable[[list[Any]], list[Any]]
_SAME_ORDER = "Every lane must make the same collective calls in the same order, in backward too."


class Rendezvous:
    """The last lane to arrive does the work for all, so each meeting costs one wake-up."""

    _signature: tuple[int, Signature] | None = None  # The first arrival's.
    _left: tuple[int, str | None] | None = None  # The first to leave, and its error.
    _failure: str | None = None

    def __init__(self, size: int) -> None:
        self._size, self._spin = size, size <= torch.get_num_threads()
        self._lock = threading.Lock()
        self._waiting: dict[int, tuple[Any, SpinEvent | None]] = {}
        self._results: dict[int, Any] = {}
        self.requests: set[str] = set()
        self._echoes: list[int] = []  # Lanes that were told of a failure that is not theirs.

    def meet(self, lane: Lane, signature: Signature, payload: Any, combine: Combine) -> Any:
        """Wait for all lanes, and return this lane's entry in `combine(payloads)`."""
        index, turns = lane.index, lane.turns
        with span("wait", signature.action, lane):
            before, turns[index] = turns[index], AWAY
            try:
                self._arrive(lane, signature, payload, combine)
            finally:
                if before == HOLDING:
                    lane.take_turns()
                else:
                    turns[index] = before
        if index not in self._results:
            raise self._echo(index)
        return self._results.pop(index)

    def leave(self, lane: Lane, error: BaseException | None) -> None:
        if self._left is None:
            self._left = lane.index, None if error is None else summary(error)
        if self._signature is not None:  # A lane that comes later sees for itself who has left.
            with self._lock:
                self._check_all_can_come()

    def conclude(self, errors: dict[int, BaseException]) -> BaseException | None:
        """The error that the others follow from."""
        return errors[min(errors, key=lambda i: (i in self._echoes, i))] if errors else None

    def _arrive(self, lane: Lane, signature: Signature, payload: Any, combine: Combine) -> None:
        index = lane.index
        with self._lock:
            if self._signature is None:
                self._signature = index, signature
            elif signature != self._signature[1]:
                self._fail(disagreement(*self._signature, index, signature))
            if self._left is not None:
                self._check_all_can_come()
            if self._failure is not None:
                return
            arrived = self._waiting
            gate = SpinEvent() if len(arrived) + 1 < self._size else None
            arrived[index] = payload, gate
            if gate is None:
                self._waiting, self._signature = {}, None
        if gate is None:
            # The others may not wake at once, and no lane must take its turn ahead of them.
            lane.turns.update(dict.fromkeys(arrived.keys() - {index}, FREE))
            self._combine(index, signature, arrived, combine)
        else:
            gate.wait(self._spin, lane.callers_gate)

    def _combine(self, index: int, signature: Signature, arrived: Any, combine: Combine) -> None:
        try:
            self._results.update(enumerate(combine([arrived[i][0] for i in range(self._size)])))
        except BaseException as error:
            self._failure = f"{signature.action}: lane {index} raised {summary(error)}"
            raise
        finally:
            _release(arrived)

    def _check_all_can_come(self) -> None:
        if self._left is not None and self._signature is not None:
            self._fail(absence(*self._signature, *self._left))

    def _fail(self, message: str) -> None:
        self._failure = self._failure or message
        _release(self._waiting)

    def _echo(self, index: int) -> RuntimeError:
        self._echoes.append(index)
        return RuntimeError(self._failure)


def _release(lanes: dict[int, tuple[Any, SpinEvent | None]]) -> None:
    while lanes:
        if gate := lanes.popitem()[1][1]:
            gate.open()


def summary(error: BaseException) -> str:
    return f"{type(error).__name__}: {error!s:.300}"


def absence(waiter: int, signature: Signature, absent: int, error: str | None) -> str:
    why = f"returned without it. {_SAME_ORDER}" if error is None else f"raised {error}"
    return f"lane {waiter} called {signature.action}, but lane {absent} {why}"


def disagreement(a: int, ours: Signature, b: int, theirs: Signature) -> str:
    if a > b:
        return disagreement(b, theirs, a, ours)
    if ours.action != theirs.action:
        return f"lane {a} called {ours.action}, but lane {b} called {theirs.action}. {_SAME_ORDER}"
    odd = [
        ", ".join([_describe(*leaf) for leaf in one.leaves if leaf not in other.leaves][:4])
        for one, other in ((ours, theirs), (theirs, ours))
    ]
    return (
        f"{ours.action}: lane {a} has {odd[0] or 'no such leaf'}, but lane {b} has "
        f"{odd[1] or 'no such leaf'}. Every lane must pass the same structure, shapes and dtypes."
    )


def _describe(path: str, dtype: Any, shape: Any = None) -> str:
    return f"{path} as {dtype!s:.80}" + ("" if shape is None else f" of shape {tuple(shape)}")
