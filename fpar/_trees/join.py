"""Join the lanes' trees into one, leaf by leaf, each by its rule."""

from __future__ import annotations

import functools
import operator
import sys
from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from fpar import _streams as streams
from fpar._group import Group
from fpar._reductions import COMBINE, combine, summable
from fpar._shards import make_shards
from fpar._torch import transforms
from fpar._torch.context import autocast_off
from fpar._transfer import mute
from fpar._trees import rows
from fpar._trees.leaves import holds_tensors, is_array, is_number, is_sequence, is_text
from fpar._trees.mapping import Tensors
from fpar._trees.structure import Prefix, flatten

_SAME_TREE = "Every lane must give the same structure."


class Rules(NamedTuple):
    """How to join.

    Attributes:
        dims: The rule for each leaf.
        pad: A prefix of values to pad with.
        shares: Gives each lane's part in a `"mean"`. They add up to 1.
        stack_scalars: Whether a 0-d tensor under an int is stacked, or an error.
        new_dim: An int names a new dimension to stack along.
    """

    dims: Prefix
    pad: Any = None
    shares: Callable[[], Sequence[float]] | None = None
    stack_scalars: bool = True
    new_dim: bool = False


def join(group: Group, trees: dict[int, Any], name: str, rules: Rules, device: torch.device) -> Any:
    """One tree on `device` from the lanes' trees."""
    if rules.dims.value == "keep":
        return make_shards({i: group.reclaim(i, tree) for i, tree in trees.items()}, group.devices)
    with autocast_off():
        return _Join(group, group.share(trees), name, rules, device).result()


