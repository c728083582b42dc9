"""The caller's thread-local torch state, and how to continue it in another thread."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack
from typing import Any, TypeVar

import torch
from torch._C import _autograd as autograd
from torch._functorch import pyfunctorch

from fpar._torch import checkpoints, transforms
from fpar._torch.profiler import SharedProfiler
from fpar._torch.settings import apply_settings, autocast_kinds, read_settings

T = TypeVar("T")
C: Any = torch._C

autocast_off: Callable[[], AbstractContextManager[Any]] = C._DisableAutocast
profiling: Callable[[], bool] = autograd._profiler_enabled
jit_tracing: Callable[[], bool] = C._is_tracing
set_grad_mode: Callable[[bool], None] = C._set_grad_enabled  # Without an object to restore it.


class Context:
    """A snapshot of this thread's modes. Most are off most of the time, and then cost nothing."""

    __slots__ = ("_modes", "_settings")

    def __init__(self) -> None:
        self._settings = read_settings()
        modes: list[Callable[[], AbstractContextManager[Any]]] = []
        if torch.is_inference_mode_enabled():
            modes.append(torch.inference_mode)
        for kind in autocast_kinds():
            if torch.is_autocast_enabled(kind):
                dtype, cache = torch.get_autocast_dtype(kind), torch.is_autocast_cache_enabled()
                modes.append(functools.partial(torch.autocast, kind, dtype, cache_enabled=cache))
        if transforms.depth():
            with transforms.untransformed() as stack:
                restore = pyfunctorch.temporarily_restore_interpreter_stack
                modes.append(functools.partial(restore, stack))
        if hooks := autograd._top_saved_tensors_default_hooks(False):
            modes.append(functools.partial(torch.autograd.graph.saved_tensors_hooks, *hooks))
        elif message := autograd._saved_tensors_hooks_get_disabled_error_message():
            modes.append(
                functools.partial(torch.autograd.graph.disable_saved_tensors_hooks, message)
            )
        for i in range(C._len_torch_function_stack()):
            push, pop = C._push_on_torch_function_stack, C._pop_torch_function_stack
            modes.append(functools.partial(_pushed, push, pop, C._get_function_stack_at(i)))
        for i in range(C._len_torch_dispatch_stack()):
            mode = C._get_dispatch_stack_at(i)
            pop = functools.partial(C._pop_torch_dispatch_stack, getattr(mode, "_mode_key", None))
            modes.append(functools.partial(_pushed, C._push_on_torch_dispatch_stack, pop, mode))
        if not C._is_torch_function_enabled():
            everything = C._is_torch_function_all_disabled()
            modes.append(C.DisableTorchFunction if everything else C.DisableTorchFunctionSubclass)
        if profiling():
            modes.append(SharedProfiler().joined)
        self._modes = modes

    def run(self, inherited: bool, fn: Callable[..., T], *args: Any) -> T:
        """Call `fn` in this context. The thread that took the snapshot has `inherited` it."""
        if inherited or not self._modes:
            return self._run(inherited, fn, *args)
        with ExitStack() as stack:
            for mode in self._modes:
                stack.enter_context(mode())
            return self._run(False, fn, *args)

    def _run(self, inherited: bool, fn: Callable[..., T], *args: Any) -> T:
        before = self._settings if inherited else apply_settings(self._settings)
        # With a backward thread for each device, lanes on one card would deadlock in a collective.
        threaded = C._is_multithreading_enabled()
        try:
            C._set_multithreading_enabled(False)
            return fn(*args)
        finally:
            C._set_multithreading_enabled(threaded)
            apply_settings(before)


def has_dispatch_mode() -> bool:
    """Return whether a `TorchDispatchMode` is active in this thread."""
    return C._len_torch_dispatch_stack() > 0


def has_function_mode() -> bool:
    """Return whether a `TorchFunctionMode` is active in this thread."""
    return C._len_torch_function_stack() > 0


def outside_checkpoint(fn: Callable[[], T]) -> T:
    """Call `fn` unseen by an enclosing `checkpoint`, which pairs tensors by the order of saving."""
    if not (autograd._top_saved_tensors_default_hooks(False) or has_dispatch_mode()):
        return fn()
    with ExitStack() as stack:
        while hooks := autograd._top_saved_tensors_default_hooks(False):
            if getattr(hooks[0], "__module__", None) != checkpoints.MODULE:
                break
            autograd._pop_saved_tensors_default_hooks()
            stack.callback(autograd._push_saved_tensors_default_hooks, *hooks)
        while count := C._len_torch_dispatch_stack():
            if type(C._get_dispatch_stack_at(count - 1)).__module__ != checkpoints.MODULE:
                break
            stack.callback(C._push_on_torch_dispatch_stack, C._pop_torch_dispatch_stack(None))
        return fn()


@contextlib.contextmanager
def without_modes() -> Iterator[None]:
    """For fpar's own copies and comparisons: no transform, no graph and no autocast."""
    # Outside inference mode, so that the copies have version counters.
    with transforms.untransformed(), torch.inference_mode(False), torch.no_grad(), autocast_off():
        yield


@contextlib.contextmanager
def _pushed(push: Callable[[Any], None], pop: Callable[[], Any], mode: Any) -> Iterator[None]:
    """Not `with mode:`, which would repeat the mode's own set-up."""
    push(mode)
    try:
        yield
    finally:
        pop()
