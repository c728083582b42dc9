"""The running map as a lane sees it."""

from __future__ import annotations

from collections.abc import Hashable

from fpar._collectives.replay import replayable
from fpar._lanes.lane import Lane, current_lane
from fpar._torch.graph import backward_id


@replayable
def axis_index(axis_name: Hashable = None) -> int:
    """This lane's number, from 0.

    >>> list(fpar.parallel_apply(fpar.axis_index, devices=["cpu"] * 3))
    [0, 1, 2]
    """
    return running_lane("axis_index", axis_name).communicator.rank


@replayable
def axis_size(axis_name: Hashable = None) -> int:
    """The number of lanes that are running. Those skipped for want of rows do not count."""
    return running_lane("axis_size", axis_name).communicator.size


@replayable
def row_offset(axis_name: Hashable = None) -> int:
    """The index in the whole batch of this lane's first row.

    >>> fpar.spmd(lambda x: fpar.row_offset(), devices=["cpu"] * 3, out_dims="stack")(torch.ones(7))
    tensor([0, 3, 5])
    """
    lane = running_lane("row_offset", axis_name)
    return sum(lane.call.known_rows("row_offset")[: lane.communicator.rank]) + lane.rows_done


def running_lane(caller: str, axis_name: Hashable, collective: bool = False) -> Lane:
    """The lane that called `caller`, after checking the axis and that collectives may be used."""
    lane = current_lane()
    if lane is None and backward_id() >= 0:
        raise RuntimeError(
            f"{caller}: called outside a map, from a backward that runs after the map has "
            "returned, so there are no lanes to meet. Use fpar.grad_and_value, which runs backward "
            "inside the lanes."
        )
    if lane is None:
        raise RuntimeError(
            f"{caller}: called outside a map. It works only in a function that spmd, pmap, "
            "data_parallel, grad_and_value or parallel_apply is running, in the lane's own thread."
        )
    if axis_name is not None and axis_name != lane.call.axis_name:
        raise ValueError(
            f"{caller}: axis_name is {axis_name!r:.60}, but the innermost running map's is "
            f"{lane.call.axis_name!r}. Use that, or leave it out."
        )
    if collective and lane.call.no_collectives:
        raise RuntimeError(
            f"{caller}: collectives cannot be used here: {lane.call.no_collectives}."
        )
    return lane
