"""Fetch sharded tensors and reduce their gradients among processes.

The processes of a slice meet in rounds. In a round's handshake, each says which bucket it wants and
which gradients it has ready. One all-to-all then carries all of that, and runs in the background.
So the processes need not want the same things, and one that has finished goes on serving the rest.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from fpar._comm.pieces import Store, accumulate
from fpar._comm.signature import Signature
from fpar._devices import streams
from fpar._devices.packing import FlatLayout
from fpar._devices.streams import Place
from fpar._devices.transfer import move
from fpar._lanes.lane import current_lane
from fpar._spans import span
from fpar._trees.specs import TensorSpec
from fpar.distributed._transport import Transport

_ROUND = Signature("the exchange of sharded parameters")


class _Request(NamedTuple):
    """What a process says in a round's handshake."""

    wanted: Sequence[int] = ()  # The tensors that it is fetching.
    offered: Sequence[int] = ()  # The tensors whose gradients it is sending.
    finished: int | None = None  # Once it has, a hash of the order in which it needed the buckets.


class _Transfer:
    """An all-to-all that has been started.

    Attributes:
        arrived: What each owner sends here. It may be read once `wait` has returned.
    """

    def __init__(self, transport: Transport, work: dist.Work, arrived: list[list[Tensor]]) -> None:
        self._transport, self.arrived = transport, arrived
        self._work: dist.Work | None = work

    def wait(self) -> None:
        if (work := self._work) is not None:
            connection, self._work = self._transport.connection, None
            with connection.committed():
                connection.finish(work, self._transport.channel.caller)


class ProcessExchange:
    """See `PieceExchange`.

    Args:
        connect: Returns the transport of this process's slice along the storage axis. It is
            called once the lanes have started, when the slice's group exists.
        owner: This process's lane among all the lanes, and `place` its place.
        contributes: Whether its gradients count. They do not if it only repeats another's rows.
    """

    def __init__(
        self,
        store: Store,
        connect: Callable[[], Transport],
        owner: int,
        place: Place,
        contributes: bool,
    ) -> None:
        self._buckets, self._tensors = store.buckets, store.tensors[owner]
        self._connect, self._owner, self._place = connect, owner, place
        self._pieces = move(store.pieces[owner], place)
        self._contributes = contributes
        self._sums: dict[int, Tensor] = {}
        # The latest transfer of gradients, and the numbers of the tensors that each lane sent.
        self._incoming: tuple[_Transfer, list[Sequence[int]]] | None = None

    @functools.cached_property
    def _transport(self) -> Transport:
        return self._connect()

    def fetch(self, lane: int, bucket: int, ahead: bool) -> Callable[[], list[Tensor]]:
        numbers = self._buckets[bucket]
        transfer = self._round(self._handshake(_Request(wanted=numbers)), {})

        def wait() -> list[Tensor]:
            with span("wait", _ROUND.action, current_lane()), streams.on(self._place):
                transfer.wait()
                by_tensor = zip(*(tensors[: len(numbers)] for tensors in transfer.arrived))
                return [self._tensors[i].join(parts) for i, parts in zip(numbers, by_tensor)]

        return wait

    def push(self, lane: int, grads: dict[int, Tensor]) -> None:
        # A process that repeats another still takes part in the round, to keep in step with it.
        request = _Request(offered=list(grads) if self._contributes else ())
        self._round(self._handshake(request), grads)

    def finish(self, lane: int, order: Sequence[int]) -> bool:
        request = _Request(finished=hash(tuple(order)))
        requests = self._handshake(request)
        while None in (orders := {each.finished for each in requests}):
            self._round(requests, {})
            requests = self._handshake(request)
        with streams.on(self._place):
            self._add_incoming()
        return len(orders) == 1

    def close(self) -> dict[int, dict[int, Tensor]]:
        self._incoming = None
        return {self._owner: self._sums}

    def _handshake(self, request: _Request) -> list[_Request]:
        with span("wait", _ROUND.action, current_lane()):
            return [_Request(*x) for x in self._transport.channel.all_gather(_ROUND, request)]

    def _round(self, requests: list[_Request], grads: dict[int, Tensor]) -> _Transfer:
        """Start the transfer that these requests ask for."""
        transport = self._transport
        with span("wait", _ROUND.action, current_lane()), streams.on(self._place):
            # Waiting for the earlier gradients here limits how much memory they take.
            if any(each.offered for each in requests):
                self._add_incoming()
            with transport.connection.committed():
                transfer = self._start(requests, grads)
            offered = [requests[member].offered for member in transport.members]
            if any(offered):
                self._incoming = transfer, offered
            return transfer

    def _start(self, requests: list[_Request], grads: dict[int, Tensor]) -> _Transfer:
        """Start to send each member the pieces that it wants and its parts of the gradients."""
        transport, tensors = self._transport, self._tensors
        me, position = transport.member, transport.lane
        outgoing: list[list[Tensor]] = []
        expected: list[list[TensorSpec]] = [[] for _ in requests]
        for request, owner in zip(requests, transport.lane_of):
            pieces = [] if transport.is_idle else [self._pieces[i] for i in request.wanted]
            outgoing.append(
                pieces + [tensors[i].cut(grads[i])[owner] for i in requests[me].offered]
            )
        spec = lambda i, owner: TensorSpec(tensors[i].dtype, tensors[i].piece_shape(owner))
        for owner, member in enumerate(transport.members):
            expected[member] += [spec(i, owner) for i in requests[me].wanted]
            expected[member] += [spec(i, position) for i in requests[member].offered]
        own, outgoing[me], expected[me] = outgoing[me], [], []
        work, arrived = self._all_to_all(outgoing, expected)
        arrived[me] = own
        return _Transfer(transport, work, [arrived[member] for member in transport.members])

    def _all_to_all(
        self, outgoing: list[list[Tensor]], expected: list[list[TensorSpec]]
    ) -> tuple[dist.Work, list[list[Tensor]]]:
        connection, group = self._transport.connection, self._transport.channel.group
        sent = [FlatLayout([TensorSpec(t.dtype, t.shape) for t in own]) for own in outgoing]
        received = list(map(FlatLayout, expected))
        sizes = [layout.nbytes for layout in received], [layout.nbytes for layout in sent]
        inbox, outbox = (
            torch.empty(sum(each), dtype=torch.uint8, device=connection.device) for each in sizes
        )
        for layout, part, own in zip(sent, outbox.split(sizes[1]), outgoing):
            for view, tensor in zip(layout.views(part), own):
                view.copy_(tensor)
        work = connection.start(dist.all_to_all_single, inbox, outbox, *sizes, group=group.data)
        connection.abandon(work)  # A bucket that was fetched ahead may never be waited for.
        return work, list(map(FlatLayout.views, received, inbox.split(sizes[0])))

    def _add_incoming(self) -> None:
        if self._incoming is not None:
            (transfer, offered), self._incoming = self._incoming, None
            transfer.wait()
            for numbers, tensors in zip(offered, transfer.arrived):
                for number, term in zip(numbers, tensors[len(tensors) - len(numbers) :]):
                    accumulate(self._sums, number, term, is_own_memory=False)
