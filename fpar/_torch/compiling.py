"""Keep `torch.compile` out of fpar's own code, without importing the compiler."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import torch
from torch._C._dynamo.eval_frame import get_eval_frame_callback

P = ParamSpec("P")
T = TypeVar("T")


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
