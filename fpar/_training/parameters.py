"""A training step's parameters in each lane, and its gradients in the same places and layout."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fpar._comm.backend import Backend
from fpar._devices import streams
from fpar._devices.transfer import move
from fpar._lanes.call import Call
from fpar._partition.argument import Argument
from fpar._shards import entries, layout_of, make_shards
from fpar._training.gradients import CALLER, Tape
from fpar._trees.leaves import PLAIN_TENSORS, holds_tensors, is_array, is_inexact
from fpar._trees.mapping import Tensors
from fpar._trees.structure import Structure, flatten


def params_in_lanes(call: Call) -> tuple[dict[int, list[Any]], Structure, list[int]]:
    """Each lane's parameters as leaves in one order, and which of their tensors are pieces."""
    delivery = call.deliveries[0]
    params = delivery.argument
    if not params.resident:
        _check_differentiable(params.leaves, params.structure)
        return delivery.leaves, params.structure, []
    (first, tree), *others = delivery.trees.items()
    leaves, _, structure = flatten(tree, CALLER, "params")
    _check_differentiable(leaves, structure)
    found, pieces = {first: leaves}, _paths_of_pieces(params)
    call.backend.expect("the list of parameters that are pieces", sorted(pieces))
    for i, tree in others:
        found[i] = structure.align(tree, "the first lane", f"lane {i}", "Entries must be alike.")
        _check_alike(leaves, found[i], structure, i, pieces)
    paths = tensor_paths(leaves, structure) if pieces else []
    return found, structure, [i for i, path in enumerate(paths) if path in pieces]


def _paths_of_pieces(params: Argument) -> set[str]:
    return {
        params.path(position) + path
        for position, shards in params.shards()
        if (layout := layout_of(shards)) and layout.has_splits
        for path, leaf in layout.describe(entries(shards)).items()
        if leaf is not None and leaf.splits
    }


def tensor_paths(leaves: list[Any], structure: Structure) -> list[str]:
    return [path for path, leaf in zip(structure.paths(), leaves) if isinstance(leaf, Tensor)]


def _in_lanes(trees: list[Any], tapes: dict[int, Tape], backend: Backend) -> dict[int, list[Any]]:
    """Each lane's trees, with copies of the summed gradients and with the lane's own."""
    found, results = Tensors(trees, CALLER), {}
    for lane, tensors in backend.broadcast(found.tensors, copy=True).items():
        own = found.replace(tensors)
        if lane in tapes and (grads := tapes[lane].own_grads):  # With pieces, no lane is idle.
            leaves, _, structure = flatten(own, CALLER, "grads")
            own = structure.build(
                [grads[x.number] if isinstance(x, _OwnGradient) else x for x in leaves]
            )
        results[lane] = backend.from_lane(lane, own)
    return results


def place_gradients(
    grads: list[Any], tapes: dict[int, Tape], params: Argument, backend: Backend, materialize: bool
) -> Any:
    """The tree of gradients, with each where its parameter is. `grads` are the replicas'."""
    tape = next(iter(tapes.values()))
    if materialize and not PLAIN_TENSORS.issuperset(map(type, grads)):
        zeros = functools.partial(torch.zeros_like, device=backend.output_device)
        replicas = tape.replicated(tape.tensors)
        grads = [zeros(t) if grad is None else grad for grad, t in zip(grads, replicas)]
    for number, position in enumerate(tape.split):
        grads.insert(position, _OwnGradient(number))
    leaves = grads
    if len(grads) < len(tape.leaves):
        found = iter(grads)
        leaves = [next(found) if isinstance(x, Tensor) else None for x in tape.leaves]
    if params.resident:
        leaves = params.structure.align(tape.structure.build(leaves), "", "", "")
    away: dict[torch.device, list[int]] = {}
    for i in params.shared:
        if leaves[i] is not None and (device := params.leaves[i].device) != backend.output_device:
            away.setdefault(device, []).append(i)
    for device, positions in away.items():
        moved = move([leaves[i] for i in positions], streams.current(device))
        for i, grad in zip(positions, moved):
            leaves[i] = grad
    if params.resident:
        trees = _in_lanes([leaves[i] for i in params.resident], tapes, backend)
        for k, (i, shards) in enumerate(params.shards()):
            values = {lane: own[k] for lane, own in trees.items()}
            leaves[i] = make_shards(values, backend.devices, layout_of(shards))
    return params.structure.build(leaves)


class _OwnGradient:
    """In a tree of gradients, this stands for each lane's gradient of one of its pieces."""

    def __init__(self, number: int) -> None:
        self.number = number


def _check_differentiable(leaves: Sequence[Any], structure: Structure) -> None:
    if PLAIN_TENSORS.issuperset(map(type, leaves)) and all(map(Tensor.is_floating_point, leaves)):
        return
    for i, leaf in enumerate(leaves):
        if isinstance(leaf, Tensor):
            if is_inexact(leaf):
                continue
            found = f"a tensor of {leaf.dtype}"
        elif is_array(leaf) or holds_tensors(leaf):
            found = f"a {type(leaf).__name__}"
        else:
            continue
        raise TypeError(
            f"{CALLER}: {structure.path(i)} is {found}, which cannot be differentiated. params "
            "takes a tree of floating tensors, such as dict(module.named_parameters()); pass "
            "buffers and constants after inputs."
        )


def _check_alike(
    ours: list[Any], theirs: list[Any], structure: Structure, lane: int, pieces: set[str]
) -> None:
    facts = lambda x: f"{x.dtype} {tuple(x.shape)}" if isinstance(x, Tensor) else "no tensor"
    for i, (a, b) in enumerate(zip(ours, theirs)):
        tensors = isinstance(a, Tensor) + isinstance(b, Tensor)
        if tensors == 1 or (tensors and (a.shape != b.shape or a.dtype != b.dtype)):
            if tensors == 2 and a.dtype == b.dtype and structure.path(i) in pieces:
                continue
            raise ValueError(
                f"{CALLER}: {structure.path(i)} is {facts(a)} in the first lane, but {facts(b)} "
                f"in lane {lane}. Resident params must be replicas, unless their layout says that "
                "they are pieces. Make them with fpar.scatter, or restore their layout with "
                "fpar.Shards(values, devices, like=old)."
            )
