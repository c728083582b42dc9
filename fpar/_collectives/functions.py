"""What lanes can do together, inside a running function.

Each is one of the communicator's primitives between ordinary ops, so none needs derivative code.
"""

from __future__ import annotations

import operator
from collections.abc import Hashable, Iterable, Sequence
from itertools import repeat
from typing import Any

import torch
from torch import Tensor

from fpar._collectives.axis import find_communicator, running_lane
from fpar._collectives.operands import Operands
from fpar._collectives.replay import replayable
from fpar._comm.signature import Signature
from fpar._devices.grid import Grid, with_axes
from fpar._devices.streams import current, synchronize
from fpar._devices.zeros import zeros_with_no_gradient, zeros_with_zero_gradient
from fpar._partition.weights import as_weight, normalized_weights
from fpar._trees import rows
from fpar._trees.leaves import is_array, is_integer
from fpar._trees.reductions import check_op, combine, mean_from_sum, summable, widened


@replayable
def psum(tree: Any, axis_name: Hashable = None) -> Any:
    """The sum over lanes, with the same bits in each. Its backward is `psum`.

    >>> fpar.pmap(fpar.psum, devices=["cpu"] * 3)(torch.tensor([1, 2, 3]))
    tensor([6, 6, 6])

    Args:
        tree: Tensors and numbers.
        axis_name: The axis to sum over, or a tuple of axes. It may be left out if the running map
            has only one. It may also name an axis of a map that encloses the running one.
    """
    return _reduce(Operands("psum", tree, axis_name), "sum")


@replayable
def pmean(tree: Any, axis_name: Hashable = None, *, weight: float | Tensor | None = None) -> Any:
    """The mean over lanes.

    >>> whole = lambda x: fpar.pmean(x.mean(), weight=len(x))
    >>> fpar.spmd(whole, devices=["cpu", "cpu"])(torch.tensor([0.0, 0.0, 3.0]))
    tensor([1., 1.])

    Args:
        tree: Tensors and numbers.
        axis_name: As in `psum`.
        weight: This lane's weight, a constant; by default all count alike. A lane of weight 0
            adds nothing, even if its value is NaN.
    """
    if weight is None:
        return _reduce(Operands("pmean", tree, axis_name), "mean")
    operands = Operands("pmean", tree, axis_name, "weight=...")
    rank, size = operands.communicator.rank, operands.communicator.size
    weights = operands.all_gather_object(as_weight(weight, "pmean", rank))
    shares = None if any(weights) else operands.lane.call.rows
    by_rows = shares and list(map(shares.__getitem__, operands.communicator.lanes))
    parts = normalized_weights(weights, by_rows, [1] * size)
    tensors = operands.tensors if parts[rank] else zeros_with_no_gradient(operands.tensors)
    terms = [tensor * parts[rank] for tensor in tensors]
    mean = lambda values: sum(part * value for part, value in zip(parts, values) if part)
    return operands.result(operands.all_reduce(terms), mean)


@replayable
def pmax(tree: Any, axis_name: Hashable = None) -> Any:
    """The largest over lanes, element by element. Lanes that tie share the gradient."""
    return _reduce(Operands("pmax", tree, axis_name), "max")


@replayable
def pmin(tree: Any, axis_name: Hashable = None) -> Any:
    """The smallest over lanes, element by element. Lanes that tie share the gradient."""
    return _reduce(Operands("pmin", tree, axis_name), "min")


@replayable
def all_reduce(tree: Any, axis_name: Hashable = None, *, op: str = "sum") -> Any:
    """Any of `reduce`'s operations over lanes, with the result in each.

    >>> xor = lambda x: fpar.all_reduce(x, op="xor")
    >>> fpar.pmap(xor, devices=["cpu", "cpu"])(torch.tensor([6, 3]))
    tensor([5, 5])
    """
    check_op(op, "all_reduce")
    return _reduce(Operands("all_reduce", tree, axis_name, f"op={op!r}"), op)


@replayable
def all_gather(tree: Any, axis_name: Hashable = None, *, dim: int = 0, tiled: bool = False) -> Any:
    """Every lane's tensors, in every lane. Its backward is `psum_scatter`.

    >>> whole = lambda x: fpar.all_gather(x, tiled=True)
    >>> fpar.spmd(whole, devices=["cpu", "cpu"], out_dims="stack")(torch.arange(3))
    tensor([[0, 1, 2],
            [0, 1, 2]])

    Args:
        tree: Tensors and numbers.
        axis_name: As in `psum`.
        dim: Where to stack them.
        tiled: Concatenate along `dim` instead, on which lanes may differ in length.
    """
    options = f"dim={dim}, tiled={bool(tiled)}"
    operands = Operands("all_gather", tree, axis_name, options, plain="convert")
    operands.check_dim("dim", dim, extra=0 if tiled else 1, uneven=tiled)
    return operands.result([_assemble(parts, dim, tiled) for parts in operands.all_gather()])


