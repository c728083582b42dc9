"""Move trees to the devices and back: `scatter` and `gather`, `replicate` and `reduce`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fpar._devices import CPU, DeviceLike, Devices, Streams, resolve_device
from fpar._group import Group
from fpar._lanes.threads import open_group
from fpar._reductions import check_op
from fpar._shards import Shards, entries, make_shards
from fpar._spans import span
from fpar._streams import HOST
from fpar._torch.compiling import eager
from fpar._transfer import move
from fpar._trees.join import Rules, join
from fpar._trees.leaves import is_sequence
from fpar._trees.mapping import map_together, tree_leaves
from fpar._trees.split import Argument, Delivery, check_dims, plan_sizes
from fpar._trees.structure import Prefix, flatten

Sizes = Sequence[int] | Callable[[int], Sequence[int]]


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
        devices: One for each shard; `fpar.devices()` by default.
        dim: The batch dimension, `None` to give every device all of a leaf, or `"items"` to deal
            out a list. It may be a prefix of the tree.
        sizes: The rows for each device, or a function from the number of rows to those. By
            default they are balanced, and some may be 0.
        streams: A stream for each device to copy on.
    """
    dims = check_dims(dim, "scatter", "dim", (None, "items"))
    argument = Argument(tree, "scatter", "tree", dims, copy=True)
    with open_group("scatter", devices, streams, [argument]) as group:
        return _distribute(argument, group, plan_sizes(argument, group, sizes, strict=False))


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
        devices: One for each copy; `fpar.devices()` by default.
        detach: Make the copies fresh leaves that an optimizer accepts. They require grad where
            the originals do.
        streams: A stream for each device to copy on.
    """
    argument = Argument(tree, "replicate", "tree", copy=True)
    with open_group("replicate", devices, streams, [argument]) as group:
        if not detach:
            return _distribute(argument, group)
        originals = list(argument.leaves)
        detached = {id(originals[i]): originals[i].detach() for i in argument.copied}
        argument.leaves = [detached.get(id(leaf), leaf) for leaf in originals]
        trainable = [i for i in argument.copied if originals[i].requires_grad]
        return _distribute(argument, group, trainable=trainable)


@eager
def gather(
    shards: Any,
    device: DeviceLike | None = None,
    *,
    dim: Any = 0,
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
            shard. It may be a prefix of the tree.
        pad: A value, or a prefix of values, to pad the other dimensions to the longest with.
        non_blocking: Do not wait for a result on the CPU. Synchronize before you read it.
        streams: A stream for each shard to copy on.
    """
    dims = check_dims(dim, "gather", "dim", (None, "items", "stack"))
    return _bring_home("gather", shards, device, Rules(dims, pad), non_blocking, streams)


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

    The backward of a sum is `replicate`.

    Args:
        shards: `Shards`, a plain list of trees, or a tree with `Shards` in it.
        device: Where the result goes; the first shard's device by default.
        op: `"sum"`, `"mean"` (unweighted), `"max"`, `"min"`, `"prod"`, or the bitwise `"and"`,
            `"or"` and `"xor"`.
        non_blocking: Do not wait for a result on the CPU. Synchronize before you read it.
        streams: A stream for each shard to copy on.
    """
    check_op(op, "reduce")
    return _bring_home("reduce", shards, device, Rules(Prefix("op", op)), non_blocking, streams)


def _distribute(
    argument: Argument, group: Group, sizes: list[int] | None = None, trainable: Sequence[int] = ()
) -> Shards[Any]:
    with span("move", group.caller):
        delivery = Delivery(argument, group, sizes, guard=group.caller == "replicate")
        for leaves in delivery.leaves.values():
            for position in trainable:
                leaves[position].requires_grad_()
        trees = {lane: group.reclaim(lane, tree) for lane, tree in delivery.trees.items()}
    return make_shards(trees, group.devices)


def _bring_home(
    caller: str, tree: Any, device: Any, rules: Rules, non_blocking: bool, streams: Any
) -> Any:
    target = None if device is None else resolve_device(device, caller, "device")
    is_shards = lambda node, _: type(node) is Shards
    if not any(
        type(leaf) is Shards for leaf in flatten(tree, caller, "shards", None, is_shards)[0]
    ):
        if not is_sequence(tree) or not tree:
            error = ValueError if is_sequence(tree) else TypeError
            found = (
                "empty" if is_sequence(tree) else f"a {type(tree).__name__} with no Shards in it"
            )
            raise error(f"{caller}: shards is {found}. Pass Shards, or a list of trees.")
        tree = Shards(tree, _devices_of(tree))
    leaves, dims, structure = flatten(tree, caller, "shards", rules.dims, is_shards)
    pads = flatten(tree, caller, "shards", Prefix("pad", rules.pad, None), is_shards)[1]
    with span("move", caller):
        for i, (leaf, path) in enumerate(zip(leaves, structure.paths())):
            if type(leaf) is Shards:
                own = Rules(rules.dims._replace(value=dims[i]), pads[i])
                leaves[i] = _join_shards(caller, leaf, path, own, target, non_blocking, streams)
    return structure.build(leaves)


def _join_shards(
    caller: str,
    shards: Shards[Any],
    name: str,
    rules: Rules,
    target: torch.device | None,
    non_blocking: bool,
    streams: Any,
) -> Any:
    devices = shards.devices
    if type(devices) is tuple and any(d is not CPU for d in devices):
        # Shards that were loaded with `map_location` no longer are where they say.
        if all(tensor.is_cpu for tensor in tree_leaves(shards)) and streams is None:
            target = target or _if_present(devices[0], caller)
            devices = (CPU,) * len(devices)
    with open_group(caller, devices, streams) as group:
        trees = {lane: group.lend(lane, tree) for lane, tree in entries(shards).items()}
        if not (non_blocking and target is CPU):
            return join(group, trees, name, rules, target or group.home)
        # The host could not join what it has not waited for.
        download = lambda tensors: move(tensors, HOST, non_blocking=True)
        return map_together(download, join(group, trees, name, rules, group.home), caller)


def _if_present(device: torch.device, caller: str) -> torch.device:
    try:
        return resolve_device(device, caller, "device")
    except ValueError:
        return CPU


def _devices_of(trees: Sequence[Any]) -> list[torch.device]:
    firsts: list[list[Tensor]] = [tree_leaves(tree)[:1] for tree in trees]
    return [first[0].device if first else CPU for first in firsts]
