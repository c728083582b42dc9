"""Check that the lanes which hold the same rows of a batch agree with each other.

On an accelerator, the error comes from a later call, so that this one does not wait for the device.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import compress

import torch
from torch import Tensor

from fpar._alerts import when_known
from fpar._comm.backend import Backend
from fpar._devices import streams
from fpar._lanes.state.compare import checksum
from fpar._mesh import Mesh
from fpar._partition.delivery import Delivery
from fpar._partition.partition import Partition
from fpar._shards import layout_of
from fpar._torch.context import without_modes
from fpar._torch.transforms import untransformed, unwrapped
from fpar._trees.dims import first_rule
from fpar._trees.mapping import tree_leaves
from fpar._trees.reductions import agree


def check_agreement(
    backend: Backend, partition: Partition, values: Sequence[Tensor], message: Callable[[str], str]
) -> None:
    """Raise unless the lanes' 0-d values agree, to rounding, along each of the replica axes.

    Args:
        message: Makes the error's text from the name of the axis.
    """
    grid, axes = partition.grid, partition.replica_axes
    each = torch.stack(list(values)).view(grid.sizes)
    differ = [~agree(each, each.narrow(axis, 0, 1)).all() for axis in axes]

    def report(differ: list[bool], late: bool) -> None:
        for axis in compress(axes, differ):
            when = " This was found in an earlier call, whose results are wrong." if late else ""
            raise ValueError(f"{backend.caller}: {message(repr(grid.names[axis]))}{when}")

    with untransformed():  # Under vmap, each flag has a value for every entry of that batch.
        flags = torch.stack([torch.func.debug_unwrap(flag).any() for flag in differ])
        when_known(flags, report, wait=backend.is_distributed)


def check_same_rows(backend: Backend, partition: Partition, batch: Delivery) -> None:
    """Raise if resident rows that fpar did not copy along the replica axes differ along them."""
    argument = batch.argument
    for position, shards in argument.shards():
        layout = layout_of(shards)
        was_arranged = type(shards.devices) is Mesh and not (layout and layout.is_local)
        if was_arranged or first_rule(argument.plan.dims[position]) is None:
            continue
        with without_modes():
            parts = {}
            for lane, place in backend.places.items():
                with streams.on(place):
                    tensors = tree_leaves(batch.leaves[lane][position])
                    sums = [checksum(unwrapped(tensor), place.device) for tensor in tensors]
                    parts[lane] = [
                        sum(sums, torch.zeros((), dtype=torch.long, device=place.device))
                    ]
            sums = [total for (total,) in backend.gather(parts, backend.output_device)]
            check_agreement(backend, partition, sums, _rows_message(argument.path(position)))


def _rows_message(path: str) -> Callable[[str], str]:
    return lambda axis: (
        f"{path} differs along the axis {axis}, but the lanes along it must hold the same rows. "
        "Load the same rows in each of them. If that axis splits the batch too, say so with Dims "
        "in fpar.scatter or fpar.distributed.local, and pass the mesh there."
    )
