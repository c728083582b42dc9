"""Collectives between processes. Every level of transform, inside the lane or not, gets a node."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fpar._comm.communicator import Signature
from fpar._lanes.lane import Lane
from fpar._spans import span
from fpar._torch.linear import Columns, apply
from fpar._torch.random import Seeds
from fpar._torch.transforms import untransformed
from fpar.distributed._codec import OWN, Decoder, Encoder
from fpar.distributed._handshake import RETURN
from fpar.distributed._moves import EffectTokens, Exchange, Move, Sum
from fpar.distributed._transport import Transport


class ProcessPeers:
    """See `Peers`."""

    def __init__(self, transport: Transport, ties: EffectTokens) -> None:
        self._transport, self._ties = transport, ties
        self._random_state = _random_state()
        self.has_state = False  # In this process, and after `conclude` in any.
        self.requests: set[str] = set()
        self.report: dict[str, Any] = {}  # JSON that `conclude` takes along, to save rounds.
        self.reports: list[dict[str, Any]] = []  # Every lane's.

    def share(self, lane: Lane, signature: Signature, value: Any) -> list[Any]:
        with span("wait", signature.action, lane):
            return share_tree(self._transport, signature, value, signature.action)

    def sum(self, lane: Lane, signature: Signature, tensors: list[Tensor]) -> list[Tensor]:
        return _run(Sum(self._transport, self._ties, signature), lane, [tensors])[0]

    def exchange(
        self,
        lane: Lane,
        signature: Signature,
        columns: Columns,
        to: Sequence[int],
        senders: Sequence[int],
    ) -> Columns:
        return _run(Exchange(self._transport, self._ties, signature, to, senders), lane, columns)

    def leave(self, lane: Lane, error: BaseException | None) -> None:
        self.has_state = bool(lane.call.state and lane.call.state.entries)

    def conclude(self, errors: dict[int, BaseException]) -> BaseException | None:
        if errors:  # The group tells the others as it closes.
            return next(iter(errors.values()))
        with untransformed():
            drew = not torch.equal(self._random_state, _random_state())
        notes = self._transport.channel.tell(
            RETURN, [self.has_state, drew, self.report, [*self.requests]]
        )
        states, draws, reports, requests = zip(*notes)
        self.requests.update(*requests)
        self.has_state, self.reports = any(states), [reports[i] for i in self._transport.ranks]
        if any(draws) and not drew:  # Or the processes would shuffle the next epoch differently.
            Seeds().settle()
        return None


def share_tree(
    transport: Transport, signature: Signature, own: Any, name: str, sent: Any = OWN
) -> list[Any]:
    """Every lane's tree, with stand-ins for the others' tensors. `sent` may stand in for `own`."""
    encoded = transport.share(signature, Encoder()(own if sent is OWN else sent))
    return [
        own
        if lane == transport.lane and not transport.is_idle
        else Decoder(f"{transport.channel.caller}: {name}", mimic=lane == transport.lane)(data, own)
        for lane, data in enumerate(encoded)
    ]


def _run(op: Move, lane: Lane, columns: Columns) -> Columns:
    lane.collectives += 1
    op.label = f" (collective {lane.collectives} of the call)"
    with span("wait", op.signature.action, lane):
        return apply(op, columns)


def _random_state() -> Tensor:
    with untransformed():
        return torch.default_generator.get_state()
