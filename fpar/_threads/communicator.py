"""Collectives between threads: a sum, and "item j goes to lane j".

Transforms opened inside a lane are peeled off, and each gets a node whose backward meets the other
lanes again. What remains is shared by all lanes, so one of them combines everyone's tensors with
ordinary moves, and a backward outside the map needs no meeting.

Plain autograd has no levels to say whose it is. It counts as the caller's if the graph behind the
tensors reaches an argument of the map, or is shared between lanes; otherwise as the lane's own.
"""

from __future__ import annotations

import copy
import weakref
from collections.abc import Sequence
from itertools import chain, compress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fpar._comm.communicator import Signature
from fpar._devices.streams import Place, current
from fpar._devices.transfer import are_constants_on_host, broadcast, move, sum_on_host, total
from fpar._lanes.lane import Lane, current_lane
from fpar._threads.rendezvous import Rendezvous
from fpar._torch.here import here
from fpar._torch.linear import (
    Columns,
    Linear,
    apply,
    apply_to_duals,
    requiring_grad,
    track,
    with_tangent,
)


class ThreadPeers(Rendezvous):
    """See `Peers`."""

    def share(self, lane: Lane, signature: Signature, value: Any) -> list[Any]:
        return self.meet(lane, signature, value, lambda values: [values] * len(values))

    def sum(self, lane: Lane, signature: Signature, tensors: list[Tensor]) -> list[Tensor]:
        # A lane with nothing to differentiate brings only its tensors. If any other brings an
        # `_Arrival`, that meeting gives None to all, and they meet again with one each.
        if self._size > 1 and lane.call.backend.on_host and are_constants_on_host(tensors):
            sums = self.meet(lane, signature, tensors, _sum_constants)
            if sums is not None:
                lane.collectives += 1
                return sums
        return apply(_Sum(self, lane, signature), [tensors])[0]

    def exchange(
        self,
        lane: Lane,
        signature: Signature,
        columns: Columns,
        to: Sequence[int],
        senders: Sequence[int],
    ) -> Columns:
        return apply(_Exchange(self, lane, signature, to, senders), columns)


class _Arrival(NamedTuple):
    """What a lane brings to the meeting."""

    op: Any  # A `_Collective`.
    columns: Columns
    place: Place
    grad_enabled: bool
    tracked: list[bool]  # By plain autograd, for each leaf.
    dual: list[bool]


