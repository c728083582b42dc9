"""Let lanes run one at a time, for code that shares state between them, as some hooks do."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator

_FREE, _ASKING, _HOLDING, _AWAY = range(4)


class Turn:
    """One lane's place in the queue. It polls, so that calls with no use for it pay nothing."""

    __slots__ = ("_index", "_states")

    def __init__(self, index: int, states: dict[int, int]) -> None:
        self._index, self._states = index, states
        states[index] = _FREE

    @property
    def held(self) -> bool:
        return self._states[self._index] == _HOLDING

    def take(self) -> None:
        """Wait until every other lane has asked too, returned, or is waiting in a collective."""
        states, index = self._states, self._index
        while not self.held:
            states[index] = _ASKING
            others = [(i, state) for i, state in states.items() if i != index]
            if all(state == _AWAY or (state == _ASKING and i > index) for i, state in others):
                states[index] = _HOLDING
            else:
                time.sleep(1e-4)

    def begin(self) -> None:
        self._states[self._index] = _FREE

    def end(self) -> None:
        self._states[self._index] = _AWAY

    @contextlib.contextmanager
    def waiting(self) -> Iterator[None]:
        before = self._states[self._index]
        self.end()
        yield
        if before == _HOLDING:
            self.take()
        else:
            self._states[self._index] = before
