"""How all the arguments of a call are split over a mesh, whether or not they are batch data."""

from __future__ import annotations

import math
from collections.abc import Sequence

from fpar._devices.grid import Axes
from fpar._layout import LeafLayout
from fpar._partition.argument import Argument
from fpar._partition.partition import Partition
from fpar._shards import layout_of
from fpar._trees.dims import by_axis
from fpar._trees.structure import Prefix, flatten


def all_cuts(
    arguments: Sequence[Argument], partition: Partition
) -> set[tuple[Axes, tuple[int, ...]]]:
    """Return the axes of each distinct cut in the arguments, with its length in each lane."""
    leaves = [LeafLayout((), splits) for splits in partition.splits.values()]
    for argument in arguments:
        for _, shards in argument.shards():
            if (layout := layout_of(shards)) and not layout.is_local:
                leaves += layout.leaves.values()
    return {cut for leaf in leaves for cut in leaf.cuts().values()}


def with_other_axes(
    weights: Sequence[float], arguments: Sequence[Argument], partition: Partition, dims: Prefix
) -> Sequence[float]:
    """Return the lanes' weights in a mean, given those that count only the batch axes.

    A mean along another axis is weighted by the lengths of the pieces that this axis makes.
    """
    grid, caller = partition.grid, arguments[0].plan.structure.caller
    rules = [by_axis(rule) for rule in flatten(dims.value, caller, dims.option)[0]]
    named = {name for rule in rules for name, value in rule.items() if value == "mean"}
    wanted = {0 if name is None else grid.names.index(name) for name in named}
    factors: dict[Axes, list[float]] = {}
    for axes, sizes in (
        all_cuts(arguments, partition) if wanted.difference(partition.batch_axes) else ()
    ):
        if wanted.intersection(axes) and set(axes).isdisjoint(partition.batch_axes) and any(sizes):
            parts = [size / sum(sizes) for size in sizes]
            if not all(map(math.isclose, factors.setdefault(axes, parts), parts)):
                raise ValueError(
                    f'{caller}: {dims.option} asks for a "mean" along {grid.describe(axes)}, but '
                    "the leaves that are split along it have pieces of different proportions, so "
                    'the lanes\' weights are not known. Take a "sum", and divide it by the count.'
                )
    return list(map(math.prod, zip(weights, *factors.values())))
