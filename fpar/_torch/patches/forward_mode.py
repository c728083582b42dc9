"""Let lanes share the forward-mode level, of which torch has only one for the whole process.

Without this patch, the first lane to finish a `jvp` would close the level and erase the other
lanes' tangents. With it, a level that any lane uses is reference-counted, and the last user to
leave closes it.
"""

from __future__ import annotations

import contextvars
import threading

import torch
from torch._functorch import eager_transforms
from torch.autograd import forward_ad

from fpar._torch.compiling import never_compiled
from fpar._torch.here import here

_enter, _exit = forward_ad.enter_dual_level, forward_ad.exit_dual_level
_enter_jvp, _exit_jvp = eager_transforms.enter_jvp_nesting, eager_transforms.exit_jvp_nesting
lock = threading.RLock()  # Held while the level is opened or closed.
_extra_users = 0  # The users of the open level, not counting the one that opened it.
_shared = False  # Whether a lane has used the level since it was opened.
# Whether this thread or lane has entered the level itself.
_inside = contextvars.ContextVar("inside_dual_level", default=False)
# For each enclosing `jvp`, whether it holds a reference to the level that it must release.
_holding: contextvars.ContextVar[tuple[bool, ...]] = contextvars.ContextVar("jvps", default=())


def install() -> None:
    forward_ad.enter_dual_level = enter_dual_level
    forward_ad.exit_dual_level = exit_dual_level
    # `jvp_increment_nesting` calls these two. It cannot be patched itself, because the compiler
    # recognises it by identity.
    eager_transforms.enter_jvp_nesting = enter_jvp_nesting
    eager_transforms.exit_jvp_nesting = exit_jvp_nesting


def _acquire() -> int:
    global _extra_users, _shared
    with lock:
        _shared = _shared or here.lane is not None
        if _shared and forward_ad._current_level >= 0:
            _extra_users += 1
            return forward_ad._current_level
        return _enter()


def _release(level: int | None = None) -> None:
    global _extra_users, _shared
    with lock:
        if _extra_users:
            _extra_users -= 1
        else:
            _exit(level=level)
            _shared = False


@never_compiled
def enter_dual_level() -> int:
    if torch.compiler.is_dynamo_compiling():  # Dynamo can trace torch's function, but not a lock.
        return torch._dynamo.dont_skip_tracing(_enter)()
    # Entering twice would mix up two sets of tangents, so let torch raise its usual error.
    level = _enter() if _inside.get() else _acquire()
    _inside.set(True)
    return level


@never_compiled
def exit_dual_level(*, level: int | None = None) -> None:
    if torch.compiler.is_dynamo_compiling():
        return torch._dynamo.dont_skip_tracing(_exit)(level=level)
    _release(level)
    _inside.set(False)


@never_compiled
def enter_jvp_nesting() -> int:
    """Take a reference to the level at the start of a `jvp`.

    `jvp` opens no level of its own if any thread is already in a `jvp`. It then uses that thread's
    level, which has to stay open until both have finished.
    """
    if holds := here.lane is not None or _shared:
        _acquire()
    _holding.set((*_holding.get(), holds))
    return _enter_jvp()


@never_compiled
def exit_jvp_nesting() -> None:
    # There is no entry if the patch was installed during this `jvp`, by a first map inside it.
    *outer, holds = _holding.get() or (False,)
    _holding.set(tuple(outer))
    _exit_jvp()
    if holds:
        _release()
