"""Join the trees of the lanes along one axis into one, leaf by leaf, each by its rule."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fpar._comm.moves import Moves
from fpar._devices import streams
from fpar._devices.grid import Grid
from fpar._devices.zeros import zeros_with_no_gradient
from fpar._partition import checks
from fpar._partition.join_plan import SAME_TREE, make_join_plan, may_be_text
from fpar._partition.options import along_axis
from fpar._shards import Shards, make_shards
from fpar._torch.context import autocast_off
from fpar._torch.random import source_of
from fpar._trees import rows
from fpar._trees.leaves import (
    holds_tensors,
    is_array,
    is_number,
    is_sequence,
    is_text,
    keep_subclass,
)
from fpar._trees.mapping import Tensors
from fpar._trees.plans import PlanCache
from fpar._trees.reductions import (
    COMBINE,
    HALVES,
    accumulable,
    combine,
    mean_from_sum,
    summable,
    widened,
)
from fpar._trees.structure import Prefix

# Gives each lane's weight in a "mean". The weights add up to 1.
Weights = Callable[[], Sequence[float]]
_plans = PlanCache(make_join_plan)


class Rules(NamedTuple):
    """The options that say how to join.

    Attributes:
        dims: The rule for each leaf.
        pad: A prefix of values to pad with.
        stack_scalars: Whether a 0-d tensor whose rule is a dimension is stacked, or is an error.
        new_dim: Whether such a rule names a new dimension to stack along.
        axis: The name of the mesh's axis that these rules are for, once one has been chosen.
    """

    dims: Prefix
    pad: Any = None
    stack_scalars: bool = True
    new_dim: bool = False
    axis: str | None = None

    def along(self, grid: Grid, axis: int) -> Rules:
        """The bare rules for one axis."""
        if not (grid.is_mesh or self.dims.has_dims):
            return self
        name = str(grid.names[axis]) if grid.is_mesh else None
        return self._replace(dims=along_axis(self.dims, grid, axis), axis=name)


def join_axis(
    moves: Moves,
    trees: dict[int, Any],
    name: str,
    rules: Rules,
    device: torch.device,
    weights: Weights | None = None,
) -> Any:
    """One tree on `device` from the lanes' trees. Without `weights`, a mean is unweighted."""
    with autocast_off():
        everyones = moves.gather_objects(trees, name, rules.dims)
        return _Join(moves, everyones, name, rules, device, weights).result()


def keep(moves: Moves, trees: dict[int, Any]) -> Shards[Any]:
    """The lanes' trees as `Shards` with no layout."""
    kept = dict(zip(trees, map(moves.from_lane, trees, trees.values())))
    return make_shards(kept, moves.devices)


