"""Where the lanes of one process wait for each other, and find out if they disagree."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any

from fpar._group import Header
from fpar._lanes.crew import acquire

Combine = Callable[[list[Any]], list[Any]]
_SAME_ORDER = "Every lane must make the same collective calls in the same order, in backward too."


class Meeting:
    """The last lane to arrive does the work for all, so each meeting costs one wake-up."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._lock = threading.Lock()
        self._header: tuple[int, Header] | None = None  # The first arrival's.
        self._waiting: dict[int, tuple[Any, threading.Lock]] = {}
        self._results: dict[int, Any] = {}
        self._left: tuple[int, str | None] | None = None  # The first to leave, and its error.
        self._failure: str | None = None
        self._echoes: set[int] = set()  # Lanes that were told of a failure that is not theirs.

    def meet(self, index: int, header: Header, payload: Any, combine: Combine) -> Any:
        """Wait for all lanes, and return this lane's entry in `combine(payloads)`."""
        gate = threading.Lock()
        with self._lock:
            if self._header is None:
                self._header = index, header
            elif header != self._header[1]:
                self._fail(disagreement(*self._header, index, header))
            self._check_all_can_come()
            if self._failure is not None:
                raise self._echo(index)
            self._waiting[index] = payload, gate
            last = len(self._waiting) == self._size
            if last:
                arrived, self._waiting, self._header = self._waiting, {}, None
            else:
                gate.acquire()
        if last:
            self._combine(index, header, arrived, combine)
        else:
            acquire(gate)
        if index not in self._results:
            raise self._echo(index)
        return self._results.pop(index)

    def leave(self, index: int, error: BaseException | None) -> None:
        with self._lock:
            if self._left is None:
                self._left = index, None if error is None else summary(error)
            self._check_all_can_come()

    def cause(self, errors: dict[int, BaseException]) -> int:
        """The lane whose error the others' follow from."""
        return min(errors, key=lambda index: (index in self._echoes, index))

    def _combine(self, index: int, header: Header, arrived: Any, combine: Combine) -> None:
        try:
            self._results.update(enumerate(combine([arrived[i][0] for i in range(self._size)])))
        except BaseException as error:
            self._failure = f"{header.action}: lane {index} raised {summary(error)}"
            raise
        finally:
            for other, (_, gate) in arrived.items():
                if other != index:
                    gate.release()

    def _check_all_can_come(self) -> None:
        if self._left is not None and self._header is not None:
            self._fail(absence(*self._header, *self._left))

    def _fail(self, message: str) -> None:
        self._failure = self._failure or message
        while self._waiting:
            self._waiting.popitem()[1][1].release()

    def _echo(self, index: int) -> RuntimeError:
        self._echoes.add(index)
        return RuntimeError(self._failure)


def summary(error: BaseException) -> str:
    return f"{type(error).__name__}: {error!s:.300}"


def absence(waiter: int, header: Header, absent: int, error: str | None) -> str:
    why = f"returned without it. {_SAME_ORDER}" if error is None else f"raised {error}"
    return f"lane {waiter} called {header.action}, but lane {absent} {why}"


def disagreement(a: int, ours: Header, b: int, theirs: Header) -> str:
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
