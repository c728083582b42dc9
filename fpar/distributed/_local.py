"""Make `Shards` of the rows that each process has loaded for itself."""

from __future__ import annotations

from typing import Any

from fpar._comm.moves import LocalMoves
from fpar._devices.discovery import devices
from fpar._devices.streams import lane_places
from fpar._partition.argument import Argument
from fpar._partition.delivery import Delivery
from fpar._partition.options import check_dims, plan_sizes
from fpar._shards import Shards, make_shards
from fpar._torch.compiling import eager
from fpar.distributed._devices import ProcessDevices
from fpar.distributed._job import process_index


@eager
def local(tree: Any, *, dim: Any = 0) -> Shards[Any]:
    """`Shards` of a batch of which each process has loaded only its own rows.

    >>> fpar.gather(fpar.distributed.local(torch.arange(5)))
    tensor([0, 1, 2, 3, 4])

    The batch is the processes' rows in order. They may differ in number, and some may have none.
    Nothing is sent. With no job this is `scatter`.

    Args:
        tree: This process's rows.
        dim: As in `scatter`.
    """
    dims = check_dims(dim, "local", "dim", (None, "items"))
    argument = Argument(tree, "local", "tree", dims, copy=True)
    everyone, connection = devices(), ProcessDevices.connection
    own = (connection.device,) if connection else everyone
    argument.check_resident_on(own)
    with LocalMoves("local", lane_places(own, None, "local")) as moves:
        sizes = plan_sizes(argument, moves, None, strict=False)
        trees = Delivery(argument, moves, sizes, guard=False).trees
        first = process_index()
        return make_shards({first + i: moves.from_lane(i, x) for i, x in trees.items()}, everyone)
