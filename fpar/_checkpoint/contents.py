"""List what a tree holds, under names that do not depend on its layout.

Every tensor is described as blocks of one whole tensor. A plain tensor is its own only block.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor
from torch.optim import Optimizer

from fpar._checkpoint.job import Job
from fpar._devices.grid import Grid
from fpar._layout import Layout, LeafLayout
from fpar._mesh import flat_devices, grid_of
from fpar._shards import Shards, entries, layout_of, make_shards
from fpar._torch.memory import can_alias
from fpar._trees.containers import open_container
from fpar._trees.leaves import is_sequence
from fpar._trees.structure import flatten
from fpar._trees.tensordicts import is_tensordict
from fpar.distributed._devices import ProcessDevices

Path = tuple[str | int, ...]
# Given the stored plain values by path, it returns a subtree with those in place of its own.
Builder = Callable[[Mapping[Path, Any]], Any]


def key_of(path: Path) -> str:
    """Return the name under which torch's own tools would store the leaf at this path."""
    return ".".join(map(str, path))


class Block(NamedTuple):
    """One of this process's tensors, as a part of a whole one.

    Attributes:
        shape: That of the whole tensor.
        offsets: Where the block starts in it.
        is_first: Whether this is the copy of the block that is saved.
        has_copies: Whether other lanes should have the same block.
        has_layout: False if it is in Shards whose layout does not describe it.
    """

    tensor: Tensor
    shape: tuple[int, ...]
    offsets: tuple[int, ...]
    is_first: bool
    has_copies: bool = False
    has_layout: bool = True

    @property
    def is_piece(self) -> bool:
        return self.tensor.shape != self.shape

    @property
    def values(self) -> Tensor | None:
        """The tensor, with as many dimensions as the whole, or None if it is an empty piece."""
        if not self.tensor.numel() and 0 not in self.shape:
            return None
        plain = self.tensor.detach().as_subclass(Tensor)  # torch's reader refuses subclasses.
        return plain if self.shape else plain.view(())


class Blocks:
    """A leaf that stands for this process's blocks of one tensor."""

    def __init__(self, blocks: list[Block]) -> None:
        self.blocks = blocks


def memory_of(tensor: Tensor) -> tuple[Any, ...]:
    """Return a key that is equal for tensors that are the same view of the same memory."""
    return tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


class _Entry(NamedTuple):
    """Where a subtree is in one lane's entry of some Shards.

    Attributes:
        label: Its path as the layout writes it.
        axes: The axes that dealt out the list in which it is, if it is in one.
    """

    lane: int
    grid: Grid
    layout: Layout | None
    label: str
    is_writer: bool
    axes: tuple[int, ...] | None = None

    def is_first(self, axes: tuple[int, ...]) -> bool:
        return self.is_writer and self.grid.positions(self.grid.others(axes))[self.lane] == 0


