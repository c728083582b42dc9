"""Gather sharded arguments before a call, for when something outside it may differentiate them.

Lazy tensors last only as long as the call. A later backward or an enclosing transform needs
ordinary ones, so here every lane gets whole tensors from one differentiable all-gather.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fpar._backends import open_backend
from fpar._comm.signature import Signature
from fpar._lanes.call import Call
from fpar._lanes.lane import Lane
from fpar._lanes.sharded import plan_entry
from fpar._layout import Layout
from fpar._mesh import grid_of
from fpar._partition.argument import Argument
from fpar._partition.join import keep
from fpar._shards import Shards, entries, make_shards
from fpar._torch.context import autocast_off
from fpar._torch.engine import only_reverse_mode
from fpar._trees.structure import flatten

_GATHER = Signature("the gathering of sharded parameters")


def may_be_differentiated() -> bool:
    """Return whether autograd or a transform may follow what a map returns."""
    return torch.is_grad_enabled() or not only_reverse_mode()


def unshard(arguments: Sequence[Argument]) -> None:
    """Replace the Shards from `fpar.shard` in the arguments with Shards of whole tensors."""
    for argument in arguments:
        for position, shards, layout in argument.sharded():
            caller, name = argument.plan.structure.caller, argument.plan.resident[position]
            argument.leaves[position] = _whole(shards, layout, caller, name)
            argument.gathered[position] = layout


def reshard(grads: Shards[Any], layout: Layout) -> Shards[Any]:
    """Cut each lane's piece out of gradients that every lane has whole."""
    grid, trees = grid_of(grads.devices), {}
    for lane, entry in entries(grads).items():
        leaves, _, structure = flatten(entry, "", "")
        trees[lane] = structure.build(
            grad
            if grad is None
            else _own(layout.leaves[path].piece_of(grad.to_dense(), lane, grid))
            for grad, path in zip(leaves, structure.paths())
        )
    return make_shards(trees, grads.devices, layout)


def _own(view: Tensor) -> Tensor:
    """Return a contiguous copy, which does not keep the whole tensor alive."""
    return view.clone().contiguous()


def _whole(shards: Shards[Any], layout: Layout, caller: str, name: str) -> Shards[Any]:
    def work(lane: Lane) -> Any:
        (entry,) = call.args[lane.index]
        leaves, plan = plan_entry(entry, caller, name, layout, backend.grid, lane.index)
        first = {id(leaves[i]): i for i in plan.leaves}  # Tied tensors stay one object.
        if not first:
            return entry
        with autocast_off():
            communicator = lane.communicator_over(tuple(layout.storage_axes))
            # These views tie each leaf's gradient to this lane's stream, whichever lane gathers.
            own = [leaves[i].view_as(leaves[i]) for i in first.values()]
            columns = communicator.all_gather(_GATHER, own)
            wholes = {
                key: plan.leaves[i].join(x) for (key, i), x in zip(first.items(), zip(*columns))
            }
        return plan.structure.build([wholes.get(id(leaf), leaf) for leaf in leaves])

    pieces = Argument((make_shards(entries(shards), shards.devices),), caller, name, fields=True)
    backend = open_backend(caller, shards.devices, None, [pieces])
    with Call(backend, [pieces]) as call:
        kept = keep(backend, call.run(work))
    return make_shards(entries(kept), shards.devices, layout.without_storage())
