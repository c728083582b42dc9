"""How the entries of `Shards` relate to one global tree: which leaves are split, and how."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from torch import Tensor

from fpar._devices.grid import Axes, Grid
from fpar._trees.containers import open_container
from fpar._trees.dims import Dims
from fpar._trees.structure import flatten


class Split(NamedTuple):
    """How one dimension of a leaf is divided over one axis of the devices.

    Attributes:
        axis: The axis of the devices. A list of devices has only axis 0.
        dim: The leaf's dimension, or "items" for a list whose items were scattered.
        sizes: The length of each lane's piece, after any other axis has split the dimension too.
    """

    axis: int
    dim: int | str
    sizes: tuple[int, ...]


class LeafLayout(NamedTuple):
    """The global shape of one leaf, and how it is split.

    The leaf is replicated over every axis that none of its splits names.

    Attributes:
        splits: They decide which *block* of the leaf a lane's function sees.
        storage: For a leaf from `fpar.shard`, how each block is divided further into the pieces
            that the lanes store. A 0-d leaf is stored as a vector of one element.
    """

    shape: tuple[int, ...]  # This is empty for a split leaf that is not a plain tensor.
    splits: tuple[Split, ...] = ()
    storage: Split | None = None

    @property
    def axes(self) -> Axes:
        """The axes along which lanes hold different parts of the leaf."""
        return tuple(split.axis for split in self._all_splits)

    @property
    def _all_splits(self) -> tuple[Split, ...]:
        return self.splits if self.storage is None else (*self.splits, self.storage)

    @property
    def is_items(self) -> bool:
        """Whether the leaf is a list whose items were scattered."""
        return any(split.dim == "items" for split in self.splits)

    def cuts(self) -> dict[int | str, tuple[Axes, tuple[int, ...]]]:
        """Return, for each dimension that is split, its axes and its length in each lane."""
        axes = lambda dim: tuple(split.axis for split in self.splits if split.dim == dim)
        return {split.dim: (axes(split.dim), split.sizes) for split in self.splits}

    def rule(self, grid: Grid) -> Any:
        """Return the `dim` with which `scatter` makes this layout, and `gather` undoes it."""
        splits = self._all_splits
        if not grid.is_mesh:
            return splits[0].dim if splits else None
        return Dims(**{str(grid.names[split.axis]): split.dim for split in splits})

    def block_shape(self, lane: int) -> tuple[int, ...]:
        """Return the shape of the tensor that this lane's function sees."""
        sizes = {split.dim: split.sizes[lane] for split in self.splits}
        return tuple(sizes.get(dim, size) for dim, size in enumerate(self.shape))

    def shape_in(self, lane: int) -> tuple[int, ...]:
        """Return the shape of the piece that this lane holds."""
        if self.storage is None:
            return self.block_shape(lane)
        _, stored, sizes = self.storage
        block = self.block_shape(lane) or (1,)
        return tuple(sizes[lane] if dim == stored else size for dim, size in enumerate(block))

    def starts(self, lane: int, grid: Grid) -> dict[int | str, int]:
        """Return where the lane's piece starts in the whole leaf, along each split dimension."""
        starts = {dim: _start(lane, grid, *cut) for dim, cut in self.cuts().items()}
        if self.storage is not None:
            axis, dim, sizes = self.storage
            starts[dim] = starts.get(dim, 0) + _start(lane, grid, (axis,), sizes)
        return starts

    def piece_of(self, block: Tensor, lane: int, grid: Grid) -> Tensor:
        """Return a view of the part of a lane's block that this lane stores."""
        assert self.storage is not None
        axis, dim, sizes = self.storage
        vector = block if block.ndim else block[None]
        return vector.narrow(int(dim), _start(lane, grid, (axis,), sizes), sizes[lane])


def _start(lane: int, grid: Grid, axes: Axes, sizes: tuple[int, ...]) -> int:
    return sum(sizes[other] for other in grid.slice_of(lane, axes)[: grid.positions(axes)[lane]])