class _Join:
    def __init__(
        self, group: Group, trees: list[Any], name: str, rules: Rules, device: torch.device
    ) -> None:
        self.group, self.rules, self.device = group, rules, device
        first, self.dims, self.structure = flatten(
            trees[0], group.caller, name, rules.dims, _is_leaf
        )
        remedy = f'{_SAME_TREE} To join lists end to end, use "items".'
        self.lanes = [first] + [
            self.structure.align(tree, "lane 0", f"lane {i}", remedy)
            for i, tree in enumerate(trees[1:], 1)
        ]
        self.pads = [rules.pad] * len(first)
        if rules.pad is not None:
            # Whole subtrees stand at some leaves, so the prefix is laid over their positions.
            positions = self.structure.build(first)
            pad = Prefix("pad", rules.pad, None)
            is_leaf = lambda node, _, ids=set(map(id, first)): id(node) in ids
            self.pads = flatten(positions, group.caller, name, pad, is_leaf)[1]
        self.results = list(first)

    def result(self) -> Any:
        summed: list[int] = []
        collected: list[int] = []
        twins: dict[int, int] = {}  # Positions that repeat an earlier one in every lane.
        seen: dict[tuple[Any, ...], int] = {}
        for position, values in enumerate(zip(*self.lanes)):
            rule, first = self.dims[position], values[0]
            if rule == "keep":
                kept = {i: self.group.reclaim(i, values[i]) for i in self.group.places}
                self.results[position] = make_shards(kept, self.group.devices)
            elif rule == "items" or isinstance(first, (Tensor, PackedSequence)):
                key = (rule, self.pads[position], *map(id, values))
                if seen.setdefault(key, position) != position:
                    twins[position] = seen[key]
                    continue
                self.check(position, values)
                (summed if rule in ("sum", "mean") else collected).append(position)
            else:
                self.results[position] = self.join_plain(position, values)
        if summed:
            self.sum(summed)
        if collected:
            self.collect(collected)
        for position, earlier in twins.items():
            self.results[position] = self.results[earlier]
        return self.structure.build(self.results)

    def sum(self, positions: list[int]) -> None:
        parts = {}
        for lane, place in self.group.places.items():
            with streams.on(place):
                parts[lane] = [self.term(lane, position) for position in positions]
        for position, value in zip(positions, self.group.total(parts, self.device)):
            if self.dims[position] == "mean" and self.rules.shares is None:
                value = value / len(self.lanes)
            self.results[position] = value

    def term(self, lane: int, position: int) -> Tensor:
        value = summable(self.lanes[lane][position])
        if self.dims[position] == "sum" or self.rules.shares is None:
            return value
        share = float(self.rules.shares()[lane])
        return (value if share else mute([value])[0]) * share

    def collect(self, positions: list[int]) -> None:
        # One tensor at two paths may be one in some lanes only, so each lane has its own list.
        found = [Tensors([lane[i] for i in positions], self.group.caller) for lane in self.lanes]
        parts = {lane: found[lane].tensors for lane in self.group.places}
        arrived = map(Tensors.replace, found, self.group.collect(parts, self.device))
        for position, values in zip(positions, zip(*arrived)):
            self.results[position] = self.join_data(position, values)

    def join_data(self, position: int, values: Sequence[Any]) -> Any:
        rule, first = self.dims[position], values[0]
        if rule == "items":
            return None if first is None else type(first)(chain(*values))
        if rule is None:
            return self.same(position, values)
        if rule in COMBINE:
            return combine(rule, values, self.where(position))
        if rule == "stack" or getattr(first, "ndim", None) == 0:
            return rows.stack(values, 0, self.pads[position])
        if self.rules.new_dim:
            return rows.stack(values, rule)
        return rows.concatenate(values, rule, self.pads[position])

    def join_plain(self, position: int, values: Sequence[Any]) -> Any:
        rule, first = self.dims[position], values[0]
        if type(rule) is int and all(map(is_sequence, values)):
            return type(first)(chain(*values))
        arrays = is_array(first)
        if arrays:
            self.check(position, values)
        elif holding := [v for v in values if isinstance(v, Tensor) or holds_tensors(v)]:
            if type(holding[0]) is not type(first):
                self.check(position, values)
            raise TypeError(
                f"{self.where(position)} is a {type(first).__name__} that holds tensors, and fpar "
                'cannot open it. Return the tensors, or leave it on its devices with "keep".'
            )
        if arrays or all(map(is_number, values)):
            if rule == "mean" and self.rules.shares:
                return sum(share * v for share, v in zip(self.rules.shares(), values) if share)
            if rule in ("sum", "mean"):
                total = functools.reduce(operator.add, values, 0)
                return total if rule == "sum" else total / len(values)
            if arrays or rule in COMBINE:
                return self.join_data(position, values)
            if rule == "stack" or (self.rules.new_dim and rule is not None):
                return torch.tensor(values, device=self.device)
        return self.same(position, values)

    def same(self, position: int, values: Sequence[Any]) -> Any:
        for lane, value in enumerate(values[1:], 1):
            if not _equal(values[0], value):
                shown = "differs between lane 0 and"
                if not isinstance(value, Tensor):
                    shown = f"is {values[0]!r:.60} in lane 0, but {value!r:.60} in"
                raise ValueError(
                    f"{self.where(position)} {shown} lane {lane}. Say in {self.rules.dims.option} "
                    'how to combine them: "sum", "mean", "max", "min", "stack" or "items".'
                )
        return values[0]

    def check(self, position: int, values: Sequence[Any]) -> None:
        """Raise unless the lanes' values at this position fit its rule and each other."""
        rule, first, option = self.dims[position], values[0], self.rules.dims.option
        if rule == "items":
            if not (all(map(is_sequence, values)) or all(value is None for value in values)):
                odd = next(value for value in values if not is_sequence(value))
                raise TypeError(
                    f'{self.where(position)} is a {type(odd).__name__}, but "items" joins lists '
                    f"or tuples. Give it another rule in {option}."
                )
            return
        kinds = [_kind(value) for value in values]
        if len(set(kinds)) > 1:
            lane = next(i for i, kind in enumerate(kinds) if kind != kinds[0])
            raise ValueError(
                f"{self.where(position)} is {_describe(first)} in lane 0, but "
                f"{_describe(values[lane])} in lane {lane}. Every lane must give the same kind."
            )
        if isinstance(first, PackedSequence):
            return
        new_dim = self.rules.new_dim
        along = type(rule) is int and first.ndim > 0 and not new_dim
        if type(rule) is int and not along and not self.rules.stack_scalars:
            raise ValueError(
                f"{self.where(position)} is a 0-d tensor, which has no rows to concatenate. Say "
                f'in {option} what it is: a "mean" or a "sum" over rows, or "stack" for one '
                "entry from each lane."
            )
        rank = first.ndim + (not along)
        if type(rule) is int and (along or new_dim) and not -rank <= rule < rank:
            raise ValueError(
                f"{self.where(position)} has shape {tuple(first.shape)}, but {option} is {rule} "
                "for it. Name its batch dimension."
            )
        paddable = along or rule == "stack"
        if paddable and self.pads[position] is not None:
            return
        shapes = [list(value.shape) for value in values]
        for lane, shape in enumerate(shapes):
            if along:
                shape[rule] = 0
            if shape != shapes[0]:
                remedy = "Pass pad= to pad them to the longest." if paddable else "They must match."
                raise ValueError(
                    f"{self.where(position)} has shape {tuple(first.shape)} in lane 0, but "
                    f"{tuple(values[lane].shape)} in lane {lane}. {remedy}"
                )

    def where(self, position: int) -> _Where:
        return _Where(self.structure, position)


class _Where(NamedTuple):
    """The start of an error message, spelled out only if one is needed."""

    structure: Any
    position: int

    def __str__(self) -> str:
        return f"{self.structure.caller}: {self.structure.path(self.position)}"


def _is_leaf(node: Any, rule: Any) -> bool:
    if type(rule) is int:
        return type(node) is PackedSequence or (is_sequence(node) and (not node or is_text(node)))
    return rule == "items" or rule == "keep"


def _kind(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.dtype, value.ndim
    return value.ndim if is_array(value) else type(value)


def _describe(value: Any) -> str:
    if isinstance(value, Tensor) or is_array(value):
        return f"{value.dtype} of shape {tuple(value.shape)}"
    return "None" if value is None else f"a {type(value).__name__}"


def _equal(a: Any, b: Any) -> bool:
    """Equality under which NaN equals itself."""
    if a is b:
        return True
    if isinstance(a, Tensor):
        if a.layout != torch.strided:
            a, b = a.to_dense(), b.to_dense()
        same = transforms.unwrapped((a == b) | ((a != a) & (b != b)))
        with transforms.untransformed():
            return bool(same.all())
    if is_array(a):
        return sys.modules["numpy"].array_equal(a, b, equal_nan=a.dtype.kind in "fc")
    return bool(a == b or (a != a and b != b))
