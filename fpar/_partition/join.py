"""Join the lanes' trees into one, leaf by leaf, each by its rule."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from fpar._comm.backend import Backend
from fpar._devices import streams
from fpar._devices.discovery import CPU
from fpar._devices.transfer import mute
from fpar._partition import checks
from fpar._shards import make_shards
from fpar._torch.context import autocast_off
from fpar._torch.random import source_of
from fpar._trees import rows
from fpar._trees.leaves import (
    are_dense_on_host,
    holds_tensors,
    is_array,
    is_number,
    is_sequence,
    is_text,
    keep_subclass,
)
from fpar._trees.mapping import Tensors
from fpar._trees.reductions import (
    COMBINE,
    HALVES,
    accumulable,
    combine,
    mean_from_sum,
    summable,
    widened,
)
from fpar._trees.structure import Prefix, Structure, flatten

_SAME_TREE = 'Every lane must give the same structure. To join lists end to end, use "items".'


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
    normalized_weights: Callable[[], Sequence[float]] | None = None
    stack_scalars: bool = True
    new_dim: bool = False


def join(
    backend: Backend, trees: dict[int, Any], name: str, rules: Rules, device: torch.device
) -> Any:
    """One tree on `device` from the lanes' trees."""
    if rules.dims.value == "keep":
        if not backend.on_host:
            trees = {i: backend.from_lane(i, tree) for i, tree in trees.items()}
        return make_shards(trees, backend.devices)
    with autocast_off():
        if backend.on_host and device is CPU and (whole := _join_usual(trees, rules)) is not None:
            return whole
        backend.expect("pad", rules.pad)
        return _Join(
            backend, backend.outline(trees, name, rules.dims), name, rules, device
        ).result()


def _join_usual(trees: dict[int, Any], rules: Rules) -> Tensor | None:
    """The mean of one loss from each CPU lane, or all their rows. None for anything else."""
    values, rule = list(trees.values()), rules.dims.value
    if rules.pad is not None or len(values) < 2 or not are_dense_on_host(values):
        return None
    kinds = {(value.dtype, value.ndim, value.shape[1:], value.numel() > 0) for value in values}
    dtype, rank, _, filled = kinds.pop()
    if kinds or not filled:
        return None
    if rule == 0 and rank and not rules.new_dim:
        return torch.cat(values)
    if (
        rule == "mean"
        and not rank
        and dtype in (torch.float32, torch.float64)
        and rules.normalized_weights
    ):
        normalized_weights = rules.normalized_weights()
        return (
            functools.reduce(torch.add, map(torch.mul, values, normalized_weights))
            if all(normalized_weights)
            else None
        )
    return None


