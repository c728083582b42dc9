"""Keep `torch.compiler.is_compiling()` false in the other lanes while one lane compiles.

Older versions of torch have one flag for the process. Libraries that see it set take paths that are
meant for the compiler, and some of those are not thread-safe. torch 2.16 keeps this state for each
thread and has no such flag, so nothing is patched there.
"""

from __future__ import annotations

import contextlib
import sys
import threading
from collections.abc import Iterator

import torch

_compiler = vars(torch.compiler)
_FLAG = "_is_compiling_flag"


class _ThreadFlag:
    """A value that is true in the thread that made it."""

    def __init__(self) -> None:
        self._thread = threading.get_ident()

    def __bool__(self) -> bool:
        # FX's flag for tracing is also process-wide. Compiled functions refuse to run while it is
        # set, unless this check learns that the tracing is a part of compiling.
        is_fx_check = sys._getframe(1).f_code.co_name == "is_fx_symbolic_tracing"
        return is_fx_check or threading.get_ident() == self._thread


@contextlib.contextmanager
def for_this_thread() -> Iterator[None]:
    """Set the flag for this thread alone. The caller must hold Dynamo's lock."""
    if _FLAG not in _compiler:
        yield
        return
    before, _compiler[_FLAG] = _compiler[_FLAG], _ThreadFlag()
    try:
        yield
    finally:
        _compiler[_FLAG] = before


def install() -> None:
    """Keep Dynamo from setting the flag to a plain `True`. In torch 2.11 it does not set it."""
    if _FLAG not in _compiler:
        return
    original = _compiler["_compile_session_context"]
    _compiler["_compile_session_context"] = lambda: (
        contextlib.nullcontext() if isinstance(_compiler[_FLAG], _ThreadFlag) else original()
    )
