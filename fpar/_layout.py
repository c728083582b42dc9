"""How the entries of `Shards` relate to one whole tree: which leaves are split, and how."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from torch import Tensor

from fpar._trees.structure import flatten


class Split(NamedTuple):
    """One dimension of a leaf, divided over one axis of the devices."""

    axis: int  # A list of devices has only axis 0.
    dim: int | str  # Or "items", for a list whose items were dealt out.
    sizes: tuple[int, ...]


class LeafLayout(NamedTuple):
    """A leaf is replicated over every axis that none of its splits names."""

    shape: tuple[int, ...]  # Of the whole tensor. It is empty for a list of items.
    splits: tuple[Split, ...] = ()

    @property
    def is_items(self) -> bool:
        return any(split.dim == "items" for split in self.splits)

    def shape_in(self, lane: int) -> tuple[int, ...]:
        sizes = {split.dim: split.sizes[lane] for split in self.splits}
        return tuple(sizes.get(dim, size) for dim, size in enumerate(self.shape))


class Layout:
    """The layout of each leaf, by its path within an entry.

    It passes unchanged through `tree_map` and `torch.func`, which may change the leaves' shapes. So
    it applies only to those leaves that still have the shapes that it describes.
    """

    __slots__ = ("has_splits", "leaves")

    def __init__(self, leaves: Mapping[str, LeafLayout]) -> None:
        self.leaves = leaves
        self.has_splits = any(leaf.splits for leaf in leaves.values())

    def describe(self, entries: Mapping[int, Any]) -> dict[str, LeafLayout | None]:
        """For the path of each tensor in these lanes' entries, its layout if that still applies."""
        found: dict[str, LeafLayout | None] = {}
        lists = [(f"{path}[", leaf) for path, leaf in self.leaves.items() if leaf.is_items]
        for lane, entry in entries.items():
            for path, tensor in _tensors_by_path(entry):
                leaf = self.leaves.get(path)
                if leaf is None or tensor.is_nested or leaf.shape_in(lane) != tensor.shape:
                    leaf = next((items for start, items in lists if path.startswith(start)), None)
                found[path] = leaf if found.get(path, leaf) is not None else None
        return found

    def to_plain(self) -> dict[str, Any]:
        """As built-in values, which is how it is stored."""
        return {
            path: {"shape": list(leaf.shape), "splits": [split._asdict() for split in leaf.splits]}
            for path, leaf in self.leaves.items()
        }

    @classmethod
    def from_plain(cls, stored: dict[str, Any]) -> Layout:
        splits = lambda leaf: tuple(Split(**split) for split in leaf["splits"])
        return cls({path: LeafLayout(tuple(x["shape"]), splits(x)) for path, x in stored.items()})


def _tensors_by_path(entry: Any) -> Iterator[tuple[str, Tensor]]:
    leaves, _, structure = flatten(entry, "Shards", "")
    return ((path, x) for path, x in zip(structure.paths(), leaves) if isinstance(x, Tensor))
