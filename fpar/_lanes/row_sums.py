"""Notice a sum over the axis that splits the rows, where that axis was meant for the weights.

By default the first axis of a mesh splits the rows. If it also splits the weights, a
tensor-parallel `psum` over it adds the activations of different rows, and nothing fails.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextvars import ContextVar
from typing import TYPE_CHECKING

from torch import Tensor

from fpar._devices.grid import Grid
from fpar._shards import layout_of

if TYPE_CHECKING:
    from fpar._lanes.call import Call
    from fpar._lanes.lane import Lane

SUMS_ROWS = "splits both the rows of the batch and the scattered weights"

# While this holds a list, it gets the axes of each sum that is needed only where they split a
# weight. `fpar.testing` uses that to explain a mismatch.
weight_sums: ContextVar[list[str] | None] = ContextVar("fpar_weight_sums", default=None)


class RowSums:
    """What the lanes of one call did with their rows along the first axis of the mesh.

    Attributes:
        summed: The lanes that summed a tensor with a dimension as long as their rows.
        exchanged: Whether the lanes sent each other their rows, as experts do. Such a function is
            written for split rows, so a dimension of that length is a coincidence.
    """

    def __init__(self) -> None:
        self.summed: set[int] = set()
        self.exchanged = False

    def message(self, call: Call, failed: bool) -> str | None:
        """Return what to tell the user after the call, or None if the sums look right."""
        grid, rows = call.grid, call.partition.rows
        if self.exchanged or not self.summed or rows is None:
            return None

        def added_rows(lanes: Sequence[int]) -> bool:
            # A sum of uneven rows raises, so one that succeeded was a sum of something else.
            is_possible = failed or len({rows[lane] for lane in lanes}) == 1
            local = call.backend.places.keys() & lanes
            return is_possible and bool(local) and local <= self.summed

        if not (any(map(added_rows, grid.slices((0,)))) and _first_axis_splits_weights(call)):
            return None
        name = grid.names[0]
        batch_axis = "batch" if name == "data" else "data"
        return (
            f"{call.backend.caller}: the axis {name!r} {SUMS_ROWS}, so the sum over it in fn adds "
            "the values of different rows. By default the first axis of a mesh splits the rows. "
            f"Use Mesh(devices, {batch_axis}=1, {name}=-1), or put the batch's axis first. If "
            f"this is what you mean, name the axis with in_dims=Dims({name}=0)."
        )


def note_sum(lane: Lane, over: Grid, tensors: Sequence[Tensor], is_mean: bool) -> None:
    """Record that a lane of a mesh is about to sum these tensors over the axes of `over`."""
    call = lane.call
    if (sums := _watched(lane, over)) and _have_rows(lane, tensors):
        sums.summed.add(lane.index)
    if (found := weight_sums.get()) is not None and tensors and not is_mean:
        batch_names = call.grid.select(call.partition.batch_axes).names
        if not set(over.names).issubset(batch_names) or _have_rows(lane, tensors):
            found.append(over.describe())


def note_exchange(lane: Lane, over: Grid, gathered: Sequence[Tensor] | None = None) -> None:
    """Record an all-to-all, or else that these tensors are gathered along dimension 0."""
    if (sums := _watched(lane, over)) and (rows := lane.call.partition.rows):
        own = (rows[lane.index],)
        if gathered is None or any(tensor.shape[:1] == own for tensor in gathered):
            sums.exchanged = True


def _watched(lane: Lane, over: Grid) -> RowSums | None:
    return lane.call.row_sums if lane.call.grid.names[0] in over.names else None


def _have_rows(lane: Lane, tensors: Sequence[Tensor]) -> bool:
    """Whether any tensor may hold activations for the lane's rows. A count or a loss does not."""
    rows = lane.call.partition.rows
    return rows is not None and any(
        (x.is_floating_point() or x.is_complex())
        and x.shape != (1,)
        and rows[lane.index] in x.shape
        for x in tensors
    )


def _first_axis_splits_weights(call: Call) -> bool:
    """Whether it splits any `Shards` other than the batch, which is the second argument."""
    others = call.arguments[0], *call.arguments[2:]
    layouts = [layout_of(shards) for argument in others for _, shards in argument.shards()]
    leaves = [leaf for layout in layouts if layout for leaf in layout.leaves.values()]
    return any(split.axis == 0 for leaf in leaves for split in leaf.splits)
