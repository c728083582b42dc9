"""Fetch sharded tensors and reduce their gradients among threads.

No piece changes during a call, so a lane reads the others' pieces without waiting for them.

For the gradients, the lanes of a slice meet in rounds. Each brings the gradients that it has ready,
and then adds up everyone's parts of the pieces that it holds. That fixes the order of every sum,
and keeps a fast lane from piling up gradients.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from torch import Tensor

from fpar._comm.pieces import Store, accumulate
from fpar._comm.signature import Signature
from fpar._devices import streams
from fpar._devices.streams import Place
from fpar._devices.transfer import move, move_values
from fpar._lanes.lane import current_lane
from fpar._threads.rendezvous import Rendezvous

_ROUND = Signature("the sum of the sharded parameters' gradients")


class _Offer(NamedTuple):
    """What a lane brings to a round. `grads` is None once the lane has finished."""

    grads: dict[int, Tensor] | None
    place: Place


class ThreadExchange:
    """See `PieceExchange`. It must be made in the caller's thread.

    Args:
        places: Those of all the lanes, including idle ones.
        active: The number among those of each lane that runs.
        has_gradients: Whether any lane may push gradients.
    """

    def __init__(
        self, store: Store, places: Mapping[int, Place], active: Sequence[int], has_gradients: bool
    ) -> None:
        self._store, self._places, self._active = store, places, active
        self._has_gradients = has_gradients
        self._sums: dict[int, dict[int, Tensor]] = {lane: {} for lane in places}
        # Pieces travel on side streams, so that a copy overlaps with the computing at both ends.
        self._callers = {i: streams.current(place.device) for i, place in places.items()}
        self._sides = {i: streams.side_place(p.device, streams.GATHER) for i, p in places.items()}
        self._pieces = {
            lane: move(pieces, self._sides[lane], self._callers[lane])
            for lane, pieces in store.pieces.items()
        }

    def fetch(self, lane: int, bucket: int, ahead: bool) -> Callable[[], list[Tensor]] | None:
        own, store = self._active[lane], self._store
        side, numbers = self._sides[own], store.buckets[bucket]
        if side.stream is None and ahead:  # On the CPU, the lane itself would do the copying.
            return None
        arrived = [
            move_values([self._pieces[owner][i] for i in numbers], side, self._sides[owner])
            for owner in store.grid.slice_of(own, (store.axis,))
        ]

        def wait() -> list[Tensor]:
            ready = [move_values(pieces, streams.current(side.device), side) for pieces in arrived]
            return [store.tensors[own][i].join(parts) for i, parts in zip(numbers, zip(*ready))]

        return wait

    def push(self, lane: int, grads: dict[int, Tensor]) -> None:
        self._round(grads)

    def finish(self, lane: int, order: Sequence[int]) -> bool:
        while self._has_gradients and self._round(None):
            pass
        return True  # Lanes do not meet to fetch.

    def close(self) -> dict[int, dict[int, Tensor]]:
        for lane, side in self._sides.items():  # An optimizer may be about to change the pieces.
            streams.wait(self._callers[lane], side)
        return self._sums

    def _round(self, grads: dict[int, Tensor] | None) -> bool:
        """Take part in one round, and return whether any lane had gradients."""
        lane = current_lane()
        assert lane is not None and isinstance(lane.communicators, Rendezvous)
        store, own = self._store, self._active[lane.index]
        owners = store.grid.slice_of(own, (store.axis,))
        group = [i for i, number in enumerate(self._active) if number in owners]
        everyones = lambda each: [each] * len(each)
        offers = lane.communicators.meet(lane, group, _ROUND, _Offer(grads, lane.place), everyones)
        idle = [owner for owner in owners if owner not in self._active]
        for owner in own, *idle[group.index(lane.index) :: len(group)]:
            for offer in offers:
                if offer.grads:
                    self._add(owner, owners.index(owner), offer.grads, offer.place)
        return any(offer.grads is not None for offer in offers)

    def _add(self, owner: int, position: int, grads: dict[int, Tensor], source: Place) -> None:
        """Add one lane's parts of an owner's pieces to that owner's sums."""
        tensors, place = self._store.tensors[owner], self._places[owner]
        parts = [tensors[number].cut(grad)[position] for number, grad in grads.items()]
        arrived = move(parts, place, source)
        with streams.on(place):
            for number, part, term in zip(grads, parts, arrived):
                accumulate(self._sums[owner], number, term, term.device != part.device)
