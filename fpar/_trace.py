"""`fpar.trace`: record when each lane moves data, computes and waits."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from time import perf_counter, thread_time

import torch
from typing_extensions import Self

from fpar import _spans as spans
from fpar._devices import streams
from fpar._display import timeline
from fpar._display.trace_stats import KEPT_COLLECTIVES, Bar, CallRecord, LaneRecord, TraceStats
from fpar._spans import LaneInfo
from fpar._torch.here import here

_EMPTY = "Trace of no calls. Call fpar inside `with fpar.trace() as t:`, then show t."


def trace() -> Trace:
    """Return a context manager that records what each lane does, and displays it as a timeline.

    >>> with fpar.trace() as t:
    ...     y = fpar.data_parallel(torch.mul, torch.tensor(2.0), torch.ones(4))
    >>> print(t)  # doctest: +ELLIPSIS
    Trace of 1 call in ...
    Limited by ...

    Use it to find out why a step is slow. Print the trace, or leave it as the value of a notebook
    cell. It shows when each lane was moving data, computing and waiting, and says what limits the
    speed. It also says if there are too many CPU lanes. Run the step once before you trace it,
    because a first call is slow.

    Only the calls that this thread makes are recorded. On an accelerator, the trace waits for the
    device whenever a lane's activity changes. The times then include the device's work, but a
    traced step can be slower than a normal one.
    """
    return Trace()


class Trace:
    """The recording that `trace` returns. Print it, or leave it as the value of a notebook cell."""

    def __init__(self) -> None:
        self._stats = TraceStats()
        self._elapsed = 0.0  # The seconds spent in earlier `with` blocks.
        self._entered: float | None = None  # When the current `with` block began.
        self._thread = 0  # The id of the thread that opened this trace.
        self._owner: object = None  # The lane that opened this trace, if one did.
        self._call: CallRecord | None = None  # The call in progress.
        self._accelerators: set[torch.device] = set()  # Those on which a lane has run.

    def __enter__(self) -> Self:
        if self._entered is not None:
            raise RuntimeError("trace: this one is already recording. Make another to nest them.")
        spans.listeners.set((*spans.listeners.get(), self._listen))
        self._thread, self._owner, self._entered = threading.get_ident(), here.lane, perf_counter()
        return self

    def __exit__(self, *exception: object) -> None:
        self._elapsed, self._entered, self._owner = self._seconds(), None, None
        spans.listeners.set(self._other_listeners())

    def __repr__(self) -> str:
        if not self._stats.calls:
            return _EMPTY
        return timeline.as_text(self._stats, self._seconds(), bool(self._accelerators))

    def _repr_html_(self) -> str:
        if not self._stats.calls:
            return f"<p>{_EMPTY}</p>"
        return timeline.as_html(self._stats, self._seconds(), bool(self._accelerators))

    def _seconds(self) -> float:
        return self._elapsed + (0.0 if self._entered is None else perf_counter() - self._entered)

    def _other_listeners(self) -> tuple[spans.Listener, ...]:
        return tuple(listener for listener in spans.listeners.get() if listener != self._listen)

    def _listen(
        self, kind: spans.Kind, name: str, lane: LaneInfo | None, group: Sequence[int]
    ) -> AbstractContextManager[None]:
        """Return the context that records one span. This is the trace's `Listener`."""
        if lane is None and threading.get_ident() != self._thread:
            # Another thread was given a copy of this trace's context, as asyncio's threads are.
            return self._detached()
        call = self._call
        # A call that is nested in a lane is not recorded. It counts as that lane's computing.
        if self._entered is not None and (lane.call.parent if lane else here.lane) is self._owner:
            if lane is None and call is None:
                return self._outermost(kind, name)
            if call is not None and lane is None and kind == "move":
                return self._move(call, name)
            if call is not None and lane is not None:
                if kind == "compute":
                    return self._compute(call, lane)
                if run := call.runs.get(lane.number):
                    if kind == "compiled":
                        return _compiled(run, name, lane)
                    return _collective(run, name, lane, group)
        return contextlib.nullcontext()

    @contextlib.contextmanager
    def _detached(self) -> Iterator[None]:
        """Stop listening within a span, and so also in the lanes that it starts."""
        token = spans.listeners.set(self._other_listeners())
        try:
            yield
        finally:
            spans.listeners.reset(token)

    @contextlib.contextmanager
    def _outermost(self, kind: spans.Kind, name: str) -> Iterator[None]:
        """Record the span of a public function as one call."""
        self._synchronize()
        call = CallRecord(name, perf_counter())
        try:
            self._call = call
            with self._move(call, name) if kind == "move" else contextlib.nullcontext():
                yield
        finally:
            self._call, call.end = None, perf_counter()
            self._stats.add(call)

    @contextlib.contextmanager
    def _move(self, call: CallRecord, name: str) -> Iterator[None]:
        """Record a data movement on the caller's thread."""
        start, earlier = perf_counter(), len(call.moves)
        try:
            yield
            self._synchronize()
        finally:
            # This bar replaces the bars of any moves that were nested in it.
            call.moves[earlier:] = [Bar("moving", name, start, perf_counter())]

    @contextlib.contextmanager
    def _compute(self, call: CallRecord, lane: LaneInfo) -> Iterator[None]:
        """Record one lane's run of the user's function."""
        backend, on_cpu = lane.call.backend, lane.place.stream is None
        call.remote = len(backend.places) < len(backend.devices)
        woken = perf_counter()
        if not on_cpu:
            self._accelerators.add(lane.device)
        run = LaneRecord(str(lane.device), woken, woken if on_cpu else _time_when_idle(lane))
        call.runs[lane.number] = run
        run.off_core -= _off_core_clock(lane)
        try:
            yield
            _time_when_idle(lane)
        finally:
            run.off_core += _off_core_clock(lane)
            run.end = perf_counter()

    def _synchronize(self) -> None:
        """Wait for the caller's stream on every accelerator that the trace has seen."""
        for device in tuple(self._accelerators):
            streams.synchronize(streams.current(device))


@contextlib.contextmanager
def _collective(run: LaneRecord, name: str, lane: LaneInfo, group: Sequence[int]) -> Iterator[None]:
    """Record a lane's time in a collective, which does not count as time off its core."""
    start = _time_when_idle(lane)
    run.off_core += _off_core_clock(lane)
    try:
        yield
        _time_when_idle(lane)
    finally:
        run.off_core -= _off_core_clock(lane)
        run.collective_seconds[name] += perf_counter() - start
        if len(run.collectives) < KEPT_COLLECTIVES:
            run.collectives.append(Bar("waiting", name, start, perf_counter(), frozenset(group)))
        else:
            run.unlisted += perf_counter() - start


@contextlib.contextmanager
def _compiled(run: LaneRecord, name: str, lane: LaneInfo) -> Iterator[None]:
    """Record a lane's time in compiled code."""
    start = _time_when_idle(lane)
    yield
    run.compiled[name] += _time_when_idle(lane) - start


def _time_when_idle(lane: LaneInfo) -> float:
    """Wait until the lane's stream has finished its work, and return the time."""
    streams.synchronize(lane.place)
    return perf_counter()


def _off_core_clock(lane: LaneInfo) -> float:
    """Read a clock that advances only while a CPU lane's thread is not running."""
    return perf_counter() - thread_time() if lane.place.stream is None else 0.0
