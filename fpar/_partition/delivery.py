"""Carry out an argument's plan: bring its leaves to the lanes, and rebuild its tree in each."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from itertools import repeat
from typing import Any

from torch import Tensor

from fpar._comm.moves import Moves
from fpar._partition.argument import Argument
from fpar._partition.partition import Partition
from fpar._shards import entries, layout_of
from fpar._torch.random import SplitGenerators
from fpar._trees import rows
from fpar._trees.dims import first_rule
from fpar._trees.leaves import is_array, keep_subclass
from fpar._trees.mapping import Tensors, tree_leaves
from fpar._trees.structure import flatten


class Delivery:
    """An argument as each lane gets it.

    Args:
        partition: How its split leaves are divided, if it has any.
        lanes: For each lane, its entry in the resident leaves.
        generators: Where the call keeps the lanes' generators, if it has other arguments too.
        opened: For each lane, what it gets in place of its entry of some Shards, by position.
        guard: Make backward raise if the source of a copy has been changed in place.

    Attributes:
        leaves: The leaves, by lane.
        trees: The rebuilt argument, by lane.
        origins: A lane, some of the caller's tensors, and the tensors that the lane got for them.
    """

    __slots__ = ("_scattered", "argument", "leaves", "origins", "trees")

    def __init__(
        self,
        argument: Argument,
        moves: Moves,
        partition: Partition | None = None,
        lanes: Sequence[int] | None = None,
        generators: SplitGenerators | None = None,
        opened: Mapping[int, Mapping[int, Any]] | None = None,
        *,
        guard: bool = True,
    ) -> None:
        self.argument, plan = argument, argument.plan
        self.leaves = {lane: argument.leaves.copy() for lane in moves.places}
        self.origins: list[tuple[int, Sequence[Tensor], list[Tensor]]] = []
        if plan.split:
            pieces = self._cut(plan.split, partition)
            for lane, tensors in moves.scatter(pieces).items():
                self._store(lane, plan.split, self._received(lane, pieces[lane], tensors))
        if plan.split_others:
            self._scatter_others(moves, partition)
        self._scattered = len(self.origins)
        if plan.copied:
            self._broadcast(moves, plan.copied, True, guard)
        if plan.shared:
            self._broadcast(moves, plan.shared, False, guard)
        if plan.generators or plan.arrays or plan.repeats:
            self._fill_in_the_rest(generators or SplitGenerators(moves.grid.positions((0,))))
        self.trees: dict[int, Any] = {}
        for lane, leaves in self.leaves.items():
            for position in plan.resident:
                if opened and position in opened[lane]:
                    leaves[position] = opened[lane][position]
                else:
                    entry = entries(leaves[position])[lanes[lane] if lanes else lane]
                    leaves[position] = moves.to_lane(lane, entry)
            self.trees[lane] = plan.structure.build(leaves)

    def given(self, lane: int) -> Iterator[tuple[Tensor, Tensor | None]]:
        """Each of a lane's tensors with the caller's behind it, or with None if it is resident."""
        if resident := [self.leaves[lane][position] for position in self.argument.plan.resident]:
            yield from zip(tree_leaves(resident), repeat(None))
        for to, sources, tensors in self.origins:
            if to == lane:
                yield from zip(tensors, sources)

    def pieces(self) -> list[Tensor]:
        """Those of the caller's tensors in `given` that are one lane's rows of a larger one."""
        return [piece for _, pieces, _ in self.origins[: self._scattered] for piece in pieces]

    def replicas(self, lane: int) -> Iterator[Tensor]:
        """The lane's resident tensors whose layout says that they are replicas."""
        for position, shards in self.argument.shards():
            if (layout := layout_of(shards)) and not layout.is_divided:
                yield from tree_leaves(self.leaves[lane][position])

    def _cut(self, positions: list[int], partition: Partition | None) -> list[Sequence[Any]]:
        """For each lane, its parts of these leaves. Tensors are not copied yet."""
        assert partition is not None
        argument, parts = self.argument, []
        for position in positions:
            leaf, (cuts, chosen) = argument.leaves[position], partition.leaves[position]
            own = [leaf]
            for dim, _, sizes in cuts:
                whole, own = own, []
                for part in whole:
                    own += (
                        rows.unbind(part, dim) if argument.squeeze else rows.cut(part, dim, sizes)
                    )
            if argument.plan.has_subclasses:
                own = [keep_subclass(part, leaf) for part in own]
            parts.append(map(own.__getitem__, chosen))
        return list(zip(*parts))

    def _scatter_others(self, moves: Moves, partition: Partition | None) -> None:
        """Split the leaves that are not tensors, and move any tensors inside them."""
        plan, caller = self.argument.plan, moves.caller
        found = [Tensors(piece, caller) for piece in self._cut(plan.split_others, partition)]
        for lane, tensors in moves.scatter([piece.tensors for piece in found]).items():
            parts = found[lane].replace(self._received(lane, found[lane].tensors, tensors))
            for position, part in zip(plan.split_others, parts):
                is_items = first_rule(plan.dims[position]) == "items"
                self.leaves[lane][position] = _own_items(part, caller) if is_items else part

    def _broadcast(self, moves: Moves, positions: list[int], copy: bool, guard: bool) -> None:
        sources = list(map(self.argument.leaves.__getitem__, positions))
        for lane, tensors in moves.broadcast(sources, copy=copy, guard=guard).items():
            self._store(lane, positions, self._received(lane, sources, tensors))

    def _received(
        self, lane: int, sources: Sequence[Tensor], tensors: list[Tensor]
    ) -> list[Tensor]:
        """Note where the lane's tensors came from, and give them their sources' subclasses."""
        if self.argument.plan.has_subclasses:
            tensors = list(map(keep_subclass, tensors, sources))
        self.origins.append((lane, sources, tensors))
        return tensors

    def _store(self, lane: int, positions: list[int], tensors: list[Tensor]) -> None:
        leaves = self.leaves[lane]
        for position, tensor in zip(positions, tensors):
            leaves[position] = tensor

    def _fill_in_the_rest(self, generators: SplitGenerators) -> None:
        """Give each lane its own generators and arrays, and its copy of each repeated tensor."""
        plan = self.argument.plan
        for lane, leaves in self.leaves.items():
            for position in plan.generators:
                leaves[position] = generators.for_lane(leaves[position], lane)
            for position in plan.arrays:
                leaves[position] = leaves[position].copy()
            for position, first in plan.repeats.items():
                leaves[position] = leaves[first]


def _own_items(items: Any, caller: str) -> Any:
    """The items with new containers and arrays. Their tensors have been copied already."""
    leaves, _, structure = flatten(items, caller, "items")
    return structure.build([leaf.copy() if is_array(leaf) else leaf for leaf in leaves])
