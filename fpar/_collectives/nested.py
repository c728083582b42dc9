"""Communicators for the axes of an enclosing map, built from those that the back ends supply."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import chain
from typing import TypeVar

from torch import Tensor

from fpar._comm.communicator import Communicator
from fpar._comm.signature import Signature
from fpar._devices.grid import Grid
from fpar._torch.linear import Columns, as_columns

T = TypeVar("T")


class OuterCommunicator(Communicator):
    """Connects a lane of an inner map to the same lane in each of the outer map's other lanes.

    Only the outer lanes can reach each other. So the inner lanes send their tensors to their lane
    0, which takes part for all of them and sends the results back. Every step is differentiable.

    Args:
        inner: The communicator of all the inner map's lanes.
        outer: That of the enclosing lane, for the axes that were named.
    """

    def __init__(self, inner: Communicator, outer: Communicator) -> None:
        super().__init__(outer.grid, outer.rank)
        self._inner, self._outer = inner, outer

    def all_reduce(self, signature: Signature, tensors: list[Tensor]) -> list[Tensor]:
        op = lambda merged, columns: [self._outer.all_reduce(merged, columns[0])]
        return self._relay(signature, [tensors], op, 1)[0]

    def all_gather(self, signature: Signature, tensors: list[Tensor]) -> Columns:
        op = lambda merged, columns: self._outer.all_gather(merged, columns[0])
        return self._relay(signature, [tensors], op, self.size)

    def reduce_scatter(self, signature: Signature, columns: Columns) -> list[Tensor]:
        op = lambda merged, columns: [self._outer.reduce_scatter(merged, columns)]
        return self._relay(signature, columns, op, 1)[0]

    def all_to_all(
        self,
        signature: Signature,
        columns: Columns,
        receivers: Sequence[int],
        senders: Sequence[int],
    ) -> Columns:
        op = lambda merged, columns: self._outer.all_to_all(merged, columns, receivers, senders)
        return self._relay(signature, columns, op, len(senders))

    def all_gather_object(self, signature: Signature, value: T) -> list[T]:
        merged, values = self._merge(signature, value)
        own = self._outer.all_gather_object(merged, values) if self._inner.rank == 0 else []
        each = self._inner.all_gather_object(Signature(signature.action), own)[0]
        return [values[self._inner.rank] for values in each]

    def _merge(self, signature: Signature, value: T) -> tuple[Signature, list[T]]:
        """One signature for all the inner lanes, whose shapes may differ, and all their values."""
        each = self._inner.all_gather_object(Signature(signature.action), (signature.leaves, value))
        leaves = [
            (f"{path} of inner lane {i}", *facts)
            for i, (own, _) in enumerate(each)
            for path, *facts in own
        ]
        return Signature(signature.action, tuple(leaves)), [value for _, value in each]

    def _relay(
        self,
        signature: Signature,
        columns: Columns,
        op: Callable[[Signature, Columns], Columns],
        count: int,
    ) -> Columns:
        """Have inner lane 0 apply `op` to all lanes' columns, and return this lane's `count`."""
        inner, width, flat = self._inner, len(columns[0]), list(chain(*columns))
        merged, everyone = self._merge(signature, None)[0], range(inner.size)
        local = signature.without_shapes()
        if inner.rank:
            # The lane sends to itself too, so that its backward meets the others at both steps.
            (own,) = inner.all_to_all(local, [flat, flat], [0, inner.rank], [inner.rank])
            back = inner.all_to_all(local, [own[:width] * count], [inner.rank], [0, inner.rank])
            return as_columns(back[0], width)
        arrived = [as_columns(x, width) for x in inner.all_to_all(local, [flat], [0], everyone)]
        results = op(merged, [list(chain(*parts)) for parts in zip(*arrived)])
        by_lane = zip(*[as_columns(column, width) for column in results])
        outgoing = [list(chain(*parts)) for parts in by_lane]
        return as_columns(inner.all_to_all(local, outgoing, everyone, [0])[0], width)


class ProductCommunicator(Communicator):
    """Connects the lanes along some axes of an inner map and some of an outer one together.

    Args:
        first: The communicator for the axes of one map.
        second: That for the others.
        order: For each axis that the user named, its position among those of `first` and `second`.
    """

    def __init__(self, first: Communicator, second: Communicator, order: tuple[int, ...]) -> None:
        both = Grid(first.grid.names + second.grid.names, first.grid.sizes + second.grid.sizes)
        super().__init__(
            both.select(order), both.positions(order)[first.rank * second.size + second.rank]
        )
        self._first, self._second = first, second
        (self._by_rank,) = both.slices(order)

    def all_reduce(self, signature: Signature, tensors: list[Tensor]) -> list[Tensor]:
        return self._first.all_reduce(signature, self._second.all_reduce(signature, tensors))

    def all_gather(self, signature: Signature, tensors: list[Tensor]) -> Columns:
        near = list(chain(*self._second.all_gather(signature, tensors)))
        columns = as_columns(list(chain(*self._first.all_gather(signature, near))), len(tensors))
        return list(map(columns.__getitem__, self._by_rank))

    def reduce_scatter(self, signature: Signature, columns: Columns) -> list[Tensor]:
        sums = self.all_reduce(signature, list(chain(*columns)))
        return as_columns(sums, len(columns[0]))[self.rank]

    def all_to_all(
        self,
        signature: Signature,
        columns: Columns,
        receivers: Sequence[int],
        senders: Sequence[int],
    ) -> Columns:
        # Every lane gathers all that is sent. Where nothing is, an empty column holds the place.
        outgoing, nothing = dict(zip(receivers, columns)), [t.flatten()[:0] for t in columns[0]]
        sent = [tensor for rank in range(self.size) for tensor in outgoing.get(rank, nothing)]
        everything = self.all_gather(signature, sent)
        return [as_columns(everything[rank], len(nothing))[self.rank] for rank in senders]

    def all_gather_object(self, signature: Signature, value: T) -> list[T]:
        near = self._second.all_gather_object(signature, value)
        values = list(chain(*self._first.all_gather_object(signature, near)))
        return list(map(values.__getitem__, self._by_rank))
