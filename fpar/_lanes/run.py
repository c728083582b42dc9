"""Run a call's lanes in the caller's context, and bring back their results or one error."""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Callable
from typing import Any

import torch

from fpar import _streams as streams
from fpar._lanes.crew import Crew
from fpar._lanes.lane import Lane
from fpar._lanes.turns import Turn
from fpar._spans import lane_number, span
from fpar._torch import transforms
from fpar._torch.context import Context
from fpar._torch.here import here
from fpar._torch.random import Seeds


class Run:
    """`work(lane)` for each of this process's lanes."""

    __slots__ = (
        "_ambient",
        "_context",
        "_crew",
        "_peers",
        "_seeds",
        "_variables",
        "_work",
        "lanes",
    )

    def __init__(self, call: Any, work: Callable[[Lane], Any]) -> None:
        depth, places = transforms.depth(), call.group.places
        turns: dict[int, int] = {}
        self.lanes = [Lane(call, i, place, depth, Turn(i, turns)) for i, place in places.items()]
        self._crew = Crew(len(places), list(places.values()).count(streams.HOST))
        self._work, self._peers = work, call.peers

    def all_lanes(self) -> dict[int, Any]:
        self._context, self._variables = Context(), contextvars.copy_context()
        self._seeds, self._ambient = Seeds(), streams.ambient()
        crew, lanes, threads = self._crew, self.lanes, torch.get_num_threads()
        try:
            crew.run(self._job, self._abort)
            errors = {lanes[i].index: error for i, error in crew.errors.items()}
            if (error := self._peers.conclude(errors)) is not None:
                raise error
            return {lane.index: crew.results[i] for i, lane in enumerate(lanes)}
        except KeyboardInterrupt:
            self._seeds.recover()
            raise
        finally:
            # An exception's traceback reaches these frames, so they must not hold on to it.
            error = errors = None  # type: ignore[assignment]
            crew.errors.clear()
            crew.results.clear()
            if crew.threads_changed:
                torch.set_num_threads(threads)

    def _abort(self) -> None:
        self._peers.leave(self.lanes[0], KeyboardInterrupt())

    def _job(self, i: int, inherited: bool) -> Any:
        lane = self.lanes[i]
        body = self._on_streams if self._ambient or lane.place.stream else self._in_lane
        try:
            result = self._variables.copy().run(self._context.run, inherited, body, i, lane)
        except BaseException as error:
            note = (
                f"{lane.call.group.caller}: raised in lane {lane_number(lane)}, on {lane.device}."
            )
            with contextlib.suppress(AttributeError):  # `add_note` needs Python 3.11.
                error.__notes__ = [*getattr(error, "__notes__", ()), note]
            self._peers.leave(lane, error)
            raise
        finally:
            lane.turn.end()
            lane.anchors, lane.followed = [], {}
        self._peers.leave(lane, None)
        return result

    def _on_streams(self, i: int, lane: Lane) -> Any:
        with contextlib.ExitStack() as stack:
            for place in *self._ambient, lane.place:
                stack.enter_context(streams.on(place))
            return self._in_lane(i, lane)

    def _in_lane(self, i: int, lane: Lane) -> Any:
        outer = here.lane
        try:
            here.lane = lane
            with self._seeds.lane(lane.index), span("compute", lane.call.group.caller, lane):
                return self._crew.interruptible(i, self._work, lane)
        finally:
            here.lane = outer
