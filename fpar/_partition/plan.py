"""Decide how each leaf of an argument reaches the lanes: split, copied, shared or there already."""

from __future__ import annotations

import dataclasses
from collections import UserList, deque
from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, Any

from torch import Generator, Tensor
from torch.nn.parameter import is_lazy
from torch.nn.utils.rnn import PackedSequence

from fpar._shards import Shards
from fpar._trees import rows
from fpar._trees.containers import open_container
from fpar._trees.dims import Dims, by_axis, first_rule
from fpar._trees.leaves import (
    PLAIN_TENSORS,
    as_tensor,
    holds_tensors,
    is_array,
    is_number,
    is_sequence,
    is_text,
)
from fpar._trees.structure import Prefix, Structure, flatten, is_single

if TYPE_CHECKING:
    from fpar._partition.partition import Partition

_LIST_LIKE = (list, range, deque, UserList)
# The dimension that each axis splits, as `by_axis` gives it, and the length of each of those.
_Extents = tuple[dict[str | None, Any], dict[Any, int]]


@dataclasses.dataclass
class Plan:
    """How to deliver an argument. Calls with like arguments share one, so it is never changed.

    The lists hold positions among the leaves. Leaves that are in none are passed on as they are.

    Attributes:
        option: The name of the option that gave `dims`, for errors.
        dims: For each leaf, its batch dimension, `"items"`, `Dims` or None.
        extents: The dimensions to cut and their lengths, for each leaf that is split, by position.
        tensors: Every leaf that is a tensor.
        not_floating: Every leaf that is neither a floating tensor nor `Shards`.
        split: Tensors that are split by rows.
        split_others: Other leaves that are split, such as lists of items.
        copied: Tensors of which each lane gets a copy.
        shared: Tensors that lanes on their device share.
        arrays: NumPy arrays of which each lane gets a copy.
        generators: Generators, in place of which each lane gets its own.
        resident: The path of each `Shards`, by position.
        repeats: For a leaf that is the same object as an earlier one and is delivered alike, the
            earlier position. Such a leaf is left out of the lists of what to deliver.
        has_subclasses: Whether any leaf may be, or hold, a subclass of Tensor.
        has_resident_rows: Whether any `Shards` are batch data.
        has_dims: Whether the option has any `Dims`, whose axes a call has to check.
        partitions: The cache of `partition_of`.
    """

    structure: Structure
    option: str
    dims: list[Any]
    extents: dict[int, _Extents] = dataclasses.field(default_factory=dict)
    tensors: list[int] = dataclasses.field(default_factory=list)
    not_floating: list[int] = dataclasses.field(default_factory=list)
    split: list[int] = dataclasses.field(default_factory=list)
    split_others: list[int] = dataclasses.field(default_factory=list)
    copied: list[int] = dataclasses.field(default_factory=list)
    shared: list[int] = dataclasses.field(default_factory=list)
    arrays: list[int] = dataclasses.field(default_factory=list)
    generators: list[int] = dataclasses.field(default_factory=list)
    resident: dict[int, str] = dataclasses.field(default_factory=dict)
    repeats: dict[int, int] = dataclasses.field(default_factory=dict)
    has_subclasses: bool = False
    has_resident_rows: bool = False
    has_dims: bool = False
    partitions: dict[Hashable, Partition] = dataclasses.field(default_factory=dict)


def make_plan(
    tree: Any, dims: Prefix, caller: str, name: str, copy: bool, fields: bool
) -> tuple[list[Any], Plan]:
    """Check an argument, and return its leaves and its plan. See `Argument` for the options."""
    if fields and is_single(dims.value):
        dims = dims._replace(value=(dims.value,) * len(tree))
    leaves, each_dim, structure = flatten(tree, caller, name, dims, is_leaf)
    plan = Plan(structure, dims.option, each_dim, has_dims=dims.has_dims)
    planner = _Planner(plan, leaves, copy)
    for position in range(len(leaves)):
        planner.add(position)
    if resident := [i for i, leaf in enumerate(leaves) if type(leaf) is Shards]:
        paths = list(structure.paths())
        plan.resident = {i: paths[i] for i in resident}
        plan.has_resident_rows = any(first_rule(each_dim[i]) is not None for i in resident)
    return leaves, plan


