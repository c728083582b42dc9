"""torch's thread-local settings, such as grad mode and autocast, and how to put them back."""

from __future__ import annotations

import functools
import sys
from types import TracebackType
from typing import Any, NamedTuple

import torch

C: Any = torch._C
_SMALLEST_NORMAL = sys.float_info.min


class Settings(NamedTuple):
    """The settings that are plain values. `Context` covers the modes that have to be entered."""

    grad: bool
    forward_grad: bool
    threaded_backward: bool
    flush_denormal: bool
    autocast_cache: bool
    autocast: list[bool]  # For each of `autocast_kinds`.
    autocast_dtypes: list[torch.dtype]

    @classmethod
    def current(cls) -> Settings:
        kinds = autocast_kinds()
        return cls(
            torch.is_grad_enabled(),
            C._is_fwd_grad_enabled(),
            C._is_multithreading_enabled(),
            _SMALLEST_NORMAL / 2 == 0,  # torch has no getter, but Python's floats obey it too.
            torch.is_autocast_cache_enabled(),
            list(map(torch.is_autocast_enabled, kinds)),
            list(map(torch.get_autocast_dtype, kinds)),
        )

    def apply(self) -> Settings:
        """Give this thread these settings, and return those that it had."""
        before = Settings.current()
        C._set_grad_enabled(self.grad)
        C._set_fwd_grad_enabled(self.forward_grad)
        C._set_multithreading_enabled(self.threaded_backward)
        if self[3:] != before[3:]:
            torch.set_flush_denormal(self.flush_denormal)
            torch.set_autocast_cache_enabled(self.autocast_cache)
            for kind, enabled, dtype in zip(autocast_kinds(), self.autocast, self.autocast_dtypes):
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

    __slots__ = ("_autocast_depth", "_function_modes", "_inference", "_settings")

    def __init__(self) -> None:
        self._settings, self._autocast_depth = Settings.current(), _autocast_depth()
        self._function_modes = C._len_torch_function_stack()
        self._inference = torch.is_inference_mode_enabled()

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
        self._settings.apply()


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
