"""`fpar.prefetch`: start copying batches to the devices before they are needed."""

from __future__ import annotations

import contextlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from typing import Any, NamedTuple

import torch

from fpar._backends import Preparing, open_backend
from fpar._devices import streams
from fpar._devices.discovery import Devices
from fpar._mesh import local_lanes, resolve_mesh
from fpar._partition.argument import Argument
from fpar._partition.delivery import Delivery
from fpar._partition.options import IN_RULES, check_dims
from fpar._partition.partition import Role
from fpar._partition.sizes import Sizes, plan_partition
from fpar._shards import Shards, make_shards
from fpar._spans import span
from fpar._torch.compiling import eager
from fpar._torch.transforms import is_differentiated
from fpar._trees.leaves import is_array, is_integer
from fpar._trees.mapping import tree_leaves
from fpar._trees.structure import Prefix, flatten

_CALLER = "prefetch"


def prefetch(
    batches: Iterable[Any],
    devices: Devices | None = None,
    *,
    depth: int = 2,
    dim: Any = 0,
    sizes: Sizes | None = None,
) -> Iterable[Shards[Any]]:
    """Return an iterable of the batches as `Shards`, which copies them to the devices in advance.

    >>> batches = [torch.arange(3), torch.arange(3, 5)]
    >>> for shards in fpar.prefetch(batches, ["cpu", "cpu"]):
    ...     print([shard.tolist() for shard in shards])
    [[0, 1], [2]]
    [[3], [4]]

    Each batch is split as by `scatter`. Pass the `Shards` to `data_parallel`, or to the step from
    `grad_and_value`, in place of the batch. Do not unpack them: `for x, y in prefetch(...)` would
    give you lanes, not the fields of the batch.

    Copies to an accelerator go through pinned memory on a side stream, so they can overlap with
    the work on earlier batches. On CPU lanes, prefetching saves no time.

    The batches keep their order. The result has the same `len` as `batches`, and can be iterated
    again if `batches` can. If `batches` raises, you get the exception after the batches that came
    before it.

    Args:
        batches: A `DataLoader` or any other iterable. It is read in your own thread, and it may
            reuse its buffers from one batch to the next.
        devices: A list with one device for each shard, or a `Mesh`. The default is
            `fpar.devices()`.
        depth: How many batches to read ahead of the one in use.
        dim: How to split each batch. An int splits a tensor along that dimension, `None` gives
            every device all of it, and `"items"` splits a list. As in `scatter`, it may also be
            `Dims`, or a container with a rule for each part of the batch.
        sizes: The number of rows for each device, or a function that computes that list from the
            total number of rows. By default the rows are split as evenly as possible.
    """
    if not isinstance(batches, Iterable) and not hasattr(batches, "__getitem__"):
        raise TypeError(
            f"{_CALLER}: batches must be an iterable such as a DataLoader, not a "
            f"{type(batches).__name__}."
        )
    if not is_integer(depth) or depth < 1:
        error = ValueError if is_integer(depth) else TypeError
        raise error(f"{_CALLER}: depth is {depth!r:.60}. Use a positive int.")
    lanes = resolve_mesh(devices, _CALLER)
    dims = check_dims(dim, _CALLER, "dim", IN_RULES)
    kind = _SizedBatches if isinstance(batches, Sized) else _Batches
    return kind(batches, depth, lambda batch: _send(batch, lanes, dims, sizes))


class _InFlight(NamedTuple):
    """A batch whose copies to the devices may not have finished."""

    shards: Shards[Any]
    copied: dict[torch.device, streams.Event]  # For each accelerator, the end of its copies.

    def receive(self) -> Shards[Any]:
        """Return the shards, made safe to use on the caller's current streams."""
        tensors = tree_leaves(self.shards) if self.copied else []
        for device, event in self.copied.items():
            place = streams.current(device)
            event.make_wait(place)  # Waiting for the stream would also wait for later batches.
            streams.record(tensors, place)
        return self.shards


class _Batches:
    """The iterable that `prefetch` returns.

    It reads ahead on the caller's thread. A background thread would share the global random
    generator with the training loop, so that neither would be reproducible, and it would reorder a
    job's messages. Accelerators copy in the background without one.
    """

    def __init__(self, batches: Any, depth: int, send: Callable[[Any], _InFlight]) -> None:
        self._batches, self._depth, self._send = batches, depth, send

    def __iter__(self) -> Iterator[Shards[Any]]:
        source = map(self._send, self._batches)
        pending: deque[_InFlight] = deque()
        failures: list[Exception] = []
        while True:
            try:
                pending.append(next(source))
            except StopIteration:
                break
            except Exception as error:
                failures.append(error)
                break
            if len(pending) > self._depth:
                yield pending.popleft().receive()
        while pending:
            yield pending.popleft().receive()
        if failures:
            # The traceback refers to this frame, so a variable that held the error would form a
            # cycle.
            raise failures.pop()


class _SizedBatches(_Batches):
    def __len__(self) -> int:
        return len(self._batches)


@eager
def _send(
    batch: Any, devices: Sequence[torch.device], dims: Prefix, sizes: Sizes | None
) -> _InFlight:
    """Start scattering one batch."""
    with Preparing(_CALLER, devices):
        argument = Argument(batch, _CALLER, "batch", dims, copy=True)
    # A tensor that is already on an accelerator, or that autograd tracks, must stay on the caller's
    # streams.
    use_side_streams = all(
        tensor.is_cpu and not is_differentiated(tensor) for tensor in tree_leaves(batch)
    )
    places = {
        i: streams.side_place(devices[i], streams.PREFETCH)
        if use_side_streams
        else streams.current(devices[i])
        for i in local_lanes(devices)
    }
    lane_streams = [places[i].stream if i in places else None for i in range(len(devices))]
    with span("move", _CALLER), contextlib.ExitStack() as stack:
        # A back end synchronises with the current streams on entry and on exit. Making the side
        # streams current keeps the caller's streams out of that.
        for place in places.values():
            stack.enter_context(streams.on(place))
        backend = stack.enter_context(open_backend(_CALLER, devices, lane_streams, [argument]))
        partition = plan_partition(argument, backend, backend.grid, Role.TREE, sizes)
        trees = Delivery(argument, backend, partition).trees
    trees = {i: _copy_arrays(tree) for i, tree in trees.items()}
    shards = make_shards(trees, backend.devices, argument.layout(partition))
    return _InFlight(shards, {p.device: streams.Event(p) for p in places.values() if p.stream})


def _copy_arrays(tree: Any) -> Any:
    """Copy the tree's NumPy arrays.

    `scatter` does not copy an array that it does not split, but the loader may reuse its memory.
    """
    leaves, _, structure = flatten(tree, _CALLER, "batch")
    if not any(map(is_array, leaves)):
        return tree
    return structure.build([leaf.copy() if is_array(leaf) else leaf for leaf in leaves])
