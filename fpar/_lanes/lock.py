"""Let lanes run one at a time, for code that shares state between them, as some hooks do."""

from __future__ import annotations

import time

# What a lane is doing. It is away outside the user's function, and while it waits in a collective.
FREE, ASKING, HOLDING, AWAY = range(4)
Turns = dict[int, int]  # By lane. Lanes poll it, so that calls with no use for it pay nothing.
_POLL_SECONDS = 1e-4


def take_turn(turns: Turns, lane: int) -> None:
    """Wait until every other lane has asked too, or is away."""
    while turns[lane] != HOLDING:
        turns[lane] = ASKING
        if _is_next(turns, lane):
            turns[lane] = HOLDING
            if _is_next(turns, lane):  # Again, or one could begin between the look and the claim.
                return
            turns[lane] = ASKING
        time.sleep(_POLL_SECONDS)


def wait_for_holder(turns: Turns) -> None:
    while HOLDING in turns.values():
        time.sleep(_POLL_SECONDS)


def _is_next(turns: Turns, lane: int) -> bool:
    others = [(i, state) for i, state in turns.items() if i != lane]
    return all(state == AWAY or (state == ASKING and i > lane) for i, state in others)
