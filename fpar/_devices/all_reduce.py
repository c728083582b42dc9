"""Give every lane the sum of all lanes' tensors, differentiably. The backward is the same op."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from fpar._devices import streams
from fpar._devices.exchange import MAX_CHUNK_BYTES, MIN_CHUNK_BYTES, Buffer, Exchange
from fpar._devices.packing import buckets_by_dtype, can_pack, from_flat_buffer, to_flat_buffer
from fpar._devices.stream_gradients import link_across
from fpar._devices.streams import Place
from fpar._devices.transfer import broadcast, reduce
from fpar._torch.linear import Columns, Gradients, LocalLinear, apply
from fpar._trees.specs import TensorSpec


def all_reduce(
    parts: Sequence[Sequence[Tensor | None]], places: Sequence[Place]
) -> list[list[Any]]:
    """The sum of two or more parts in each of their places, leaf by leaf and in order.

    None counts as zero. Large sums are spread over the cards. The first place makes all others,
    which takes fewer copies.
    """
    results: list[list[Tensor | None]] = [[None] * len(parts[0]) for _ in places]

    def store(positions: list[int], columns: Columns) -> None:
        for result, column in zip(results, columns):
            for position, tensor in zip(positions, column):
                result[position] = tensor

    if spread := _worth_spreading(parts, places):
        terms: list[list[Any]] = [[part[i] for i in spread] for part in parts]
        with streams.on_all(places):  # Peeling off a transform adds views, on these streams.
            store(spread, apply(_SpreadSum(places), terms))
        done = set(spread)
        parts = [[None if i in done else term for i, term in enumerate(part)] for part in parts]
    sums = reduce(parts, places, places[0])
    if present := [i for i, total in enumerate(sums) if total is not None]:
        sums = [sums[i] for i in present]
        store(present, [sums, *broadcast(sums, places[1:], places[0], copy=True)])
    return results


def _worth_spreading(
    parts: Sequence[Sequence[Tensor | None]], places: Sequence[Place]
) -> list[int]:
    """The positions of the leaves to sum by an `Exchange`."""
    # Two cards send each other the same amount either way. If lanes share a card, an exchange would
    # not add them in order.
    cards = {place.device for place in places if place.stream is not None}
    if not 2 < len(cards) == len(places):
        return []
    positions, size = [], 0
    for i, terms in enumerate(zip(*parts)):
        if all(
            t is not None and can_pack(t) and t.device == p.device for t, p in zip(terms, places)
        ):
            positions.append(i)
            size += terms[0].numel() * terms[0].itemsize
    return positions if size >= len(cards) * MIN_CHUNK_BYTES else []


class _SpreadSum(LocalLinear):
    """Sum one column on each card, and give each card the result. The places must be current."""

    def __init__(self, places: Sequence[Place]) -> None:
        self.places = places

    def run(self, columns: Columns) -> Columns:
        outputs = [list(column) for column in columns]
        first = columns[0]
        for positions in buckets_by_dtype(range(len(first)), first, len(columns) * MAX_CHUNK_BYTES):
            specs = [TensorSpec.like(first[i]) for i in positions]
            buffers = []
            for column, place in zip(columns, self.places):
                flat = to_flat_buffer(
                    [column[i] for i in positions], specs, place.device, copy=True
                )
                buffers.append(Buffer.now(flat, place))
            Exchange(buffers, buffers).finish()
            for output, buffer in zip(outputs, buffers):
                for i, tensor in zip(positions, from_flat_buffer(buffer.flat, specs)):
                    # Each result has memory of its own, whether or not it was packed.
                    output[i] = tensor if len(positions) == 1 else tensor.clone()
        return outputs

    def transpose(self, grads: Gradients) -> Gradients:
        return all_reduce(grads, self.places)

    def record(self, inputs: Columns, outputs: Columns) -> Columns:
        return link_across(self.transpose, inputs, self.places, outputs, self.places)
