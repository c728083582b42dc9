"""Sort the tensors in a step's resident parameters into replicas and pieces, by their layout."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import islice
from typing import Any, NamedTuple

from torch import Tensor

from fpar._devices.grid import Axes, Grid
from fpar._layout import Layout
from fpar._mesh import grid_of
from fpar._partition.argument import Argument
from fpar._partition.delivery import Delivery
from fpar._shards import entries, layout_of
from fpar._torch.transforms import depth, is_batched
from fpar._training.loss import CALLER, check_differentiable
from fpar._trees.mapping import tree_leaves
from fpar._trees.plans import NO_PREFIX, PlanCache
from fpar._trees.structure import Prefix, Structure, flatten

# The path of each piece and the axes that split it. A path that ends in "[" stands for all the
# items of a scattered list, which may differ in structure from lane to lane.
Pieces = frozenset[tuple[str, Axes]]


class PieceGroup(NamedTuple):
    """Some of a lane's pieces that are split over the same axes.

    Attributes:
        indices: Their positions among the lane's pieces.
        described: Their paths, dtypes and shapes, for a `Signature`.
        are_items: Whether they are in scattered lists.
    """

    axes: Axes
    are_items: bool
    indices: list[int]
    described: tuple[tuple[Any, ...], ...]


class ResidentPlan(NamedTuple):
    """Where the tensors are among the leaves of one lane's entries of the Shards in `params`."""

    structures: Sequence[Structure] = ()  # That of each entry.
    leaves: int = 0
    replicas: Sequence[int] = ()
    pieces: Sequence[int] = ()
    groups: Sequence[PieceGroup] = ()


def find_pieces(params: Argument) -> Pieces:
    """Return the resident tensors whose layout says that the lanes hold pieces of them."""
    found: Pieces = frozenset()
    for position, shards in params.shards():
        if (layout := layout_of(shards)) and layout.is_divided:
            options = params.plan.resident[position], grid_of(shards.devices), depth() > 0
            found |= _pieces.get(entries(shards), NO_PREFIX, layout, *options)[1]
    return found


def open_entries(
    delivery: Delivery, pieces: Pieces
) -> tuple[dict[int, list[Any]], dict[int, ResidentPlan]]:
    """Check each lane's entries of the Shards, and return their leaves and their plan, by lane."""
    resident = delivery.argument.plan.resident
    trees = {lane: list(map(own.__getitem__, resident)) for lane, own in delivery.leaves.items()}
    leaves, plans = _plans.get(trees, NO_PREFIX, tuple(resident.values()), pieces)
    remaining = iter(leaves)
    return {lane: list(islice(remaining, plan.leaves)) for lane, plan in plans.items()}, plans


def _find_pieces(
    values: dict[int, Any], _: Prefix, layout: Layout, name: str, grid: Grid, transformed: bool
) -> tuple[list[Any], Pieces]:
    # The gradient of a sharded tensor is summed elsewhere, so no axis is left to sum it along here.
    axes = lambda leaf: grid.axes if leaf.storage else leaf.axes
    found = {f"{path}[": leaf for path, leaf in layout.leaves.items() if leaf.is_items}
    for path, leaf in layout.describe(values).items():
        if leaf and leaf.axes and not leaf.is_items:
            found[path] = leaf
        elif not leaf and grid.is_mesh and (stale := layout.leaves.get(path)) and stale.splits:
            if not (transformed and any(map(is_batched, tree_leaves(values)))):
                raise ValueError(
                    f"{CALLER}: {name}{path} was split over the mesh, but it no longer has the "
                    "shapes of those pieces, so its layout is lost. Change its shape before "
                    "fpar.scatter, or inside the function."
                )
            found[path] = stale  # vmap hides a dimension, but the same axes still split the rest.
    pieces = frozenset((name + path, axes(leaf)) for path, leaf in found.items())
    return flatten(values, CALLER, name)[0], pieces