class _Planner:
    """Fills in a plan, leaf by leaf. It also converts the NumPy arrays that will be split."""

    def __init__(self, plan: Plan, leaves: list[Any], copy: bool) -> None:
        self._plan, self._leaves, self._copy = plan, leaves, copy
        self._caller, self._path = plan.structure.caller, plan.structure.path
        self._converted: dict[int, tuple[Any, Any]] = {}  # Each array and its tensor, by id.
        self._seen: dict[tuple[int, int, Any], int] = {}
        self._rows: tuple[int, int] | None = None  # The first leaf with a bare rule, and its rows.

    def add(self, position: int) -> None:
        plan, leaf, dim = self._plan, self._leaves[position], first_rule(self._plan.dims[position])
        if type(leaf) is Shards:
            return
        if not (isinstance(leaf, Tensor) and leaf.dtype.is_floating_point):
            plan.not_floating.append(position)
        if isinstance(leaf, Generator) and dim != "items":
            plan.generators.append(position)
            return
        if is_array(leaf) and type(dim) is int:
            leaf = self._leaves[position] = self._convert(leaf)
        if isinstance(leaf, Tensor):
            self._note_tensor(position, leaf)
        if dim == "items":
            self._add_items(position, leaf)
        elif dim is None:
            if isinstance(leaf, Tensor):
                self._put(plan.copied if self._copy else plan.shared, position)
            elif self._copy and is_array(leaf):
                plan.arrays.append(position)
        elif isinstance(leaf, Tensor) or is_array(leaf):
            self._add_array(position, leaf)
        elif isinstance(leaf, PackedSequence) or is_text(leaf):
            self._add_rows(position, leaf, dict.fromkeys(by_axis(plan.dims[position]), 0))
        else:
            self._check_has_no_rows(position, leaf)

    def _put(self, positions: list[int], position: int, dim: Any = None) -> None:
        """Add the position to one of the plan's lists, unless that has the same leaf already."""
        first = self._seen.setdefault((id(positions), id(self._leaves[position]), dim), position)
        if first == position:
            positions.append(position)
        else:
            self._plan.repeats[position] = first

    def _convert(self, array: Any) -> Any:
        if id(array) not in self._converted:  # One array at two paths becomes one tensor.
            self._converted[id(array)] = array, as_tensor(array)
        return self._converted[id(array)][1]

    def _note_tensor(self, position: int, leaf: Tensor) -> None:
        if is_lazy(leaf):
            raise ValueError(
                f"{self._caller}: {self._path(position)} is an uninitialized parameter of a lazy "
                "module. Run the module once on a sample batch first."
            )
        self._plan.tensors.append(position)
        self._plan.has_subclasses |= type(leaf) not in PLAIN_TENSORS

    def _add_items(self, position: int, leaf: Any) -> None:
        if leaf is None:
            return
        if not is_sequence(leaf):
            raise TypeError(
                f'{self._caller}: {self._plan.option} is "items" for {self._path(position)}, which '
                f"is a {type(leaf).__name__}, not a list or tuple. Use an int or None."
            )
        self._plan.has_subclasses = True
        self._add_rows(position, leaf, by_axis(self._plan.dims[position]))

    def _add_array(self, position: int, leaf: Any) -> None:
        """Add a tensor, or an array that no tensor could hold, that has a batch dimension."""
        plan = self._plan
        if leaf.ndim == 0:
            if isinstance(leaf, Tensor):
                return self._put(plan.copied, position)
            return plan.arrays.append(position)
        rule = plan.dims[position]
        if not all(-leaf.ndim <= dim < leaf.ndim for dim in by_axis(rule).values()):
            raise ValueError(
                f"{self._caller}: {plan.option} is {rule} for {self._path(position)}, which has "
                f"shape {tuple(leaf.shape)}. Name its batch dimension, or None if it has none."
            )
        dims = {axis: dim % leaf.ndim for axis, dim in by_axis(rule).items()}
        if any(dims.values()) and isinstance(leaf, Tensor) and leaf.is_nested:
            raise ValueError(
                f"{self._caller}: {plan.option} is {rule} for {self._path(position)}, but a "
                "nested tensor has its rows along dim 0. Use 0 or None."
            )
        self._add_rows(position, leaf, dims)

    def _add_rows(self, position: int, leaf: Any, dims: dict[str | None, Any]) -> None:
        plan = self._plan
        lengths = {dim: rows.count_rows(leaf, dim) for dim in dims.values()}
        plan.extents[position] = dims, lengths
        if type(plan.dims[position]) is not Dims:  # What `Dims` must agree on depends on the mesh.
            self._check_rows(position, leaf, dims[None], lengths[dims[None]])
        if isinstance(leaf, Tensor):
            self._put(plan.split, position, frozenset(dims.items()))
        else:
            plan.split_others.append(position)

    def _check_rows(self, position: int, leaf: Any, dim: Any, count: int) -> None:
        first, expected = self._rows = self._rows or (position, count)
        if count != expected:
            along = f" along dim {dim}" if isinstance(leaf, Tensor) else ""
            if self._plan.has_dims:
                raise ValueError(
                    f"{self._caller}: {self._path(position)} has {count} rows{along}, but "
                    f"{self._path(first)} has {expected}, and neither has Dims.\n"
                    f"A leaf that {self._plan.option} leaves out is split along dimension 0. To "
                    f"give every device all of it, give it None in {self._plan.option}."
                )
            raise ValueError(
                f"{self._caller}: {self._path(position)} has {count} rows{along}, but "
                f"{self._path(first)} has {expected}.\n"
                f"If it is not batch data, pass {self._remedy(position, None)} to give every "
                "device all of it. If one of them has several entries for each row, such as an "
                'image\'s patches, make it a list with one item for each row, and use "items".'
            )

    def _check_has_no_rows(self, position: int, leaf: Any) -> None:
        """Raise if a leaf that cannot be split may be batch data."""
        if not is_sequence(leaf) and holds_tensors(leaf):
            raise TypeError(
                f"{self._caller}: {self._path(position)} is a {type(leaf).__name__} that holds "
                "tensors, and fpar cannot open it. Use a dataclass, a dict or a registered pytree "
                "node. If it is a batch, such as one of graphs, make it a list of its samples, "
                f"pass {self._remedy(position, 'items')}, and collate them in your function. Only "
                f"if it is not batch data, pass {self._remedy(position, None)} to give every "
                "device the same object."
            )
        if is_sequence(leaf) or (isinstance(leaf, _LIST_LIKE) and len(leaf)):
            first = "" if is_sequence(leaf) else "make it a list and "
            raise TypeError(
                f"{self._caller}: {self._path(position)} is a {type(leaf).__name__} of plain "
                f"values, which may or may not be one for each row. To deal them out, {first}pass "
                f"{self._remedy(position, 'items')}; to give every device all of them, use None."
            )

    def _remedy(self, position: int, value: str | None) -> str:
        option, text = self._plan.option, "None" if value is None else f'"{value}"'
        step = self._path(position).removeprefix(self._plan.structure.name)
        if not step:
            return f"{option}={text}"
        if (key := step.strip(".[']")).isidentifier():
            return f'{option}={{"{key}": {text}}}'
        return f"{text} for it in {option}"


