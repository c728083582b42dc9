"""The four moves between processes, as collectives in pairs that are each other's transpose.

A *global* value is the same in every process, and so is its gradient. Taking it into the lanes
needs no message, but the backward of that does.

| Into the lanes | Out of them |
|----------------|-------------|
| `Broadcast`    | `Reduce`    |
| `Scatter`      | `Gather`    |
"""

from __future__ import annotations

from collections.abc import Sequence

from fpar._comm.primitives import AllGather, AllReduce, Collective, Engine
from fpar._comm.signature import Signature


class FromGlobal(Collective):
    """A move of global values into the lanes."""

    def maximum(self, signature: Signature, values: Sequence[int]) -> Sequence[int]:
        return values  # These describe global values, so every process has the same ones.

    def gradient_kinds(self, kinds: Sequence[int]) -> Sequence[int]:
        return kinds


class Broadcast(FromGlobal):
    """From a global column to that column in each lane."""

    def transposed(self, signature: Signature) -> Collective:
        return Reduce(self.engine, signature)


class BroadcastFromFirst(Broadcast):
    """A broadcast of process 0's values, which the other processes need not have."""


class Reduce(AllReduce):
    """From each lane's column to their sum, as a global column."""

    def transposed(self, signature: Signature) -> Collective:
        return Broadcast(self.engine, signature)


class Scatter(FromGlobal):
    """From a global column for each lane to that lane's column."""

    def transposed(self, signature: Signature) -> Collective | None:
        return Gather(self.engine, signature)


class Gather(AllGather):
    """From each lane's column to all of them, as global columns."""

    def transposed(self, signature: Signature) -> Collective:
        return Scatter(self.engine, signature)


class GatherForIdleRanks(Gather):
    """A gather whose result only idle ranks use, so that no backward of it may send anything.

    Only the column of lane `source` is sent. Each process repeats its own in place of the others.
    """

    def __init__(self, engine: Engine, signature: Signature, label: str, source: int) -> None:
        super().__init__(engine, signature, label)
        self.source = source

    def transposed(self, signature: Signature) -> Collective:
        return _ScatterToIdleRanks(self.engine, signature)


class _ScatterToIdleRanks(Scatter):
    """An idle rank gets zeros for its own unused column, which keep its graph connected."""

    def transposed(self, signature: Signature) -> None:
        return None
