"""Add up the gradients of lanes that are threads."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from functools import partial
from itertools import chain
from typing import Any

from torch import Tensor

from fpar._comm.gradients import take_gradients
from fpar._devices.streams import CPU_PLACE, Place
from fpar._devices.sums import add, add_reusing, add_rows
from fpar._devices.transfer import move, reduce
from fpar._threads.card_buckets import CardBuckets
from fpar._torch.engine import backward_into
from fpar._torch.lookups import Rows, lookups_as_rows

# Below this many elements, a hook costs more time than adding during backward saves.
_LARGE = 1 << 16
_NO_CONTEXT = contextlib.nullcontext()


class ThreadReducer:
    """See `Reducer`. The caller adds the lanes' gradients after backward, on the output device.

    Lanes on several cards sum their dense gradients during backward instead, in `CardBuckets`.

    CPU lanes add their large gradients during backward too, so that each duplicate is freed at
    once. That is a tree reduction: in each pair of lanes, the later one adds both gradients and
    passes the sum up. So nobody waits, and timing cannot change the result.

    Small gradients are not worth that, because every op in a lane hands over the GIL. Nor is the
    first large one. Backward usually reaches it last, when one lane would add it alone while the
    caller could use every core.
    """

    def __init__(self, places: Sequence[Place], output: Place, resident: range) -> None:
        self._places, self._output = places, output
        self._on_cpu = output is CPU_PLACE and places.count(CPU_PLACE) == len(places)
        self._resident, self._buckets = resident, None
        if not self._on_cpu and _on_several_cards(places):
            self._buckets = CardBuckets(places, resident)
        self._copies: dict[int, dict[int, Tensor]] = {}
        # For each lane, the gradients that it has not added yet, and then its loss.
        self._parts: list[list[Tensor | None]] = [[]] * len(places)
        # A gradient that waits for its pair, by leaf, level of the tree and pair within the level.
        self._unpaired: dict[tuple[int, int, int], list[Tensor | None]] = {}
        self._finished: dict[int, Tensor | None] = {}  # The sums that have reached the root.
        self._lookups: list[list[Rows]] = [[]] * len(places)  # Embeddings' gradients, as rows.
        self._leaves: list[Tensor] = []

    def backward(
        self,
        lane: int,
        loss: Tensor,
        scale: float,
        replicas: list[Tensor],
        pieces: list[Tensor],
        has_collectives: bool,
    ) -> None:
        if self._on_cpu and max(map(Tensor.numel, replicas), default=0) >= _LARGE:
            self._backward_and_add(lane, loss, scale, replicas, pieces)
        else:
            with self._buckets.collecting(lane, replicas) if self._buckets else _NO_CONTEXT:
                backward_into(replicas + pieces, loss, scale)
        self._parts[lane] = take_gradients(replicas)

    def add_loss(self, lane: int, loss: Tensor) -> None:
        self._parts[lane].append(loss)

    def losses(self) -> list[Tensor]:
        parts: list[list[Any]] = self._parts
        return [move(part[-1:], self._output, place)[0] for part, place in zip(parts, self._places)]

    def result(self) -> tuple[Tensor, list[Tensor | None]]:
        *sums, loss = reduce(self._parts, self._places, self._output, reuse=True)
        for i, grad in self._finished.items():
            sums[i] = grad
        for rows in chain(*self._lookups):
            sums[rows.table] = add_rows(sums[rows.table], rows, self._leaves[rows.table])
        if self._buckets:
            self._add_buckets(self._buckets.sums(), sums)
        return loss, sums

    def copies(self) -> dict[int, dict[int, Tensor]]:
        return self._copies

    def _add_buckets(self, found: dict[int, dict[int, Tensor]], sums: list[Tensor | None]) -> None:
        """Add what the cards have summed, which is by leaf and lane, to the other sums."""
        firsts = move([by_lane[0] for by_lane in found.values()], self._output, self._places[0])
        for (i, by_lane), first in zip(found.items(), firsts):
            if sums[i] is None and i in self._resident:
                self._copies[i] = by_lane
            sums[i] = add(first, sums[i])

    def _backward_and_add(
        self, lane: int, loss: Tensor, scale: float, leaves: list[Tensor], pieces: list[Tensor]
    ) -> None:
        large = [i for i, leaf in enumerate(leaves) if leaf.numel() >= _LARGE]
        pending = set(large[1:])

        def submit(i: int, leaf: Tensor) -> None:
            pending.remove(i)
            self._pass_up(i, lane, take_gradients([leaf]))

        hooks = [leaves[i].register_post_accumulate_grad_hook(partial(submit, i)) for i in pending]
        try:
            with lookups_as_rows([loss], leaves) as lookups:
                backward_into(leaves + pieces, loss, scale)
        finally:
            for hook in hooks:
                hook.remove()
        self._lookups[lane], self._leaves = lookups, leaves
        for i in list(pending):
            submit(i, leaves[i])

    def _pass_up(self, leaf: int, position: int, box: list[Tensor | None]) -> None:
        """Take a gradient up the tree, until it is the first of a pair or has reached the root.

        It is in a list of its own, so that an atomic `setdefault` can tell who came first.
        """
        width = len(self._places)
        while width > 1:
            if position ^ 1 < width:
                pair = leaf, width, position // 2
                if self._unpaired.setdefault(pair, box) is box:
                    return
                (ours,), (theirs,) = box, self._unpaired.pop(pair)
                box = [add_reusing(theirs, ours) if position % 2 else add_reusing(ours, theirs)]
            position, width = position // 2, (width + 1) // 2
        self._finished[leaf] = box[0]


def _on_several_cards(places: Sequence[Place]) -> bool:
    has_streams = all(place.stream is not None for place in places)
    return has_streams and len({place.device for place in places}) > 1
