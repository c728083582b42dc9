"""A tree on its way through a collective."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Hashable, Sequence
from enum import Enum
from typing import Any, Literal

import torch
from torch import Tensor

from fpar._collectives.axis import BATCH_AXES, find_communicator, running_lane
from fpar._comm.signature import Signature
from fpar._devices.grid import with_axes
from fpar._lanes.row_sums import note_exchange, note_sum
from fpar._torch.linear import Columns
from fpar._trees.leaves import holds_tensors, is_array, is_integer, is_number, number_as_tensor
from fpar._trees.plans import NO_PREFIX, PlanCache
from fpar._trees.structure import Prefix, Structure, flatten

Plain = Literal["reduce", "convert", "carry"]


@dataclasses.dataclass
class _Plan:
    """What to do with each leaf. The lists hold positions, in the order of the leaves' paths.

    Attributes:
        tensors: The leaves that go through the collective.
        gathered: Other leaves, whose values every lane gets from every other.
        constants: Leaves that pass through, so they must be the same in every lane.
        described: The signature's entries for `gathered` and then for `tensors`.
    """

    structure: Structure
    paths: list[str]
    tensors: list[int] = dataclasses.field(default_factory=list)
    gathered: list[int] = dataclasses.field(default_factory=list)
    constants: list[int] = dataclasses.field(default_factory=list)
    described: tuple[tuple[Any, ...], ...] = ()


def _make_plan(
    tree: Any, _: Prefix, caller: str, plain: Plain, device: torch.device
) -> tuple[list[Any], _Plan]:
    leaves, _values, structure = flatten(tree, caller, "tree")
    plan = _Plan(structure, paths := list(structure.paths()))
    for i in sorted(range(len(paths)), key=paths.__getitem__):
        if plain == "convert" and is_number(leaves[i]):
            leaves[i] = number_as_tensor(leaves[i], device)
        if isinstance(leaf := leaves[i], Tensor):
            plan.tensors.append(i)
        elif is_array(leaf) or holds_tensors(leaf):
            raise TypeError(
                f"{caller}: {paths[i]} is a {type(leaf).__name__}, which fpar cannot open. "
                "Pass tensors."
            )
        elif plain == "carry" or is_number(leaf):
            plan.gathered.append(i)
        else:
            plan.constants.append(i)
    plan.described = (
        *[(paths[i], "no tensor" if plain == "carry" else "a number") for i in plan.gathered],
        *[(paths[i], leaves[i].dtype, leaves[i].shape) for i in plan.tensors],
    )
    return leaves, plan


_plans = PlanCache(_make_plan)


class Operands:
    """A collective's tree. Its leaves go in the order of their paths, whatever the keys' order.

    Args:
        options: The collective's options as text, which must be the same in every lane.
        plain: What becomes of leaves that are not tensors. `"reduce"` gathers the numbers from all
            lanes, `"convert"` makes tensors of the numbers, and `"carry"` gathers every such leaf.

    Attributes:
        tensors: The tensors among the leaves.
        signature: What every lane must agree on.
    """

    def __init__(
        self,
        caller: str,
        tree: Any,
        axis_name: Hashable,
        options: str = "",
        *,
        plain: Plain = "reduce",
    ) -> None:
        self.caller = caller
        self.lane = lane = running_lane(caller)
        self.communicator = find_communicator(caller, lane, axis_name)
        self._over_mesh_axes = lane.call.grid.is_mesh and axis_name is not BATCH_AXES
        self._leaves, self._plan = leaves, plan = _plans.get(
            tree, NO_PREFIX, caller, plain, lane.device
        )
        self.tensors: list[Tensor] = list(map(leaves.__getitem__, plan.tensors))
        described = plan.described
        if plan.constants:
            described = *[(plan.paths[i], _describe(leaves[i])) for i in plan.constants], *described
        action = with_axes(f"{caller}({options})" if options else caller, self.communicator.grid)
        self.signature = Signature(action, described)

    def names(self) -> list[str]:
        """The start of an error message about each tensor."""
        return [f"{self.caller}: {self._plan.paths[i]}" for i in self._plan.tensors]

    def check_dim(
        self, option: str, dim: int, *, extra: int = 0, one_each: bool = False, uneven: bool = False
    ) -> None:
        """Raise unless `dim` is a dimension of every tensor.

        Args:
            extra: How many new dimensions the result has, which `dim` may name too.
            one_each: Its length must be the number of lanes.
            uneven: The lanes may differ in its length.
        """
        if not is_integer(dim):
            raise TypeError(f"{self.caller}: {option} must be an int, not {dim!r:.60}.")
        for name, tensor in zip(self.names(), self.tensors):
            shape = tuple(tensor.shape)
            if not -len(shape) - extra <= dim < len(shape) + extra:
                raise ValueError(f"{name} has shape {shape}, so {option}={dim} is out of range.")
            if one_each and shape[dim] != self.communicator.size:
                raise ValueError(
                    f"{name} has {shape[dim]} entries along {option}={dim}, but there are "
                    f"{self.communicator.size} lanes. To split it into balanced pieces, pass "
                    "tiled=True."
                )
        if uneven:
            leaves = tuple([_with_any_length(leaf, dim) for leaf in self.signature.leaves])
            self.signature = Signature(self.signature.action, leaves)

    def note_sum(self, is_mean: bool = False) -> None:
        """Tell the check in `row_sums.py` that the tensors are about to be summed."""
        if self._over_mesh_axes:
            note_sum(self.lane, self.communicator.grid, self.tensors, is_mean)

    def note_exchange(self, is_gather: bool = False) -> None:
        """Tell that check of an all-to-all, or of a gather along dimension 0."""
        if self._over_mesh_axes:
            note_exchange(self.lane, self.communicator.grid, self.tensors if is_gather else None)

    def all_gather_object(self, value: Any) -> list[Any]:
        return self.communicator.all_gather_object(self.signature, value)

    def all_reduce(self, tensors: list[Tensor]) -> list[Tensor]:
        return self.communicator.all_reduce(self.signature, tensors) if tensors else []

    def all_gather(self) -> list[tuple[Tensor, ...]]:
        """For each tensor, those of all lanes."""
        if not self.tensors:
            return []
        return list(zip(*self.communicator.all_gather(self.signature, self.tensors)))

    def reduce_scatter(self, columns: Columns) -> list[Tensor]:
        return self.communicator.reduce_scatter(self.signature, columns) if self.tensors else []

    def all_to_all(
        self, columns: Columns, receivers: Sequence[int], senders: Sequence[int]
    ) -> Columns:
        if not self.tensors:
            return [[] for _ in senders]
        return self.communicator.all_to_all(self.signature, columns, receivers, senders)

    def result(
        self, tensors: Sequence[Tensor], combine: Callable[[list[Any]], Any] | None = None
    ) -> Any:
        """The tree with these tensors, and `combine` of all lanes' values at each gathered leaf."""
        leaves, plan = self._leaves, self._plan
        for i, tensor in zip(plan.tensors, tensors):
            leaves[i] = tensor
        if plan.gathered or not plan.tensors:  # Even an empty tree must be empty in every lane.
            everyones = self.all_gather_object([leaves[i] for i in plan.gathered])
            for i, values in zip(plan.gathered, zip(*everyones)):
                assert combine is not None
                leaves[i] = combine(list(values))
        return plan.structure.build(leaves)


def _describe(constant: object) -> str:
    comparable = constant is None or isinstance(constant, (str, bytes, Enum, torch.dtype))
    return repr(constant) if comparable else f"a {type(constant).__name__}"


def _with_any_length(leaf: tuple[Any, ...], dim: int) -> tuple[Any, ...]:
    """A signature's entry, with -1 for a tensor's length along `dim`."""
    if len(leaf) < 3:
        return leaf
    path, dtype, (*shape,) = leaf
    shape[dim] = -1
    return path, dtype, tuple(shape)