def is_leaf(node: Any, dim: Any) -> bool:
    """Whether a container in an argument is treated as a whole, given its entry in `in_dims`."""
    cls = type(node)
    if cls is Shards:
        return True
    if type(dim := first_rule(dim)) is not int:
        return dim == "items"
    if cls is list or cls is tuple or cls is deque:
        return bool(node) and not isinstance(node[0], Tensor) and (is_text(node) or _is_plain(node))
    return cls is PackedSequence


def _is_plain(values: Sequence[Any]) -> bool:
    """Whether these look like one plain value for each row. A tuple of mixed types is a record."""
    present = [value for value in values if value is not None]
    if all(map(is_number, present)):
        return bool(present)
    if type(values) is tuple:
        alike = len(present) > 1 and len(set(map(type, present))) == 1
        return alike and all(map(_is_scalar, present))
    return all(_is_scalar(value) or _is_row(value) for value in present)


def _is_scalar(value: Any) -> bool:
    if isinstance(value, Tensor) or is_array(value) or callable(value):
        return False
    return open_container(value) is None


def _is_row(value: Any) -> bool:
    """Whether this is a container of scalars, such as one sample's token ids or metadata."""
    opened = None if type(value) is Shards or is_text(value) else open_container(value)
    return opened is not None and len(opened[1]) > 0 and all(map(_is_scalar, opened[1]))
