"""Mark what the caller and the lanes are doing, for `trace` and for torch's profiler."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import Any, Literal

import torch

from fpar._torch.context import profiling

Kind = Literal["call", "move", "compute", "wait"]
Listener = Callable[[Kind, str, Any], AbstractContextManager[Any]]

# Lanes inherit their caller's context, and unrelated threads do not.
listeners: ContextVar[tuple[Listener, ...]] = ContextVar("fpar_listeners", default=())


class _Nothing:
    """`nullcontext`, without its two calls in Python.

    This `format` takes any arguments, and gives a false value, so exceptions pass through.
    """

    __enter__ = __exit__ = "".format


NOTHING: Any = _Nothing()


def watched() -> bool:
    return bool(listeners.get()) or profiling()


def span(kind: Kind, name: str, lane: Any = None) -> AbstractContextManager[Any]:
    """Mark a stretch of a lane's work, or of the caller's if `lane` is None."""
    return _heard(kind, name, lane) if listeners.get() or profiling() else NOTHING


def lane_number(lane: Any) -> int:
    """The lane's position in the user's `devices`, some of which may be idle."""
    active = lane.call.active
    return active[lane.index] if active else lane.index


@contextlib.contextmanager
def _heard(kind: Kind, name: str, lane: Any) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        if profiling():
            label = f"lane {lane_number(lane)} ({lane.device})" if kind == "compute" else name
            stack.enter_context(torch.profiler.record_function(f"fpar: {label}"))
        for listener in listeners.get():
            stack.enter_context(listener(kind, name, lane))
        yield