class Layout:
    """The layout of each leaf, keyed by the leaf's path within an entry of the `Shards`.

    A layout passes unchanged through `tree_map` and `torch.func`, which may change the leaves'
    shapes. It therefore applies only to the leaves that still have the shapes that it describes.

    Attributes:
        has_splits: Whether the lanes' functions see different blocks of any leaf.
        storage_axes: The axes over which `fpar.shard` has divided any leaves.
        is_divided: Whether the lanes hold different parts of any leaf, in either of those ways.
        is_local: Whether each process made its own entry, and knows only that entry's shapes.
    """

    __slots__ = ("has_splits", "is_divided", "is_local", "leaves", "storage_axes")

    def __init__(self, leaves: Mapping[str, LeafLayout], is_local: bool = False) -> None:
        self.leaves, self.is_local = leaves, is_local
        self.has_splits = any(leaf.splits for leaf in leaves.values())
        self.storage_axes = {leaf.storage.axis for leaf in leaves.values() if leaf.storage}
        self.is_divided = self.has_splits or bool(self.storage_axes)

    def without_storage(self) -> Layout:
        """Return the layout that the leaves have once each lane has gathered its blocks."""
        return Layout({path: leaf._replace(storage=None) for path, leaf in self.leaves.items()})

    def as_block(self, lanes: int) -> Layout:
        """Return the layout for a job of `lanes` lanes, given that of this process's entry."""
        repeated = lambda leaf: tuple(x._replace(sizes=x.sizes * lanes) for x in leaf.splits)
        leaves = {path: leaf._replace(splits=repeated(leaf)) for path, leaf in self.leaves.items()}
        return Layout(leaves, is_local=True)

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

    def rules(self, entries: Mapping[int, Any], grid: Grid, unknown: Callable[[str], Any]) -> Any:
        """Return the `dim` with which `gather` undoes this layout, as a prefix of an entry.

        A tensor that the layout does not describe gets the rule `unknown(path)`.
        """
        tensors = self.describe(entries)

        def visit(node: Any, path: str) -> Any:
            leaf = self.leaves.get(path)
            if isinstance(node, Tensor) and not node.is_nested:
                return known.rule(grid) if (known := tensors[path]) else unknown(path)
            if leaf is not None and leaf.splits and not leaf.shape:
                return leaf.rule(grid)
            if (opened := open_container(node)) is None:
                return None
            keys, label = opened[0].keys, opened[0].label
            children = [visit(child, path + label(i)) for i, child in enumerate(opened[1])]
            return children if isinstance(keys, range) else dict(zip(keys, children))

        return visit(next(iter(entries.values())), "")

    def rule_for_rows(self, rule: Any, grid: Grid) -> Any:
        """Return a bare rule as `Dims` over the axes that split the rows of the other leaves."""
        cuts = [axes for leaf in self.leaves.values() for axes, _ in leaf.cuts().values()]
        if type(rule) is Dims or not cuts:
            return rule
        axes = max(cuts, key=lambda axes: (-axes[0], len(axes)))
        return Dims(**dict.fromkeys(map(str, grid.select(axes).names), rule))

    def to_plain(self) -> dict[str, dict[str, Any]]:
        """Return the layout as built-in values, which is the form that pickles store."""
        stored: dict[str, dict[str, Any]] = {}
        for path, leaf in self.leaves.items():
            stored[path] = {"shape": list(leaf.shape), "splits": [x._asdict() for x in leaf.splits]}
            if leaf.storage is not None:
                stored[path]["storage"] = leaf.storage._asdict()
        return stored

    @classmethod
    def from_plain(cls, stored: dict[str, dict[str, Any]]) -> Layout:
        """Rebuild a layout from the result of `to_plain`."""
        leaves = {}
        for path, leaf in stored.items():
            splits = tuple(Split(**split) for split in leaf["splits"])
            storage = Split(**leaf["storage"]) if "storage" in leaf else None
            leaves[path] = LeafLayout(tuple(leaf["shape"]), splits, storage)
        return cls(leaves)


def _tensors_by_path(entry: Any) -> Iterator[tuple[str, Tensor]]:
    leaves, _, structure = flatten(entry, "Shards", "")
    return ((path, x) for path, x in zip(structure.paths(), leaves) if isinstance(x, Tensor))