class _Join:
    """Carries out a `JoinPlan`."""

    def __init__(
        self,
        moves: Moves,
        trees: list[Any],
        name: str,
        rules: Rules,
        device: torch.device,
        weights: Weights | None,
    ) -> None:
        dims, pad, stack_scalars, new_dim, axis = rules
        options = moves.caller, name, stack_scalars, new_dim, axis
        if pad is None:
            leaves, self.plan = _plans.get(trees, dims, *options)
        else:  # The shapes vary from call to call, so a cached plan would seldom be used again.
            leaves, self.plan = make_join_plan(trees, dims, *options, pad)
        count = len(self.plan.rules)
        self.lanes = [leaves[i * count : (i + 1) * count] for i in range(len(trees))]
        # Another process's tensors are meta tensors, which have lost their subclass.
        self.own = self.lanes[min(moves.places)]
        self.moves, self.device, self.weights = moves, device, weights
        self.results: list[Any] = [None] * count

    def result(self) -> Any:
        plan, moves, results = self.plan, self.moves, self.results
        for position in plan.kept:
            results[position] = keep(moves, {i: self.lanes[i][position] for i in moves.places})
        for position in plan.plain:
            results[position] = self.join_plain(position, [own[position] for own in self.lanes])
        if plan.summed:
            self.reduce(plan.summed)
        if plan.gathered:
            parts = {i: list(map(self.lanes[i].__getitem__, plan.gathered)) for i in moves.places}
            self.join_gathered(plan.gathered, moves.gather(parts, self.device))
        if plan.gathered_others:
            self.gather_others(plan.gathered_others)
        for position, first in plan.repeats.items():
            results[position] = results[first]
        return plan.structure.build(results)

    def reduce(self, positions: list[int]) -> None:
        parts = {}
        for lane, place in self.moves.places.items():
            with streams.on(place):
                parts[lane] = [self.term(lane, position) for position in positions]
        for position, value in zip(positions, self.moves.reduce(parts, self.device)):
            like = self.own[position]
            if self.plan.rules[position] == "mean" and self.weights is None:
                value = mean_from_sum(value, len(self.lanes), like)
            elif like.dtype in HALVES:
                value = value.to(like.dtype)
            self.results[position] = keep_subclass(value, like)

    def term(self, lane: int, position: int) -> Tensor:
        """What one lane adds to a sum or a mean."""
        value, is_sum = summable(self.lanes[lane][position]), self.plan.rules[position] == "sum"
        if self.weights is None:
            return value if is_sum else widened(value)
        value = accumulable(value)  # There may be a term for each of many micro-batches.
        if is_sum:
            return value
        weight = float(self.weights()[lane])
        return (value if weight else zeros_with_no_gradient([value])[0]) * weight

    def gather_others(self, positions: list[int]) -> None:
        found = [Tensors([own[i] for i in positions], self.moves.caller) for own in self.lanes]
        parts = {lane: found[lane].tensors for lane in self.moves.places}
        arrived = map(Tensors.replace, found, self.moves.gather(parts, self.device))
        self.join_gathered(positions, list(arrived))

    def join_gathered(self, positions: list[int], arrived: Sequence[Sequence[Any]]) -> None:
        for position, values in zip(positions, zip(*arrived)):
            joined = self.join_data(position, values)
            self.results[position] = keep_subclass(joined, self.own[position])

    def join_data(self, position: int, values: Sequence[Any]) -> Any:
        """Join tensors, arrays or lists of items that are all in one place."""
        plan, first = self.plan, values[0]
        rule, pad = plan.rules[position], plan.pads[position]
        if rule == "items":
            return None if first is None else type(first)(chain(*values))
        if rule is None:
            return checks.the_same(values, plan.site(position))
        if rule in COMBINE:
            return combine(rule, values, plan.site(position))
        if rule == "stack" or getattr(first, "ndim", None) == 0:
            return rows.stack(values, 0, pad)
        if plan.new_dim:
            return rows.stack(values, rule)
        return rows.concatenate(values, rule, pad)

    def join_plain(self, position: int, values: Sequence[Any]) -> Any:
        """Join leaves that are not tensors."""
        values = list(map(source_of, values))  # A lane may return the generator that it was given.
        rule, first, site = self.plan.rules[position], values[0], self.plan.site(position)
        if type(rule) is int and any(map(is_text, values)) and all(map(may_be_text, values)):
            return type(first)(chain(*values))
        if rule is None and all(value is first for value in values):
            return first
        arrays = any(isinstance(value, Tensor) or is_array(value) for value in values)
        if arrays:
            self.plan.check(position, values)
        elif any(map(holds_tensors, values)):
            checks.check_kinds(values, site)
            if is_sequence(first):
                raise ValueError(f"{site} has tensors in only some lanes. {SAME_TREE}")
            raise TypeError(
                f"{site} is a {type(first).__name__} that holds tensors, and fpar cannot open it. "
                'Return the tensors, or leave it on its devices with "keep".'
            )
        if arrays or all(map(is_number, values)):
            if rule == "mean" and self.weights:
                return sum(weight * x for weight, x in zip(self.weights(), values) if weight)
            if rule == "mean" and arrays:  # Their sum could overflow a narrow dtype.
                return sum(value / len(values) for value in values)
            if rule in ("sum", "mean"):
                total = functools.reduce(operator.add, values, 0)
                return total if rule == "sum" else total / len(values)
            if arrays or rule in COMBINE:
                return self.join_data(position, values)
            if rule == "stack" or (self.plan.new_dim and rule is not None):
                return torch.tensor(values, device=self.device)
        return checks.the_same(values, site)
