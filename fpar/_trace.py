"""Record what the lanes do."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager
from time import perf_counter, thread_time
from typing import Any

import torch
from typing_extensions import Self

from fpar import _spans as spans
from fpar._display import timeline
from fpar._display.accounts import KEPT_COLLECTIVES, Accounts, Bar, CallRecord, Run
from fpar._torch.here import here

_EMPTY = "Trace of no calls. Call fpar inside `with fpar.trace() as t:`, then show t."


def trace() -> Trace:
    """A context manager that records what each lane does, and then displays as a timeline.

    >>> with fpar.trace() as t:
    ...     y = fpar.data_parallel(torch.mul, torch.tensor(2.0), torch.ones(4), ["cpu", "cpu"])
    >>> print(t)  # doctest: +ELLIPSIS
    Trace of 1 call in ...
    Limited by ...

    It shows when each lane was moving data, computing and waiting, and says what limits the step.
    Only this thread's calls are recorded. On an accelerator the trace waits for the devices at
    each change of activity, so that the times include their work.
    """
    return Trace()


class Trace:
    """What `trace` returns. Print it, or leave it as the value of a notebook's cell."""

    def __init__(self) -> None:
        self._accounts = Accounts()
        self._elapsed = 0.0
        self._entered: float | None = None
        self._thread = 0
        self._owner: Any = None  # The lane that opened this trace, if one did.
        self._call: CallRecord | None = None
        self._cards: set[torch.device] = set()

    def __enter__(self) -> Self:
        if self._entered is not None:
            raise RuntimeError("trace: this one is already recording. Make another to nest them.")
        spans.listeners.set((*spans.listeners.get(), self._listen))
        self._thread, self._owner, self._entered = threading.get_ident(), here.lane, perf_counter()
        return self

    def __exit__(self, *exception: object) -> None:
        self._elapsed, self._entered, self._owner = self._seconds(), None, None
        spans.listeners.set(self._others())

    def __repr__(self) -> str:
        if not self._accounts.calls:
            return _EMPTY
        return timeline.as_text(self._accounts, self._seconds(), bool(self._cards))

    def _repr_html_(self) -> str:
        if not self._accounts.calls:
            return f"<p>{_EMPTY}</p>"
        return timeline.as_html(self._accounts, self._seconds(), bool(self._cards))

    def _seconds(self) -> float:
        return self._elapsed + (0.0 if self._entered is None else perf_counter() - self._entered)

    def _others(self) -> tuple[spans.Listener, ...]:
        return tuple(listener for listener in spans.listeners.get() if listener != self._listen)

    def _listen(self, kind: spans.Kind, name: str, lane: Any) -> AbstractContextManager[Any]:
        if lane is None and threading.get_ident() != self._thread:
            return self._deaf()  # The thread has a copy of our context, as asyncio's are given.
        call = self._call
        # A call made from a lane is part of that lane's computing.
        if self._entered is not None and (lane.call.parent if lane else here.lane) is self._owner:
            if lane is None and call is None:
                return self._outermost(kind, name)
            if call is not None and lane is None and kind == "move":
                return self._move(call, name)
            if call is not None and lane is not None:
                if kind == "compute":
                    return self._compute(call, lane)
                if run := call.runs.get(spans.lane_number(lane)):
                    return _collective(run, name, lane)
        return contextlib.nullcontext()

    @contextlib.contextmanager
    def _deaf(self) -> Iterator[None]:
        token = spans.listeners.set(self._others())
        try:
            yield
        finally:
            spans.listeners.reset(token)

    @contextlib.contextmanager
    def _outermost(self, kind: spans.Kind, name: str) -> Iterator[None]:
        self._drain()
        call = CallRecord(name, perf_counter())
        try:
            self._call = call
            with self._move(call, name) if kind == "move" else contextlib.nullcontext():
                yield
        finally:
            self._call, call.end = None, perf_counter()
            self._accounts.add(call)

    @contextlib.contextmanager
    def _move(self, call: CallRecord, name: str) -> Iterator[None]:
        start, earlier = perf_counter(), len(call.moves)
        try:
            yield
            self._drain()
        finally:
            call.moves[earlier:] = [Bar("moving", name, start, perf_counter())]  # And those inside.

    @contextlib.contextmanager
    def _compute(self, call: CallRecord, lane: Any) -> Iterator[None]:
        backend, on_host = lane.call.backend, lane.place.stream is None
        call.remote = len(backend.places) < len(backend.devices)
        woken = perf_counter()
        if not on_host:
            self._cards.add(lane.device)
        run = Run(str(lane.device), woken, woken if on_host else _when_idle(lane))
        call.runs[spans.lane_number(lane)] = run
        run.off_core -= _off_core(lane)
        try:
            yield
            _when_idle(lane)
        finally:
            run.off_core += _off_core(lane)
            run.end = perf_counter()

    def _drain(self) -> None:
        for card in tuple(self._cards):
            torch.accelerator.current_stream(card).synchronize()


@contextlib.contextmanager
def _collective(run: Run, name: str, lane: Any) -> Iterator[None]:
    start = _when_idle(lane)
    run.off_core += _off_core(lane)
    try:
        yield
        _when_idle(lane)
    finally:
        run.off_core -= _off_core(lane)
        if len(run.collectives) < KEPT_COLLECTIVES:
            run.collectives.append(Bar("waiting", name, start, perf_counter()))
        else:
            run.unlisted += perf_counter() - start


def _when_idle(lane: Any) -> float:
    """The time, once the lane's device has done what it was asked."""
    if lane.place.stream is not None:
        lane.place.stream.synchronize()
    return perf_counter()


def _off_core(lane: Any) -> float:
    """A clock that runs only while a CPU lane's thread does not."""
    return perf_counter() - thread_time() if lane.place.stream is None else 0.0