@replayable
def psum_scatter(
    tree: Any, axis_name: Hashable = None, *, dim: int = 0, tiled: bool = False
) -> Any:
    """This lane's part of the sum over lanes. Its backward is `all_gather`.

    >>> part = lambda: fpar.psum_scatter(torch.arange(3), tiled=True)
    >>> list(fpar.parallel_apply(part, devices=["cpu", "cpu"]))
    [tensor([0, 2]), tensor([4])]

    Args:
        tree: Tensors.
        axis_name: As in `psum`.
        dim: The dimension with one entry for each lane, which is removed.
        tiled: Split `dim` into `scatter`'s balanced pieces instead.
    """
    options = f"dim={dim}, tiled={bool(tiled)}"
    operands = Operands("psum_scatter", tree, axis_name, options, plain="convert")
    operands.check_dim("dim", dim, one_each=not tiled)
    columns = _divide(map(summable, operands.tensors), dim, tiled, operands.communicator.grid)
    return operands.result(operands.reduce_scatter(columns))


@replayable
def all_to_all(
    tree: Any,
    axis_name: Hashable = None,
    *,
    split_dim: int,
    concat_dim: int,
    tiled: bool = False,
    sizes: Sequence[int] | Tensor | None = None,
) -> Any:
    """Send part *j* to lane *j*, and join what arrives. Its backward swaps the two dimensions.

    >>> transpose = lambda row: fpar.all_to_all(row, split_dim=0, concat_dim=0)
    >>> fpar.pmap(transpose, devices=["cpu", "cpu"])(torch.tensor([[1, 2], [3, 4]]))
    tensor([[1, 3],
            [2, 4]])

    Args:
        tree: Tensors.
        axis_name: As in `psum`.
        split_dim: The dimension with one entry for each lane, which is removed.
        concat_dim: Where the parts that arrive are stacked.
        tiled: Split into balanced pieces and concatenate instead. Lanes may then differ in length
            along `concat_dim`.
        sizes: How many entries along `split_dim` go to each lane. Every lane gives its own sizes,
            so lanes may differ in length along `split_dim` too. It implies `tiled`.
    """
    tiled, has_sizes = bool(tiled) or sizes is not None, sizes is not None
    options = f"split_dim={split_dim}, concat_dim={concat_dim}, "
    options += "sizes=..." if has_sizes else f"tiled={tiled}"
    operands = Operands("all_to_all", tree, axis_name, options, plain="convert")
    operands.check_dim("split_dim", split_dim, one_each=not tiled, uneven=has_sizes)
    operands.check_dim("concat_dim", concat_dim, uneven=tiled)
    counts = _check_counts(operands, sizes, split_dim) if has_sizes else None
    everyone = range(operands.communicator.size)
    columns = _divide(operands.tensors, split_dim, tiled, operands.communicator.grid, counts)
    arrived = list(zip(*operands.all_to_all(columns, everyone, everyone)))
    for name, parts in zip(operands.names(), arrived) if has_sizes else ():
        lengths = [part.shape[split_dim] for part in parts]
        if (split_dim - concat_dim) % parts[0].ndim and len(set(lengths)) > 1:
            raise ValueError(
                f"{name} arrives in parts of {lengths} entries along split_dim={split_dim}, which "
                "cannot be joined along another dimension. Make concat_dim the same as split_dim."
            )
    return operands.result([_assemble(parts, concat_dim, tiled) for parts in arrived])


@replayable
def ppermute(tree: Any, axis_name: Hashable = None, *, perm: Iterable[tuple[int, int]]) -> Any:
    """What another lane sends here, or zeros if none does. Its backward is the reverse route.

    >>> shift = lambda x: fpar.ppermute(x, perm=[(0, 1), (1, 2)])
    >>> fpar.pmap(shift, devices=["cpu"] * 3)(torch.tensor([1, 2, 3]))
    tensor([0, 1, 2])

    The lanes' tensors must have the same dtypes, but their shapes may differ. A lane gets its
    sender's shapes, or zeros in its own.

    Args:
        tree: Tensors and numbers.
        axis_name: As in `psum`.
        perm: Pairs of source and destination lanes. No lane may be either one twice.
    """
    size = find_communicator("ppermute", running_lane("ppermute"), axis_name).size
    try:
        pairs = sorted((operator.index(source), operator.index(to)) for source, to in perm)
    except (TypeError, ValueError):
        raise TypeError(f"ppermute: perm must be pairs of ints, not {perm!r:.80}.") from None
    for lanes in zip(*pairs):
        if len(set(lanes)) < len(lanes) or not 0 <= min(lanes) <= max(lanes) < size:
            raise ValueError(
                f"ppermute: perm is {pairs}. Each lane, from 0 to {size - 1}, may be a source at "
                "most once and a destination at most once."
            )
    operands = Operands("ppermute", tree, axis_name, f"perm={pairs}", plain="convert")
    operands.signature, rank = operands.signature.without_shapes(), operands.communicator.rank
    to = [destination for source, destination in pairs if source == rank]
    senders = [source for source, destination in pairs if destination == rank]
    arrived = _send(operands, to, senders)[0]
    if operands.lane.on_ppermute is not None:
        operands.lane.on_ppermute(arrived)
    return operands.result(arrived if senders else zeros_with_zero_gradient(arrived))


