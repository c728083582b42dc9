"""Decide which block of each split leaf goes to each lane.

A *cut* is one dimension of a leaf together with the axes that split it. Most leaves have one cut
over one axis. The cuts of the batch decide what a lane's rows are, so leaves must agree on them.
Any other cut is simply balanced.
"""

from __future__ import annotations

import dataclasses
import enum
import functools
import math
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

from fpar._devices.grid import Axes, Grid
from fpar._layout import Split
from fpar._partition.plan import Plan
from fpar._trees.dims import axis_names

_MAX_PARTITIONS = 16  # This many are kept with each plan.

# For each cut of the batch, its axes and the length of each block. The rows' cut comes first.
Blocks = tuple[tuple[Axes, tuple[int, ...]], ...]


class Role(enum.IntEnum):
    """What an argument is to its function, which decides what counts as the batch."""

    INPUTS = enum.auto()  # Every split leaf is batch data, as in `data_parallel`.
    ARGUMENTS = enum.auto()  # The leaves that the first axis splits are, as in `spmd`.
    TREE = enum.auto()  # Leaves under `Dims` need not be, as in `scatter`.


class Cut(NamedTuple):
    """One dimension of a leaf, the axes that split it, and the length of each block."""

    dim: int | str
    axes: Axes
    sizes: Sequence[int]


class LeafCuts(NamedTuple):
    """How one leaf is divided.

    Attributes:
        cuts: They are made in this order, each in all the parts that the earlier ones made.
        parts: For each lane, its position in the resulting list of parts.
    """

    cuts: list[Cut]
    parts: Sequence[int]


@dataclasses.dataclass(frozen=True)
class Partition:
    """How an argument is divided over the lanes.

    Attributes:
        blocks: The cuts of the batch. It is empty if the number of rows is not known.
        batch_axes: The axes along which lanes hold different parts of the batch.
        row_axes: Those of them that split the rows. The others split another dimension.
        rows: The number of rows in each lane, or None if that is not known.
        shares: Each lane's weight in a mean. This is its rows, times the lengths of its other cuts.
        leaves: The cuts of each split leaf, by position.
    """

    grid: Grid
    blocks: Blocks
    batch_axes: Axes
    row_axes: Axes
    rows: list[int] | None
    shares: list[int] | None
    leaves: Mapping[int, LeafCuts]

    @functools.cached_property
    def replica_axes(self) -> Axes:
        """The axes, longer than 1, along which lanes hold the same part of the batch."""
        return tuple([a for a in self.grid.others(self.batch_axes) if self.grid.sizes[a] > 1])

    @functools.cached_property
    def splits(self) -> dict[int, tuple[Split, ...]]:
        """The same as `leaves`, in the form that a layout has."""
        by_lane = lambda cut: tuple(map(cut.sizes.__getitem__, self.grid.positions(cut.axes)))
        each = lambda cuts: (Split(a, cut.dim, by_lane(cut)) for cut in cuts for a in cut.axes)
        return {position: tuple(sorted(each(leaf.cuts))) for position, leaf in self.leaves.items()}

    def row_offset(self, lane: int) -> int:
        axes, sizes = self.blocks[0]
        return sum(sizes[: self.grid.positions(axes)[lane]])


def partition_of(plan: Plan, grid: Grid, role: Role, blocks: Blocks | None = None) -> Partition:
    """Return the partition with these blocks, or by default with balanced ones."""
    key = grid, role, blocks
    return plan.partitions.get(key) or remember(plan, key, _make_partition(plan, *key))


def remember(plan: Plan, key: Hashable, partition: Partition) -> Partition:
    """Put a partition in the plan's bounded cache, and return it."""
    if len(plan.partitions) >= _MAX_PARTITIONS:
        plan.partitions.clear()
    plan.partitions[key] = partition
    return partition


def without_idle_lanes(plan: Plan, partition: Partition) -> tuple[list[int], Partition]:
    """Return the lanes that are needed, and the partition of the batch over their smaller grid.

    A coordinate of an axis is dropped only if none of its lanes has any of the batch. If nothing
    is split, the first slice along the first axis has all of it.
    """
    grid, shares = partition.grid, partition.shares
    busy = [grid.coordinates(lane) for lane, share in enumerate(shares or ()) if share]
    kept = [set(range(size)) for size in grid.sizes]
    for axis in partition.batch_axes or (0,):
        kept[axis] = {at[axis] for at in busy} or {0}
    lanes = [i for i in grid.lanes if all(map(set.__contains__, kept, grid.coordinates(i)))]
    blocks = []
    for axes, sizes in partition.blocks:
        used = sorted({grid.positions(axes)[lane] for lane in lanes})
        blocks.append((axes, tuple(map(sizes.__getitem__, used))))
    smaller = grid._replace(sizes=tuple(map(len, kept)))
    return lanes, partition_of(plan, smaller, Role.INPUTS, tuple(blocks))


