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
from fpar._partition.sizes import as_sizes
from fpar._partition.weights import as_weight, normalized_weights
from fpar._trees import rows
from fpar._trees.leaves import is_integer
from fpar._trees.reductions import check_op, combine, mean_from_sum, summable, widened


@replayable
def psum(tree: Any, axis_name: Hashable = None) -> Any:
    """Return the sum of `tree` over all lanes. Every lane gets exactly the same result.

    >>> fpar.pmap(fpar.psum, devices=["cpu"] * 3)(torch.tensor([1, 2, 3]))
    tensor([6, 6, 6])

    This is a *collective*. Call it inside a function that `spmd`, `pmap`, `data_parallel`,
    `grad_and_value` or `parallel_apply` is running. All lanes (the entries of `devices`) must make
    the same collective calls in the same order.

    The backward of `psum` is `psum`. A gradient that you take inside a lane is therefore that of
    the sum of all the lanes' outputs, as in `jax.pmap`.

    Args:
        tree: A tensor, a Python number, or a pytree of them. Its structure, shapes and dtypes must
            be the same in every lane. Numbers stay numbers, so `psum(len(x))` counts the rows.
        axis_name: The name of the axis to sum over, or a tuple of names. It is required on a
            `Mesh` with several axes. In nested calls, it may name an axis of an outer call.
    """
    return _reduce(Operands("psum", tree, axis_name), "sum")


@replayable
def pmean(tree: Any, axis_name: Hashable = None, *, weight: float | Tensor | None = None) -> Any:
    """Return the mean of `tree` over all lanes. Every lane gets the result.

    >>> fpar.pmap(fpar.pmean, devices=["cpu", "cpu"])(torch.tensor([1.0, 3.0]))
    tensor([2., 2.])

    By default all lanes count equally. To average means that were taken over uneven shards, give
    each lane its number of rows as its weight:

    >>> whole = lambda x: fpar.pmean(x.mean(), weight=len(x))
    >>> fpar.spmd(whole, devices=["cpu", "cpu"])(torch.tensor([0.0, 0.0, 3.0]))
    tensor([1., 1.])

    This is a collective like `psum`, so every lane must call it.

    Args:
        tree: A tensor, a Python number, or a pytree of them, with the same shapes in every lane.
        axis_name: The name of the axis to average over, or a tuple of names. It is required on a
            `Mesh` with several axes.
        weight: This lane's weight. It must be a single number that is not negative and is not
            being differentiated. A lane of weight 0 adds nothing, even if its value is NaN.
    """
    if weight is None:
        return _reduce(Operands("pmean", tree, axis_name), "mean")
    operands = Operands("pmean", tree, axis_name, "weight=...")
    operands.note_sum(is_mean=True)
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
    """Return the element-wise maximum of `tree` over all lanes. Every lane gets the result.

    >>> fpar.pmap(fpar.pmax, devices=["cpu"] * 3)(torch.tensor([1, 3, 2]))
    tensor([3, 3, 3])

    This is a collective like `psum`, so every lane must call it. The gradient goes to the lane
    that had the maximum, and lanes that tie share it. If any lane has NaN, the result is NaN.

    Args:
        tree: A tensor, a Python number, or a pytree of them, with the same shapes in every lane.
        axis_name: The name of the axis to reduce over, or a tuple of names. It is required on a
            `Mesh` with several axes.
    """
    return _reduce(Operands("pmax", tree, axis_name), "max")


@replayable
def pmin(tree: Any, axis_name: Hashable = None) -> Any:
    """Return the element-wise minimum of `tree` over all lanes. Every lane gets the result.

    >>> fpar.pmap(fpar.pmin, devices=["cpu"] * 3)(torch.tensor([2, 1, 3]))
    tensor([1, 1, 1])

    This is a collective like `psum`, so every lane must call it. The gradient goes to the lane
    that had the minimum, and lanes that tie share it. If any lane has NaN, the result is NaN.

    Args:
        tree: A tensor, a Python number, or a pytree of them, with the same shapes in every lane.
        axis_name: The name of the axis to reduce over, or a tuple of names. It is required on a
            `Mesh` with several axes.
    """
    return _reduce(Operands("pmin", tree, axis_name), "min")


