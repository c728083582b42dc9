"""An argument of a call: its leaves, and the plan for delivering them to the lanes."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from fpar._devices.discovery import JobDevices
from fpar._layout import Layout, LeafLayout, Split
from fpar._partition.plan import is_leaf, make_plan
from fpar._shards import Shards, layout_of
from fpar._trees import rows
from fpar._trees.leaves import is_array, is_sequence, is_text
from fpar._trees.plans import PlanCache
from fpar._trees.structure import Prefix, flatten

_UNSPLIT = Prefix("in_dims", None)
_plans = PlanCache(make_plan, [Shards])


class Argument:
    """A tree that has been flattened and checked. Nothing has been moved yet.

    Args:
        caller: The public function, for errors.
        name: The argument's name, for errors.
        dims: The batch dimension of each leaf. By default none is split.
        copy: Give each lane its own copy of the leaves whose dim is None. Otherwise lanes on
            their device share them, and must not write to them.
        fields: The tree is a call's positional arguments, so it is never a list of batch data.
        squeeze: Each lane gets one row, without the batch dimension.
    """

    __slots__ = ("fields", "leaves", "plan", "squeeze")

    def __init__(
        self,
        tree: Any,
        caller: str,
        name: str,
        dims: Prefix = _UNSPLIT,
        *,
        copy: bool = False,
        fields: bool = False,
        squeeze: bool = False,
    ) -> None:
        self.leaves, self.plan = _plans.get(tree, dims, caller, name, copy, fields)
        self.fields, self.squeeze = fields, squeeze

    def path(self, position: int) -> str:
        return self.plan.structure.path(position)

    def shards(self) -> Iterator[tuple[int, Shards[Any]]]:
        """The position and value of each leaf that is `Shards`."""
        return zip(self.plan.resident, map(self.leaves.__getitem__, self.plan.resident))

    def check_resident_on(self, devices: Sequence[torch.device]) -> None:
        """Raise unless all its Shards are on these devices."""
        for position, path in self.plan.resident.items():
            if (held := self.leaves[position].devices) != devices:
                raise ValueError(
                    f"{self.plan.structure.caller}: {path} is Shards on {_names(held)}, but the "
                    f"call runs on {_names(devices)}. Shards never move: use the same devices, "
                    "or gather them first."
                )

    def has_pieces(self) -> bool:
        """Whether the layout of any of its Shards says that the lanes hold pieces of a tensor."""
        return any((layout := layout_of(x)) and layout.has_splits for _, x in self.shards())

    def layout(self, sizes: Sequence[int] | None) -> Layout:
        """The layout of the Shards that delivering this argument makes."""
        plan, found = self.plan, {}
        split, paths = {*plan.split, *plan.split_others}, plan.structure._replace(name="").paths()
        for position, (path, leaf, dim) in enumerate(zip(paths, self.leaves, plan.dims)):
            is_split = plan.repeats.get(position, position) in split
            splits = (Split(0, dim, tuple(sizes or ())),) if is_split else ()
            if isinstance(leaf, Tensor) and not leaf.is_nested:
                found[path] = LeafLayout(tuple(leaf.shape), splits)
            elif splits and dim == "items":
                found[path] = LeafLayout((), splits)
            elif type(leaf) is Shards and (inner := layout_of(leaf)):
                found |= {path + rest: layout for rest, layout in inner.leaves.items()}
        return Layout(found)

    def resident_rows(self, lane: int) -> int | None:
        """The rows in one lane's resident leaves, if those with a batch dimension agree."""
        plan, counts = self.plan, set[int]()
        for position, path in plan.resident.items():
            if plan.dims[position] is not None:
                entry, dims = self.leaves[position][lane], Prefix(plan.option, plan.dims[position])
                counts |= _row_counts.get(entry, dims, plan.structure.caller, path)[1]
        return counts.pop() if len(counts) == 1 else None


def _names(devices: Sequence[torch.device]) -> str:
    return repr(devices if isinstance(devices, JobDevices) else [str(d) for d in devices])


def _count_rows(
    tree: Any, dims: Prefix, caller: str, name: str
) -> tuple[list[Any], frozenset[int]]:
    """The tree's leaves, and the different numbers of rows that they have."""
    leaves, each_dim, _ = flatten(tree, caller, name, dims, is_leaf)
    batch = [pair for pair in zip(leaves, each_dim) if _has_rows(*pair)]
    return leaves, frozenset(rows.count_rows(leaf, dim) for leaf, dim in batch)


_row_counts = PlanCache(_count_rows, [Shards])


def _has_rows(leaf: Any, dim: Any) -> bool:
    if dim is None:
        return False
    if dim != "items" and (isinstance(leaf, Tensor) or is_array(leaf)):
        return -leaf.ndim <= dim < leaf.ndim
    return isinstance(leaf, PackedSequence) or (
        is_sequence(leaf) if dim == "items" else is_text(leaf)
    )
