"""Check that the lanes' trees can be joined, and decide how each leaf will be."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from fpar._partition import checks
from fpar._trees.dims import first_rule
from fpar._trees.leaves import is_number, is_sequence, is_text
from fpar._trees.structure import Prefix, Structure, flatten

SAME_TREE = 'Every lane must give the same structure. To join lists end to end, use "items".'


@dataclasses.dataclass
class JoinPlan:
    """How to join the lanes' trees. Calls with like outputs share one, so it is never changed.

    The lists hold positions among the leaves of one lane's tree.

    Attributes:
        option: The name of the option that gave `rules`, for errors.
        rules: For each leaf, a dimension, None, or a word such as `"mean"`.
        pads: For each leaf, the value to pad it with, or None.
        stack_scalars: Whether a 0-d tensor whose rule is a dimension is stacked, or is an error.
        new_dim: Whether such a rule names a new dimension to stack along.
        axis: The name of the mesh's axis that the lanes are along, if they are on a mesh.
        summed: Tensors that are added up on their way to the output device.
        gathered: Tensors that are moved to the output device, and joined there.
        gathered_others: Lists of items and packed sequences, whose tensors are moved likewise.
        plain: Leaves that are not tensors. How they are joined depends on their values.
        kept: Subtrees that stay in their lanes.
        repeats: For a leaf that repeats an earlier one in every lane, the earlier position.
    """

    structure: Structure
    option: str
    rules: list[Any]
    pads: list[Any]
    stack_scalars: bool
    new_dim: bool
    axis: str | None
    summed: list[int] = dataclasses.field(default_factory=list)
    gathered: list[int] = dataclasses.field(default_factory=list)
    gathered_others: list[int] = dataclasses.field(default_factory=list)
    plain: list[int] = dataclasses.field(default_factory=list)
    kept: list[int] = dataclasses.field(default_factory=list)
    repeats: dict[int, int] = dataclasses.field(default_factory=dict)

    def site(self, position: int) -> checks.Site:
        return checks.Site(self.structure, position, self.option, self.axis)

    def check(self, position: int, values: Sequence[Any]) -> None:
        """Raise unless the lanes' values at this position fit its rule and each other."""
        rule, first, site = self.rules[position], values[0], self.site(position)
        if rule == "items":
            return checks.check_lists(values, site)
        checks.check_kinds(values, site, layouts=rule not in ("sum", "mean"))
        if isinstance(first, PackedSequence) or (rule == 0 and getattr(first, "is_nested", False)):
            return
        along = False
        if type(rule) is int:
            checks.check_dim(first, rule, self.new_dim, self.stack_scalars, site)
            along = first.ndim > 0 and not self.new_dim
        paddable = along or rule == "stack"
        if not (paddable and self.pads[position] is not None):
            checks.check_shapes(values, rule if along else None, paddable, site)


def make_join_plan(
    trees: list[Any],
    dims: Prefix,
    caller: str,
    name: str,
    stack_scalars: bool,
    new_dim: bool,
    axis: str | None,
    pad: Any = None,
) -> tuple[list[Any], JoinPlan]:
    """The leaves of all the trees, one lane after another, and the plan for joining them."""
    first, rules, structure = flatten(trees[0], caller, name, dims, is_leaf)
    lanes = [first]
    for i, tree in enumerate(trees[1:], 1):
        lanes.append(structure.align(tree, "lane 0", checks.lane_name(i, axis), SAME_TREE))
    pads = _pad_values(pad, trees[0], first, structure)
    plan = JoinPlan(structure, dims.option, rules, pads, stack_scalars, new_dim, axis)
    seen: dict[tuple[Any, ...], int] = {}
    for position, (rule, values) in enumerate(zip(rules, zip(*lanes))):
        key = (rule, id(pads[position]), *map(id, values))
        if rule == "keep":
            plan.kept.append(position)
        elif rule != "items" and not isinstance(values[0], (Tensor, PackedSequence)):
            plan.plain.append(position)
        elif seen.setdefault(key, position) != position:
            plan.repeats[position] = seen[key]
        else:
            plan.check(position, values)
            if rule in ("sum", "mean"):
                plan.summed.append(position)
            elif isinstance(values[0], Tensor):
                plan.gathered.append(position)
            else:
                plan.gathered_others.append(position)
    return [leaf for leaves in lanes for leaf in leaves], plan


def may_be_text(node: Any) -> bool:
    """Whether this may be a lane's part of a list of strings. It may be empty, or all None."""
    return is_sequence(node) and (all(value is None for value in node) or is_text(node))


def is_leaf(node: Any, rule: Any) -> bool:
    """Whether a container in an output is treated as a whole, given its rule."""
    if type(rule := first_rule(rule)) is int:
        return type(node) is PackedSequence or may_be_text(node)
    return rule == "items" or rule == "keep"


def _pad_values(pad: Any, tree: Any, leaves: list[Any], structure: Structure) -> list[Any]:
    """The value to pad each leaf with."""
    if pad is None:
        return [None] * len(leaves)
    caller, name = structure.caller, structure.name
    for value in flatten(pad, caller, "pad")[0]:
        if not (value is None or is_number(value)):
            raise TypeError(f"{caller}: pad has {value!r:.60}. Use a number, or None.")
    # Some leaves are containers, such as lists of items, and must not be opened here either.
    closed = {id(leaf) for leaf in leaves if not isinstance(leaf, Tensor)}
    return flatten(tree, caller, name, Prefix("pad", pad, None), lambda x, _: id(x) in closed)[1]
