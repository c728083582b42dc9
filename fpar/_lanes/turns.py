"""Let lanes run one at a time, for code that shares state between them, as some hooks do."""

from __future__ import annotations

import time

_FREE, _ASKING, _HOLDING, _AWAY = range(4)
_POLL_SECONDS = 1e-4


class Turn:
    """One lane's place in the queue. It polls, so that calls with no use for it pay nothing."""

    __slots__ = ("_before", "_index", "_states")

    def __init__(self, index: int, states: dict[int, int]) -> None:
        self._index, self._states = index, states
        states[index] = _FREE

    @property
    def held(self) -> bool:
        return self._states[self._index] == _HOLDING

    def take(self) -> None:
        """Wait until every other lane has asked too, returned, or is waiting in a collective."""
        while not self.held:
            self._states[self._index] = _ASKING
            if self._is_next():
                self._states[self._index] = _HOLDING
                if self._is_next():  # Again, or a lane could begin between the look and the claim.
                    return
                self._states[self._index] = _ASKING
            time.sleep(_POLL_SECONDS)

    def _is_next(self) -> bool:
        others = [(i, state) for i, state in self._states.items() if i != self._index]
        return all(state == _AWAY or (state == _ASKING and i > self._index) for i, state in others)

    def begin(self) -> None:
        self._states[self._index] = _FREE
        while _HOLDING in self._states.values():
            time.sleep(_POLL_SECONDS)

    def end(self) -> None:
        self._states[self._index] = _AWAY

    def waiting(self) -> Turn:
        """A context in which other lanes may take their turns."""
        return self

    def __enter__(self) -> None:
        self._before, self._states[self._index] = self._states[self._index], _AWAY

    def __exit__(self, *_: object) -> None:
        if self._before == _HOLDING:
            self.take()
        else:
            self._states[self._index] = self._before
