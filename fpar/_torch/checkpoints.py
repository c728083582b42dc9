"""Run code around the recomputation of the `checkpoint` calls that enclose the current point.

torch offers `context_fn` for this, but only to the code that calls `checkpoint`, which is often a
library. So this module finds each checkpoint through its saved-tensor hooks.
"""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Container, Hashable
from contextlib import AbstractContextManager
from types import FrameType
from typing import Protocol

import torch
from torch._C import _autograd as autograd

ContextFactory = Callable[[], AbstractContextManager[object]]

MODULE = "torch.utils.checkpoint"
# It returns the innermost pair of saved-tensor hooks, or None if there are none.
saving_is_hooked = functools.partial(autograd._top_saved_tensors_default_hooks, False)


class Recomputation:
    """A wrapper for the function that a checkpoint reruns. It enters `contexts` around the call."""

    def __init__(self, fn: Callable[..., object]) -> None:
        self._fn = fn
        self.contexts: dict[Hashable, ContextFactory] = {}

    def __call__(self, *args: object) -> object:
        with contextlib.ExitStack() as stack:
            for context in list(self.contexts.values()):
                stack.enter_context(context())
            return self._fn(*args)


class _CheckpointFrame(Protocol):
    """The object in which torch keeps the state of one non-reentrant checkpoint."""

    recompute_fn: Callable[..., object]


def recomputations() -> list[Recomputation]:
    """Return one item for each non-reentrant checkpoint whose forward pass this thread is in."""
    # torch shows only the top of the stack of hooks, so pop them all and push them back.
    stack = []
    while hooks := autograd._top_saved_tensors_default_hooks(False):
        stack.append(hooks)
        autograd._pop_saved_tensors_default_hooks()
    for hooks in reversed(stack):
        autograd._push_saved_tensors_default_hooks(*hooks)
    found = []
    for pack, _ in stack:
        if (frame := _frame_of(pack)) is not None:
            if not isinstance(frame.recompute_fn, Recomputation):
                frame.recompute_fn = Recomputation(frame.recompute_fn)
            found.append(frame.recompute_fn)
    return found


def _frame_of(pack_hook: Callable[..., object]) -> _CheckpointFrame | None:
    """Return the state of the checkpoint that installed this hook, or None for any other hook.

    The only path to that state is a variable in the hook's closure.
    """
    if getattr(pack_hook, "__module__", None) != MODULE:
        return None
    cells = dict(zip(pack_hook.__code__.co_freevars, pack_hook.__closure__ or ()))
    return cells["frame"].cell_contents if "frame" in cells else None


def in_recomputations(
    key: Hashable, context: ContextFactory, skipped: Container[Recomputation] = ()
) -> None:
    """Make the checkpoints that enclose this point enter `context()` when they recompute.

    A checkpoint keeps one context for each `key`. Checkpoints in `skipped` are left alone.
    """
    if saving_is_hooked():
        for recomputation in recomputations():
            if recomputation not in skipped:
                recomputation.contexts[key] = context


def in_reentrant_checkpoint() -> bool:
    """Return whether this thread is in the forward pass of a reentrant checkpoint.

    The only sure sign is the checkpoint's frame on the Python stack. Like every
    `autograd.Function`, it also turns forward mode off, which usually saves searching the stack.
    """
    if torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled():
        return False
    frame: FrameType | None = sys._getframe()
    while frame and (frame.f_code.co_name, frame.f_globals.get("__name__")) != ("forward", MODULE):
        frame = frame.f_back
    return frame is not None
