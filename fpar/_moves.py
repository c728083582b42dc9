"""Move trees to the devices and back: `scatter` and `gather`, `replicate` and `reduce`."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor

from fpar._backends import Preparing, open_backend
from fpar._comm.backend import Backend
from fpar._devices.discovery import CPU, DeviceLike, Devices, Streams, resolve_device
from fpar._devices.streams import CPU_PLACE
from fpar._devices.transfer import move
from fpar._layout import Layout
from fpar._mesh import flat_devices, grid_of
from fpar._partition.argument import Argument
from fpar._partition.delivery import Delivery
from fpar._partition.join import Rules
from fpar._partition.join_mesh import join
from fpar._partition.options import check_axes, check_dims
from fpar._partition.partition import Partition, Role
from fpar._partition.sizes import Sizes, plan_partition
from fpar._shards import Shards, entries, layout_of, make_shards
from fpar._spans import span
from fpar._torch.compiling import eager
from fpar._trees.leaves import holds_tensors, is_sequence, keep_subclass
from fpar._trees.mapping import map_together, tree_leaves
from fpar._trees.reductions import check_op
from fpar._trees.structure import Prefix, flatten


class _DefaultDim(int):
    """The type of `gather`'s default for `dim`, which is 0 unless a mesh's layout says more."""


_BY_LAYOUT = _DefaultDim(0)


@eager
def scatter(
    tree: Any,
    devices: Devices | None = None,
    *,
    dim: Any = 0,
    sizes: Sizes | None = None,
    streams: Streams | None = None,
) -> Shards[Any]:
    """Split a tree of tensors by rows, one independent piece for each device.

    >>> [shard.tolist() for shard in fpar.scatter(torch.arange(5), ["cpu", "cpu"])]
    [[0, 1, 2], [3, 4]]

    Its backward is `gather`.

    Args:
        tree: The batch. Its leaves must agree on the number of rows.
        devices: One for each shard, or a `Mesh`; `fpar.devices()` by default.
        dim: The batch dimension, `None` to give every device all of a leaf, or `"items"` to deal
            out a list. It may be a prefix of the tree. On a mesh, `Dims` gives the dimension that
            each axis splits, and leaves under it may differ in length.
        sizes: The rows for each device, or a function from the number of rows to those. By
            default they are balanced, and some may be 0. On a mesh, there is one for each lane
            along the axes that split the rows.
        streams: A stream for each device to copy on.
    """
    with Preparing("scatter", devices, tree):
        dims = check_dims(dim, "scatter", "dim", (None, "items"))
        argument = Argument(tree, "scatter", "tree", dims, copy=True)
        backend = open_backend("scatter", devices, streams, [argument])
    with backend:
        partition = plan_partition(argument, backend, backend.grid, Role.TREE, sizes)
        return _distribute(argument, backend, partition, guard=False)


@eager
def replicate(
    tree: Any,
    devices: Devices | None = None,
    *,
    detach: bool = False,
    streams: Streams | None = None,
) -> Shards[Any]:
    """An independent copy of a tree on each device.

    >>> w = torch.ones(2, requires_grad=True)
    >>> first, second = fpar.replicate(w, ["cpu", "cpu"])
    >>> (first + 2 * second).sum().backward()
    >>> w.grad
    tensor([3., 3.])

    Its backward is `reduce`, and raises if the tree has since been changed in place.

    Args:
        tree: Usually parameters or optimizer state.
        devices: One for each copy, or a `Mesh`; `fpar.devices()` by default.
        detach: Make the copies fresh leaves that an optimizer accepts. They require grad where
            the originals do.
        streams: A stream for each device to copy on.
    """
    with Preparing("replicate", devices, tree):
        argument = Argument(tree, "replicate", "tree", copy=True)
        _check_copyable(argument)
        backend = open_backend("replicate", devices, streams, [argument], from_first_process=True)
    with backend:
        if not detach:
            return _distribute(argument, backend)
        originals = list(argument.leaves)
        tensors = [originals[i] for i in argument.plan.copied]
        detached = {id(tensor): keep_subclass(tensor.detach(), tensor) for tensor in tensors}
        argument.leaves = [detached.get(id(leaf), leaf) for leaf in originals]
        trainable = [i for i in argument.plan.copied if originals[i].requires_grad]
        return _distribute(argument, backend, trainable=trainable)


@eager
def gather(
    shards: Any,
    device: DeviceLike | None = None,
    *,
    dim: Any = _BY_LAYOUT,
    pad: Any = None,
    non_blocking: bool = False,
    streams: Streams | None = None,
) -> Any:
    """Join shards into one tree on one device.

    >>> fpar.gather(fpar.scatter({"x": torch.arange(5)}, ["cpu", "cpu"]))
    {'x': tensor([0, 1, 2, 3, 4])}

    Its backward is `scatter`.

    Args:
        shards: `Shards`, a plain list of trees, or a tree with `Shards` in it.
        device: Where the result goes; the first shard's device by default.
        dim: The dimension to concatenate along (0-d tensors are stacked), `"stack"` for a new
            leading one, `"items"` to join lists, or `None` for a value that is the same in every
            shard. It may be a prefix of the tree, and may have `Dims`. If it is left out, `Shards`
            from `shard`, and any that were made on a `Mesh`, are joined as their layout says.
        pad: A value, or a prefix of values, to pad the other dimensions to the longest with.
        non_blocking: Do not wait for a result on the CPU. Synchronize before you read it.
        streams: A stream for each shard to copy on.
    """
    with Preparing("gather", (), shards):
        words = None, "items", "stack"
        dims = Prefix("dim", dim) if dim is _BY_LAYOUT else check_dims(dim, "gather", "dim", words)
    return _join_all("gather", shards, device, Rules(dims, pad), non_blocking, streams)


@eager
def reduce(
    shards: Any,
    device: DeviceLike | None = None,
    *,
    op: str = "sum",
    non_blocking: bool = False,
    streams: Streams | None = None,
) -> Any:
    """Combine shards element by element, in order, into one tree on one device.

    >>> fpar.reduce([torch.tensor([1, 2]), torch.tensor([10, 20])])
    tensor([11, 22])

    The backward of a sum is `replicate`. On a mesh, it combines the lanes of all axes.

    Args:
        shards: `Shards`, a plain list of trees, or a tree with `Shards` in it.
        device: Where the result goes; the first shard's device by default.
        op: `"sum"`, `"mean"` (unweighted), `"max"`, `"min"`, `"prod"`, or the bitwise `"and"`,
            `"or"` and `"xor"`.
        non_blocking: Do not wait for a result on the CPU. Synchronize before you read it.
        streams: A stream for each shard to copy on.
    """
    with Preparing("reduce", (), shards):
        check_op(op, "reduce")
    return _join_all("reduce", shards, device, Rules(Prefix("op", op)), non_blocking, streams)


def _check_copyable(argument: Argument) -> None:
    for position, leaf in enumerate(argument.leaves):
        if not isinstance(leaf, (Tensor, Shards)) and holds_tensors(leaf):
            raise TypeError(
                f"replicate: {argument.path(position)} is a {type(leaf).__name__} that holds "
                "tensors, and fpar cannot open it to copy them. Pass a tree of tensors, such as "
                "dict(module.named_parameters())."
            )


def _distribute(
    argument: Argument,
    backend: Backend,
    partition: Partition | None = None,
    *,
    guard: bool = True,
    trainable: Sequence[int] = (),
) -> Shards[Any]:
    """Deliver the argument as `Shards`. The leaves at the `trainable` positions require grad."""
    with span("move", backend.caller):
        delivery = Delivery(argument, backend, partition, guard=guard)
        for leaves in delivery.leaves.values():
            for position in trainable:
                leaves[position].requires_grad_()
        trees = {lane: backend.from_lane(lane, tree) for lane, tree in delivery.trees.items()}
    return make_shards(trees, backend.devices, argument.layout(partition))


def _join_all(
    caller: str,
    tree: Any,
    device: DeviceLike | None,
    rules: Rules,
    non_blocking: bool,
    streams: Streams | None,
) -> Any:
    """The tree with each `Shards` in it joined into one tree."""
    with Preparing(caller, (), tree):
        target = None if device is None else resolve_device(device, caller, "device")
        if type(tree) is not Shards:
            tree = _with_shards(tree, caller)
        leaves, dims, structure = flatten(tree, caller, "shards", rules.dims, _is_shards)
        pads = flatten(tree, caller, "shards", Prefix("pad", rules.pad, None), _is_shards)[1]
    with span("move", caller):
        for i, (leaf, path) in enumerate(zip(leaves, structure.paths())):
            if type(leaf) is Shards:
                own = Rules(rules.dims._replace(value=dims[i]), pads[i])
                leaves[i] = _join_shards(caller, leaf, path, own, target, non_blocking, streams)
    return structure.build(leaves)


def _is_shards(node: Any, _: Any = None) -> bool:
    return type(node) is Shards


def _with_shards(tree: Any, caller: str) -> Any:
    """A tree that has `Shards` in it, or else a plain list of trees as `Shards`."""
    if any(map(_is_shards, flatten(tree, caller, "shards", None, _is_shards)[0])):
        return tree
    remedy = "Pass Shards, or a list of trees."
    if not is_sequence(tree):
        raise TypeError(f"{caller}: shards is a {type(tree).__name__} without Shards. {remedy}")
    if not tree:
        raise ValueError(f"{caller}: shards is empty. {remedy}")
    firsts = [tree_leaves(shard)[:1] for shard in tree]
    return Shards(tree, [first[0].device if first else CPU for first in firsts])


def _refuse_unknown(name: str, path: str) -> NoReturn:
    raise ValueError(
        f"gather: {name}{path} no longer has the shape that its layout describes, as happens under "
        "vmap, so it is not known how to join it. Pass dim, with Dims for a split leaf and None "
        "for a replicated one."
    )


def _join_shards(
    caller: str,
    shards: Shards[Any],
    name: str,
    rules: Rules,
    target: torch.device | None,
    non_blocking: bool,
    streams: Streams | None,
) -> Any:
    devices = flat_devices(shards.devices) if rules.dims.option == "op" else shards.devices
    with Preparing(caller, devices):
        grid, layout = grid_of(devices), None
        if rules.dims.option == "op" and (own := layout_of(shards)) and own.storage_axes:
            raise ValueError(
                f"{caller}: {name} is from fpar.shard, so its entries are different parts of each "
                "tensor. Join them with fpar.gather."
            )
        if rules.dims.value is _BY_LAYOUT:
            layout = layout_of(shards)
            layout = layout if layout and (grid.is_mesh or layout.storage_axes) else None
            dims = (
                layout.rules(entries(shards), grid, partial(_refuse_unknown, name)) if layout else 0
            )
            rules = Rules(Prefix("dim", dims, has_dims=layout is not None), rules.pad)
        check_axes(rules.dims, grid, caller)
        options = {rules.dims.option: rules.dims.value, "pad": rules.pad}
        backend = open_backend(caller, devices, streams, (), options)
    with backend:
        trees = {lane: backend.to_lane(lane, tree) for lane, tree in entries(shards).items()}
        # The CPU cannot join tensors that it has not waited for, so they are joined first.
        downloads = non_blocking and target is CPU
        device = backend.output_device if downloads else target or backend.output_device
        if layout and layout.storage_axes:  # The pieces of a block are joined before the blocks.
            order = (*grid.others(stored := tuple(layout.storage_axes)), *stored)
            tree = _with_scalars(
                join(backend, grid, trees, name, rules, device, None, order), layout
            )
        else:
            tree = join(backend, grid, trees, name, rules, device)
        download = lambda tensors: move(tensors, CPU_PLACE, non_blocking=True)
        return map_together(download, tree, caller) if downloads else tree


def _with_scalars(tree: Any, layout: Layout) -> Any:
    """Give back their shape to the 0-d tensors, which `shard` stores as vectors."""
    leaves, _, structure = flatten(tree, "gather", "")
    scalars = {path for path, leaf in layout.leaves.items() if leaf.storage and not leaf.shape}
    is_scalar = lambda leaf, path: isinstance(leaf, Tensor) and path in scalars
    return structure.build(
        [x[0] if is_scalar(x, path) else x for x, path in zip(leaves, structure.paths())]
    )
