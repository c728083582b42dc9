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
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from fpar._group import Header
from fpar._lanes.lane import Lane
from fpar._lanes.meeting import Combine, Meeting
from fpar._spans import span
from fpar._streams import Place
from fpar._torch.here import here
from fpar._torch.linear import Columns, Linear, apply, requiring_grad, track
from fpar._transfer import fan_out, move, total


class ThreadPeers:
    """See `Peers`."""

    def __init__(self, places: Sequence[Place]) -> None:
        self.places = places
        self._meeting = Meeting(len(places))

    def meet(self, lane: Lane, header: Header, payload: Any, combine: Combine) -> Any:
        with span("wait", header.action, lane), lane.turn.waiting():
            return self._meeting.meet(lane.index, header, payload, combine)

    def share(self, lane: Lane, header: Header, value: Any) -> list[Any]:
        return self.meet(lane, header, value, lambda values: [values] * len(values))

    def sum(self, lane: Lane, header: Header, tensors: list[Tensor]) -> list[Tensor]:
        return apply(_Sum(self, lane, header), [tensors])[0]

    def exchange(
        self,
        lane: Lane,
        header: Header,
        columns: Columns,
        to: Sequence[int],
        senders: Sequence[int],
    ) -> Columns:
        return apply(_Exchange(self, lane, header, to, senders), columns)

    def leave(self, lane: Lane, error: BaseException | None) -> None:
        self._meeting.leave(lane.index, error)

    def conclude(self, errors: dict[int, BaseException]) -> BaseException | None:
        return errors[self._meeting.cause(errors)] if errors else None


class Collective(Linear):
    """A linear operation over all lanes, whose backward is another one."""

    materialize = True

    def __init__(self, peers: Any, lane: Lane, header: Header) -> None:
        self.peers, self.lane, self.header, self.depth = peers, lane, header, lane.depth
        self.number = lane.collectives = lane.collectives + 1

    def transposed(self) -> Collective:
        return copy.copy(self)

    def transpose(self, grads: list[list[Any]]) -> list[list[Any]]:
        if here.lane is not self.lane:
            raise RuntimeError(
                f"{self.header.action}: backward reached this collective outside the call that "
                "made it, where it cannot meet the other lanes. Pass what you differentiate as "
                "an argument of the map, or take the gradient inside it."
            )
        op = self.transposed()
        action = f"the backward of {self.header.action} (collective {self.number} of the call)"
        op.header = Header(action, self.header.leaves)
        return apply(op, grads)

    def agree(self, transform: str, flags: list[bool]) -> list[bool]:
        header = Header(f"{self.header.action} under {transform}", self.header.leaves)
        return [any(leaf) for leaf in zip(*self.peers.share(self.lane, header, flags))]

    def anchors(self) -> list[Tensor]:
        return self.lane.anchors or super().anchors()


class _InThreads(Collective):
    peers: ThreadPeers

    def combine(self, ops: Sequence[Any], inputs: Sequence[Columns]) -> list[Columns]:
        """Every lane's outputs, by differentiable moves."""
        raise NotImplementedError

    def plain(self, columns: Columns) -> Columns:
        tracked, behind = requiring_grad(columns), set()
        if any(tracked) and not self.depth:
            behind = self.lane.call.own_graph(chain(*columns))
        header = self.header
        if len(columns[0]) != len(header.leaves):  # Tangents ride along, or some gradients do not.
            header = Header(f"{header.action} of {len(columns[0])} tensors", header.leaves)
        payload = self, columns, tracked, behind
        outputs, tracked = self.peers.meet(self.lane, header, payload, self._combine_all)
        return track(self, columns, outputs, tracked) if any(tracked) else outputs

    def _combine_all(self, payloads: list[Any]) -> list[Any]:
        ops, inputs, flags, graphs = zip(*payloads)
        tracked = [any(leaf) for leaf in zip(*flags)]
        if self.depth or len(ops) == 1 or not any(tracked):
            return [(outputs, ()) for outputs in self.combine(ops, inputs)]
        if None not in graphs and sum(map(len, graphs)) == len(set().union(*graphs)):
            with torch.no_grad():
                return [(outputs, tracked) for outputs in self.combine(ops, inputs)]
        with torch.enable_grad():
            results = self.combine(ops, inputs)
        refuse = _refusal(self.header.action, weakref.ref(self.lane.call))
        for node in {t.grad_fn for outputs in results for t in chain(*outputs)} - {None}:
            node.register_prehook(refuse)
        return [(outputs, ()) for outputs in results]


class _Sum(_InThreads):
    def combine(self, ops: Sequence[Any], inputs: Sequence[Columns]) -> list[Columns]:
        places = self.peers.places
        sums = total([columns[0] for columns in inputs], places, places[0])
        return [[column] for column in fan_out(sums, places, places[0], copy=True)]


class _Exchange(_InThreads):
    def __init__(
        self, peers: Any, lane: Lane, header: Header, to: Sequence[int], senders: Sequence[int]
    ) -> None:
        super().__init__(peers, lane, header)
        self.to, self.senders = to, senders

    def transposed(self) -> Collective:
        op = copy.copy(self)
        op.to, op.senders = self.senders, self.to
        return op

    def combine(self, ops: Sequence[Any], inputs: Sequence[Columns]) -> list[Columns]:
        places = self.peers.places
        sent = [dict(zip(op.to, columns)) for op, columns in zip(ops, inputs)]
        return [
            [move(sent[i][j], places[j], places[i], copy=True) for i in op.senders]
            for j, op in enumerate(ops)
        ]


def _refusal(action: str, call: weakref.ref[Any]) -> Any:
    def refuse(_: Any) -> None:
        if here.lane is not None and here.lane.call is call():
            raise RuntimeError(
                f"{action}: a lane ran backward through this collective, but its input depends on "
                "tensors of the caller's that require grad, and both cannot differentiate it. "
                "Use torch.func.grad in the lane, start from detach().requires_grad_(), or use "
                "fpar.grad_and_value."
            )

    return refuse
