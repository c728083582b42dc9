"""An argument of a call: its leaves, and the plan for delivering them to the lanes."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from fpar._layout import Layout, LeafLayout
from fpar._mesh import Mesh, describe_devices, flat_devices
from fpar._partition.partition import Partition
from fpar._partition.plan import make_plan
from fpar._shards import Shards, layout_of
from fpar._trees.plans import PlanCache
from fpar._trees.structure import Prefix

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

    Attributes:
        gathered: By position, the old layout of Shards that are temporary copies of sharded ones.
    """

    __slots__ = ("fields", "gathered", "leaves", "plan", "squeeze")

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
        self.gathered: dict[int, Layout] = {}

    def path(self, position: int) -> str:
        return self.plan.structure.path(position)

    def shards(self) -> Iterator[tuple[int, Shards[Any]]]:
        """The position and value of each leaf that is `Shards`."""
        return zip(self.plan.resident, map(self.leaves.__getitem__, self.plan.resident))

    def sharded(self) -> list[tuple[int, Shards[Any], Layout]]:
        """The position, the value and the layout of each leaf that is from `fpar.shard`."""
        found = []
        for position in self.plan.resident:
            if (layout := layout_of(shards := self.leaves[position])) and layout.storage_axes:
                found.append((position, shards, layout))
        return found

    def check_resident_on(self, devices: Sequence[torch.device]) -> None:
        """Raise unless all its Shards are on these devices, and split over these axes."""
        for position, path in self.plan.resident.items():
            if (held := (shards := self.leaves[position]).devices) == devices:
                continue
            same_lanes = flat_devices(held) == flat_devices(devices)
            # Entries that are not pieces of anything do not depend on the axes.
            is_divided = (layout := layout_of(shards)) and layout.is_divided
            if same_lanes and type(held) is not Mesh and not is_divided:
                continue
            remedy = "Shards never move: use the same devices, or gather them first."
            if same_lanes:
                remedy = "Use the same mesh, or gather them and scatter them over this one."
            raise ValueError(
                f"{self.plan.structure.caller}: {path} is Shards on {describe_devices(held)}, but "
                f"the call runs on {describe_devices(devices)}. {remedy}"
            )

    def may_have_pieces(self) -> bool:
        """Whether any of its Shards have pieces of a tensor, or are on a mesh and do not say."""
        return any(
            layout.has_splits if (layout := layout_of(shards)) else type(shards.devices) is Mesh
            for _, shards in self.shards()
        )

    def layout(self, partition: Partition | None) -> Layout:
        """The layout of the Shards that delivering this argument makes."""
        found = {}
        paths = self.plan.structure._replace(name="").paths()
        for position, (path, leaf) in enumerate(zip(paths, self.leaves)):
            splits = partition.splits.get(position, ()) if partition else ()
            if isinstance(leaf, Tensor) and not leaf.is_nested:
                found[path] = LeafLayout(tuple(leaf.shape), splits)
            elif splits:
                found[path] = LeafLayout((), splits)
            elif type(leaf) is Shards and (inner := layout_of(leaf)):
                found |= {path + rest: layout for rest, layout in inner.leaves.items()}
        return Layout(found)