class _Join:
    def __init__(
        self, backend: Backend, trees: list[Any], name: str, rules: Rules, device: torch.device
    ) -> None:
        self.backend, self.rules, self.device = backend, rules, device
        first, self.dims, self.structure = flatten(
            trees[0], backend.caller, name, rules.dims, _is_leaf
        )
        self.lanes = [first] + [
            self.structure.align(tree, "lane 0", f"lane {i}", _SAME_TREE)
            for i, tree in enumerate(trees[1:], 1)
        ]
        self.pads = _pad_values(rules.pad, trees[0], first, self.structure)
        self.own = self.lanes[next(iter(backend.places))]  # Another process's have no subclass.
        self.results = list(first)

    def result(self) -> Any:
        summed: list[int] = []
        collected: list[int] = []
        twins: dict[int, int] = {}  # Positions that repeat an earlier one in every lane.
        seen: dict[tuple[Any, ...], int] = {}
        for position, values in enumerate(zip(*self.lanes)):
            rule, first = self.dims[position], values[0]
            if rule == "keep":
                kept = {i: self.backend.from_lane(i, values[i]) for i in self.backend.places}
                self.results[position] = make_shards(kept, self.backend.devices)
            elif rule == "items" or isinstance(first, (Tensor, PackedSequence)):
                key = (rule, id(self.pads[position]), *map(id, values))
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
        for lane, place in self.backend.places.items():
            with streams.on(place):
                parts[lane] = [self.term(lane, position) for position in positions]
        for position, value in zip(positions, self.backend.reduce(parts, self.device)):
            like = self.own[position]
            if self.dims[position] == "mean" and self.rules.normalized_weights is None:
                value = mean_from_sum(value, len(self.lanes), like)
            elif like.dtype in HALVES:
                value = value.to(like.dtype)
            self.results[position] = keep_subclass(value, like)

    def term(self, lane: int, position: int) -> Tensor:
        value = summable(self.lanes[lane][position])
        if self.rules.normalized_weights is None:
            return value if self.dims[position] == "sum" else widened(value)
        value = accumulable(value)  # There may be a term for each of many micro-batches.
        if self.dims[position] == "sum":
            return value
        share = float(self.rules.normalized_weights()[lane])
        return (value if share else mute([value])[0]) * share

    def collect(self, positions: list[int]) -> None:
        # One tensor at two paths may be one in some lanes only, so each lane has its own list.
        found = [Tensors([lane[i] for i in positions], self.backend.caller) for lane in self.lanes]
        parts = {lane: found[lane].tensors for lane in self.backend.places}
        arrived = map(Tensors.replace, found, self.backend.gather(parts, self.device))
        for position, values in zip(positions, zip(*arrived)):
            joined = self.join_data(position, values)
            self.results[position] = keep_subclass(joined, self.own[position])

    def join_data(self, position: int, values: Sequence[Any]) -> Any:
        rule, first = self.dims[position], values[0]
        if rule == "items":
            return None if first is None else type(first)(chain(*values))
        if rule is None:
            return checks.the_same(values, self.site(position))
        if rule in COMBINE:
            return combine(rule, values, self.site(position))
        if rule == "stack" or getattr(first, "ndim", None) == 0:
            return rows.stack(values, 0, self.pads[position])
        if self.rules.new_dim:
            return rows.stack(values, rule)
        return rows.concatenate(values, rule, self.pads[position])

    def join_plain(self, position: int, values: Sequence[Any]) -> Any:
        values = list(map(source_of, values))  # A lane may return the generator that it was given.
        rule, first, site = self.dims[position], values[0], self.site(position)
        if type(rule) is int and any(map(is_text, values)) and all(map(_may_be_text, values)):
            return type(first)(chain(*values))
        if rule is None and all(value is first for value in values):
            return first
        arrays = any(isinstance(value, Tensor) or is_array(value) for value in values)
        if arrays:
            self.check(position, values)
        elif any(map(holds_tensors, values)):
            checks.check_kinds(values, site)
            if is_sequence(first):
                raise ValueError(f"{site} has tensors in only some lanes. {_SAME_TREE}")
            raise TypeError(
                f"{site} is a {type(first).__name__} that holds tensors, and fpar cannot open it. "
                'Return the tensors, or leave it on its devices with "keep".'
            )
        if arrays or all(map(is_number, values)):
            if rule == "mean" and self.rules.normalized_weights:
                return sum(
                    share * v for share, v in zip(self.rules.normalized_weights(), values) if share
                )
            if rule == "mean" and arrays:  # Their sum could overflow a narrow dtype.
                return sum(value / len(values) for value in values)
            if rule in ("sum", "mean"):
                total = functools.reduce(operator.add, values, 0)
                return total if rule == "sum" else total / len(values)
            if arrays or rule in COMBINE:
                return self.join_data(position, values)
            if rule == "stack" or (self.rules.new_dim and rule is not None):
                return torch.tensor(values, device=self.device)
        return checks.the_same(values, site)

    def check(self, position: int, values: Sequence[Any]) -> None:
        """Raise unless the lanes' values at this position fit its rule and each other."""
        rule, first, site = self.dims[position], values[0], self.site(position)
        if rule == "items":
            return checks.check_lists(values, site)
        checks.check_kinds(values, site, layouts=rule not in ("sum", "mean"))
        if isinstance(first, PackedSequence) or (rule == 0 and getattr(first, "is_nested", False)):
            return
        new_dim, along = self.rules.new_dim, False
        if type(rule) is int:
            checks.check_dim(first, rule, new_dim, self.rules.stack_scalars, site)
            along = first.ndim > 0 and not new_dim
        paddable = along or rule == "stack"
        if not (paddable and self.pads[position] is not None):
            checks.check_shapes(values, rule if along else None, paddable, site)

    def site(self, position: int) -> checks.Site:
        return checks.Site(self.structure, position, self.rules.dims.option)


def _is_leaf(node: Any, rule: Any) -> bool:
    if type(rule) is int:
        return type(node) is PackedSequence or _may_be_text(node)
    return rule == "items" or rule == "keep"


def _may_be_text(node: Any) -> bool:
    """One lane's part of a list of strings may be empty, or have only missing ones."""
    return is_sequence(node) and (all(value is None for value in node) or is_text(node))


def _pad_values(pad: Any, tree: Any, leaves: list[Any], structure: Structure) -> list[Any]:
    """The value to pad each leaf with."""
    if pad is None:
        return [None] * len(leaves)
    caller, name = structure.caller, structure.name
    for value in flatten(pad, caller, "pad")[0]:
        if not (value is None or is_number(value)):
            raise TypeError(f"{caller}: pad has {value!r:.60}. Use a number, or None.")
    whole = {id(leaf) for leaf in leaves if not isinstance(leaf, Tensor)}  # Subtrees among them.
    return flatten(tree, caller, name, Prefix("pad", pad, None), lambda x, _: id(x) in whole)[1]
