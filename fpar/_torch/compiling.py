"""Keep `torch.compile` out of fpar's own code, without importing the compiler."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import torch
from torch._C._dynamo import eval_frame
from torch._C._dynamo.eval_frame import get_eval_frame_callback

from fpar._torch.here import here
from fpar._torch.settings import CallersModes

P = ParamSpec("P")
T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])


def never_compiled(fn: F) -> F:
    """Keep the compiler from starting in `fn` or its callees. It may still inline `fn`."""
    skip = eval_frame._FrameAction.SKIP
    eval_frame.set_code_exec_strategy(fn.__code__, eval_frame._FrameExecStrategy(skip, skip))
    return fn


def eager(fn: Callable[P, T]) -> Callable[P, T]:
    """Mark a public function. The caller's modes survive its errors, and it is never compiled.

    In compiled code a call of it is one graph break, rather than a trace of its threads.
    """

    @functools.wraps(fn)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        if torch.compiler.is_dynamo_compiling() or get_eval_frame_callback() is not None:
            return torch.compiler.disable(call)(*args, **kwargs)
        if here.lane is not None:  # The call that runs this lane restores them.
            return fn(*args, **kwargs)
        modes = CallersModes()
        try:
            return fn(*args, **kwargs)
        except BaseException as error:
            modes.restore(error.__traceback__)
            raise

    return call