def group_axes(rules: Mapping[str | None, int | str], grid: Grid) -> dict[int | str, Axes]:
    """Return the axes that split each dimension, in the mesh's order, given each axis's rule."""
    positions = {0 if name is None else grid.names.index(name): dim for name, dim in rules.items()}
    groups: dict[int | str, Axes] = {}
    for axis in sorted(positions):
        groups[positions[axis]] = (*groups.get(positions[axis], ()), axis)
    return groups


def _make_partition(plan: Plan, grid: Grid, role: Role, blocks: Blocks | None) -> Partition:
    _check_names(plan, grid)
    extents = {
        position: [(dim, axes, lengths[dim]) for dim, axes in group_axes(rules, grid).items()]
        for position, (rules, lengths) in plan.extents.items()
    }
    if blocks is None:
        cuts = _batch_cuts(plan, grid, role, extents)
        blocks = tuple((axes, tuple(grid.divide([cuts[axes]], axes))) for axes in sorted(cuts))
    leaves = {position: _cut_leaf(grid, blocks, own) for position, own in extents.items()}
    if not blocks:
        # With nothing to split, the lanes of a mesh compute one result together.
        axes = () if grid.is_mesh and role is Role.INPUTS else (0,)
        return Partition(grid, blocks, axes, axes, None, None, leaves)
    lengths = [list(map(sizes.__getitem__, grid.positions(axes))) for axes, sizes in blocks]
    batch_axes = tuple(sorted(axis for axes, _ in blocks for axis in axes))
    shares = list(map(math.prod, zip(*lengths)))
    return Partition(grid, blocks, batch_axes, blocks[0][0], lengths[0], shares, leaves)


_Extent = tuple[int | str, Axes, int]  # A dimension of a leaf, the axes that split it, its length.


def _check_names(plan: Plan, grid: Grid) -> None:
    for position, rule in enumerate(plan.dims):
        for name in axis_names(rule):
            if name not in grid.names:
                raise ValueError(
                    f"{plan.structure.caller}: {plan.option} for {plan.structure.path(position)} "
                    f"names {grid.unknown_axis(name)}"
                )


def _batch_cuts(
    plan: Plan, grid: Grid, role: Role, extents: Mapping[int, list[_Extent]]
) -> dict[Axes, int]:
    """Return the axes and the length of each cut of the batch, after checking that leaves agree."""
    claims = [
        (axes, length, position)
        for position, own in extents.items()
        for _, axes, length in own
        if role is not Role.ARGUMENTS or axes[0] == 0
    ]
    chosen: dict[Axes, tuple[int, int]] = {}
    for axes, length, position in sorted(claims, key=lambda claim: -len(claim[0])):
        if (other := next((x for x in chosen if not set(x).isdisjoint(axes)), None)) is None:
            chosen[axes] = length, position
        elif role is not Role.TREE and (other[: len(axes)], chosen[other][0]) != (axes, length):
            sides = (axes, length, position), (other, *chosen[other])
            ours, theirs = (
                f"{plan.structure.path(i)} has {n} entries split over {grid.describe(x)}"
                for x, n, i in sides
            )
            raise ValueError(
                f"{plan.structure.caller}: {ours}, but {theirs}. Batch data must agree along an "
                "axis. If one of them is a weight, split it beforehand with fpar.scatter, and pass "
                f"None for it in {plan.option}."
            )
    return {axes: length for axes, (length, _) in chosen.items()}


def _cut_leaf(grid: Grid, blocks: Blocks, extents: list[_Extent]) -> LeafCuts:
    # `pmap` removes each dimension that it cuts, which would renumber the later ones.
    ordered = sorted(extents, reverse=True)
    cuts = [Cut(dim, axes, _sizes(grid, blocks, axes, length)) for dim, axes, length in ordered]
    return LeafCuts(cuts, grid.positions(tuple(axis for cut in cuts for axis in cut.axes)))


def _sizes(grid: Grid, blocks: Blocks, axes: Axes, length: int) -> Sequence[int]:
    """Return the sizes for one cut: those of the batch along the axes that it shares with that."""
    for batch_axes, sizes in blocks:
        if batch_axes[0] == axes[0] and sum(sizes) == length:
            shared = next((i for i, (a, b) in enumerate(zip(axes, batch_axes)) if a != b), None)
            shared = shared or min(len(axes), len(batch_axes))
            width = grid.size(batch_axes[shared:])
            merged = [sum(sizes[start : start + width]) for start in range(0, len(sizes), width)]
            return grid.divide(merged, axes[shared:])
    return grid.divide([length], axes)
