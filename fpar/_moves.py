"""Move trees to the devices and back: `scatter` and `gather`, `replicate` and `reduce`."""

from __future__ import annotations

from collections.abc import Container, Iterator
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor

from fpar._backends import Preparing, open_backend
from fpar._comm.backend import Backend
from fpar._devices.discovery import CPU, DeviceLike, Devices, Streams, resolve_device
from fpar._devices.grid import Grid
from fpar._devices.streams import CPU_PLACE
from fpar._devices.transfer import move
from fpar._layout import Layout
from fpar._mesh import flat_devices, grid_of
from fpar._partition.argument import Argument
from fpar._partition.delivery import Delivery
from fpar._partition.join import Rules
from fpar._partition.join_mesh import join
from fpar._partition.options import IN_RULES, check_axes, check_dims
from fpar._partition.partition import Partition, Role
from fpar._partition.sizes import Sizes, plan_partition
from fpar._shards import Shards, entries, layout_of, make_shards
from fpar._spans import span
from fpar._torch.compiling import eager
from fpar._trees.leaves import holds_tensors, is_sequence, keep_subclass
from fpar._trees.mapping import Tensors, map_together, tree_leaves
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
    detach: bool = False,
    streams: Streams | None = None,
) -> Shards[Any]:
    """Split a batch by rows, and return `Shards` with one piece on each device.

    >>> [shard.tolist() for shard in fpar.scatter(torch.arange(5), ["cpu", "cpu"])]
    [[0, 1, 2], [3, 4]]

    The batch may be a pytree, which is any nesting of containers such as dicts, tuples and
    dataclasses. Each piece then has the same structure. `dim` can treat the parts differently:

    >>> batch = {"x": torch.arange(5), "table": torch.arange(2)}
    >>> fpar.scatter(batch, ["cpu", "cpu"], dim={"table": None})[1]
    {'x': tensor([3, 4]), 'table': tensor([0, 1])}

    The pieces are copies, so changing one does not change the original. Gradients flow back
    through them, because the backward of `scatter` is `gather`.

    To split parameters that you will train, scatter them once with `detach=True`, and give
    `fpar.tree_leaves` of the result to the optimizer:

    >>> weights = {"w": torch.ones(4, requires_grad=True), "frozen": torch.ones(4)}
    >>> fpar.scatter(weights, ["cpu", "cpu"], detach=True)[0]
    {'w': tensor([1., 1.], requires_grad=True), 'frozen': tensor([1., 1.])}

    Args:
        tree: A tensor or a pytree. The leaves that are split must have the same number of rows,
            except for those whose rule is a `Dims`.
        devices: A list with one device for each piece, or a `Mesh`. The default is
            `fpar.devices()`.
        dim: How to split. An int splits a tensor along that dimension, `None` gives every device
            all of it, and `"items"` splits a list that has one item for each row. On a mesh,
            `Dims` gives a rule for each axis. Pass one rule for the whole pytree, or a container
            with a rule for each part. Fields that a dict leaves out are split along dimension 0.
        sizes: The number of rows for each device, or a function that computes that list from the
            total number of rows. By default the rows are split as evenly as possible, and a piece
            is empty if there are too few. On a mesh, give one number for each position along the
            axes that split the rows.
        detach: Whether to make the pieces new leaf tensors, which an optimizer accepts. A piece
            then requires grad if its original does, but no gradient flows back to the original.
        streams: One `torch.Stream` for each device to copy on. By default fpar chooses the streams.
    """
    with Preparing("scatter", devices, tree):
        dims = check_dims(dim, "scatter", "dim", IN_RULES)
        argument = Argument(tree, "scatter", "tree", dims, copy=True)
        backend = open_backend("scatter", devices, streams, [argument])
    with backend:
        partition = plan_partition(argument, backend, backend.grid, Role.TREE, sizes)
        return _distribute(argument, backend, partition, guard=False, detach=detach)


