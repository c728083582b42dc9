"""Bring an argument's leaves to the lanes."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import repeat
from typing import Any

from torch import Tensor

from fpar._comm.backend import Backend
from fpar._devices.transfer import are_constants_on_host
from fpar._partition.argument import Argument
from fpar._shards import entries, layout_of
from fpar._torch.random import SplitGenerators
from fpar._trees.leaves import are_dense_on_host, is_array, keep_subclass
from fpar._trees.mapping import Tensors, distinct, tree_leaves
from fpar._trees.structure import flatten


class Delivery:
    """An argument as each lane gets it.

    Args:
        sizes: The rows for each lane of the group.
        lanes: The entry of resident leaves that belongs to each lane of the group.
        guard: Whether backward refuses copies whose source has changed.
        generators: Where the call keeps the lanes' generators, if it has other arguments too.
    """

    def __init__(
        self,
        argument: Argument,
        backend: Backend,
        sizes: Sequence[int] | None = None,
        lanes: Sequence[int] | None = None,
        *,
        guard: bool = True,
        generators: SplitGenerators | None = None,
    ) -> None:
        self.argument = argument
        self.leaves: dict[int, list[Any]] = {}
        self.trees: dict[int, Any] = {}
        # The caller's tensors, and what each lane got for them.
        self.origins: list[tuple[int, list[Tensor], list[Tensor]]] = []
        for lane in backend.places:
            self.leaves[lane] = argument.leaves.copy()
        if argument.split:
            assert sizes is not None
            self._deal(backend, sizes)
        self._pieces = [piece for _, pieces, _ in self.origins for piece in pieces]
        if argument.copied:
            self._spread(backend, argument.copied, True, guard)
        if argument.shared:
            self._spread(backend, argument.shared, False, guard)
        if argument.generators:
            generators = generators or SplitGenerators(len(backend.devices))
            for lane, leaves in self.leaves.items():
                for position in argument.generators:
                    leaves[position] = generators.for_lane(leaves[position], lane)
        for lane, leaves in self.leaves.items():
            for position in argument.arrays:
                leaves[position] = leaves[position].copy()
            for position in argument.resident:
                entry = entries(leaves[position])[lanes[lane] if lanes else lane]
                leaves[position] = entry if backend.on_host else backend.to_lane(lane, entry)
            self.trees[lane] = argument.structure.build(leaves)

    def given(self, lane: int) -> Iterator[tuple[Tensor, Tensor | None]]:
        """Each of a lane's tensors with the caller's behind it, or with None if it is resident."""
        resident = [self.leaves[lane][position] for position in self.argument.resident]
        yield from zip(tree_leaves(resident), repeat(None))
        for to, sources, tensors in self.origins:
            if to == lane:
                yield from zip(tensors, sources)

    def pieces(self) -> list[Tensor]:
        """Those of the caller's tensors in `given` that are one lane's rows of a larger one."""
        return self._pieces

    def replicas(self, lane: int) -> Iterator[Tensor]:
        """The lane's resident tensors whose layout says that they are replicas."""
        for position, shards in self.argument.shards():
            if (layout := layout_of(shards)) and not layout.has_splits:
                yield from tree_leaves(self.leaves[lane][position])

    def _deal(self, backend: Backend, sizes: Sequence[int]) -> None:
        argument, caller = self.argument, self.argument.caller
        if backend.on_host and not argument.squeeze and self._deal_constants(sizes):
            return
        found = [Tensors(piece, caller) for piece in argument.cut(sizes)]
        for lane, tensors in backend.scatter([piece.tensors for piece in found]).items():
            if argument.subclasses:
                tensors = list(map(keep_subclass, tensors, found[lane].tensors))
            self.origins.append((lane, found[lane].tensors, tensors))
            for position, leaf in zip(argument.split, found[lane].replace(tensors)):
                items = argument.dims[position] == "items"
                self.leaves[lane][position] = _own_items(leaf, caller) if items else leaf

    def _deal_constants(self, sizes: Sequence[int]) -> bool:
        """Copy the usual batch to CPU lanes, and say if it was one. It needs no graph.

        Lanes could make large copies themselves, but a container may read its tensors as it is
        built, and `fn` may write to the batch through a closure.
        """
        argument = self.argument
        columns = list(map(argument.leaves.__getitem__, argument.split))
        usual = are_dense_on_host(columns) and are_constants_on_host(columns)
        if not usual or len(set(map(id, columns))) < len(columns):
            return False
        for position, column in zip(argument.split, columns):
            for lane, part in enumerate(column.split_with_sizes(sizes, argument.dims[position])):
                self.leaves[lane][position] = copy = part.clone()
                self.origins.append((lane, [part], [copy]))
        return True

    def _spread(self, backend: Backend, positions: list[int], copy: bool, guard: bool) -> None:
        given = list(map(self.argument.leaves.__getitem__, positions))
        sources = distinct(given)
        for lane, tensors in backend.broadcast(sources, copy=copy, guard=guard).items():
            if self.argument.subclasses:
                tensors = list(map(keep_subclass, tensors, sources))
            self.origins.append((lane, sources, tensors))
            if len(sources) != len(given):
                replicas = dict(zip(map(id, sources), tensors))
                tensors = [replicas[id(tensor)] for tensor in given]
            leaves = self.leaves[lane]
            if len(positions) == len(leaves):
                leaves[:] = tensors
            else:
                for position, tensor in zip(positions, tensors):
                    leaves[position] = tensor


def _own_items(items: Any, caller: str) -> Any:
    """The items with new containers and arrays. Their tensors are copied by the move."""
    leaves, _, structure = flatten(items, caller, "items")
    return structure.build([leaf.copy() if is_array(leaf) else leaf for leaf in leaves])
