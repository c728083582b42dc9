"""Collectives between threads.

Transforms that were opened inside a lane are peeled off by `apply`, and each gets an autograd node
whose backward meets the other lanes again. The transforms that remain are shared by all lanes. So
one lane combines everyone's tensors with ordinary differentiable moves, and a backward outside the
map needs no rendezvous.

Plain autograd has no levels to say who opened it. It counts as the caller's if the graph behind the
tensors reaches an argument of the map or is shared between lanes, and otherwise as the lane's own.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from itertools import chain
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from fpar._comm.communicator import BackendCommunicator
from fpar._comm.primitives import AllGather, AllReduce, AllToAll, Collective, ReduceScatter
from fpar._comm.signature import Signature
from fpar._devices.all_reduce import all_reduce
from fpar._devices.grid import Grid
from fpar._devices.streams import Place, current
from fpar._devices.transfer import broadcast, move, reduce
from fpar._lanes.call import Call
from fpar._lanes.lane import Lane, current_lane
from fpar._threads.ownership import GraphOwners
from fpar._threads.rendezvous import Rendezvous
from fpar._torch import transforms
from fpar._torch.context import set_grad_mode
from fpar._torch.linear import (
    Columns,
    Gradients,
    apply_to_duals,
    default_effect_tokens,
    link_columns,
    requiring_grad,
    track,
    with_tangent,
)
from fpar._trees.mapping import tree_leaves

T = TypeVar("T")


class _Arrival(NamedTuple):
    """What a lane brings to the rendezvous."""

    op: Collective
    columns: Columns
    place: Place
    grad_enabled: bool
    tracked: list[bool]  # For each leaf, whether plain autograd follows it.
    dual: list[bool]  # For each leaf, whether it has a `forward_ad` tangent.


# A lane's outputs, and the leaves for which it must add a node of its own. Or else None, and the
# leaves whose tangents must be separated first.
_Outcome = tuple[Columns | None, list[bool]]


class ThreadCommunicators(Rendezvous):
    """See `Communicators`. It must be made in the caller's thread."""

    def __init__(self, size: int) -> None:
        super().__init__(size)
        self.shared_transforms = transforms.depth()

    def for_slice(self, lane: int, grid: Grid, lanes: Sequence[int]) -> BackendCommunicator:
        return ThreadCommunicator(self, lane, grid, lanes)


