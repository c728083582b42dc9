"""A lock that makes lanes run one at a time, for code that shares state between them.

Some hooks need it, and so does a Module that assigns to its own attributes. A lane that takes the
lock excludes all other lanes from the user's function, including those that never ask for it. Lanes
that ask at the same time get the lock in the order of their indices.

The lock is only a dict with the status of each lane, which waiting lanes poll. That way, a map that
never needs the lock pays almost nothing for it.
"""

from __future__ import annotations

import time

FREE = 0  # The lane is running the user's function without the lock.
ASKING = 1  # It is waiting for the lock.
HOLDING = 2  # It has the lock.
AWAY = 3  # It is outside the user's function, or is waiting in a collective.

LockStatuses = dict[int, int]  # The status of each lane, by its index.
_POLL_SECONDS = 1e-4


def acquire(statuses: LockStatuses, lane: int) -> None:
    """Take the lock, once every other lane is away, or is waiting too and has a higher index."""
    while statuses[lane] != HOLDING:
        statuses[lane] = ASKING
        if _is_next(statuses, lane):
            statuses[lane] = HOLDING
            # Another lane may have entered the function between the check and the assignment.
            if _is_next(statuses, lane):
                return
            statuses[lane] = ASKING
        time.sleep(_POLL_SECONDS)


def wait_for_holder(statuses: LockStatuses) -> None:
    """Wait until no lane has the lock."""
    while HOLDING in statuses.values():
        time.sleep(_POLL_SECONDS)


def _is_next(statuses: LockStatuses, lane: int) -> bool:
    others = [(i, status) for i, status in statuses.items() if i != lane]
    return all(status == AWAY or (status == ASKING and i > lane) for i, status in others)
