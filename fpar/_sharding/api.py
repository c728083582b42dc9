"""`fpar.shard`: store a piece of each tensor on each device."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from fpar._backends import Preparing, open_backend
from fpar._comm.backend import Backend
from fpar._devices import streams
from fpar._devices.discovery import Devices
from fpar._devices.grid import Grid
from fpar._lanes.lane import current_lane
from fpar._layout import Layout, LeafLayout, Split
from fpar._partition.argument import Argument
from fpar._shards import Shards, entries, layout_of, make_shards
from fpar._spans import span
from fpar._torch import transforms
from fpar._torch.compiling import eager
from fpar._torch.memory import is_dense
from fpar._trees.leaves import holds_tensors
from fpar._trees.rows import balanced
from fpar._trees.structure import flatten

_CALLER = "shard"


@eager
def shard(
    params: Any, devices: Devices | None = None, *, axis_name: Hashable = None
) -> Shards[Any]:
    """Return `Shards` that store 1/N of each tensor on each of N devices, to save memory.

    >>> params = fpar.shard({"w": torch.arange(5.0)}, ["cpu", "cpu"])
    >>> [piece.tolist() for piece in fpar.tree_leaves(params)]
    [[0.0, 1.0, 2.0], [3.0, 4.0]]
    >>> fpar.data_parallel(lambda p, x: x * p["w"].sum(), params, torch.ones(3))
    tensor([10., 10., 10.])

    Use it for a model that does not fit on one device. This is the scheme of FSDP and ZeRO-3. Your
    function still sees whole tensors, so it needs no changes. That is the difference from
    `scatter`, after which each lane sees only its own piece.

    In `grad_and_value`, a tensor is gathered when an op uses it, and is freed soon afterwards.
    Functions such as `data_parallel` do the same under `torch.no_grad()`. With gradients enabled,
    they gather all the tensors first. `grad_and_value` returns gradients in the same pieces, so an
    optimizer over `fpar.tree_leaves(params)` keeps its state in pieces too. That optimizer must
    treat each element separately, as SGD and Adam do. `gather` returns the whole tensors.

    The pieces are contiguous copies, which require grad if the originals do. They are detached,
    except inside a `torch.func` transform. A tensor is split along its first dimension, or along
    its longest if the first has fewer entries than there are devices.

    Args:
        params: A pytree of dense tensors, such as `dict(module.named_parameters())`. It may be or
            contain `Shards` that `scatter` has split along other axes of the same mesh.
        devices: A list of devices, or a `Mesh`. The default is the devices of any `Shards` in
            `params`, or else `fpar.devices()`.
        axis_name: On a mesh, the axis to shard over. The default is the first axis. Lanes along
            the other axes hold copies of the pieces.
    """
    with Preparing(_CALLER, devices, params):
        argument = Argument(params, _CALLER, "params")
        backend = open_backend(_CALLER, devices, None, [argument], {"axis_name": axis_name})
        layout = _plan(argument, backend.grid, _find_axis(backend.grid, axis_name))
    mode = contextlib.nullcontext() if _is_differentiated() else torch.no_grad()
    with backend, span("move", _CALLER), mode:
        return make_shards(_make_pieces(argument, backend, layout), backend.devices, layout)


def _is_differentiated() -> bool:
    """Return whether a transform or a training step is around this call, and so follows it."""
    lane = current_lane()
    return transforms.depth() > 0 or (lane is not None and bool(lane.leaf_sources))


def _find_axis(grid: Grid, axis_name: Hashable) -> int:
    if axis_name is not None and axis_name not in grid.names:
        raise ValueError(f"{_CALLER}: axis_name names {grid.unknown_axis(axis_name)}")
    return 0 if axis_name is None else grid.names.index(axis_name)


def _plan(argument: Argument, grid: Grid, axis: int) -> Layout:
    """Check the leaves, and return the layout of the result."""
    for position, leaf in enumerate(argument.leaves):
        if type(leaf) is Shards:
            _check_shards(leaf, argument.plan.resident[position], grid, axis)
        else:
            _check_leaf(leaf, argument.plan.structure.path, position)
    leaves = argument.layout(None).leaves.items()
    return Layout(
        {path: leaf._replace(storage=_storage(leaf, grid, axis)) for path, leaf in leaves}
    )


def _check_leaf(leaf: Any, path: Callable[[int], str], position: int) -> None:
    if isinstance(leaf, Tensor) and (leaf.is_meta or not is_dense(leaf)):
        raise TypeError(
            f"{_CALLER}: {path(position)} is not a dense tensor with values. Shard the weights "
            "before you release the Module's own, and pass any sparse, nested or quantized tensor "
            "to the function by itself."
        )
    if not isinstance(leaf, Tensor) and holds_tensors(leaf):
        raise TypeError(
            f"{_CALLER}: {path(position)} is a {type(leaf).__name__}, which fpar cannot open. Pass "
            "a tree of tensors, such as dict(module.named_parameters())."
        )


def _check_shards(shards: Shards[Any], name: str, grid: Grid, axis: int) -> None:
    layout = layout_of(shards)
    if layout is not None and layout.storage_axes:
        raise ValueError(
            f"{_CALLER}: {name} is sharded already. To shard it anew, gather it first."
        )
    if layout is None or layout.is_local or None in layout.describe(entries(shards)).values():
        raise ValueError(
            f"{_CALLER}: {name} is Shards with no layout, so the whole tensors are not known. Pass "
            "those, or Shards from fpar.scatter or fpar.replicate."
        )
    for path, leaf in layout.leaves.items():
        if (leaf.splits and not leaf.shape) or any(split.axis == axis for split in leaf.splits):
            how = (
                f"along {grid.describe((axis,))}"
                if leaf.shape and grid.is_mesh
                else "over the lanes"
            )
            raise ValueError(
                f"{_CALLER}: {name}{path} is split {how} already. Shard whole tensors, or tensors "
                "that are split along a dimension by another axis of a mesh."
            )
    for entry in entries(shards).values():
        leaves, _, structure = flatten(entry, _CALLER, name)
        for position, leaf in enumerate(leaves):
            _check_leaf(leaf, structure.path, position)


def _storage(leaf: LeafLayout, grid: Grid, axis: int) -> Split:
    """Choose a dimension, preferring one that is long enough and that no other axis splits."""
    count, taken = grid.sizes[axis], leaf.cuts()
    blocks = [leaf.block_shape(lane) or (1,) for lane in grid.lanes]
    lengths = blocks[0]
    dim = max(range(len(lengths)), key=lambda d: (min(lengths[d], count), d not in taken, -d))
    if dim and lengths[0] < count:
        dim = max(range(len(lengths)), key=lambda d: (lengths[d], -d))
    sizes = (balanced(own[dim], count)[i] for own, i in zip(blocks, grid.positions((axis,))))
    return Split(axis, dim, tuple(sizes))


def _make_pieces(argument: Argument, backend: Backend, layout: Layout) -> dict[int, Any]:
    """Return each lane's tree. Only the pieces of a plain tensor are moved to the lanes."""
    grid, plan = backend.grid, argument.plan
    paths = list(plan.structure._replace(name="").paths())
    cut = lambda tensor, path, lane: layout.leaves[path].piece_of(tensor, lane, grid)
    sent = [[cut(argument.leaves[i], paths[i], lane) for i in plan.shared] for lane in grid.lanes]
    trees = {}
    for lane, arrived in backend.scatter(sent).items():
        leaves = argument.leaves.copy()
        resident = {i: backend.to_lane(lane, shards[lane]) for i, shards in argument.shards()}
        with streams.on(backend.places[lane]):
            for i, piece in zip(plan.shared, arrived):
                leaves[i] = _finished(piece, leaves[i])
            for i, first in plan.repeats.items():
                leaves[i] = leaves[first]
            for i, entry in resident.items():
                own, _, structure = flatten(entry, _CALLER, paths[i])
                leaves[i] = structure.build(_cut_blocks(own, list(structure.paths()), lane, cut))
        trees[lane] = backend.from_lane(lane, plan.structure.build(leaves))
    return trees


def _cut_blocks(
    leaves: list[Any], paths: Sequence[str], lane: int, cut: Callable[[Tensor, str, int], Tensor]
) -> list[Any]:
    """Return a lane's resident leaves with a piece for each tensor. Tied tensors stay tied."""
    made: dict[int, Tensor] = {}
    for leaf, path in zip(leaves, paths):
        if isinstance(leaf, Tensor) and id(leaf) not in made:
            made[id(leaf)] = _finished(cut(leaf, path, lane).clone(), leaf)
    return [made.get(id(leaf), leaf) for leaf in leaves]


def _finished(copy: Tensor, original: Tensor) -> Tensor:
    piece = copy.contiguous()
    if _is_differentiated():
        return piece
    return piece.detach().requires_grad_(original.requires_grad)
