"""Check that the lanes which hold the same rows of a batch agree with each other.

On an accelerator, the error comes from a later call, so that this one does not wait for the device.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from fpar._alerts import when_known
from fpar._comm.backend import Backend
from fpar._devices import streams
from fpar._devices.grid import Axes
from fpar._lanes.state.compare import checksum
from fpar._mesh import Mesh
from fpar._partition.delivery import Delivery
from fpar._shards import layout_of
from fpar._torch.context import without_modes
from fpar._torch.transforms import untransformed, unwrapped
from fpar._trees.dims import first_rule
from fpar._trees.mapping import tree_leaves
from fpar._trees.reductions import agree


def compare_lanes(
    backend: Backend, values: Sequence[Tensor], axes: Axes, report: Callable[[str, bool], None]
) -> None:
    """Find out whether the lanes' 0-d values agree, to rounding, along each of the axes.

    Args:
        report: Called for each axis, with its name and whether they agree. It may raise.
    """
    grid = backend.grid
    each = torch.stack(list(values)).view(grid.sizes)
    agreed = [agree(each, each.narrow(axis, 0, 1)).all() for axis in axes]

    def report_each(flags: list[bool], late: bool) -> None:
        try:
            for axis, flag in zip(axes, flags):
                report(repr(grid.names[axis]), flag)
        except ValueError as error:
            when = " This was found in an earlier call, whose results are wrong." if late else ""
            raise ValueError(f"{backend.caller}: {error}{when}") from None

    with untransformed():  # Under vmap, each flag has a value for every entry of that batch.
        flags = torch.stack([torch.func.debug_unwrap(flag).all() for flag in agreed])
        when_known(flags, report_each, in_job=backend.is_distributed)


def check_same_rows(backend: Backend, batch: Delivery, replica_axes: Axes) -> None:
    """Raise if resident rows differ along an axis over which fpar did not copy them itself.

    Args:
        replica_axes: The axes along which Shards that were not made for a mesh must agree.
    """
    argument, grid = batch.argument, backend.grid
    for position, shards in argument.shards():
        layout, axes = layout_of(shards), () if type(shards.devices) is Mesh else replica_axes
        if layout and layout.is_local:
            split = tuple(split.axis for leaf in layout.leaves.values() for split in leaf.splits)
            axes = tuple(axis for axis in grid.others(split) if grid.sizes[axis] > 1)
        if not axes or first_rule(argument.plan.dims[position]) is None:
            continue
        with without_modes():
            parts = {}
            for lane, place in backend.places.items():
                with streams.on(place):
                    tensors = tree_leaves(batch.leaves[lane][position])
                    sums = [checksum(unwrapped(tensor), place.device) for tensor in tensors]
                    zero = torch.zeros((), dtype=torch.long, device=place.device)
                    parts[lane] = [sum(sums, zero)]
            sums = [total for (total,) in backend.gather(parts, backend.output_device)]
            compare_lanes(backend, sums, axes, partial(_require_same, argument.path(position)))


def _require_same(path: str, axis: str, agreed: bool) -> None:
    if not agreed:
        raise ValueError(
            f"{path} differs along the axis {axis}, but the lanes along it must hold the same "
            "rows. Load the same rows in each of them. If that axis splits the batch too, say so "
            "with Dims in fpar.scatter or fpar.distributed.local, and pass the mesh there."
        )