class Contents:
    """The tensors, plain values and stateful objects of a tree, by path.

    Args:
        job: Its process 0 saves what all the processes have.

    Attributes:
        is_first: Whether this is process 0.
        values: Each subtree that has no tensor, and whether this process is the one to save it.
        lane_values: The same subtrees once for each lane, if they are inside Shards.
        containers: For each dict, list and tuple around tensors, its type's name and its keys.
    """

    def __init__(self, caller: str, job: Job) -> None:
        self.caller, self._job, self.is_first = caller, job, job.process == 0
        self.tensors: dict[Path, list[Block]] = {}
        self.values: dict[Path, tuple[Any, bool]] = {}
        self.lane_values: list[tuple[Path, Any]] = []
        self.objects: dict[Path, Any] = {}
        self.containers: dict[Path, tuple[str, list[Any]]] = {}

    def add(self, tree: Any, path: Path = ()) -> Builder:
        """List the tree's contents under `path`."""
        flatten(tree, self.caller, key_of(path) or "tree", None, lambda x, _: is_stateful(x))
        return self._add(tree, path, None)

    def take_objects(self) -> Iterator[tuple[Path, Any]]:
        """Remove and yield the objects, including any that are added meanwhile.

        Optimizers come last, because they refer to the others' tensors.
        """
        while self.objects:
            path = min(self.objects, key=lambda at: isinstance(self.objects[at], Optimizer))
            yield path, self.objects.pop(path)

    def _add(self, node: Any, path: Path, entry: _Entry | None) -> Builder:
        if entry and (dealt := _dealt_out(entry)):
            return self._add_items(node, path, entry, dealt)
        if type(node) is Blocks:
            self.tensors[path] = node.blocks
        elif isinstance(node, Tensor):
            self.tensors.setdefault(path, []).append(self._block(node, path, entry))
        elif type(node) is Shards or is_stateful(node):
            if entry is not None:
                raise TypeError(
                    f"{self.caller}: {key_of(path)} is a {type(node).__name__} inside Shards. Keep "
                    "only tensors and plain values in Shards. For an optimizer, create a single "
                    "one for all the lanes' pieces."
                )
            if type(node) is Shards:
                return self._add_shards(node, path)
            self.objects[path] = node
        elif (opened := open_container(node)) and (
            # The entries at the top are listed one by one, so that `load` can leave some out.
            _has_state(node) or (entry and _has_lists(entry)) or (not path and type(node) is dict)
        ):
            return self._add_children(node, *opened, path, entry)
        else:
            if entry:
                self.lane_values.append((path, node))
            is_first = entry.is_first(entry.axes or ()) if entry else self.is_first
            if is_first or path not in self.values:
                self.values[path] = node, is_first
            return lambda values: values[path]
        return lambda _: node

    def _add_children(
        self, node: Any, container: Any, children: Sequence[Any], path: Path, entry: _Entry | None
    ) -> Builder:
        is_list = isinstance(container.keys, range)
        if type(node) in (list, tuple) or isinstance(node, dict):
            self.containers[path] = (
                "dict" if not is_list else type(node).__name__,
                [*container.keys],
            )
        builders = []
        for i, (key, child) in enumerate(zip(container.keys, children)):
            inner = entry and entry._replace(label=entry.label + container.label(i))
            builders.append(self._add(child, (*path, key if is_list else str(key)), inner))
        return lambda values: container.build([build(values) for build in builders])

    def _add_shards(self, shards: Shards[Any], path: Path) -> Builder:
        grid, layout = grid_of(shards.devices), layout_of(shards)
        if layout is not None and layout.is_local:
            raise ValueError(
                f"{self.caller}: {key_of(path)} is from fpar.distributed.local, so its whole shape "
                "is not known. Gather it first."
            )
        # A process that has no lane among these devices holds a copy of another's entry.
        flat, builders = flat_devices(shards.devices), {}
        is_writer = (
            self._job.process in flat.ranks if isinstance(flat, ProcessDevices) else self.is_first
        )
        for lane, tree in entries(shards).items():
            builders[lane] = self._add(tree, path, _Entry(lane, grid, layout, "", is_writer))
        rebuilt = lambda values: {lane: build(values) for lane, build in builders.items()}
        return lambda values: make_shards(rebuilt(values), shards.devices, layout)

    def _add_items(self, items: Any, path: Path, entry: _Entry, leaf: LeafLayout) -> Builder:
        """List a lane's part of a list that was dealt out, under the items' places in the whole."""
        if not is_sequence(items) or len(items) != leaf.splits[0].sizes[entry.lane]:
            raise TypeError(
                f"{self.caller}: {key_of(path)} is split over the lanes, but is neither a dense "
                "tensor nor the list that was scattered. Gather it first."
            )
        (start,) = leaf.starts(entry.lane, entry.grid).values()
        inner = entry._replace(layout=None, axes=leaf.axes)
        builders = [self._add(item, (*path, i), inner) for i, item in enumerate(items, start)]
        return lambda values: type(items)(build(values) for build in builders)

    def _block(self, tensor: Tensor, path: Path, entry: _Entry | None) -> Block:
        if tensor.is_meta or not can_alias(tensor):
            raise TypeError(
                f"{self.caller}: {key_of(path)} is not a dense tensor with values. If it is "
                "sparse, quantized or distributed, convert it to a plain tensor. If it belongs to "
                "a Module whose weights have been released, leave that Module out."
            )
        shape, origin = tuple(tensor.shape), (0,) * tensor.ndim
        if entry is None:
            return Block(tensor, shape, origin, self.is_first, has_copies=self._job.size > 1)
        leaf = entry.layout.leaves.get(entry.label) if entry.layout else None
        if leaf is None or leaf.shape_in(entry.lane) != shape:
            if leaf is not None and leaf.axes:
                raise ValueError(
                    f"{self.caller}: {key_of(path)} no longer has the shapes of the pieces that "
                    "its layout describes, so fpar cannot tell how they form the whole tensor. "
                    "Join them first with fpar.gather, and pass dim."
                )
            axes, has_layout = entry.axes or (), entry.axes is not None
        else:
            starts, axes, has_layout = leaf.starts(entry.lane, entry.grid), leaf.axes, True
            shape, origin = leaf.shape, tuple(starts.get(dim, 0) for dim in range(len(leaf.shape)))
        has_copies = entry.grid.size(entry.grid.others(axes)) > 1
        return Block(tensor, shape, origin, entry.is_first(axes), has_copies, has_layout)


def is_stateful(node: Any) -> bool:
    """Return whether this is an object that is saved through its `state_dict`."""
    methods = (getattr(type(node), name, None) for name in ("state_dict", "load_state_dict"))
    return all(map(callable, methods)) and not is_tensordict(node)


def _has_state(node: Any) -> bool:
    """Return whether the subtree has anything that is loaded in place."""
    if isinstance(node, Tensor | Shards | Blocks) or is_stateful(node):
        return True
    return (opened := open_container(node)) is not None and any(map(_has_state, opened[1]))


def _has_lists(entry: _Entry) -> bool:
    """Return whether a list that was dealt out is somewhere below this place in the entry."""
    leaves = entry.layout.leaves.items() if entry.layout else ()
    return any(label.startswith(entry.label) and x.splits and not x.shape for label, x in leaves)


def _dealt_out(entry: _Entry) -> LeafLayout | None:
    leaf = entry.layout.leaves.get(entry.label) if entry.layout else None
    return leaf if leaf and leaf.splits and not leaf.shape else None
