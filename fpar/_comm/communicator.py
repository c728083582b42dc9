"""How one lane takes part in collectives with the others."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import TypeVar

from torch import Tensor

from fpar._comm.primitives import (
    AllGather,
    AllReduce,
    AllToAll,
    Engine,
    GradientSpec,
    ReduceScatter,
)
from fpar._comm.signature import Signature
from fpar._devices.grid import Grid
from fpar._torch.linear import Columns, apply

T = TypeVar("T")


class Communicator(ABC):
    """One lane's handle on a group of lanes. It returns new, differentiable tensors.

    Attributes:
        grid: The axes that the group spans.
        rank: This lane's position in the group.
        size: The number of lanes in the group.
        lanes: The group's lanes in the order of their ranks, if they all belong to one call.
    """

    def __init__(self, grid: Grid, rank: int, lanes: Sequence[int] = ()) -> None:
        self.grid, self.rank, self.lanes = grid, rank, lanes
        self.size = len(lanes or grid.lanes)

    @abstractmethod
    def all_reduce(self, signature: Signature, tensors: list[Tensor]) -> list[Tensor]:
        """The sums over lanes, with the same bits in each."""

    @abstractmethod
    def all_gather(self, signature: Signature, tensors: list[Tensor]) -> Columns:
        """Every lane's tensors, in the order of their ranks. Their shapes may differ."""

    @abstractmethod
    def reduce_scatter(self, signature: Signature, columns: Columns) -> list[Tensor]:
        """The sums over lanes of their `columns[rank]`, where `rank` is this lane's."""

    @abstractmethod
    def all_to_all(
        self,
        signature: Signature,
        columns: Columns,
        receivers: Sequence[int],
        senders: Sequence[int],
    ) -> Columns:
        """Send `columns[k]` to lane `receivers[k]`, and return what each of `senders` sent here."""

    @abstractmethod
    def all_gather_object(self, signature: Signature, value: T) -> list[T]:
        """Every lane's value, which must be plain data."""


class BackendCommunicator(Communicator, Engine):
    """The communicator for a slice of one call's lanes.

    Each back end has a subclass, which supplies the methods of `Engine` and `all_gather_object`.

    Attributes:
        sequence_number: How many primitives this lane has started, not counting their backwards.
    """

    sequence_number = 0

    def all_reduce(self, signature: Signature, tensors: list[Tensor]) -> list[Tensor]:
        return apply(AllReduce(self, signature, self._next_label()), [tensors])[0]

    def all_gather(self, signature: Signature, tensors: list[Tensor]) -> Columns:
        return apply(AllGather(self, signature, self._next_label()), [tensors])

    def reduce_scatter(self, signature: Signature, columns: Columns) -> list[Tensor]:
        return apply(ReduceScatter(self, signature, self._next_label()), columns)[0]

    def all_to_all(
        self,
        signature: Signature,
        columns: Columns,
        receivers: Sequence[int],
        senders: Sequence[int],
    ) -> Columns:
        return apply(AllToAll(self, signature, self._next_label(), receivers, senders), columns)

    def sum_gradients(
        self, signature: Signature, grads: list[Tensor | None], leaves: list[Tensor]
    ) -> list[Tensor | None]:
        """The sums over lanes of the leaves' gradients. A sum is None if every lane's term is."""
        op = AllReduce(self, signature, self._next_label())
        return op.apply_to_gradients([grads], [list(map(GradientSpec.of, leaves))], 1)[0]

    def _next_label(self) -> str:
        self.sequence_number += 1
        return f" (collective {self.sequence_number})"


class SingleLane(Communicator):
    """The communicator for a slice with only one lane, in which every collective is a copy."""

    def all_reduce(self, signature: Signature, tensors: list[Tensor]) -> list[Tensor]:
        return [tensor.clone() for tensor in tensors]

    def all_gather(self, signature: Signature, tensors: list[Tensor]) -> Columns:
        return [self.all_reduce(signature, tensors)]

    def reduce_scatter(self, signature: Signature, columns: Columns) -> list[Tensor]:
        return self.all_reduce(signature, columns[0])

    def all_to_all(
        self,
        signature: Signature,
        columns: Columns,
        receivers: Sequence[int],
        senders: Sequence[int],
    ) -> Columns:
        return self.all_gather(signature, columns[0])

    def all_gather_object(self, signature: Signature, value: T) -> list[T]:
        return [value]
