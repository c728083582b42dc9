"""Reach the recomputation of the `checkpoint` calls that enclose this point.

torch offers `context_fn` for that, but only to whoever calls `checkpoint`, often a library.
"""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Container, Hashable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch._C import _autograd as autograd

MODULE = "torch.utils.checkpoint"
saving_is_hooked = functools.partial(autograd._top_saved_tensors_default_hooks, False)


class Recomputation:
    """Stands in for the function that a checkpoint runs again, and enters `contexts` around it."""

    def __init__(self, fn: Callable[..., Any]) -> None:
        self._fn = fn
        self.contexts: dict[Hashable, Callable[[], AbstractContextManager[Any]]] = {}

    def __call__(self, *args: Any) -> Any:
        with contextlib.ExitStack() as stack:
            for context in list(self.contexts.values()):
                stack.enter_context(context())
            return self._fn(*args)


def recomputations() -> list[Recomputation]:
    """One for each non-reentrant checkpoint whose forward pass this thread is in."""
    stack = []
    while hooks := autograd._top_saved_tensors_default_hooks(False):
        stack.append(hooks)
        autograd._pop_saved_tensors_default_hooks()
    for hooks in reversed(stack):
        autograd._push_saved_tensors_default_hooks(*hooks)
    found = []
    for pack, _ in stack:
        # Only the hook's closure leads to the checkpoint's state.
        if getattr(pack, "__module__", None) == MODULE and "frame" in pack.__code__.co_freevars:
            frame = pack.__closure__[pack.__code__.co_freevars.index("frame")].cell_contents
            if not isinstance(frame.recompute_fn, Recomputation):
                frame.recompute_fn = Recomputation(frame.recompute_fn)
            found.append(frame.recompute_fn)
    return found


def in_recomputations(
    key: Hashable, context: Callable[[], AbstractContextManager[Any]], skipped: Container[Any] = ()
) -> None:
    """Have the checkpoints that enclose this point enter `context` when they recompute."""
    if saving_is_hooked():
        for recomputation in recomputations():
            if recomputation not in skipped:
                recomputation.contexts[key] = context


def in_reentrant_checkpoint() -> bool:
    """It leaves no trace but its Python frame, and the modes of any `autograd.Function`."""
    if torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled():
        return False
    frame: Any = sys._getframe()
    while frame and (frame.f_code.co_name, frame.f_globals.get("__name__")) != ("forward", MODULE):
        frame = frame.f_back
    return frame is not None