class _Entries:
    """One lane's entries, flattened and checked."""

    def __init__(self, trees: list[Any], names: tuple[str, ...], pieces: Pieces) -> None:
        flattened = [flatten(entry, CALLER, name) for entry, name in zip(trees, names)]
        self.structures = [structure for _, _, structure in flattened]
        self.leaves = [leaf for leaves, _, _ in flattened for leaf in leaves]
        self.paths = [path for structure in self.structures for path in structure.paths()]
        lists = [(path, axes) for path, axes in pieces if path.endswith("[")]
        self.items: dict[int, Axes] = {}  # The axes that split each leaf of a list, by position.
        self.fixed: dict[str, int] = {}  # The position of each other leaf, which all lanes have.
        for position, path in enumerate(self.paths):
            check_differentiable(self.leaves[position], self.paths.__getitem__, position)
            if axes := next((axes for start, axes in lists if path.startswith(start)), None):
                self.items[position] = axes
            else:
                self.fixed[path] = position


def _make_plans(
    trees: dict[int, list[Any]], _: Prefix, names: tuple[str, ...], pieces: Pieces
) -> tuple[list[Any], dict[int, ResidentPlan]]:
    """Return all the lanes' leaves, one lane after another, and the plan for each lane."""
    lanes = {lane: _Entries(own, names, pieces) for lane, own in trees.items()}
    first, split, plans = next(iter(lanes.values())), dict(pieces), {}
    for lane, own in lanes.items():
        if own.fixed.keys() != first.fixed.keys():
            for structure, entry in zip(first.structures, trees[lane]):
                structure.align(entry, "the first lane", f"lane {lane}", "Entries must be alike.")
        kinds: dict[int, tuple[Axes, bool]] = {}  # For each tensor, in the first lane's order.
        for path, position in first.fixed.items():
            leaf = own.leaves[own.fixed[path]] if path in own.fixed else None
            _check_alike(first.leaves[position], leaf, path, lane, path in split)
            if isinstance(leaf, Tensor):
                kinds[own.fixed[path]] = split.get(path, ()), False
        kinds |= {i: (x, True) for i, x in own.items.items() if isinstance(own.leaves[i], Tensor)}
        plans[lane] = _plan_lane(own, kinds)
    return [leaf for own in lanes.values() for leaf in own.leaves], plans


def _plan_lane(own: _Entries, kinds: dict[int, tuple[Axes, bool]]) -> ResidentPlan:
    replicas = [position for position, (axes, _) in kinds.items() if not axes]
    pieces = [position for position, (axes, _) in kinds.items() if axes]
    describe = lambda position: (own.paths[position], (x := own.leaves[position]).dtype, x.shape)
    groups = []
    for kind in sorted({kinds[position] for position in pieces}):
        indices = [k for k, position in enumerate(pieces) if kinds[position] == kind]
        groups.append(PieceGroup(*kind, indices, tuple(describe(pieces[k]) for k in indices)))
    return ResidentPlan(own.structures, len(own.leaves), replicas, pieces, groups)


_pieces, _plans = PlanCache(_find_pieces), PlanCache(_make_plans)


def _check_alike(ours: Any, theirs: Any, path: str, lane: int, is_piece: bool) -> None:
    if isinstance(ours, Tensor) and isinstance(theirs, Tensor):
        if ours.dtype == theirs.dtype and (is_piece or ours.shape == theirs.shape):
            return
    elif not isinstance(ours, Tensor) and not isinstance(theirs, Tensor):
        return
    facts = lambda x: f"{x.dtype} {tuple(x.shape)}" if isinstance(x, Tensor) else "no tensor"
    raise ValueError(
        f"{CALLER}: {path} is {facts(ours)} in the first lane, but {facts(theirs)} in lane {lane}. "
        "Resident params must be replicas, unless their layout says that they are pieces. Make "
        "them with fpar.scatter, or restore their layout with "
        "fpar.Shards(values, devices, like=old)."
    )
