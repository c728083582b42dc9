"""A training step's parameters in each lane, and its gradients in the same places and layout."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from itertools import chain
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fpar._comm.moves import Moves
from fpar._devices import streams
from fpar._devices.transfer import move
from fpar._partition.argument import Argument
from fpar._partition.delivery import Delivery
from fpar._shards import entries, layout_of, make_shards
from fpar._training.loss import CALLER
from fpar._trees.leaves import holds_tensors, is_array, is_inexact
from fpar._trees.plans import PlanCache
from fpar._trees.structure import Prefix, Structure, flatten

_NO_PREFIX = Prefix("", None)
_device_of = attrgetter("device")


class _ResidentPlan(NamedTuple):
    """Where the tensors are among the leaves of one lane's entries of the Shards in `params`."""

    structures: Sequence[Structure] = ()  # That of each entry.
    replicas: Sequence[int] = ()
    pieces: Sequence[int] = ()


class Parameters:
    """The `params` of one step, as a flat list of tensors for each of this process's lanes.

    The list has the replicas first, whose gradients are summed over lanes. After them come the
    pieces, which differ from lane to lane and whose gradients are not summed.

    Args:
        pieces: The result of `paths_of_pieces`.

    Attributes:
        tensors: That list, by lane.
        replicas: How many of the tensors are replicas.
    """

    def __init__(self, delivery: Delivery, pieces: frozenset[str]) -> None:
        self._argument = argument = delivery.argument
        plan = argument.plan
        # A lane's leaves are those of the argument, and then those inside its entries of Shards.
        self._leaves, self._positions = delivery.leaves, plan.tensors
        self._resident = _ResidentPlan()
        _check_differentiable(argument)
        if plan.resident:
            self._open_shards(delivery, pieces)
        self.replicas = len(self._positions) - len(self._resident.pieces)
        self.tensors = {
            lane: list(map(leaves.__getitem__, self._positions))
            for lane, leaves in self._leaves.items()
        }

    def _open_shards(self, delivery: Delivery, pieces: frozenset[str]) -> None:
        plan, lanes = self._argument.plan, tuple(delivery.leaves)
        trees = [list(map(own.__getitem__, plan.resident)) for own in delivery.leaves.values()]
        paths = tuple(plan.resident.values())
        inside, self._resident = _resident_plans.get(trees, _NO_PREFIX, paths, lanes, pieces)
        start, count = len(self._argument.leaves), len(inside) // len(lanes)
        self._leaves = {
            lane: delivery.leaves[lane] + inside[i * count : (i + 1) * count]
            for i, lane in enumerate(lanes)
        }
        resident = chain(self._resident.replicas, self._resident.pieces)
        self._positions = [*plan.tensors, *map(start.__add__, resident)]

    def paths(self) -> list[str]:
        """The path of each tensor."""
        structures = self._argument.plan.structure, *self._resident.structures
        paths = [path for structure in structures for path in structure.paths()]
        return [paths[position] for position in self._positions]

    def build(self, lane: int, tensors: Iterable[Tensor]) -> Any:
        """The tree that the lane's function gets, with these in place of its tensors."""
        plan, leaves = self._argument.plan, self._leaves[lane].copy()
        for position, tensor in zip(self._positions, tensors):
            leaves[position] = tensor
        if plan.resident:
            for position, entry in zip(plan.resident, self._build_entries(leaves)):
                leaves[position] = entry
        return plan.structure.build(leaves)

    def gradients(
        self,
        summed: list[Tensor | None],
        pieces: Mapping[int, Sequence[Tensor | None]],
        moves: Moves,
    ) -> Any:
        """The tree of gradients, with each where its parameter is.

        Args:
            summed: The replicas' gradients, on the output device.
            pieces: Each lane's gradients of its pieces. If there are any, no lane is idle.
            moves: For all lanes, including any that were idle.
        """
        argument, plan = self._argument, self._argument.plan
        leaves: list[Any] = [None] * len(argument.leaves)
        for position, grad in zip(plan.tensors, summed):
            leaves[position] = grad
        params = list(map(argument.leaves.__getitem__, plan.tensors))
        for device in set(map(_device_of, params)) - {moves.output_device}:
            _move_gradients(leaves, plan.tensors, params, device)
        if plan.resident:
            trees = self._resident_gradients(summed[len(plan.tensors) :], pieces, moves)
            for k, (position, shards) in enumerate(argument.shards()):
                values = {lane: own[k] for lane, own in trees.items()}
                leaves[position] = make_shards(values, moves.devices, layout_of(shards))
        return plan.structure.build(leaves)

    def _resident_gradients(
        self,
        summed: list[Tensor | None],
        pieces: Mapping[int, Sequence[Tensor | None]],
        moves: Moves,
    ) -> dict[int, list[Any]]:
        """Each lane's entries, with copies of the summed gradients and with the lane's own."""
        positions = self._positions[len(self._argument.plan.tensors) :]
        present = {position: grad for position, grad in zip(positions, summed) if grad is not None}
        trees = {}
        for lane, copies in moves.broadcast(list(present.values()), copy=True).items():
            leaves: list[Any] = [None] * max(map(len, self._leaves.values()))
            own = zip(positions[len(summed) :], pieces.get(lane, ()))
            for position, grad in chain(zip(present, copies), own):
                leaves[position] = grad
            trees[lane] = moves.from_lane(lane, self._build_entries(leaves))
        return trees

    def _build_entries(self, leaves: list[Any]) -> list[Any]:
        inside = iter(leaves[len(self._argument.leaves) :])
        return [structure.build(inside) for structure in self._resident.structures]


