"""Mark what the caller and the lanes are doing, for `fpar.trace` and for torch's profiler.

A *span* is a named interval of one thread's work. This module sits below the lanes, so it declares
protocols for the little that it and its listeners need to know about one.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import Literal, Protocol

import torch

from fpar._devices.streams import Place
from fpar._torch.context import profiling


class BackendInfo(Protocol):
    """What a listener may read of a call's back end."""

    @property
    def devices(self) -> Sequence[torch.device]:
        """The devices of all the call's lanes, in every process."""

    @property
    def places(self) -> Mapping[int, Place]:
        """The places of the lanes that this process runs."""


class CallInfo(Protocol):
    """What a listener may read of a lane's call."""

    @property
    def backend(self) -> BackendInfo:
        """The back end that runs the call."""

    @property
    def parent(self) -> LaneInfo | None:
        """The lane that made the call, or None if the call is not nested in another."""


class LaneInfo(Protocol):
    """What a listener may read of a lane. `Lane` implements this."""

    @property
    def number(self) -> int:
        """The lane's position in the user's `devices`, some of which may be idle."""

    @property
    def device(self) -> torch.device:
        """The lane's device."""

    @property
    def place(self) -> Place:
        """The lane's device and stream."""

    @property
    def call(self) -> CallInfo:
        """The call that the lane belongs to."""


Kind = Literal["call", "move", "compute", "compiled", "wait"]
# A listener takes the arguments of `span`, and returns a context to hold open during the span.
Listener = Callable[[Kind, str, LaneInfo | None, Sequence[int]], AbstractContextManager[object]]

# This is a context variable because lanes inherit their caller's context, and other threads do not.
listeners: ContextVar[tuple[Listener, ...]] = ContextVar("fpar_listeners", default=())
_UNWATCHED = contextlib.nullcontext()


def watched() -> bool:
    """Return whether a trace or torch's profiler is recording this thread."""
    return bool(listeners.get()) or profiling()


def span(
    kind: Kind, name: str, lane: LaneInfo | None = None, group: Sequence[int] = ()
) -> AbstractContextManager[None]:
    """Return a context that marks an interval of a lane's work, or the caller's if it is None.

    For a wait among threads, `group` has the lanes that meet.
    """
    return _recorded(kind, name, lane, group) if listeners.get() or profiling() else _UNWATCHED


@contextlib.contextmanager
def _recorded(kind: Kind, name: str, lane: LaneInfo | None, group: Sequence[int]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        if profiling():
            label = name
            if kind == "compute" and lane is not None:
                label = f"lane {lane.number} ({lane.device})"
            stack.enter_context(torch.profiler.record_function(f"fpar: {label}"))
        for listener in listeners.get():
            stack.enter_context(listener(kind, name, lane, group))
        yield
