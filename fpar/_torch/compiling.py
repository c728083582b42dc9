"""Keep `torch.compile` out of fpar's own code, without importing the compiler."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import torch
from torch._C._dynamo import eval_frame
from torch._C._dynamo.eval_frame import get_eval_frame_callback

P = ParamSpec("P")
T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])


def never_compiled(fn: F) -> F:
    """Keep the compiler from starting in `fn` or its callees. It may still inline `fn`."""
    skip = eval_frame._FrameAction.SKIP
    eval_frame.set_code_exec_strategy(fn.__code__, eval_frame._FrameExecStrategy(skip, skip))
    return fn


def eager(fn: Callable[P, T]) -> Callable[P, T]:
    """In compiled code, make a call of `fn` one graph break, rather than trace its threads."""

    @functools.wraps(fn)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        if torch.compiler.is_dynamo_compiling() or get_eval_frame_callback() is not None:
            return torch.compiler.disable(fn)(*args, **kwargs)
        grad = torch.is_grad_enabled()
        try:
            return fn(*args, **kwargs)
        except KeyboardInterrupt:  # It can strike inside a context manager's own entry or exit.
            torch.set_grad_enabled(grad)
            raise

    return call
