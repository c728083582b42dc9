"""Run a call's lanes in the caller's context, and bring back their results or one error."""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Callable
from typing import Generic, TypeVar

from fpar._comm.backend import Backend
from fpar._devices import streams
from fpar._lanes.lane import Lane
from fpar._lanes.lock import AWAY
from fpar._spans import span, watched
from fpar._torch.context import Context
from fpar._torch.here import here
from fpar._torch.random import LaneGenerators
from fpar._torch.switches import read_switches, restore_switches
from fpar._workers.executor import Executor

T = TypeVar("T")


class Run(Generic[T]):
    """Calls `work(lane)` for each of this process's lanes, all at once."""

    def __init__(
        self,
        backend: Backend,
        lanes: list[Lane],
        generators: LaneGenerators,
        work: Callable[[Lane], T],
    ) -> None:
        self._backend, self._lanes, self._generators, self._work = backend, lanes, generators, work

    def results(self) -> list[T]:
        """Run the lanes. If any fails, raise the error that the others follow from."""
        backend, outer = self._backend, here.lane
        self._context, self._variables = Context(), contextvars.copy_context()
        self._ambient = streams.ambient()
        self._needs_contexts = bool(backend.with_streams or self._ambient) or watched()
        executor = Executor(self._job, len(self._lanes), backend.cpu_lanes)
        # The lanes of an enclosing call may be changing the switches, and that call restores them.
        switches = read_switches() if outer is None else None
        try:
            self._generators.open()
            executor.run(self._abort)
            if switches:
                restore_switches(switches)
            if executor.errors:
                raise executor.errors[min(executor.errors, key=self._blame)]
            self._generators.check()
            self._generators.close()
            return executor.results
        except BaseException:  # An interrupt may have cut any of the steps above short.
            here.lane = outer
            self._generators.seeds.restore_caller()
            self._generators.close()
            if switches:
                restore_switches(switches)
            raise
        finally:
            executor.clear()  # It must not keep an exception whose traceback leads back to it.

    def _blame(self, i: int) -> tuple[bool, int]:
        """Sorts the first lane that failed by itself ahead of the others."""
        lane = self._lanes[i]
        return lane.index in lane.communicators.failed_elsewhere, i

    def _abort(self) -> None:
        self._lanes[0].communicators.leave(self._lanes[0].index, KeyboardInterrupt())

    def _job(self, executor: Executor, i: int, in_callers_thread: bool) -> T:
        lane, outer = self._lanes[i], here.lane
        try:
            here.lane, lane.callers_event = lane, executor.finished
            with self._generators.lanes[i]:
                variables, in_context = self._variables.copy(), self._context.run
                start = self._start_in_contexts if self._needs_contexts else Executor.interruptible
                result = variables.run(
                    in_context, in_callers_thread, start, executor, i, self._work, lane
                )
        except BaseException as error:
            _note_lane(error, self._backend.caller, lane)
            lane.communicators.leave(lane.index, error)
            raise
        finally:
            here.lane = outer
            lane.lock_statuses[lane.index] = AWAY
            lane.finish()
        lane.communicators.leave(lane.index, None)
        return result

    def _start_in_contexts(
        self, executor: Executor, i: int, work: Callable[[Lane], T], lane: Lane
    ) -> T:
        """Do the work on the caller's streams and the lane's own, and mark it for a trace."""
        with contextlib.ExitStack() as stack:
            for place in *self._ambient, lane.place:
                stack.enter_context(streams.on(place))
            with span("compute", self._backend.caller, lane):
                return executor.interruptible(i, work, lane)


def _note_lane(error: BaseException, caller: str, lane: Lane) -> None:
    note = f"{caller}: raised in lane {lane.number}, on {lane.device}."
    is_own = isinstance(error, Exception) and lane.index not in lane.communicators.failed_elsewhere
    if is_own and (reason := lane.call.why_run_without_rows(lane.index)):
        note += (
            f" This lane had no rows, and it ran because {reason}. If the function cannot take an "
            "empty batch, drop or pad a batch that has fewer rows than the axis has lanes, or "
            "return early for an empty batch. A lane that returns early must still take part in "
            "the collectives that lanes with rows call with it."
        )
    add_note(error, note)


def add_note(error: BaseException, note: str) -> None:
    with contextlib.suppress(AttributeError):  # `BaseException.add_note` needs Python 3.11.
        error.__notes__ = [*getattr(error, "__notes__", ()), note]