@eager
def replicate(
    tree: Any,
    devices: Devices | None = None,
    *,
    detach: bool = False,
    streams: Streams | None = None,
) -> Shards[Any]:
    """Return `Shards` with an independent copy of a tensor or pytree on each device.

    >>> list(fpar.replicate(torch.ones(2), ["cpu", "cpu"]))
    [tensor([1., 1.]), tensor([1., 1.])]

    The backward of `replicate` is `reduce`, so the original gets the sum of the copies'
    gradients. Backward raises if the original has been changed in place since it was copied.

    >>> w = torch.ones(2, requires_grad=True)
    >>> first, second = fpar.replicate(w, ["cpu", "cpu"])
    >>> (first + 2 * second).sum().backward()
    >>> w.grad
    tensor([3., 3.])

    To keep parameters on their devices while you train, replicate them once with `detach=True`.
    Pass the result to `grad_and_value`, and give `fpar.tree_leaves` of it to the optimizer.

    Args:
        tree: A tensor or a pytree, usually parameters or optimizer state. For a Module, pass
            `dict(module.named_parameters())`.
        devices: A list with one device for each copy, or a `Mesh`. The default is
            `fpar.devices()`.
        detach: Whether to make the copies new leaf tensors, which an optimizer accepts. A copy
            then requires grad if its original does, but no gradient flows back to the original.
        streams: One `torch.Stream` for each device to copy on. By default fpar chooses the streams.
    """
    with Preparing("replicate", devices, tree):
        argument = Argument(tree, "replicate", "tree", copy=True)
        _check_copyable(argument)
        backend = open_backend("replicate", devices, streams, [argument], from_first_process=True)
    with backend:
        return _distribute(argument, backend, detach=detach)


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
    """Join the entries of `Shards`, and return one tensor or pytree on one device.

    >>> fpar.gather(fpar.scatter({"x": torch.arange(5)}, ["cpu", "cpu"]))
    {'x': tensor([0, 1, 2, 3, 4])}

    By default the entries are concatenated along dimension 0. To get one copy back from
    `replicate`, pass `dim=None`:

    >>> fpar.gather(fpar.replicate(torch.arange(2), ["cpu", "cpu"]), dim=None)
    tensor([0, 1])

    `Shards` from `shard`, and those that were made on a `Mesh`, need no `dim`. They remember how
    they were split, and `gather` reverses that. Gradients flow through `gather`, whose backward is
    `scatter`.

    Args:
        shards: `Shards`, a plain list with one pytree for each device, or a pytree that contains
            `Shards`.
        device: The device for the result. The default is the device of the first entry.
        dim: How to join. An int concatenates along that dimension, and stacks 0-d tensors.
            `"stack"` stacks along a new first dimension, and `"items"` joins lists end to end.
            `None` is for a value that is the same in every entry, and raises if it is not. On a
            mesh, `Dims` gives a rule for each axis. Pass one rule for the whole pytree, or a
            container with a rule for each part.
        pad: A fill value for tensors whose other dimensions differ between entries. They are
            padded to the longest before they are concatenated. Like `dim`, it may be a container
            with a value for each part.
        non_blocking: Whether to return before a copy to the CPU has finished. If so, synchronize
            with the accelerator before you read the result.
        streams: One `torch.Stream` for each entry to copy on. By default fpar chooses the streams.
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
    """Return the element-wise sum, or another reduction, of the entries of `Shards`.

    >>> fpar.reduce([torch.tensor([1, 2]), torch.tensor([10, 20])])
    tensor([11, 22])
    >>> fpar.reduce([torch.tensor([1, 20]), torch.tensor([10, 2])], op="max")
    tensor([10, 20])

    The result is on one device, and has the structure of one entry. The entries are combined in
    order. On a mesh, all of them are combined, whatever their axes. The backward of a sum is
    `replicate`. To reduce from inside a running function, use `psum` or `all_reduce`.

    Args:
        shards: `Shards`, a plain list with one pytree for each device, or a pytree that contains
            `Shards`. The entries must have the same structure and shapes.
        device: The device for the result. The default is the device of the first entry.
        op: One of `"sum"`, `"mean"`, `"max"`, `"min"` and `"prod"`, or the bitwise `"and"`, `"or"`
            and `"xor"`. In a mean, all entries have the same weight.
        non_blocking: Whether to return before a copy to the CPU has finished. If so, synchronize
            with the accelerator before you read the result.
        streams: One `torch.Stream` for each entry to copy on. By default fpar chooses the streams.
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
    detach: bool = False,
) -> Shards[Any]:
    """Deliver the argument as `Shards`. With `detach`, their tensors are new autograd leaves."""
    trainable = _detach(argument) if detach else None
    with span("move", backend.caller):
        delivery = Delivery(argument, backend, partition, guard=guard)
        if trainable:
            for tensor in _made_from(trainable, delivery):
                tensor.requires_grad_()
        trees = {lane: backend.from_lane(lane, tree) for lane, tree in delivery.trees.items()}
    return make_shards(trees, backend.devices, argument.layout(partition))