@replayable
def all_reduce(tree: Any, axis_name: Hashable = None, *, op: str = "sum") -> Any:
    """Return `tree` combined element by element over all lanes. Every lane gets the result.

    >>> xor = lambda x: fpar.all_reduce(x, op="xor")
    >>> fpar.pmap(xor, devices=["cpu", "cpu"])(torch.tensor([6, 3]))
    tensor([5, 5])

    This is the general form of `psum`, `pmean`, `pmax` and `pmin`. It is a collective, so every
    lane must call it. Unlike `torch.distributed.all_reduce`, it does not modify its input.

    Args:
        tree: A tensor, a Python number, or a pytree of them, with the same shapes in every lane.
        axis_name: The name of the axis to reduce over, or a tuple of names. It is required on a
            `Mesh` with several axes.
        op: One of `"sum"`, `"mean"`, `"max"`, `"min"` and `"prod"`, or the bitwise `"and"`, `"or"`
            and `"xor"`.
    """
    check_op(op, "all_reduce")
    return _reduce(Operands("all_reduce", tree, axis_name, f"op={op!r}"), op)


@replayable
def all_gather(tree: Any, axis_name: Hashable = None, *, dim: int = 0, tiled: bool = False) -> Any:
    """Return the tensors of all lanes, stacked or concatenated. Every lane gets the result.

    >>> whole = lambda x: fpar.all_gather(x, tiled=True)
    >>> fpar.spmd(whole, devices=["cpu", "cpu"], out_dims="stack")(torch.arange(3))
    tensor([[0, 1, 2],
            [0, 1, 2]])

    The tensors come in the order of the lanes. This is a collective like `psum`, so every lane
    must call it. Its backward is `psum_scatter`, so each lane gets the gradient for its own part.

    Args:
        tree: A tensor, a Python number, or a pytree of them. Numbers become tensors.
        axis_name: The name of the axis to gather over, or a tuple of names. It is required on a
            `Mesh` with several axes.
        dim: The dimension along which to join the lanes' tensors.
        tiled: If false, the tensors are stacked, so `dim` is a new dimension with one entry for
            each lane. If true, they are concatenated, and their lengths along `dim` may differ.
    """
    options = f"dim={dim}, tiled={bool(tiled)}"
    operands = Operands("all_gather", tree, axis_name, options, plain="convert")
    operands.check_dim("dim", dim, extra=0 if tiled else 1, uneven=tiled)
    if dim == 0:
        operands.note_exchange(is_gather=True)
    return operands.result([_assemble(parts, dim, tiled) for parts in operands.all_gather()])