class _Collective(Linear):
    """A linear operation over all lanes, whose backward is another one."""

    blanks: list[list[tuple[Any, ...]]]  # The shape, dtype and device of each recorded output.
    input_count: int

    def __init__(self, peers: ThreadPeers, lane: Lane, signature: Signature) -> None:
        self.peers, self.lane, self.signature, self.depth = peers, lane, signature, lane.call.depth
        self.number = lane.collectives = lane.collectives + 1

    def transposed(self) -> _Collective:
        return copy.copy(self)

    def record(self, inputs: Columns, outputs: Columns) -> Columns:
        op = copy.copy(self)  # Each level has a node, and under vmap other shapes.
        op.blanks = [[(t.shape, t.dtype, t.device) for t in column] for column in outputs]
        op.input_count = len(inputs)
        return Linear.record(op, inputs, outputs)

    def transpose(self, grads: list[list[Any]]) -> list[list[Any]]:
        if here.lane is not self.lane:
            raise RuntimeError(
                f"{self.signature.action}: backward reached this collective outside the call that "
                "made it, where it cannot meet the other lanes. Pass what you differentiate as "
                "an argument of the map, or take the gradient inside it."
            )
        op = self.transposed()
        action, which = f"the backward of {self.signature.action}", f" (collective {self.number})"
        if not action.endswith(which):
            action += which
        op.signature = Signature(action, self.signature.leaves)
        # A leaf that no lane used must stay None: further back, zeros could turn into NaN.
        used = op.in_any_lane(
            op.signature, [any(g is not None for g in leaf) for leaf in zip(*grads)]
        )
        filled = [
            [_zeros(*blank) if g is None else g for g, blank in compress(zip(*column), used)]
            for column in zip(grads, self.blanks)
        ]
        results = map(iter, apply(op, filled) if any(used) else [[]] * self.input_count)
        return [[next(column) if flag else None for flag in used] for column in results]

    def agree(self, transform: str, flags: list[bool]) -> list[bool]:
        signature = Signature(f"{self.signature.action} under {transform}", self.signature.leaves)
        return self.in_any_lane(signature, flags)

    def in_any_lane(self, signature: Signature, flags: list[bool]) -> list[bool]:
        return self.peers.meet(self.lane, signature, flags, lambda each: [_any(each)] * len(each))

    def effect_tokens(self) -> list[Tensor]:
        return self.lane.effect_tokens or super().effect_tokens()

    def combine(self, arrivals: Sequence[_Arrival]) -> list[Columns]:
        """Every lane's outputs, by differentiable moves."""
        raise NotImplementedError

    def raw_tangents(self, columns: Columns) -> list[bool]:
        return []  # Any thread may have opened the level, so only the meeting can tell.

    def plain(self, columns: Columns) -> Columns:
        lane, tracked = self.lane, requiring_grad(columns)
        place = lane.place
        if place.stream is not None and (now := current(place.device)).stream != place.stream:
            place = now
        grad_enabled, dual = torch.is_grad_enabled(), with_tangent(columns)
        arrival = _Arrival(self, columns, place, grad_enabled, tracked, dual)
        meet = lambda: self.peers.meet(lane, self.signature, arrival, self._combine_all)
        outputs, flags = meet() or meet()  # See `ThreadPeers.sum`.
        if outputs is None:
            return apply_to_duals(self, columns, flags)
        return track(self, columns, outputs, flags) if flags else outputs

    def _combine_all(self, arrivals: list[_Arrival]) -> list[Any]:
        """Each lane's outputs and the leaves that it must record, or None and the dual leaves."""
        if set(map(type, arrivals)) != {_Arrival}:
            return [None] * len(arrivals)
        _, each_columns, _, enabled, each_tracked, each_dual = zip(*arrivals)
        if any(dual := _any(each_dual)):
            return [(None, dual)] * len(arrivals)
        tracked = _any(each_tracked)
        if self.depth:  # An enclosing transform may follow tensors that do not say so.
            joint = any(enabled)
        elif len(arrivals) == 1 or not any(tracked):
            joint = any(tracked)
        else:
            tensors = [chain(*own) if on else () for own, on in zip(each_columns, enabled)]
            joint = self.lane.call.is_the_callers_graph(tensors)
        if joint and not all(enabled):
            raise RuntimeError(
                f"{self.signature.action}: grad is enabled in lane {enabled.index(True)}, but not "
                f"in lane {enabled.index(False)}. Use one mode in all lanes, and detach instead."
            )
        with torch.set_grad_enabled(joint):
            results = self.combine(arrivals)
        if joint and len(arrivals) > 1:
            refuse = _refusal(self.signature.action, weakref.ref(self.lane.call))
            for node in {t.grad_fn for own in results for t in chain(*own) if t.grad_fn}:
                node.register_prehook(refuse)
        own = tracked if any(tracked) and not joint else ()
        return [(outputs, own) for outputs in results]


class _Sum(_Collective):
    def combine(self, arrivals: Sequence[_Arrival]) -> list[Columns]:
        _, columns, places, *_ = zip(*arrivals)
        home = places[0]
        sums = total(next(zip(*columns)), places, home)
        if len(places) == 1:  # Nothing was added, so these are still the inputs.
            return [[move(sums, home, home, copy=True)]]
        return [[column] for column in (sums, *broadcast(sums, places[1:], home, copy=True))]


class _Exchange(_Collective):
    def __init__(
        self,
        peers: ThreadPeers,
        lane: Lane,
        signature: Signature,
        to: Sequence[int],
        senders: Sequence[int],
    ) -> None:
        super().__init__(peers, lane, signature)
        self.to, self.senders = to, senders

    def transposed(self) -> _Collective:
        op = copy.copy(self)
        op.to, op.senders = self.senders, self.to
        return op

    def combine(self, arrivals: Sequence[_Arrival]) -> list[Columns]:
        sent = [dict(zip(arrival.op.to, arrival.columns)) for arrival in arrivals]
        return [
            [move(sent[i][j], at.place, arrivals[i].place, copy=True) for i in at.op.senders]
            for j, at in enumerate(arrivals)
        ]


def _sum_constants(parts: list[Any]) -> list[Any]:
    """Each lane's sums, if no lane has anything to differentiate. Otherwise all meet again."""
    if set(map(type, parts)) != {list}:
        return [None] * len(parts)
    sums = list(map(sum_on_host, *parts))
    return [sums, *[[whole.clone() for whole in sums] for _ in parts[1:]]]


def _any(flags: Sequence[list[bool]]) -> list[bool]:
    return list(map(any, zip(*flags)))


def _zeros(shape: torch.Size, dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.zeros(shape, dtype=dtype, device=device)


def _refusal(action: str, call: weakref.ref[Any]) -> Any:
    def refuse(_: Any) -> None:
        if (lane := current_lane()) is not None and lane.call is call():
            raise RuntimeError(
                f"{action}: a lane ran backward through this collective, but its input depends on "
                "tensors of the caller's that require grad, and both cannot differentiate it. "
                "Use torch.func.grad in the lane, or fpar.grad_and_value, or call the map under "
                "torch.no_grad() and enable grad in the lane."
            )

    return refuse