class ThreadCommunicator(BackendCommunicator):
    """See `BackendCommunicator`."""

    def __init__(
        self, rendezvous: ThreadCommunicators, lane: int, grid: Grid, lanes: Sequence[int]
    ) -> None:
        super().__init__(grid, lanes.index(lane), lanes)
        self._rendezvous, self._index = rendezvous, lane
        self.shared_transforms = rendezvous.shared_transforms

    def all_gather_object(self, signature: Signature, value: T) -> list[T]:
        lane, everyones = self._lane(signature), lambda each: [each] * self.size
        return self._rendezvous.meet(lane, self.lanes, signature, value, everyones)

    def maximum(self, signature: Signature, values: Sequence[int]) -> list[int]:
        largest = lambda each: [list(map(max, zip(*each)))] * self.size
        return self._rendezvous.meet(self._lane(signature), self.lanes, signature, values, largest)

    def execute(self, op: Collective, columns: Columns) -> Columns:
        lane = self._lane(op.signature)
        place = (current_lane() or lane).place
        if place.stream is not None and (now := current(place.device)).stream != place.stream:
            place = now
        tracked, dual = requiring_grad(columns), with_tangent(columns)
        arrival = _Arrival(op, columns, place, torch.is_grad_enabled(), tracked, dual)
        outputs, leaves = self._rendezvous.meet(
            lane, self.lanes, op.signature, arrival, self._combine
        )
        if outputs is None:
            return apply_to_duals(op, columns, leaves)
        return track(op, columns, outputs, leaves) if leaves else outputs

    def link(
        self,
        op: Collective,
        transpose: Callable[[Gradients], Gradients],
        inputs: Columns,
        outputs: Columns,
    ) -> Columns:
        def transpose_in_lane(grads: Gradients) -> Gradients:
            self._lane(op.signature)
            return transpose(grads)

        tokens = []
        if not any(requiring_grad(inputs)):
            tokens = self._lane(op.signature).effect_tokens or default_effect_tokens()
        return link_columns(transpose_in_lane, inputs, outputs, tokens)

    def _lane(self, signature: Signature) -> Lane:
        """The lane that this belongs to. Lane 0 of a map inside that lane may act for it.

        Only a backward can get here from any other lane.
        """
        lane = current_lane()
        while lane and not (lane.communicators is self._rendezvous and lane.index == self._index):
            lane = None if lane.index else lane.call.parent
        if lane is None:
            raise RuntimeError(
                f"{signature.action}: backward reached this collective outside the call that "
                "made it, where it cannot meet the other lanes. Pass what you differentiate as "
                "an argument of that call, or take the gradient inside its function."
            )
        return lane

    def _combine(self, arrivals: list[_Arrival]) -> list[_Outcome]:
        """Do the work of a collective for all lanes."""
        ops, columns, places, enabled, tracked, dual = zip(*arrivals)
        if any(map(any, dual)):
            return [(None, _in_any_lane(dual))] * self.size
        is_tracked = any(map(any, tracked))
        if self.shared_transforms:  # Those may follow tensors that do not say so.
            in_callers_graph = any(enabled)
        else:
            in_callers_graph = is_tracked and (self.size == 1 or self._is_the_callers(arrivals))
        if in_callers_graph and not all(enabled):
            on, off = (self.lanes[enabled.index(mode)] for mode in (True, False))
            raise RuntimeError(
                f"{ops[0].signature.action}: grad is enabled in lane {on}, but not in lane {off}. "
                "Use one mode in all lanes, and detach instead."
            )
        try:
            set_grad_mode(in_callers_graph)
            results = _outputs(ops, columns, places)
        finally:
            set_grad_mode(enabled[self.rank])
        if in_callers_graph and self.size > 1:
            signature = ops[0].signature
            _forbid_backward_in_lanes(results, signature.action, self._lane(signature).call)
        own = _in_any_lane(tracked) if is_tracked and not in_callers_graph else []
        return [(outputs, own) for outputs in results]

    def _is_the_callers(self, arrivals: list[_Arrival]) -> bool:
        """Whether the backward that may come through the lanes' tensors is the caller's."""
        call, rendezvous = self._lane(arrivals[0].op.signature).call, self._rendezvous
        if not call.differentiable:
            return False
        if (owners := rendezvous.graph_owners) is None:
            arguments = tree_leaves([delivery.trees for delivery in call.deliveries])
            owners = rendezvous.graph_owners = GraphOwners(arguments)
        each = [
            owners.is_the_callers(lane, chain(*arrival.columns))
            for lane, arrival in zip(self.lanes, arrivals)
            if arrival.grad_enabled
        ]
        return any(each)


def _outputs(
    ops: Sequence[Collective], inputs: Sequence[Columns], places: Sequence[Place]
) -> list[Columns]:
    """Every lane's output columns, given every lane's input columns, by differentiable moves."""
    match ops[0]:
        case AllReduce() if len(places) == 1:
            return [[_sum(inputs[0], places, places[0])]]
        case AllReduce():
            return [[sums] for sums in all_reduce([column for (column,) in inputs], places)]
        case AllGather():
            sent = [broadcast(own, places, at, copy=True) for (own,), at in zip(inputs, places)]
            return list(map(list, zip(*sent)))
        case ReduceScatter():
            return [[_sum(parts, places, place)] for parts, place in zip(zip(*inputs), places)]
    routes = [op for op in ops if isinstance(op, AllToAll)]
    outgoing = [dict(zip(op.receivers, own)) for op, own in zip(routes, inputs)]
    return [
        [move(outgoing[i][j], places[j], places[i], copy=True) for i in op.senders]
        for j, op in enumerate(routes)
    ]


def _sum(parts: Sequence[list[Tensor]], sources: Sequence[Place], target: Place) -> list[Tensor]:
    """`reduce`, into new tensors even if there is only one part."""
    if len(parts) == 1:
        return move(parts[0], target, sources[0], copy=True)
    return reduce(parts, sources, target)


def _in_any_lane(flags: Sequence[list[bool]]) -> list[bool]:
    return list(map(any, zip(*flags)))


def _forbid_backward_in_lanes(results: list[Columns], action: str, call: Call) -> None:
    """These results join all lanes' graphs, so one lane's backward would run into the others'."""
    weak_call = weakref.ref(call)

    def check(_: object) -> None:
        if (lane := current_lane()) is not None and lane.call is weak_call():
            raise RuntimeError(
                f"{action}: a lane ran backward through this collective, but its input depends on "
                "tensors of the caller's that require grad, and both cannot differentiate it. "
                "Use torch.func.grad in the lane, or fpar.grad_and_value, or make the call under "
                "torch.no_grad() and enable grad in the lane."
            )

    for node in {t.grad_fn for own in results for t in chain(*own) if t.grad_fn}:
        node.register_prehook(check)
