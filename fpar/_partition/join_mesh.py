"""Join the lanes' trees along every axis, from the last to the first."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fpar._comm.moves import LocalMoves, Moves
from fpar._devices import streams
from fpar._devices.grid import Grid
from fpar._partition.join import Rules, Weights, join_axis, keep
from fpar._partition.join_plan import SAME_TREE, is_leaf
from fpar._partition.options import without_keep
from fpar._partition.weights import normalized_weights
from fpar._shards import Shards
from fpar._trees.dims import by_axis, first_rule
from fpar._trees.leaves import is_array, is_number, keep_subclass
from fpar._trees.mapping import Tensors
from fpar._trees.structure import flatten


def join(
    moves: Moves,
    grid: Grid,
    trees: dict[int, Any],
    name: str,
    rules: Rules,
    device: torch.device,
    weights: Weights | None = None,
) -> Any:
    """One tree on `device` from the lanes' trees. Without `weights`, a mean is unweighted.

    With one axis left, the lanes' values are joined as they move. With more, they are first
    brought to `device`, and each slice along the last axis is joined there.
    """
    if len(grid.sizes) == 1:
        return join_axis(moves, trees, name, rules.along(grid, 0), device, weights)
    if first_rule(rules.dims.value) == "keep":
        return keep(moves, trees)
    everyones = moves.gather_objects(trees, name, rules.dims)
    values, has_kept = _prepare(moves, grid, everyones, name, rules, device)
    values = _collect(moves, values, device)
    rules = rules._replace(dims=without_keep(rules.dims), new_dim=False)
    for axis in reversed(grid.axes):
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


def _prepare(
    moves: Moves, grid: Grid, trees: list[Any], name: str, rules: Rules, device: torch.device
) -> tuple[list[Any], bool]:
    """Do for each leaf what depends on all its rules at once, and say whether any is kept."""
    first, each_rule, structure = flatten(trees[0], moves.caller, name, rules.dims, is_leaf)
    lanes = [first] + [
        structure.align(tree, "lane 0", f"lane {i} ({grid.describe_lane(i)})", SAME_TREE)
        for i, tree in enumerate(trees[1:], 1)
    ]
    for position, rule in enumerate(each_rule):
        dims = {dim for dim in by_axis(rule).values() if type(dim) is int}
        are_scalars = getattr(first[position], "ndim", None) == 0 and rules.stack_scalars
        if first_rule(rule) == "keep":
            kept = _Kept(keep(moves, {lane: lanes[lane][position] for lane in moves.places}))
            for leaves in lanes:
                leaves[position] = kept
        elif dims and (rules.new_dim or (are_scalars and len(dims) > 1)):
            where = f"{moves.caller}: {rules.dims.option} is {rule} for {structure.path(position)}"
            for leaves in lanes:
                leaves[position] = _with_new_dims(leaves[position], dims, device, where)
    return list(map(structure.build, lanes)), "keep" in map(first_rule, each_rule)


def _with_new_dims(leaf: Any, dims: set[int], device: torch.device, where: str) -> Any:
    """The leaf with a length of 1 at each of `dims`, so that concatenating along them stacks it."""
    if is_number(leaf):
        leaf = torch.tensor(leaf, device=device)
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
