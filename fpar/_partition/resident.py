"""Measure the batch data in `Shards`, which is in the lanes already."""

from __future__ import annotations

from typing import Any

from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from fpar._devices.grid import Axes, Grid
from fpar._layout import Layout
from fpar._partition.argument import Argument
from fpar._partition.partition import group_axes
from fpar._partition.plan import is_leaf
from fpar._shards import Shards, entries, layout_of
from fpar._trees import rows
from fpar._trees.dims import axis_names, by_axis, first_rule
from fpar._trees.leaves import is_array, is_sequence, is_text
from fpar._trees.plans import PlanCache
from fpar._trees.structure import Prefix, flatten, is_single

_NO_CUTS = frozenset[tuple[Axes, int]]()


def resident_cuts(argument: Argument, lane: int, grid: Grid) -> frozenset[tuple[Axes, int]]:
    """Return the distinct cuts in one lane's resident leaves, each as its axes and its length."""
    plan, found = argument.plan, _NO_CUTS
    for position, path in plan.resident.items():
        layout = layout_of(shards := argument.leaves[position])
        is_weight = position in argument.gathered or (layout and layout.storage_axes)
        if (dims := plan.dims[position]) is not None and not is_weight:
            caller, entry = plan.structure.caller, entries(shards)[lane]
            layout = layout if grid.is_mesh else None
            _, cuts = _cuts.get(entry, Prefix(plan.option, dims), caller, path, grid, layout, lane)
            found |= cuts
    return found


def batch_dims(argument: Argument, dims: Prefix, grid: Grid) -> Prefix:
    """Return `dims` as it applies to a lane's tree, where a mesh's layouts take its place."""
    rules = argument.plan.dims.copy()
    for position, shards in argument.shards() if grid.is_mesh else ():
        layout, rule = layout_of(shards), rules[position]
        if layout and is_single(rule) and first_rule(rule) is not None:
            default = layout.rule_for_rows(rule, grid)
            rules[position] = layout.rules(entries(shards), grid, lambda _: default)  # noqa: B023
    if rules == argument.plan.dims:
        return dims
    return Prefix(dims.option, argument.plan.structure.build(rules), has_dims=True)


def _measure(
    tree: Any, dims: Prefix, caller: str, name: str, grid: Grid, layout: Layout | None, lane: int
) -> tuple[list[Any], frozenset[tuple[Axes, int]]]:
    """Return the tree's leaves and their cuts. A mesh's layout says which axes split them."""
    known = layout.describe({lane: tree}) if layout else {}
    leaves, each_dim, structure = flatten(tree, caller, name, dims, is_leaf)
    found = set()
    for leaf, rule, path in zip(leaves, each_dim, structure.paths()):
        for axis in set(axis_names(rule)).difference(grid.names):
            raise ValueError(f"{caller}: {dims.option} for {path} names {grid.unknown_axis(axis)}")
        if layout and first_rule(rule) is not None:
            key = path.removeprefix(name)
            if stored := known[key] if key in known else layout.leaves.get(key):
                found |= {(axes, sizes[lane]) for axes, sizes in stored.cuts().values()}
                continue
            rule = layout.rule_for_rows(rule, grid)
        for dim, axes in group_axes(by_axis(rule), grid).items():
            if _has_rows(leaf, dim):
                found.add((axes, rows.count_rows(leaf, dim)))
    return leaves, frozenset(found)


_cuts = PlanCache(_measure, [Shards])


def _has_rows(leaf: Any, dim: Any) -> bool:
    if dim != "items" and (isinstance(leaf, Tensor) or is_array(leaf)):
        return -leaf.ndim <= dim < leaf.ndim
    return isinstance(leaf, PackedSequence) or (
        is_sequence(leaf) if dim == "items" else is_text(leaf)
    )
