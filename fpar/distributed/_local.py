"""Make `Shards` of the rows that each process has loaded for itself."""

from __future__ import annotations

from typing import Any

from fpar._comm.moves import LocalMoves
from fpar._devices.discovery import Devices
from fpar._devices.streams import lane_places
from fpar._mesh import flat_devices, grid_of, local_lanes, resolve_mesh
from fpar._partition.argument import Argument
from fpar._partition.delivery import Delivery
from fpar._partition.options import IN_RULES, check_dims
from fpar._partition.partition import Role
from fpar._partition.sizes import plan_partition
from fpar._shards import Shards, make_shards
from fpar._torch.compiling import eager
from fpar.distributed._devices import ProcessDevices


@eager
def local(tree: Any, devices: Devices | None = None, *, dim: Any = 0) -> Shards[Any]:
    """Return `Shards` of a batch for which each process has loaded only its own rows.

    >>> shards = fpar.distributed.local(torch.arange(5))
    >>> fpar.gather(shards).tolist()
    [0, 1, 2, 3, 4]

    Call this in every process, and pass the result wherever you would pass the whole batch. The
    whole batch is the rows of process 0, followed by those of process 1, and so on. The processes
    may have different numbers of rows, and some may have none.

    Each process copies its rows to its own device, and sends nothing to the others. If there is no
    job, `local` splits the rows over this machine's devices, as `scatter` does.

    Args:
        tree: A tensor or a pytree with this process's rows. On a mesh, it is the block that
            `scatter` would give to this process. Processes that differ only along an axis that
            does not split the batch must therefore load the same rows.
        devices: The job's devices, which is the default, or a `Mesh` of them.
        dim: Where the rows are. An int names a tensor's dimension, `"items"` is for a list that
            has one item for each row, and `None` is for a value that has no rows. On a mesh, `Dims`
            gives a rule for each axis. Pass one rule for the whole pytree, or a container with a
            rule for each part.
    """
    dims = check_dims(dim, "local", "dim", IN_RULES)
    argument = Argument(tree, "local", "tree", dims, copy=True)
    everyone = resolve_mesh(devices, "local")
    own, grid, lanes = flat_devices(everyone), grid_of(everyone), local_lanes(everyone)
    in_job = isinstance(own, ProcessDevices)
    if in_job:  # The tree is delivered to one lane, along axes that all have size 1.
        # A process that is not among the devices has lane 0, but must not use that lane's card.
        connection = ProcessDevices.connection
        device = connection.device if connection else own[lanes[0]]
        own, grid = (device,), grid._replace(sizes=(1,) * len(grid.sizes))
    with LocalMoves("local", lane_places(own, None, "local"), grid) as moves:
        argument.check_resident_on(moves.devices)
        partition = plan_partition(argument, moves, grid, Role.TREE)
        trees = Delivery(argument, moves, partition, guard=False).trees
        values = {lanes[i]: moves.from_lane(i, tree) for i, tree in trees.items()}
    if not grid.is_mesh:
        return make_shards(values, everyone)
    layout = argument.layout(partition)
    return make_shards(values, everyone, layout.as_block(len(everyone)) if in_job else layout)
