"""Run a call's lanes in the caller's context, and bring back their results or one error."""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Callable
from typing import Any

from fpar import _streams as streams
from fpar._lanes.crew import Crew
from fpar._lanes.lane import Lane
from fpar._lanes.turns import AWAY, FREE
from fpar._spans import lane_number, span, watched
from fpar._torch.context import Context
from fpar._torch.here import here
from fpar._torch.random import Generators, Seeds
from fpar._torch.switches import read_switches, restore_switches


class Run:
    """`work(lane)` for each of this process's lanes."""

    __slots__ = ("_ambient", "_context", "_plain", "_seeds", "_variables", "_work", "lanes")

    def __init__(self, call: Any, work: Callable[[Lane], Any]) -> None:
        places = call.group.places
        turns = dict.fromkeys(places, FREE)
        self.lanes = [Lane(call, i, places[i], turns) for i in places]
        self._work = work

    def all_lanes(self) -> dict[int, Any]:
        lanes = self.lanes
        call = lanes[0].call
        self._context, self._variables = Context(), contextvars.copy_context()
        self._seeds, self._ambient = Seeds(), streams.ambient()
        self._plain = call.group.on_host and not self._ambient and not watched()
        crew = Crew(self._job, len(lanes), call.group.host_lanes)
        # The lanes of an enclosing call may be changing the switches, and that call restores them.
        switches = read_switches() if call.parent is None else None
        try:
            crew.run(self._abort)
            if switches:
                restore_switches(switches)
            errors = crew.errors and {lanes[i].index: error for i, error in crew.errors.items()}
            if (error := call.peers.conclude(errors)) is not None:
                raise error
            return dict(zip(call.group.places, crew.results))
        except BaseException:  # An interrupt may have cut any of the steps above short.
            here.lane = call.parent
            self._seeds.recover()
            if switches:
                restore_switches(switches)
            raise
        finally:
            # An exception's traceback reaches these frames, so they must not hold on to it.
            error = errors = None  # type: ignore[assignment]
            crew.forget()

    def _abort(self) -> None:
        self.lanes[0].call.peers.leave(self.lanes[0], KeyboardInterrupt())

    def _job(self, crew: Crew, i: int, inherited: bool) -> Any:
        lane, outer = self.lanes[i], here.lane
        body = Crew.interruptible if self._plain else self._on_streams
        try:
            here.lane, lane.callers_gate = lane, crew.finished
            with Generators(self._seeds, lane.index):
                variables, in_context = self._variables.copy(), self._context.run
                result = variables.run(in_context, inherited, body, crew, i, self._work, lane)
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

    def _on_streams(self, crew: Crew, i: int, work: Callable[[Lane], Any], lane: Lane) -> Any:
        with contextlib.ExitStack() as stack:
            for place in *self._ambient, lane.place:
                stack.enter_context(streams.on(place))
            with span("compute", lane.call.group.caller, lane):
                return crew.interruptible(i, work, lane)


def _add_note(error: BaseException, lane: Lane) -> None:
    note = f"{lane.call.group.caller}: raised in lane {lane_number(lane)}, on {lane.device}."
    with contextlib.suppress(AttributeError):  # `add_note` needs Python 3.11.
        error.__notes__ = [*getattr(error, "__notes__", ()), note]
