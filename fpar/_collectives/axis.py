"""The axes of the running maps as a lane sees them."""

from __future__ import annotations

import functools
from collections.abc import Hashable

from fpar._collectives.nested import OuterCommunicator, ProductCommunicator
from fpar._collectives.replay import replayable
from fpar._comm.communicator import Communicator
from fpar._devices.grid import Axes, Grid
from fpar._lanes.lane import Lane, current_lane
from fpar._partition.extents import all_cuts
from fpar._shards import layout_of
from fpar._torch.graph import backward_id

# This stands for the batch axes of the innermost map, whatever their names are.
BATCH_AXES = object()


@replayable
def axis_index(axis_name: Hashable = None) -> int:
    """Return this lane's position along an axis, counting from 0.

    >>> list(fpar.parallel_apply(fpar.axis_index, devices=["cpu"] * 3))
    [0, 1, 2]

    Call it inside a function that fpar is running. It corresponds to the rank in
    `torch.distributed`. It is not a collective, so the other lanes need not call it.

    Args:
        axis_name: The name of the axis, or a tuple of names. It is required on a `Mesh` with
            several axes. For a tuple, the lanes are numbered with the last name changing fastest.
    """
    return find_communicator("axis_index", running_lane("axis_index"), axis_name, False).rank


@replayable
def axis_size(axis_name: Hashable = None) -> int:
    """Return the number of lanes along an axis.

    >>> list(fpar.parallel_apply(fpar.axis_size, devices=["cpu"] * 3))
    [3, 3, 3]

    Call it inside a function that fpar is running. It corresponds to the world size in
    `torch.distributed`. `data_parallel` and `grad_and_value` skip lanes that would get no rows,
    and those lanes are not counted.

    Args:
        axis_name: The name of the axis, or a tuple of names, whose sizes are then multiplied. It
            is required on a `Mesh` with several axes.
    """
    return find_communicator("axis_size", running_lane("axis_size"), axis_name, False).size


@replayable
def row_offset(axis_name: Hashable = None) -> int:
    """Return the index, within the whole batch, of this lane's first row.

    >>> fpar.spmd(lambda x: fpar.row_offset(), devices=["cpu"] * 3, out_dims="stack")(torch.ones(7))
    tensor([0, 3, 5])

    Call it inside a function that fpar is running, for example to find this lane's own rows in
    the result of `all_gather`. `axis_index() * len(x)` gives the wrong answer on uneven shards.

    Args:
        axis_name: This is needed only in nested calls. The name of one of an outer call's axes
            selects that call's batch. The default is the batch of the innermost call.
    """
    lane = running_lane("row_offset")
    if axis_name is not None:
        names = _names("row_offset", lane, axis_name)
        while names[0] not in lane.call.grid.names and lane.call.parent:
            lane = lane.call.parent
    lane.call.known_rows("row_offset")
    return lane.call.partition.row_offset(lane.index) + lane.rows_done


def running_lane(caller: str) -> Lane:
    """The lane that called `caller`."""
    lane = current_lane()
    if lane is None and backward_id() >= 0:
        raise RuntimeError(
            f"{caller}: called outside a map, in a backward pass that runs after the lanes have "
            "finished. Use fpar.grad_and_value, which runs backward inside the lanes."
        )
    if lane is None:
        raise RuntimeError(
            f"{caller}: called outside a map. Call it inside a function that you pass to spmd, "
            "pmap, data_parallel, grad_and_value or parallel_apply, and not from a thread that "
            "this function starts."
        )
    return lane


