"""One call of a map: deliver the arguments, run the lanes, and settle what they leave behind."""

from __future__ import annotations

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from typing_extensions import Self

from fpar import _streams as streams
from fpar._group import Group
from fpar._lanes.buffers import Ledger
from fpar._lanes.crew import Crew
from fpar._lanes.lane import Lane
from fpar._lanes.turns import Turn
from fpar._spans import span
from fpar._torch import transforms
from fpar._torch.context import Context, outside_checkpoint
from fpar._torch.graph import node_of, nodes_behind
from fpar._torch.here import here
from fpar._torch.random import Seeds
from fpar._torch.setup import prepare
from fpar._trees.mapping import tree_leaves
from fpar._trees.split import Argument, Delivery, plan_sizes


class Call:
    """A context in which lanes run once. Buffers are updated only if it ends without an error.

    Args:
        batch: The argument that has the rows.
        skip_idle: Leave out the lanes that would get no rows.
    """

    def __init__(
        self,
        group: Group,
        arguments: Sequence[Argument],
        batch: Argument | None = None,
        sizes: Any = None,
        *,
        skip_idle: bool = False,
        axis_name: Any = None,
    ) -> None:
        prepare()
        self.arguments, self.axis_name = arguments, axis_name
        self.rows = plan_sizes(batch, group, sizes, strict=skip_idle) if batch else None
        self.active: list[int] | None = None  # The original numbers of the lanes, if any is idle.
        resident = batch is not None and batch.resident
        if skip_idle and not (all(self.rows) if self.rows else resident):
            self.active = [i for i, rows in enumerate(self.rows or ()) if rows] or [0]
            self.rows = self.rows and [self.rows[i] for i in self.active]
            group = group.subset(self.active)
        self.group, self.peers = group, group.peers()
        self.parent: Lane | None = here.lane
        # Whether a backward outside this call may come through it.
        self.differentiable = torch.is_grad_enabled()
        self.no_collectives: str | None = None  # The reason, if they cannot be used.
        self.collectives = 0  # How many a lane made.
        self._argument_nodes: set[Any] | None = None

    def __enter__(self) -> Self:
        self.group.__enter__()
        with span("move", "scatter"):
            deliveries = [Delivery(a, self.group, self.rows, self.active) for a in self.arguments]
        self.deliveries = deliveries
        self.args = {i: [d.trees[i] for d in deliveries] for i in self.group.places}
        self.ledger = Ledger(self.group, deliveries, self.parent)
        return self

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        try:
            if error is None:
                self.ledger.commit(self.rows)
            elif self.ledger.entries:
                self.ledger.roll_back()
        finally:
            self.group.__exit__(kind, error, traceback)
            if not isinstance(error, KeyboardInterrupt):  # Then a lane may still be on its way out.
                # A graph may keep this call alive, and should not keep its tensors.
                del self.arguments, self.deliveries, self.args, self.ledger
                self._argument_nodes = None

    def run(self, work: Callable[[Lane], Any]) -> dict[int, Any]:
        """`work(lane)` for each of this process's lanes, all at once."""
        shared = self._shared_versions()
        run = functools.partial(self._run, work)
        results = run() if len(self.group.devices) == 1 else outside_checkpoint(run)
        for argument, tensors, before in shared:
            if (after := transforms.versions(tensors)) != before:
                self._check_writes(argument, tensors, before, after)
        return results

    def _run(self, work: Callable[[Lane], Any]) -> dict[int, Any]:
        depth, turns = transforms.depth(), {}  # type: int, dict[int, int]
        places = self.group.places.items()
        lanes = [Lane(self, i, place, depth, Turn(i, turns)) for i, place in places]
        crew = Crew(len(lanes), sum(lane.place is streams.HOST for lane in lanes))
        context, variables = Context(), contextvars.copy_context()
        seeds, ambient, threads = Seeds(), streams.ambient(), torch.get_num_threads()

        def in_lane(i: int) -> Any:
            lane, outer = lanes[i], here.lane
            try:
                here.lane = lane
                with seeds.lane(lane.index), span("compute", self.group.caller, lane):
                    return crew.interruptible(i, lambda: work(lane))
            finally:
                here.lane = outer

        def on_streams(i: int) -> Any:
            with contextlib.ExitStack() as stack:
                for place in *ambient, lanes[i].place:
                    stack.enter_context(streams.on(place))
                return in_lane(i)

        def job(i: int, inherited: bool) -> Any:
            lane = lanes[i]
            body = functools.partial(on_streams if ambient or lane.place.stream else in_lane, i)
            try:
                result = variables.copy().run(context.run, body, inherited=inherited)
            except BaseException as error:
                self._note(error, lane)
                self.peers.leave(lane, error)
                raise
            finally:
                lane.turn.end()
                lane.anchors, lane.followed = [], {}
            self.peers.leave(lane, None)
            return result

        try:
            crew.run(job, abort=lambda: self.peers.leave(lanes[0], KeyboardInterrupt()))
            errors = {lanes[i].index: error for i, error in crew.errors.items()}
            if (error := self.peers.conclude(errors)) is not None:
                raise error
            self.collectives = max((lane.collectives for lane in lanes), default=0)
            return {lane.index: crew.results[i] for i, lane in enumerate(lanes)}
        except KeyboardInterrupt:
            seeds.recover()
            raise
        finally:
            # An exception's traceback reaches these frames, so they must not hold on to it.
            error = errors = None  # type: ignore[assignment]
            crew.errors.clear()
            crew.results.clear()
            if crew.threads_changed:
                torch.set_num_threads(threads)

    def _note(self, error: BaseException, lane: Lane) -> None:
        index = self.active[lane.index] if self.active else lane.index
        note = f"{self.group.caller}: raised in lane {index}, on {lane.device}."
        with contextlib.suppress(AttributeError):  # `add_note` needs Python 3.11.
            error.__notes__ = [*getattr(error, "__notes__", ()), note]  # type: ignore[attr-defined]

    def _shared_versions(self) -> list[tuple[Argument, list[Tensor], list[int]]]:
        found = []
        for delivery in self.deliveries:
            if positions := delivery.argument.shared:
                # Lanes on one device get aliases, which count changes together.
                places = self.group.places.items()
                for lane in {place.device: i for i, place in places}.values():
                    leaves = delivery.leaves[lane]
                    tensors = [leaves[position] for position in positions]
                    found.append((delivery.argument, tensors, transforms.versions(tensors)))
        return found

    def _check_writes(
        self, argument: Argument, tensors: list[Tensor], before: list[int], after: list[int]
    ) -> None:
        for position, tensor, old, new in zip(argument.shared, tensors, before, after):
            if old != new and id(transforms.unwrapped(tensor)) not in self.ledger.exempt:
                raise RuntimeError(
                    f"{argument.caller}: fn modified {argument.path(position)} in place, but the "
                    "lanes share it. Clone it first, or give each lane its own with fpar.replicate."
                )

    def known_rows(self, purpose: str) -> list[int]:
        if self.rows is None:
            raise ValueError(
                f"{self.group.caller}: {purpose} needs each lane's number of rows, but no argument "
                "is split, and there are no Shards that agree on it. Pass None in in_dims for "
                "those that are not batch data."
            )
        return self.rows

    def own_graph(self, tensors: Iterable[Tensor]) -> set[Any] | None:
        """The autograd nodes behind a lane's tensors, or None if they include an argument's."""
        if not self.differentiable:
            return set()
        if self._argument_nodes is None:
            given = tree_leaves(list(self.args.values()))
            self._argument_nodes = {node_of(tensor) for tensor in given if tensor.requires_grad}
        nodes = set()
        for node in nodes_behind(tensors):
            if node in self._argument_nodes:
                return None
            nodes.add(node)
        return nodes
