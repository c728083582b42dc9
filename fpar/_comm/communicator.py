"""How one lane takes part in collectives with the others."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Sequence
from typing import TypeVar

from torch import Tensor

from fpar._comm.primitives import AllGather, AllReduce, AllToAll, Engine, ReduceScatter
from fpar._comm.signature import Signature
from fpar._torch.linear import Columns, apply

T = TypeVar("T")


class Communicator(Engine):
    """One lane's handle on a group of lanes. It returns new, differentiable tensors.

    Each back end has a subclass, which supplies the methods of `Engine` and the abstract ones here.

    Attributes:
        rank: This lane's position in the group.
        size: The number of lanes in the group.
        sequence_number: How many primitives this lane has started, not counting their backwards.
        failed_elsewhere: Whether this lane raised only because another one failed or disagreed.
    """

    rank: int
    size: int
    sequence_number = 0
    failed_elsewhere = False

    def all_reduce(self, signature: Signature, tensors: list[Tensor]) -> list[Tensor]:
        """The sums over lanes, with the same bits in each."""
        return apply(AllReduce(self, signature, self._next_label()), [tensors])[0]

    def all_gather(self, signature: Signature, tensors: list[Tensor]) -> Columns:
        """Every lane's tensors, in the order of their ranks. Their shapes may differ."""
        return apply(AllGather(self, signature, self._next_label()), [tensors])

    def reduce_scatter(self, signature: Signature, columns: Columns) -> list[Tensor]:
        """The sums over lanes of their `columns[rank]`, where `rank` is this lane's."""
        return apply(ReduceScatter(self, signature, self._next_label()), columns)[0]

    def all_to_all(
        self,
        signature: Signature,
        columns: Columns,
        receivers: Sequence[int],
        senders: Sequence[int],
    ) -> Columns:
        """Send `columns[k]` to lane `receivers[k]`, and return what each of `senders` sent here."""
        return apply(AllToAll(self, signature, self._next_label(), receivers, senders), columns)

    @abstractmethod
    def all_gather_object(self, signature: Signature, value: T) -> list[T]:
        """Every lane's value, which must be plain data."""

    @abstractmethod
    def close(self, error: BaseException | None) -> None:
        """Say that the lane has returned or has raised `error`, so that nobody waits for it."""

    def _next_label(self) -> str:
        self.sequence_number += 1
        return f" (collective {self.sequence_number})"