def find_communicator(
    caller: str, lane: Lane, axis_name: Hashable, collective: bool = True
) -> Communicator:
    """The lane's communicator for the user's `axis_name`.

    Args:
        collective: Whether the lanes are going to meet, which they cannot always do.
    """
    grid = lane.call.grid
    if axis_name is BATCH_AXES:
        if len(grid.sizes) > 1:
            _check_batch_axes(caller, lane)
        return _own_axes(caller, lane, lane.call.partition.batch_axes, collective)
    if axis_name is not None:
        return _named_axes(caller, lane, _names(caller, lane, axis_name), collective)
    if len(grid.sizes) > 1:
        raise ValueError(
            f"{caller}: the mesh has the axes {grid.describe()}, so axis_name must say which to "
            f"use. Pass one name, such as {grid.names[-1]!r}, or a tuple of names."
        )
    return _own_axes(caller, lane, (0,), collective)


def _check_batch_axes(caller: str, lane: Lane) -> None:
    """Raise if the arguments are split, but not along the axis that counts as the batch's."""
    call = lane.call
    if call.partition.blocks or not call.partition.batch_axes:
        return
    layouts = [layout_of(shards) for argument in call.arguments for _, shards in argument.shards()]
    split = {axis for axes, _ in all_cuts(call.arguments, call.partition) for axis in axes}
    if split and 0 not in split and None not in layouts:
        raise ValueError(
            f"{caller}: this call takes the batch to be along the mesh's first axis, "
            f"{call.grid.describe((0,))}, but the arguments are split only along "
            f"{call.grid.describe(tuple(sorted(split)))}. Put the batch's axis first in the mesh, "
            "or use data_parallel."
        )


def _names(caller: str, lane: Lane, axis_name: Hashable) -> tuple[Hashable, ...]:
    """The user's `axis_name` as a tuple, after checking that running maps have those axes."""
    names = tuple(axis_name) if isinstance(axis_name, tuple | list) else (axis_name,)
    known, outer = lane.call.grid.names, lane.call.parent
    while outer is not None:
        known, outer = outer.call.grid.names + known, outer.call.parent
    for i, name in enumerate(names):
        if name is None or name not in known:
            named = tuple(dict.fromkeys(name for name in known if name is not None))
            remedy = "The axis of the current call has no name, so leave axis_name out."
            if named:
                remedy = f"Use one of these axes: {', '.join(map(repr, named))}."
            raise ValueError(
                f"{caller}: axis_name is {name!r:.60}, which is not the name of an axis. {remedy}"
            )
        if name in names[:i]:
            raise ValueError(f"{caller}: axis_name has the axis {name!r} twice. Name it once.")
    if not names:
        raise ValueError(f"{caller}: axis_name is empty. Name at least one axis.")
    return names


def _named_axes(
    caller: str, lane: Lane, names: tuple[Hashable, ...], collective: bool
) -> Communicator:
    grid, parent = lane.call.grid, lane.call.parent
    axes, outer_names = _look_up(grid, names)
    if not outer_names or parent is None:
        return _own_axes(caller, lane, axes, collective)
    outer = OuterCommunicator(
        _own_axes(caller, lane, grid.axes, collective),
        _named_axes(caller, parent, outer_names, collective),
    )
    if not axes:
        return outer
    own = _own_axes(caller, lane, axes, collective)
    return ProductCommunicator(outer, own, tuple(map((outer_names + own.grid.names).index, names)))


@functools.lru_cache(maxsize=256)
def _look_up(grid: Grid, names: tuple[Hashable, ...]) -> tuple[Axes, tuple[Hashable, ...]]:
    """The grid's axes that have these names, and the names that it does not have."""
    axes = tuple(grid.names.index(name) for name in names if name in grid.names)
    return axes, tuple(name for name in names if name not in grid.names)


def _own_axes(caller: str, lane: Lane, axes: Axes, collective: bool) -> Communicator:
    call = lane.call
    if collective and call.has_micro_batch and not set(axes).isdisjoint(call.partition.row_axes):
        where = f"over {call.grid.describe(axes)}" if call.grid.is_mesh else "here"
        raise RuntimeError(
            f"{caller}: collectives cannot be used {where}: with micro_batch, a lane has "
            "only a part of its shard at a time. Leave micro_batch out, or remove the collective."
        )
    return lane.communicator_over(axes)
