"""Let lanes share the forward-mode level, of which torch has one for the whole process.

Left alone, the first lane to finish a `jvp` closes the level and erases the others' tangents. So
while a lane is involved, entering and leaving only count, and the last to leave closes it.
"""

from __future__ import annotations

import contextlib
import contextvars
import threading
from collections.abc import Iterator
from typing import Any

from torch._functorch import eager_transforms
from torch.autograd import forward_ad

from fpar._torch.here import here

_enter, _exit = forward_ad.enter_dual_level, forward_ad.exit_dual_level
_nest = eager_transforms.jvp_increment_nesting
_lock = threading.RLock()
_guests = 0  # Users of the open level besides its first.
_shared = False  # Whether a lane has used the level since it was opened.
_inside = contextvars.ContextVar("inside_dual_level", default=False)


def install() -> None:
    forward_ad.enter_dual_level = enter_dual_level
    forward_ad.exit_dual_level = exit_dual_level
    eager_transforms.jvp_increment_nesting = jvp_increment_nesting


def _acquire() -> int:
    global _guests, _shared
    with _lock:
        _shared = _shared or here.lane is not None
        if _shared and forward_ad._current_level >= 0:
            _guests += 1
            return forward_ad._current_level
        return _enter()


def _release(level: int | None = None) -> None:
    global _guests, _shared
    with _lock:
        if _guests:
            _guests -= 1
        else:
            _exit(level=level)
            _shared = False


def enter_dual_level() -> int:
    # True nesting would confuse two sets of tangents, so torch gets to refuse it.
    level = _enter() if _inside.get() else _acquire()
    _inside.set(True)
    return level


def exit_dual_level(*, level: int | None = None) -> None:
    _release(level)
    _inside.set(False)


@contextlib.contextmanager
def jvp_increment_nesting() -> Iterator[Any]:
    """`jvp` opens no level if any thread is in a `jvp`, so it must hold on to that one's."""
    with contextlib.ExitStack() as stack:
        if here.lane is not None or _shared:
            _acquire()
            stack.callback(_release)
        yield stack.enter_context(_nest())
