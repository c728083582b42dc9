"""Decide whether a call's lanes run compiled code, and show that code in traces."""

from __future__ import annotations

import functools
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING

from fpar._lanes.lane import current_lane
from fpar._spans import span
from fpar._torch.checkpoints import in_reentrant_checkpoint, saving_is_hooked
from fpar._torch.compatibility import reporting_changes
from fpar._torch.context import has_dispatch_mode
from fpar._torch.engine import only_reverse_mode
from fpar._torch.graph import backward_id
from fpar._torch.modules.hooks import has_global_hooks

if TYPE_CHECKING:
    from fpar._torch.compiler.capture import Compiler


def check_compile(compile: object, caller: str) -> None:
    if not isinstance(compile, bool):
        raise TypeError(f"{caller}: compile is {compile!r:.60}. Use True or False.")


def compiler_for_call(compile: bool) -> Compiler | None:
    """The compiler, or None if the lanes of a call from this thread must run eagerly.

    A transform, a dispatch mode or a saved-tensor hook around the call has to see every op, and a
    global hook has to see every Module. A checkpoint's recomputation has to draw the same dropout
    masks as its forward did.
    """
    if not compile or not only_reverse_mode() or has_dispatch_mode() or has_global_hooks():
        return None
    may_be_recomputed = saving_is_hooked() or in_reentrant_checkpoint() or backward_id() >= 0
    return None if may_be_recomputed else _compiler()


@functools.cache
def _compiler() -> Compiler:
    with reporting_changes():
        from fpar._torch.compiler.capture import Compiler

        return Compiler(_span)


def _span(name: str) -> AbstractContextManager[None]:
    return span("compiled", name, current_lane())
