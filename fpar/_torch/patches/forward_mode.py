"""Let lanes share the forward-mode level, of which torch has one for the whole process.

Left alone, the first lane to finish a `jvp` closes the level and erases the others' tangents. So
while a lane is involved, entering and leaving only count, and the last to leave closes it.
"""

from __future__ import annotations

import contextvars
import threading

import torch
from torch._functorch import eager_transforms
from torch.autograd import forward_ad

from fpar._torch.here import here

_enter, _exit = forward_ad.enter_dual_level, forward_ad.exit_dual_level
_enter_jvp, _exit_jvp = eager_transforms.enter_jvp_nesting, eager_transforms.exit_jvp_nesting
_lock = threading.RLock()
_guests = 0  # Users of the open level besides its first.
_shared = False  # Whether a lane has used the level since it was opened.
_inside = contextvars.ContextVar("inside_dual_level", default=False)
# For each `jvp` that this code is in, whether it has to release the level at its end.
_holding: contextvars.ContextVar[tuple[bool, ...]] = contextvars.ContextVar("jvps", default=())


def install() -> None:
    forward_ad.enter_dual_level = enter_dual_level
    forward_ad.exit_dual_level = exit_dual_level
    # Not `jvp_increment_nesting`, which calls these two: the compiler knows that by its identity.
    eager_transforms.enter_jvp_nesting = enter_jvp_nesting
    eager_transforms.exit_jvp_nesting = exit_jvp_nesting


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
    if torch.compiler.is_dynamo_compiling():  # It can trace torch's function, but not a lock.
        return torch._dynamo.dont_skip_tracing(_enter)()
    # True nesting would confuse two sets of tangents, so torch gets to refuse it.
    level = _enter() if _inside.get() else _acquire()
    _inside.set(True)
    return level


def exit_dual_level(*, level: int | None = None) -> None:
    if torch.compiler.is_dynamo_compiling():
        return torch._dynamo.dont_skip_tracing(_exit)(level=level)
    _release(level)
    _inside.set(False)


def enter_jvp_nesting() -> int:
    """`jvp` opens no level if any thread is in a `jvp`, so it must hold on to that one's."""
    if holds := here.lane is not None or _shared:
        _acquire()
    _holding.set((*_holding.get(), holds))
    return _enter_jvp()


def exit_jvp_nesting() -> None:
    *outer, holds = _holding.get() or (False,)  # The first map may have been inside this `jvp`.
    _holding.set(tuple(outer))
    _exit_jvp()
    if holds:
        _release()
