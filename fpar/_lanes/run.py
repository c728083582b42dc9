"""Run a call's lanes in the caller's context, and bring back their results or one error."""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Callable
from typing import Any

from fpar._devices import streams
from fpar._lanes.lane import Lane
from fpar._lanes.lock import AWAY, FREE
from fpar._spans import lane_number, span, watched
from fpar._torch.context import Context
from fpar._torch.here import here
from fpar._torch.random import Generators, Seeds
from fpar._torch.switches import read_switches, restore_switches
from fpar._workers.executor import Executor


class Run:
    """`work(lane)` for each of this process's lanes."""

    __slots__ = ("_ambient", "_context", "_plain", "_seeds", "_variables", "_work", "lanes")

    def __init__(self, call: Any, work: Callable[[Lane], Any]) -> None:
        places = call.backend.places
        turns = dict.fromkeys(places, FREE)
        self.lanes = [Lane(call, i, places[i], turns) for i in places]
        self._work = work

    def all_lanes(self) -> dict[int, Any]:
        lanes = self.lanes
        call = lanes[0].call
        self._context, self._variables = Context(), contextvars.copy_context()
        self._seeds, self._ambient = Seeds(), streams.ambient()
        self._plain = call.backend.on_host and not self._ambient and not watched()
        executor = Executor(self._job, len(lanes), call.backend.cpu_lanes)
        # The lanes of an enclosing call may be changing the switches, and that call restores them.
        switches = read_switches() if call.parent is None else None
        try:
            executor.run(self._abort)
            if switches:
                restore_switches(switches)
            errors = executor.errors and {
                lanes[i].index: error for i, error in executor.errors.items()
            }
            if (error := call.peers.conclude(errors)) is not None:
                raise error
            return dict(zip(call.backend.places, executor.results))
        except BaseException:  # An interrupt may have cut any of the steps above short.
            here.lane = call.parent
            self._seeds.recover()
            if switches:
                restore_switches(switches)
            raise
        finally:
            # An exception's traceback reaches these frames, so they must not hold on to it.
            error = errors = None  # type: ignore[assignment]
            executor.forget()

    def _abort(self) -> None:
        self.lanes[0].call.peers.leave(self.lanes[0], KeyboardInterrupt())

    def _job(self, executor: Executor, i: int, inherited: bool) -> Any:
        lane, outer = self.lanes[i], here.lane
        body = Executor.interruptible if self._plain else self._on_streams
        try:
            here.lane, lane.callers_gate = lane, executor.finished
            with Generators(self._seeds, lane.index):
                variables, in_context = self._variables.copy(), self._context.run
                result = variables.run(in_context, inherited, body, executor, i, self._work, lane)
        except BaseException as error:
            _add_note(error, lane)
            lane.call.peers.leave(lane, error)
            raise
        finally:
            here.lane = outer
            lane.turns[lane.index] = AWAY
            lane.finish()
        lane.call.peers.leave(lane, None)
        return result

    def _on_streams(
        self, executor: Executor, i: int, work: Callable[[Lane], Any], lane: Lane
    ) -> Any:
        with contextlib.ExitStack() as stack:
            for place in *self._ambient, lane.place:
                stack.enter_context(streams.on(place))
            with span("compute", lane.call.backend.caller, lane):
                return executor.interruptible(i, work, lane)


def _add_note(error: BaseException, lane: Lane) -> None:
    note = f"{lane.call.backend.caller}: raised in lane {lane_number(lane)}, on {lane.device}."
    with contextlib.suppress(AttributeError):  # `add_note` needs Python 3.11.
        error.__notes__ = [*getattr(error, "__notes__", ()), note]