def paths_of_pieces(params: Argument) -> frozenset[str]:
    """The paths of the resident tensors whose layout says that the lanes hold pieces of them."""
    found: set[str] = set()
    for position, shards in params.shards():
        if (layout := layout_of(shards)) and layout.has_splits:
            start, leaves = params.plan.resident[position], layout.describe(entries(shards))
            found.update(start + path for path, leaf in leaves.items() if leaf and leaf.splits)
    return frozenset(found)


def _move_gradients(
    grads: list[Any], positions: list[int], params: list[Tensor], device: torch.device
) -> None:
    """Move to `device` the gradients of the parameters that are there."""
    there = [i for i, p in zip(positions, params) if p.device == device and grads[i] is not None]
    for i, grad in zip(there, move([grads[i] for i in there], streams.current(device))):
        grads[i] = grad


def _plan_resident(
    trees: list[list[Any]],
    _: Prefix,
    names: tuple[str, ...],
    lanes: tuple[int, ...],
    pieces: frozenset[str],
) -> tuple[list[Any], _ResidentPlan]:
    """Check each lane's entries. Return all their leaves, one lane after another, and the plan."""
    flattened = [flatten(entry, CALLER, name) for entry, name in zip(trees[0], names)]
    structures = [structure for _, _, structure in flattened]
    first = [leaf for leaves, _, _ in flattened for leaf in leaves]
    paths = [path for structure in structures for path in structure.paths()]
    for leaf, path in zip(first, paths):
        if problem := _why_not_differentiable(leaf):
            raise _not_differentiable(path, problem)
    found = first.copy()
    for lane, own in zip(lanes[1:], trees[1:]):
        sides = "the first lane", f"lane {lane}", "Entries must be alike."
        leaves = [x for each, entry in zip(structures, own) for x in each.align(entry, *sides)]
        for ours, theirs, path in zip(first, leaves, paths):
            _check_alike(ours, theirs, path, lane, path in pieces)
        found += leaves
    tensors = [i for i, leaf in enumerate(first) if isinstance(leaf, Tensor)]
    replicas = [i for i in tensors if paths[i] not in pieces]
    return found, _ResidentPlan(structures, replicas, [i for i in tensors if paths[i] in pieces])


_resident_plans = PlanCache(_plan_resident)


def _check_differentiable(params: Argument) -> None:
    """Check the leaves that are not Shards."""
    for position in params.plan.not_floating:
        if problem := _why_not_differentiable(params.leaves[position]):
            raise _not_differentiable(params.path(position), problem)


def _why_not_differentiable(leaf: Any) -> str | None:
    if isinstance(leaf, Tensor):
        return None if is_inexact(leaf) else f"a tensor of {leaf.dtype}"
    return f"a {type(leaf).__name__}" if is_array(leaf) or holds_tensors(leaf) else None


def _not_differentiable(path: str, found: str) -> TypeError:
    return TypeError(
        f"{CALLER}: {path} is {found}, which cannot be differentiated. params takes a tree of "
        "floating tensors, such as dict(module.named_parameters()); pass buffers and constants "
        "after inputs."
    )


def _check_alike(ours: Any, theirs: Any, path: str, lane: int, is_piece: bool) -> None:
    if isinstance(ours, Tensor) and isinstance(theirs, Tensor):
        if ours.dtype == theirs.dtype and (is_piece or ours.shape == theirs.shape):
            return
    elif not isinstance(ours, Tensor) and not isinstance(theirs, Tensor):
        return
    facts = lambda x: f"{x.dtype} {tuple(x.shape)}" if isinstance(x, Tensor) else "no tensor"
    raise ValueError(
        f"{CALLER}: {path} is {facts(ours)} in the first lane, but {facts(theirs)} in lane {lane}. "
        "Resident params must be replicas, unless their layout says that they are pieces. Make "
        "them with fpar.scatter, or restore their layout with "
        "fpar.Shards(values, devices, like=old)."
    )
