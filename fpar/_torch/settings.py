"""torch's thread-local settings, such as grad mode and autocast, and how to put them back."""

from __future__ import annotations

import functools
import sys
from types import TracebackType
from typing import Any

import torch

C: Any = torch._C
_SMALLEST_NORMAL = sys.float_info.min


Settings = tuple[Any, ...]  # In the order of `read_settings`. `Context` covers the other modes.


def read_settings() -> Settings:
    """This thread's settings. Every lane of every call reads them, so this has to be quick."""
    kind = autocast_kinds()[-1]
    return (
        torch.is_grad_enabled(),
        C._is_fwd_grad_enabled(),
        _SMALLEST_NORMAL / 2 == 0,  # Flushing denormals has no getter, but Python's floats obey it.
        torch.is_autocast_cache_enabled(),
        torch.is_autocast_enabled("cpu"),
        torch.get_autocast_dtype("cpu"),
        kind != "cpu" and (torch.is_autocast_enabled(kind), torch.get_autocast_dtype(kind)),
    )


def apply_settings(settings: Settings) -> Settings:
    """Give this thread these settings, and return those that it had."""
    if (before := read_settings()) != settings:
        grad, forward_grad, flush_denormal, autocast_cache, *on_cpu, on_accelerator = settings
        C._set_grad_enabled(grad)
        C._set_fwd_grad_enabled(forward_grad)
        if flush_denormal != before[2]:
            torch.set_flush_denormal(flush_denormal)
        torch.set_autocast_cache_enabled(autocast_cache)
        if settings[4:] != before[4:]:
            for kind, (enabled, dtype) in zip(autocast_kinds(), (on_cpu, on_accelerator)):
                torch.set_autocast_enabled(kind, enabled)
                torch.set_autocast_dtype(kind, dtype)
    return before


@functools.cache
def autocast_kinds() -> tuple[str, ...]:
    kind = torch.accelerator.current_accelerator()
    return ("cpu", kind.type) if kind and torch.amp.is_autocast_available(kind.type) else ("cpu",)


class CallersModes:
    """What a public function found on entry, to restore if an exception cuts its clean-up short.

    An interrupt can strike inside a context manager's own `__enter__` or `__exit__`, where no
    `with` statement protects anything.
    """

    __slots__ = ("_autocast_depth", "_function_modes", "_inference", "_settings", "_threaded")

    def __init__(self) -> None:
        self._settings, self._autocast_depth = read_settings(), _autocast_depth()
        self._function_modes = C._len_torch_function_stack()
        self._inference = torch.is_inference_mode_enabled()
        self._threaded = C._is_multithreading_enabled()

    def restore(self, traceback: TracebackType | None) -> None:
        _finalise_contexts(traceback)
        while C._len_torch_function_stack() > self._function_modes:
            C._pop_torch_function_stack()
        # Autocast clears its cache of weights only at depth 0, so a wrong depth gives stale ones.
        for _ in range(_autocast_depth() - self._autocast_depth):
            if torch.autocast_decrement_nesting() == 0:
                torch.clear_autocast_cache()
        if torch.is_inference_mode_enabled() != self._inference:
            _set_inference_mode(self._inference)
        apply_settings(self._settings)
        C._set_multithreading_enabled(self._threaded)


def _set_inference_mode(enabled: bool) -> None:
    """torch has no setter, but the context that is left last restores what it found on entry."""
    first = torch.inference_mode(enabled)
    first.__enter__()
    with torch.inference_mode(enabled):
        first.__exit__(None, None, None)


def _autocast_depth() -> int:
    torch.autocast_increment_nesting()
    return torch.autocast_decrement_nesting()


def _finalise_contexts(traceback: TracebackType | None) -> None:
    """Free the half-exited context managers that the traceback holds, from the innermost out.

    Each restores the modes that it found when it is freed. That has to happen now, and not when the
    user drops the exception, after they have left their own `no_grad` or `autocast`.
    """
    frames = []
    while traceback is not None:
        frames.append(traceback.tb_frame)
        traceback = traceback.tb_next
    for frame in reversed(frames):
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        if package in ("fpar", "contextlib") or frame.f_code.co_name in ("__enter__", "__exit__"):
            try:
                frame.clear()
            except RuntimeError:  # It is still running.
                continue
            _ = frame.f_locals  # Under a debugger this is a second copy, which reading refreshes.
