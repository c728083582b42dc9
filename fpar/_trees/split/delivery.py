"""Bring an argument's leaves to the lanes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from fpar._group import Group
from fpar._shards import entries
from fpar._trees.leaves import is_array, keep_subclass
from fpar._trees.mapping import Tensors
from fpar._trees.split.argument import Argument
from fpar._trees.structure import flatten


class Delivery:
    """An argument as each lane gets it.

    Args:
        sizes: The rows for each lane of the group.
        lanes: The entry of resident leaves that belongs to each lane of the group.
        guard: Whether backward refuses copies whose source has changed.
    """

    def __init__(
        self,
        argument: Argument,
        group: Group,
        sizes: Sequence[int] | None = None,
        lanes: Sequence[int] | None = None,
        *,
        guard: bool = True,
    ) -> None:
        self.argument = argument
        self.leaves = {lane: list(argument.leaves) for lane in group.places}
        # For each lane: the caller's tensors, and what the lane got for them.
        self.origins: dict[int, list[tuple[list[Tensor], list[Tensor]]]]
        self.origins = {lane: [] for lane in group.places}
        if argument.split:
            assert sizes is not None
            self._deal(group, sizes)
        if argument.copied:
            self._spread(argument.copied, lambda x: group.spread(x, copy=True, guard=guard))
        if argument.shared:
            self._spread(argument.shared, lambda x: group.spread(x, guard=guard))
        for position in argument.arrays:
            for leaves in self.leaves.values():
                leaves[position] = leaves[position].copy()
        for position, shards in argument.shards():
            values = entries(shards)
            for lane, leaves in self.leaves.items():
                leaves[position] = group.lend(lane, values[lanes[lane] if lanes else lane])
        self.trees = {i: argument.structure.build(leaves) for i, leaves in self.leaves.items()}

    def _deal(self, group: Group, sizes: Sequence[int]) -> None:
        argument = self.argument
        split, caller = argument.split, argument.caller
        found = [Tensors([piece[i] for i in split], caller) for piece in argument.cut(sizes)]
        for lane, tensors in group.deal([piece.tensors for piece in found]).items():
            if argument.subclasses:
                tensors = list(map(keep_subclass, tensors, found[lane].tensors))
            self.origins[lane].append((found[lane].tensors, tensors))
            for position, leaf in zip(split, found[lane].replace(tensors)):
                items = argument.dims[position] == "items"
                self.leaves[lane][position] = _own_items(leaf, caller) if items else leaf

    def _spread(self, positions: list[int], spread: Callable[[list[Tensor]], Any]) -> None:
        sources = [self.argument.leaves[position] for position in positions]
        distinct = list({id(tensor): tensor for tensor in sources}.values())
        for lane, tensors in spread(distinct).items():
            if self.argument.subclasses:
                tensors = list(map(keep_subclass, tensors, distinct))
            self.origins[lane].append((distinct, tensors))
            if len(distinct) != len(sources):
                replicas = dict(zip(map(id, distinct), tensors))
                tensors = [replicas[id(tensor)] for tensor in sources]
            leaves = self.leaves[lane]
            for position, tensor in zip(positions, tensors):
                leaves[position] = tensor


def _own_items(items: Any, caller: str) -> Any:
    """The items with new containers and arrays. Their tensors are copied by the move."""
    leaves, _, structure = flatten(items, caller, "items")
    return structure.build([leaf.copy() if is_array(leaf) else leaf for leaf in leaves])
