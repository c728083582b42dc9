"""Collectives between processes. Every level of transform, inside the lane or not, gets a node."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fpar._group import Header
from fpar._lanes.lane import Lane
from fpar._spans import span
from fpar._torch.linear import Columns, apply
from fpar._torch.random import Seeds
from fpar._torch.transforms import untransformed
from fpar.distributed._codec import OWN, Decoder, Encoder
from fpar.distributed._linear import Exchange, Move, Sum, Ties
from fpar.distributed._rounds import RETURN
from fpar.distributed._wire import Wire


class ProcessPeers:
    """See `Peers`."""

    def __init__(self, wire: Wire, ties: Ties) -> None:
        self._wire, self._ties = wire, ties
        self._random_state = _random_state()
        self.has_state = False  # In this process, and after `conclude` in any.
        self.requests: set[str] = set()
        self.report: dict[str, Any] = {}  # JSON that `conclude` takes along, to save rounds.
        self.reports: list[dict[str, Any]] = []  # Every lane's.

    def share(self, lane: Lane, header: Header, value: Any) -> list[Any]:
        with span("wait", header.action, lane):
            return share_tree(self._wire, header, value, header.action)

    def sum(self, lane: Lane, header: Header, tensors: list[Tensor]) -> list[Tensor]:
        return _run(Sum(self._wire, self._ties, header), lane, [tensors])[0]

    def exchange(
        self,
        lane: Lane,
        header: Header,
        columns: Columns,
        to: Sequence[int],
        senders: Sequence[int],
    ) -> Columns:
        return _run(Exchange(self._wire, self._ties, header, to, senders), lane, columns)

    def leave(self, lane: Lane, error: BaseException | None) -> None:
        self.has_state = bool(lane.call.state and lane.call.state.entries)

    def conclude(self, errors: dict[int, BaseException]) -> BaseException | None:
        if errors:  # The group tells the others as it closes.
            return next(iter(errors.values()))
        with untransformed():
            drew = not torch.equal(self._random_state, _random_state())
        notes = self._wire.channel.tell(
            RETURN, [self.has_state, drew, self.report, [*self.requests]]
        )
        states, draws, reports, requests = zip(*notes)
        self.requests.update(*requests)
        self.has_state, self.reports = any(states), [reports[i] for i in self._wire.ranks]
        if any(draws) and not drew:  # Or the processes would shuffle the next epoch differently.
            Seeds().settle()
        return None


def share_tree(wire: Wire, header: Header, own: Any, name: str, sent: Any = OWN) -> list[Any]:
    """Every lane's tree, with stand-ins for the others' tensors. `sent` may stand in for `own`."""
    encoded = wire.share(header, Encoder()(own if sent is OWN else sent))
    return [
        own
        if lane == wire.lane and not wire.shadow
        else Decoder(f"{wire.channel.caller}: {name}", mimic=lane == wire.lane)(data, own)
        for lane, data in enumerate(encoded)
    ]


def _run(op: Move, lane: Lane, columns: Columns) -> Columns:
    lane.collectives += 1
    op.label = f" (collective {lane.collectives} of the call)"
    with span("wait", op.header.action, lane):
        return apply(op, columns)


def _random_state() -> Tensor:
    with untransformed():
        return torch.default_generator.get_state()
