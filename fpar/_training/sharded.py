"""Turn the sums that a step's lanes sent to each owner into the gradients of sharded parameters."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from fpar._comm.backend import Backend
from fpar._devices import streams
from fpar._devices.grid import Axes
from fpar._lanes.call import Call
from fpar._lanes.lane import Lane
from fpar._lanes.sharded import plan_entry
from fpar._partition.argument import Argument
from fpar._shards import Shards, entries, make_shards
from fpar._torch.graph import nodes_behind
from fpar._training.lane_step import sum_along
from fpar._training.loss import CALLER, bypassed
from fpar._trees.reductions import accumulable

Sums = dict[int, dict[str, Tensor]]  # By owner, and by the path of the parameter.


def sum_over_other_axes(backend: Backend, params: Argument, sums: Sums) -> None:
    """Add up the sums along the axes of a mesh that neither split nor store their parameter."""
    grid = backend.grid
    if len(grid.sizes) == 1:
        return
    groups: dict[Axes, list[str]] = {}
    pieces: dict[int, dict[str, Tensor]] = {lane: {} for lane in backend.places}
    for position, shards, layout in params.sharded():
        name = params.plan.resident[position]
        for lane, entry in entries(shards).items():
            leaves, plan = plan_entry(entry, CALLER, name, layout, grid, lane)
            pieces[lane] |= {tensor.name: leaves[i] for i, tensor in plan.leaves.items()}
        for path, leaf in layout.leaves.items():
            if grid.size(axes := grid.others(leaf.axes)) > 1 and name + path in pieces[lane]:
                groups.setdefault(axes, []).append(name + path)

    def work(lane: Lane) -> None:
        own = sums[lane.index]
        for axes, paths in groups.items():
            likes = [_like_a_sum(pieces[lane.index][path]) for path in paths]
            totals = sum_along(lane, axes, list(map(own.get, paths)), likes)
            own |= {path: total for path, total in zip(paths, totals) if total is not None}

    if groups:
        with Call(backend, ()) as call:
            call.run(work)


def _like_a_sum(piece: Tensor) -> Tensor:
    """Return a tensor with no memory to speak of, and the shape and dtype of the piece's sum."""
    return accumulable(piece.new_empty(())).expand(piece.shape)


def sharded_gradients(
    backend: Backend, params: Argument, sums: Sums, materialize: bool
) -> dict[int, Shards[Any]]:
    """Return the gradients for each of the sharded Shards in `params`, by position."""
    found = {}
    for position, shards, layout in params.sharded():
        name, trees = params.plan.resident[position], {}
        for lane, entry in entries(shards).items():
            leaves, plan = plan_entry(entry, CALLER, name, layout, backend.grid, lane)
            grads: list[Tensor | None] = [None] * len(leaves)
            with streams.on(backend.places[lane]):
                for i, tensor in plan.leaves.items():
                    if (total := sums[lane].pop(tensor.name, None)) is not None:
                        grads[i] = total.to(tensor.dtype)
                    elif materialize:
                        grads[i] = torch.zeros_like(leaves[i])
            trees[lane] = backend.from_lane(lane, plan.structure.build(grads))
        found[position] = make_shards(trees, shards.devices, layout)
    return found


def check_pieces_are_used(loss: Tensor) -> None:
    """For a loss that gave no gradient at all, raise if it used a Module's own weights instead."""
    for node in nodes_behind([loss]):
        if isinstance(getattr(node, "variable", None), nn.Parameter):
            raise bypassed("weights")