def _detach(argument: Argument) -> set[int]:
    """Detach the tensors to deliver, and return the new ids of those that required grad."""
    plan, leaves = argument.plan, argument.leaves.copy()
    positions = [*plan.split, *plan.copied, *plan.split_others]
    found = Tensors([leaves[i] for i in positions], plan.structure.caller)
    detached = {id(tensor): keep_subclass(tensor.detach(), tensor) for tensor in found.tensors}
    for i, leaf in zip(positions, found.replace([detached[id(x)] for x in found.tensors])):
        leaves[i] = leaf
    argument.leaves = leaves
    return {id(detached[id(tensor)]) for tensor in found.tensors if tensor.requires_grad}


def _made_from(sources: Container[int], delivery: Delivery) -> Iterator[Tensor]:
    """The lanes' copies and pieces of the tensors that have these ids."""
    argument = delivery.argument
    split = [i for i in argument.plan.split if id(argument.leaves[i]) in sources]
    for lane, leaves in delivery.leaves.items():
        yield from map(leaves.__getitem__, split)
        yield from (tensor for tensor, source in delivery.given(lane) if id(source) in sources)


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
    """Join one `Shards` into one tree, for `gather` or for `reduce`."""
    reduces = rules.dims.option == "op"
    devices = flat_devices(shards.devices) if reduces else shards.devices
    with Preparing(caller, devices):
        grid, layout = grid_of(devices), None
        if reduces:
            _check_reducible(shards, name)
        elif rules.dims.value is _BY_LAYOUT:
            layout, dims = _default_dims(shards, grid, name)
            rules = Rules(dims, rules.pad)
        check_axes(rules.dims, grid, caller)
        options = {rules.dims.option: rules.dims.value, "pad": rules.pad}
        backend = open_backend(caller, devices, streams, (), options)
    with backend:
        trees = {lane: backend.to_lane(lane, tree) for lane, tree in entries(shards).items()}
        # The CPU cannot join tensors that it has not waited for, so they are joined first.
        downloads = non_blocking and target is CPU
        device = backend.output_device if downloads else target or backend.output_device
        if layout and layout.storage_axes:
            stored = tuple(layout.storage_axes)
            order = (*grid.others(stored), *stored)  # Each block's pieces are joined first.
            tree = join(backend, grid, trees, name, rules, device, None, order)
            tree = _with_scalars(tree, layout)
        else:
            tree = join(backend, grid, trees, name, rules, device)
        download = lambda tensors: move(tensors, CPU_PLACE, non_blocking=True)
        return map_together(download, tree, caller) if downloads else tree


def _check_reducible(shards: Shards[Any], name: str) -> None:
    if (layout := layout_of(shards)) and layout.storage_axes:
        raise ValueError(
            f"reduce: {name} is from fpar.shard, so its entries are different parts of each "
            "tensor. Join them with fpar.gather."
        )


def _default_dims(shards: Shards[Any], grid: Grid, name: str) -> tuple[Layout | None, Prefix]:
    """Return the layout that `gather` follows if it gets no `dim`, and the rules for joining."""
    layout = layout_of(shards)
    if not (layout and (grid.is_mesh or layout.storage_axes)):
        return None, Prefix("dim", 0)
    dims = layout.rules(entries(shards), grid, partial(_refuse_unknown, name))
    return layout, Prefix("dim", dims, has_dims=True)


def _with_scalars(tree: Any, layout: Layout) -> Any:
    """Give back their shape to the 0-d tensors, which `shard` stores as vectors."""
    leaves, _, structure = flatten(tree, "gather", "")
    scalars = {path for path, leaf in layout.leaves.items() if leaf.storage and not leaf.shape}
    is_scalar = lambda leaf, path: isinstance(leaf, Tensor) and path in scalars
    return structure.build(
        [x[0] if is_scalar(x, path) else x for x, path in zip(leaves, structure.paths())]
    )
