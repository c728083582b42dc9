"""Join the lanes' trees along every axis, from the last to the first."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fpar._comm.moves import LocalMoves, Moves
from fpar._devices import streams
from fpar._devices.grid import Axes, Grid
from fpar._partition.join import Rules, Weights, join_axis, keep
from fpar._partition.join_plan import SAME_TREE, is_leaf
from fpar._partition.options import has_keep, without_keep
from fpar._partition.weights import normalized_weights
from fpar._shards import Shards
from fpar._trees.dims import by_axis, first_rule
from fpar._trees.leaves import is_array, is_number, keep_subclass, number_as_tensor
from fpar._trees.mapping import Tensors
from fpar._trees.structure import Prefix, flatten


def join(
    moves: Moves,
    grid: Grid,
    trees: dict[int, Any],
    name: str,
    rules: Rules,
    device: torch.device,
    weights: Weights | None = None,
    order: Axes | None = None,
) -> Any:
    """One tree on `device` from the lanes' trees. Without `weights`, a mean is unweighted.

    With one axis left, the lanes' values are joined as they move. With more, they are first
    brought to `device`, and each slice along the last axis is joined there.

    Args:
        order: The axes, if they are to count as being in another order. There are then no weights.
    """
    if rules.dims.value == "keep":
        return keep(moves, trees)
    if len(grid.sizes) == 1:
        return join_axis(moves, trees, name, rules.along(grid, 0), device, weights)
    values, has_kept = moves.gather_objects(trees, name, rules.dims), has_keep(rules.dims)
    if has_kept:
        values = _set_aside_kept(moves, _Leaves(values, moves.caller, name, rules.dims, grid))
    values, dims = _collect(moves, values, device), without_keep(rules.dims)
    if dims.has_dims or rules.new_dim:
        values = _add_new_dims(_Leaves(values, moves.caller, name, dims, grid), rules, device)
    rules = rules._replace(dims=dims, new_dim=False)
    weights = weights and functools.cache(weights)
    values = list(map(values.__getitem__, grid.slices(order or grid.axes)[0]))
    for axis in reversed(order or grid.axes):
        size, bare, joined = grid.sizes[axis], rules.along(grid, axis), []
        local = LocalMoves(moves.caller, [streams.current(device)] * size)
        for start in range(0, len(values), size):
            own = weights and functools.partial(_slice_weights, weights, len(values), start, size)
            parts = dict(enumerate(values[start : start + size]))
            joined.append(join_axis(local, parts, name, bare, device, own))
        values = joined
    return _with_kept(values[0], moves.caller) if has_kept else values[0]


class _Kept:
    """A subtree that stays in its lanes. Every lane's tree has this one object in its place."""

    def __init__(self, shards: Shards[Any]) -> None:
        self.shards = shards


class _Leaves:
    """The leaves of every lane's tree, in lane 0's order, and the rule for each."""

    def __init__(self, trees: list[Any], caller: str, name: str, dims: Prefix, grid: Grid) -> None:
        first, self.rules, self.structure = flatten(trees[0], caller, name, dims, is_leaf)
        self.lanes = [first] + [
            self.structure.align(tree, "lane 0", f"lane {i} ({grid.describe_lane(i)})", SAME_TREE)
            for i, tree in enumerate(trees[1:], 1)
        ]

    def trees(self) -> list[Any]:
        return list(map(self.structure.build, self.lanes))


def _set_aside_kept(moves: Moves, found: _Leaves) -> list[Any]:
    for position, rule in enumerate(found.rules):
        if first_rule(rule) == "keep":
            kept = _Kept(keep(moves, {lane: found.lanes[lane][position] for lane in moves.places}))
            for leaves in found.lanes:
                leaves[position] = kept
    return found.trees()


def _add_new_dims(found: _Leaves, rules: Rules, device: torch.device) -> list[Any]:
    """Make room for the dimensions that leaves are stacked along, which are those of the result."""
    for position, rule in enumerate(found.rules):
        dims = {dim for dim in by_axis(rule).values() if type(dim) is int}
        are_scalars = getattr(found.lanes[0][position], "ndim", None) == 0 and rules.stack_scalars
        if dims and (rules.new_dim or (are_scalars and len(dims) > 1)):
            caller, path = found.structure.caller, found.structure.path(position)
            where = f"{caller}: {rules.dims.option} is {rule} for {path}"
            for leaves in found.lanes:
                leaves[position] = _with_new_dims(leaves[position], dims, device, where)
    return found.trees()


def _with_new_dims(leaf: Any, dims: set[int], device: torch.device, where: str) -> Any:
    """The leaf with a length of 1 at each of `dims`, so that concatenating along them stacks it."""
    if is_number(leaf):
        leaf = number_as_tensor(leaf, device)
    if not (isinstance(leaf, Tensor) or is_array(leaf)):
        return leaf
    rank = leaf.ndim + len(dims)
    if len(new := {dim % rank for dim in dims if -rank <= dim < rank}) < len(dims):
        raise ValueError(
            f"{where}, which has shape {tuple(leaf.shape)}. Name dimensions of the stacked result, "
            f"from 0 to {rank - 1}."
        )
    return leaf[tuple(None if dim in new else slice(None) for dim in range(rank))]


def _collect(moves: Moves, trees: list[Any], device: torch.device) -> list[Any]:
    """Every lane's tree, with its tensors on `device`."""
    found = [Tensors(tree, moves.caller) for tree in trees]
    arrived = moves.gather({lane: found[lane].tensors for lane in moves.places}, device)
    for lane, tensors in enumerate(arrived):
        # Another process's tensors have lost their subclass, so they take that of this one's.
        like = found[lane if lane in moves.places else min(moves.places)].tensors
        if len(like) == len(tensors):
            arrived[lane] = list(map(keep_subclass, tensors, like))
    return list(map(Tensors.replace, found, arrived))


def _slice_weights(weights: Weights, count: int, start: int, size: int) -> Sequence[float]:
    """The weights of `size` values from `start` on, once the lanes are joined into `count`."""
    lanes = weights()
    width = len(lanes) // count
    own = [sum(lanes[i * width : (i + 1) * width]) for i in range(start, start + size)]
    return normalized_weights(own, [1] * size)


def _with_kept(tree: Any, caller: str) -> Any:
    leaves, _, structure = flatten(tree, caller, "")
    return structure.build([leaf.shards if type(leaf) is _Kept else leaf for leaf in leaves])