@replayable
def pbroadcast(tree: Any, axis_name: Hashable = None, *, source: int = 0) -> Any:
    """The tree of lane `source`, in every lane. Its backward sums the gradients into that lane.

    >>> last = lambda x: fpar.pbroadcast(x, source=2)
    >>> fpar.pmap(last, devices=["cpu"] * 3)(torch.tensor([1, 2, 3]))
    tensor([3, 3, 3])
    """
    operands = Operands("pbroadcast", tree, axis_name, f"source={source}", plain="carry")
    size = operands.communicator.size
    if not is_integer(source) or not 0 <= source < size:
        error = ValueError if is_integer(source) else TypeError
        raise error(f"pbroadcast: source is {source!r}. Use a lane from 0 to {size - 1}.")
    return operands.result(_broadcast(operands, source), operator.itemgetter(source))


@replayable
def barrier(axis_name: Hashable = None) -> None:
    """Wait until every lane is here, and has finished the work that it gave its device."""
    lane = running_lane("barrier")
    communicator = find_communicator("barrier", lane, axis_name)
    for place in {place.stream: place for place in (lane.place, current(lane.device))}.values():
        synchronize(place)
    communicator.all_gather_object(Signature(with_axes("barrier", communicator.grid)), None)


def _reduce(operands: Operands, op: str) -> Any:
    tensors, size = operands.tensors, operands.communicator.size
    if op == "sum":
        return operands.result(operands.all_reduce(list(map(summable, tensors))), sum)
    if op == "mean":
        sums = operands.all_reduce(list(map(widened, tensors)))
        means = [mean_from_sum(total, size, like) for total, like in zip(sums, tensors)]
        return operands.result(means, lambda values: sum(values) / size)
    numbers = lambda values: combine(op, values, f"{operands.caller}: a leaf")
    reduced = lambda parts: list(map(combine, repeat(op), parts, operands.names()))
    if op == "prod":  # Its gradient depends on the factors, which each lane's backward must reach.
        return operands.result(reduced(operands.all_gather()), numbers)
    # Lane 0 reduces for all, so the work grows with the lanes and not with their square.
    senders = range(size) if operands.communicator.rank == 0 else []
    operands.tensors = reduced(zip(*_send(operands, [0], senders)))
    return operands.result(_broadcast(operands, 0), numbers)


def _broadcast(operands: Operands, source: int) -> list[Tensor]:
    communicator = operands.communicator
    receivers = range(communicator.size) if communicator.rank == source else []
    return _send(operands, receivers, [source])[0]


def _send(operands: Operands, to: Sequence[int], senders: Sequence[int]) -> list[list[Tensor]]:
    """Send the tensors to each lane of `to`, and return what each of `senders` sent here."""
    if not (to and senders):  # The lane sends to itself too, so that its backward meets the others.
        rank = operands.communicator.rank
        to, senders = [*to, rank], [*senders, rank]
    return operands.all_to_all([operands.tensors] * len(to), to, senders)


def _check_counts(operands: Operands, sizes: Any, dim: int) -> list[int]:
    """The user's `sizes` as a list, after checking that they divide every tensor along `dim`."""
    count = operands.communicator.size
    sizes = sizes.tolist() if isinstance(sizes, Tensor) or is_array(sizes) else sizes
    if not isinstance(sizes, Sequence) or not all(map(is_integer, sizes[: count + 1])):
        raise TypeError(f"all_to_all: sizes must be one int for each lane, not {sizes!r:.80}.")
    if len(sizes) != count or min(sizes) < 0:
        raise ValueError(
            f"{operands.signature.action}: sizes is {sizes!r:.80}, but there are {count} lanes. "
            "Pass a count from 0 up for each."
        )
    for name, tensor in zip(operands.names(), operands.tensors):
        if tensor.shape[dim] != sum(sizes):
            raise ValueError(
                f"{name} has {tensor.shape[dim]} entries along split_dim={dim}, but sizes "
                f"{list(sizes)} add up to {sum(sizes)}. Send each entry to exactly one lane."
            )
    return list(map(int, sizes))


def _divide(
    tensors: Iterable[Tensor], dim: int, tiled: bool, grid: Grid, sizes: list[int] | None = None
) -> list[list[Tensor]]:
    """Cut each tensor as `scatter` would, or by `sizes`, and return a column for each lane."""
    parts = [
        rows.cut(tensor, dim, sizes or grid.divide([tensor.shape[dim]], grid.axes))
        if tiled
        else tensor.unbind(dim)
        for tensor in tensors
    ]
    return [[leaf[lane] for leaf in parts] for lane in grid.lanes]


def _assemble(parts: Sequence[Tensor], dim: int, tiled: bool) -> Tensor:
    return rows.concatenate(parts, dim) if tiled else torch.stack(list(parts), dim)
