"""Sum flat buffers across cards, with a reduce-scatter followed by an all-gather.

Each of the N cards owns one Nth of the buffer. It receives that chunk from every other card, adds
the chunks in the order of the cards, and sends the sum back. So each card sends 2(N - 1)/N times
the buffer's size, as in a ring, and the order of addition does not depend on the chunks' bounds.

torch makes a copy between two cards wait for the current stream of each, and makes both wait for
the copy. Each card therefore has one side stream for sending and one for receiving. Otherwise the
copies would run one after another, and would hold up the lanes.
"""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple

import torch
from torch import Tensor

from fpar._devices import streams
from fpar._devices.packing import MAX_PACKED_BYTES
from fpar._devices.streams import RECEIVE, SEND, Event, Place, side_place

# The bounds on the size of a chunk. Below the first, starting a copy takes longer than the copy.
# The second limits the memory for chunks that have arrived. Neither has been tuned on real cards.
MIN_CHUNK_BYTES, MAX_CHUNK_BYTES = MAX_PACKED_BYTES, 1 << 23

_ByCard = dict[torch.device, list[Tensor]]


class Buffer(NamedTuple):
    """A contiguous vector that was allocated in `place`, and may be used after `ready`."""

    flat: Tensor
    place: Place
    ready: Event

    @classmethod
    def now(cls, flat: Tensor, place: Place) -> Buffer:
        """A buffer that is ready once the work that is now queued in `place` is done."""
        return cls(flat, place, Event(place))


class Exchange:
    """Queues the copies and additions that write the sum of `terms` to each of `sums`.

    A buffer may be among both. Each of `sums` must be on the card of some term. Terms that share a
    card are added there first.

    Attributes:
        finish: Makes each buffer's place wait for the exchange. Until it is called, the buffers are
            kept alive and must not be used. It is also called if the exchange is dropped.
    """

    def __init__(self, terms: Sequence[Buffer], sums: Sequence[Buffer]) -> None:
        self._cards = cards = list(dict.fromkeys(term.place.device for term in terms))
        self._send = {card: side_place(card, SEND) for card in cards}
        self._receive = {card: side_place(card, RECEIVE) for card in cards}
        buffers = {id(buffer): buffer for buffer in (*terms, *sums)}.values()
        self.finish = weakref.finalize(self, _wait_for_exchange, list(buffers))
        self.finish.atexit = False
        for buffer in buffers:
            buffer.ready.make_wait(self._receive[buffer.place.device])
        flat = terms[0].flat
        step = len(cards) * MAX_CHUNK_BYTES // flat.itemsize
        with streams.on_all(self._receive.values()), torch.no_grad():
            for start in range(0, len(flat), step):
                part = slice(start, start + step)
                self._sum(_by_card(terms, part), _by_card(sums, part))

    def _sum(self, terms: _ByCard, sums: _ByCard) -> None:
        """Sum one part of the buffers. All of this but the copies runs on the receiving streams."""
        chunks = {card: self._split(_add_in_order(own)) for card, own in terms.items()}
        for card in self._cards:
            streams.wait(self._send[card], self._receive[card])
        totals = self._reduce_scatter(chunks)
        for card in self._cards:
            streams.wait(self._send[card], self._receive[card])
        self._all_gather(totals, {card: self._split(own[0]) for card, own in sums.items()})
        for card in self._cards:  # After this, what was sent can be freed without `record_stream`.
            streams.wait(self._receive[card], self._send[card])
        for first, *others in sums.values():
            for other in others:
                other.copy_(first)

    def _reduce_scatter(
        self, chunks: dict[torch.device, dict[torch.device, Tensor]]
    ) -> dict[torch.device, Tensor]:
        """Each card's chunk of the sum, given the chunks by the card that has them and by owner."""
        arrived = {}
        for sender, owner in self._pairs():
            with self._copying(sender, owner):
                arrived[sender, owner] = chunks[sender][owner].to(owner, non_blocking=True)
        cards = self._cards
        return {own: _add_in_order(arrived.pop((card, own)) for card in cards) for own in cards}

    def _all_gather(
        self,
        totals: dict[torch.device, Tensor],
        targets: dict[torch.device, dict[torch.device, Tensor]],
    ) -> None:
        for owner, receiver in self._pairs():
            if receiver in targets:
                with self._copying(owner, receiver):
                    targets[receiver][owner].copy_(totals[owner], non_blocking=True)

    def _split(self, flat: Tensor) -> dict[torch.device, Tensor]:
        return dict(zip(self._cards, flat.tensor_split(len(self._cards))))

    def _pairs(self) -> Iterator[tuple[torch.device, torch.device]]:
        """Every sender and receiver, in rounds in which each card sends once and receives once."""
        cards = self._cards
        for shift in range(len(cards)):
            yield from zip(cards, cards[shift:] + cards[:shift])

    def _copying(
        self, sender: torch.device, receiver: torch.device
    ) -> AbstractContextManager[object]:
        return contextlib.nullcontext() if sender == receiver else streams.on(self._send[sender])


def _by_card(buffers: Sequence[Buffer], part: slice) -> _ByCard:
    found: _ByCard = {}
    for flat, place, _ in buffers:
        found.setdefault(place.device, []).append(flat[part])
    return found


def _add_in_order(terms: Iterable[Tensor]) -> Tensor:
    return functools.reduce(torch.add, terms)


def _wait_for_exchange(buffers: list[Buffer]) -> None:
    for _, place, _ in buffers:
        streams.wait(place, side_place(place.device, RECEIVE))
