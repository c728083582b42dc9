"""How the entries of `Shards` relate to one global tree: which leaves are split, and how."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from torch import Tensor

from fpar._trees.structure import flatten


class Split(NamedTuple):
    """How one dimension of a leaf is divided over one axis of the devices.

    Attributes:
        axis: The axis of the devices. A list of devices has only axis 0.
        dim: The leaf's dimension, or "items" for a list whose items were scattered.
        sizes: The length of each lane's piece.
    """

    axis: int
    dim: int | str
    sizes: tuple[int, ...]


class LeafLayout(NamedTuple):
    """The global shape of one leaf, and how it is split.

    The leaf is replicated over every axis that none of its splits names.
    """

    shape: tuple[int, ...]  # This is empty for a list whose items were scattered.
    splits: tuple[Split, ...] = ()

    @property
    def is_items(self) -> bool:
        """Whether the leaf is a list whose items were scattered."""
        return any(split.dim == "items" for split in self.splits)

    def shape_in(self, lane: int) -> tuple[int, ...]:
        """Return the shape of the piece that this lane holds."""
        sizes = {split.dim: split.sizes[lane] for split in self.splits}
        return tuple(sizes.get(dim, size) for dim, size in enumerate(self.shape))


class Layout:
    """The layout of each leaf, keyed by the leaf's path within an entry of the `Shards`.

    A layout passes unchanged through `tree_map` and `torch.func`, which may change the leaves'
    shapes. It therefore applies only to the leaves that still have the shapes that it describes.
    """

    __slots__ = ("has_splits", "leaves")

    def __init__(self, leaves: Mapping[str, LeafLayout]) -> None:
        self.leaves = leaves
        self.has_splits = any(leaf.splits for leaf in leaves.values())

    def describe(self, entries: Mapping[int, Any]) -> dict[str, LeafLayout | None]:
        """Return the layout of each tensor in `entries`, keyed by path.

        `entries` maps lanes to their trees. A path maps to None if the layout does not know it, or
        if its tensor no longer has the expected shape in some lane.
        """
        found: dict[str, LeafLayout | None] = {}
        lists = [(f"{path}[", leaf) for path, leaf in self.leaves.items() if leaf.is_items]
        for lane, entry in entries.items():
            for path, tensor in _tensors_by_path(entry):
                leaf = self.leaves.get(path)
                if leaf is None or tensor.is_nested or leaf.shape_in(lane) != tensor.shape:
                    leaf = next((items for start, items in lists if path.startswith(start)), None)
                found[path] = leaf if found.get(path, leaf) is not None else None
        return found

    def to_plain(self) -> dict[str, dict[str, Any]]:
        """Return the layout as built-in values, which is the form that pickles store."""
        return {
            path: {"shape": list(leaf.shape), "splits": [split._asdict() for split in leaf.splits]}
            for path, leaf in self.leaves.items()
        }

    @classmethod
    def from_plain(cls, stored: dict[str, dict[str, Any]]) -> Layout:
        """Rebuild a layout from the result of `to_plain`."""
        splits = lambda leaf: tuple(Split(**split) for split in leaf["splits"])
        return cls({path: LeafLayout(tuple(x["shape"]), splits(x)) for path, x in stored.items()})


def _tensors_by_path(entry: Any) -> Iterator[tuple[str, Tensor]]:
    leaves, _, structure = flatten(entry, "Shards", "")
    return ((path, x) for path, x in zip(structure.paths(), leaves) if isinstance(x, Tensor))
