"""Keep `torch.compile` out of fpar's own code, without importing the compiler."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import torch
from torch._C._dynamo import eval_frame
from torch._C._dynamo.eval_frame import get_eval_frame_callback
from torch._ops import HigherOrderOperator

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


def skip_own_frame(function: F) -> F:
    """Keep torch.compile from starting in `function`, but not in the functions that it calls.

    The compiler may still inline `function`. After a graph break, it runs as it is written.
    """
    action = eval_frame._FrameAction
    strategy = eval_frame._FrameExecStrategy(action.SKIP, action.DEFAULT)
    eval_frame.set_code_exec_strategy(function.__code__, strategy)
    return function


def break_graph_at_subgraphs(op: object) -> None:
    """Call this in a `TorchFunctionMode`, which the compiler does not apply in a checkpoint."""
    if isinstance(op, HigherOrderOperator):
        torch._dynamo.graph_break("a mode of fpar's has to see the ops inside")


def eager(fn: Callable[P, T]) -> Callable[P, T]:
    """Mark a public function, which is never compiled and restores the caller's modes on errors.

    In compiled code, a call of it is one graph break. The compiler does not trace its threads.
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