@replayable
def psum_scatter(
    tree: Any, axis_name: Hashable = None, *, dim: int = 0, tiled: bool = False
) -> Any:
    """Sum `tree` over all lanes, split the sum, and return this lane's part of it.

    >>> part = lambda: fpar.psum_scatter(torch.arange(3), tiled=True)
    >>> list(fpar.parallel_apply(part, devices=["cpu", "cpu"]))
    [tensor([0, 2]), tensor([4])]

    This is also known as reduce-scatter. It is a collective like `psum`, so every lane must call
    it. Its backward is `all_gather`.

    Args:
        tree: A tensor or a pytree of tensors, with the same shapes in every lane.
        axis_name: The name of the axis to sum over, or a tuple of names. It is required on a
            `Mesh` with several axes.
        dim: The dimension along which to split the sum.
        tiled: If false, `dim` must have one entry for each lane. Lane *i* gets entry *i*, with
            that dimension removed. If true, `dim` may have any length, and it is split as evenly
            as possible, as `scatter` would split it.
    """
    options = f"dim={dim}, tiled={bool(tiled)}"
    operands = Operands("psum_scatter", tree, axis_name, options, plain="convert")
    operands.check_dim("dim", dim, one_each=not tiled)
    operands.note_sum()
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
    """Split `tree`, send part *j* to lane *j*, and return the parts that arrive here, joined.

    >>> transpose = lambda row: fpar.all_to_all(row, split_dim=0, concat_dim=0)
    >>> fpar.pmap(transpose, devices=["cpu", "cpu"])(torch.tensor([[1, 2], [3, 4]]))
    tensor([[1, 3],
            [2, 4]])

    With `sizes`, the parts can have any lengths. Here each lane sends one entry to lane 0, and two
    to lane 1:

    >>> send = lambda x: fpar.all_to_all(x, split_dim=0, concat_dim=0, sizes=[1, 2])
    >>> list(fpar.parallel_apply(send, fpar.scatter(torch.arange(6), ["cpu", "cpu"])))
    [tensor([0, 3]), tensor([1, 2, 4, 5])]

    The parts are joined in the order of their senders. This is a collective like `psum`, so every
    lane must call it. Its backward is an `all_to_all` with the two dimensions swapped.

    Args:
        tree: A tensor or a pytree of tensors.
        axis_name: The name of the axis to exchange over, or a tuple of names. It is required on a
            `Mesh` with several axes.
        split_dim: The dimension along which to split this lane's tensors.
        concat_dim: The dimension along which to join the parts that arrive.
        tiled: If false, `split_dim` must have one entry for each lane. That dimension is removed,
            and the parts are stacked. If true, `split_dim` is split as evenly as possible, and the
            parts are concatenated. The lanes' lengths along `concat_dim` may then differ.
        sizes: The number of entries along `split_dim` to send to each lane. Every lane gives its
            own list, so the lanes' lengths along `split_dim` may differ too. It implies `tiled`.
    """
    tiled, has_sizes = bool(tiled) or sizes is not None, sizes is not None
    options = f"split_dim={split_dim}, concat_dim={concat_dim}, "
    options += "sizes=..." if has_sizes else f"tiled={tiled}"
    operands = Operands("all_to_all", tree, axis_name, options, plain="convert")
    operands.note_exchange()
    operands.check_dim("split_dim", split_dim, one_each=not tiled, uneven=has_sizes)
    operands.check_dim("concat_dim", concat_dim, uneven=tiled)
    counts = _check_sizes(operands, sizes, split_dim) if has_sizes else None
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
    """Send `tree` to another lane, and return what this lane receives.

    >>> shift = lambda x: fpar.ppermute(x, perm=[(0, 1), (1, 2)])
    >>> fpar.pmap(shift, devices=["cpu"] * 3)(torch.tensor([1, 2, 3]))
    tensor([0, 1, 2])

    A lane that receives nothing gets zeros in the shapes of its own `tree`. This is a collective
    like `psum`, so every lane must call it, even one that `perm` does not mention. Its backward
    sends the gradients in the opposite direction.

    Args:
        tree: A tensor, a Python number, or a pytree of them. Numbers become tensors. The dtypes
            must be the same in every lane, but the shapes may differ.
        axis_name: The name of the axis to send along, or a tuple of names. It is required on a
            `Mesh` with several axes.
        perm: A list of `(source, destination)` pairs, in which lanes are numbered as by
            `axis_index`. A lane may be a source at most once, and a destination at most once.
            Every lane must pass the same pairs.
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
    """Return the `tree` that lane `source` passed. Every lane gets the result.

    >>> last = lambda x: fpar.pbroadcast(x, source=2)
    >>> fpar.pmap(last, devices=["cpu"] * 3)(torch.tensor([1, 2, 3]))
    tensor([3, 3, 3])

    This is a collective like `psum`, so every lane must call it. In backward, lane `source` gets
    the sum of all the lanes' gradients.

    Args:
        tree: A tensor or a pytree, which may also hold numbers and strings. The other lanes must
            pass the same structure, shapes and dtypes, although their values are ignored.
        axis_name: The name of the axis to broadcast along, or a tuple of names. It is required on
            a `Mesh` with several axes.
        source: The lane whose values are sent, numbered as by `axis_index`.
    """
    operands = Operands("pbroadcast", tree, axis_name, f"source={source}", plain="carry")
    size = operands.communicator.size
    if not is_integer(source) or not 0 <= source < size:
        error = ValueError if is_integer(source) else TypeError
        raise error(f"pbroadcast: source is {source!r}. Use a lane from 0 to {size - 1}.")
    return operands.result(_broadcast(operands, source), operator.itemgetter(source))


@replayable
def barrier(axis_name: Hashable = None) -> None:
    """Wait until every lane has reached this call, and its device has finished its earlier work.

    >>> arrived = []
    >>> def count():
    ...     arrived.append(fpar.axis_index())
    ...     fpar.barrier()
    ...     return len(arrived)
    >>> list(fpar.parallel_apply(count, devices=["cpu"] * 3))
    [3, 3, 3]

    This is a collective like `psum`, so every lane must call it. The other collectives need no
    barrier before or after them.

    Args:
        axis_name: The name of the axis whose lanes to wait for, or a tuple of names. It is
            required on a `Mesh` with several axes.
    """
    lane = running_lane("barrier")
    communicator = find_communicator("barrier", lane, axis_name)
    for place in {place.stream: place for place in (lane.place, current(lane.device))}.values():
        synchronize(place)
    communicator.all_gather_object(Signature(with_axes("barrier", communicator.grid)), None)


def _reduce(operands: Operands, op: str) -> Any:
    tensors, size = operands.tensors, operands.communicator.size
    if op == "sum":
        operands.note_sum()
        return operands.result(operands.all_reduce(list(map(summable, tensors))), sum)
    if op == "mean":
        operands.note_sum(is_mean=True)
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


def _check_sizes(operands: Operands, sizes: Any, dim: int) -> list[int]:
    """The user's `sizes` as a list, after checking that they divide every tensor along `dim`."""
    count = operands.communicator.size
    sizes = as_sizes(sizes, count, "all_to_all", "lane")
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
