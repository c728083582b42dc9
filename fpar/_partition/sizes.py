"""Choose the sizes of a batch's blocks, from the rows that are resident and the user's `sizes`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from fpar._comm.moves import Moves
from fpar._devices.grid import Axes, Grid
from fpar._partition.argument import Argument
from fpar._partition.partition import Partition, Role, partition_of, remember
from fpar._partition.resident import resident_cuts
from fpar._trees.leaves import is_array, is_integer

Sizes = Sequence[int] | Callable[[int], Sequence[int]]
_EachLane = tuple[frozenset[tuple[Axes, int]], ...]  # The result of `resident_cuts` for each lane.
_Blocks = dict[Axes, tuple[int, ...]]


def plan_partition(
    argument: Argument, moves: Moves, grid: Grid, role: Role, sizes: Sizes | None = None
) -> Partition:
    """Return how the argument is divided over the lanes of `grid`.

    If some rows are resident already, their numbers decide. Resident leaves whose rows do not fit
    the other leaves are an error among `Role.INPUTS`, and otherwise do not count as batch data.
    """
    plan = argument.plan
    balanced = partition_of(plan, grid, role)
    if sizes is None and (argument.squeeze or not plan.has_resident_rows):
        return balanced
    each: _EachLane = ()
    if plan.has_resident_rows:
        own = {lane: resident_cuts(argument, lane, grid) for lane in moves.places}
        each = tuple(moves.gather_objects(own, "sizes"))
    if sizes is not None:
        return _with_sizes(argument, balanced, role, each, sizes)
    found = plan.partitions.get(key := (grid, role, each, "resident"))
    return found or remember(plan, key, _with_sizes(argument, balanced, role, each, None))


def as_sizes(sizes: Any, count: int, caller: str, receiver: str) -> Sequence[int]:
    """Return the user's `sizes` as a sequence of ints, whose length the caller must still check.

    Args:
        count: The expected length. A longer sequence is not read to its end, as it may be huge.
        receiver: What the error calls the owner of each size, such as "device".
    """
    if isinstance(sizes, Tensor) or is_array(sizes):
        sizes = sizes.tolist()
    if not isinstance(sizes, Sequence) or not all(map(is_integer, sizes[: count + 1])):
        raise TypeError(f"{caller}: sizes must be one int for each {receiver}, not {sizes!r:.80}.")
    return sizes


def _with_sizes(
    argument: Argument, balanced: Partition, role: Role, each: _EachLane, sizes: Sizes | None
) -> Partition:
    plan, grid, caller = argument.plan, balanced.grid, argument.plan.structure.caller
    held = _resident_blocks(argument, each, grid, role)
    blocks = _combine(argument, grid, role, dict(balanced.blocks), held)
    if sizes is not None:
        if not blocks:
            raise ValueError(f"{caller}: sizes is given, but {plan.structure.name} has no rows.")
        axes = min(blocks)
        total = sum(blocks[axes])
        chosen = _check_sizes(sizes(total) if callable(sizes) else sizes, total, grid, axes, caller)
        is_resident = held.get(axes) == blocks[axes] and (role is Role.INPUTS or not plan.extents)
        if is_resident and chosen != held[axes]:
            raise ValueError(
                f"{caller}: sizes is {list(chosen)}, but the Shards in {plan.structure.name} have "
                f"{list(held[axes])} rows, and resident rows never move. Leave sizes out."
            )
        blocks[axes] = chosen
        if role is Role.TREE:  # The sizes can suit only one length, so the leaves must agree.
            partition_of(plan, grid, Role.INPUTS)
    return partition_of(plan, grid, role, tuple(sorted(blocks.items())))


def _resident_blocks(argument: Argument, each: _EachLane, grid: Grid, role: Role) -> _Blocks:
    """Return the cuts of the resident batch, or none if its leaves or its lanes disagree."""
    if role is Role.ARGUMENTS:
        each = tuple(frozenset(cut for cut in cuts if cut[0][0] == 0) for cuts in each)
    structure = argument.plan.structure
    blocks: _Blocks = {}
    for axes in sorted({axes for cuts in each for axes, _ in cuts}, key=lambda x: (-len(x), x)):
        if any(other[: len(axes)] == axes for other in blocks):
            continue
        lengths = [{length for cut, length in cuts if cut == axes} for cuts in each]
        by_block = [set[int]() for _ in range(grid.size(axes))]
        for block, found in zip(grid.positions(axes), lengths):
            by_block[block] |= found
        overlaps = any(not set(other).isdisjoint(axes) for other in blocks)
        if all(lengths) and not overlaps and all(len(found) == 1 for found in by_block):
            blocks[axes] = tuple(found.pop() for found in by_block)
        elif role is Role.INPUTS and grid.is_mesh:
            raise ValueError(
                f"{structure.caller}: the Shards in {structure.name} do not agree on "
                f"their rows along {grid.describe(axes)}: the lanes have "
                f"{[sorted(found) for found in lengths]}. Scatter the batch over this mesh, and "
                f"pass None in {argument.plan.option} for any leaf that is not batch data."
            )
        else:
            return {}
    return blocks


def _combine(argument: Argument, grid: Grid, role: Role, blocks: _Blocks, held: _Blocks) -> _Blocks:
    """Return the balanced blocks, with those of the resident rows in their place."""
    plan, combined = argument.plan, blocks.copy()
    for axes, sizes in held.items():
        for other in [other for other in blocks if not set(other).isdisjoint(axes)]:
            shared = min(len(axes), len(other))
            if axes[:shared] == other[:shared] and sum(sizes) == sum(blocks[other]):
                del combined[other]
                axes, sizes = max(axes, other), tuple(grid.divide(sizes, other[shared:]))
            elif role is Role.INPUTS:
                raise ValueError(
                    f"{plan.structure.caller}: {argument.path(min(plan.extents))} has "
                    f"{sum(blocks[other])} rows, but the Shards beside it have {list(sizes)}. If "
                    f"those are not batch data, pass None for them in {plan.option}."
                )
            else:
                return blocks
        combined[axes] = sizes
    if (
        role is Role.INPUTS
        and held
        and (0,) in combined
        and not (plan.has_dims or min(held)[0] == 0)
    ):
        raise ValueError(
            f"{plan.structure.caller}: {argument.path(min(plan.extents))} would be split along "
            f"{grid.describe((0,))}, which is the first axis, but the Shards beside it are split "
            f"along {grid.describe(min(held))}. Name its axis with Dims in {plan.option}."
        )
    return combined


def _check_sizes(sizes: Any, total: int, grid: Grid, axes: Axes, caller: str) -> tuple[int, ...]:
    """Check sizes for the blocks along `axes`, or along only the first of those."""
    count = grid.size(axes)
    sizes = as_sizes(sizes, count, caller, "device")
    if len(sizes) not in (count, grid.sizes[axes[0]]):
        lanes = f"lanes along {grid.describe(axes)}" if grid.is_mesh else "devices"
        raise ValueError(
            f"{caller}: sizes has {len(sizes)} entries for {count} {lanes}. Pass one for each."
        )
    if min(sizes) < 0 or sum(sizes) != total:
        raise ValueError(
            f"{caller}: sizes {list(sizes)} add up to {sum(sizes)}, and the batch has {total} "
            "rows. They must match, and none may be negative. For batches that vary, pass a "
            "function from the number of rows to the sizes."
        )
    return tuple(grid.divide(list(map(int, sizes)), () if len(sizes) == count else axes[1:]))
