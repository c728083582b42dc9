"""A training step's parameters in each lane, and its gradients in the same places and layout."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from itertools import chain
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from fpar._comm.moves import Moves
from fpar._devices import streams
from fpar._devices.transfer import move
from fpar._partition.delivery import Delivery
from fpar._sharding.unshard import reshard
from fpar._shards import Shards, layout_of, make_shards
from fpar._training.loss import check_differentiable
from fpar._training.resident import PieceGroup, Pieces, ResidentPlan, open_entries

_device_of = attrgetter("device")
_NO_SHARDS = ResidentPlan()
Copies = Mapping[int, Mapping[int, Tensor]]  # Summed gradients, by position and then by lane.


class Parameters:
    """The `params` of one step, as a flat list of tensors for each of this process's lanes.

    The list has the replicas first, whose gradients are summed over all lanes. After them come the
    pieces, whose gradients are summed only along the axes that do not split them.

    Args:
        pieces: The result of `find_pieces`.

    Attributes:
        tensors: That list, by lane.
        replicas: How many of the tensors are replicas.
        resident: The positions of the replicas that came from Shards.
        has_pieces: Whether any lane, in any process, has a piece.
    """

    def __init__(self, delivery: Delivery, pieces: Pieces) -> None:
        self._argument = argument = delivery.argument
        plan, self.has_pieces = argument.plan, bool(pieces)
        for position in plan.not_floating:
            check_differentiable(argument.leaves[position], argument.path, position)
        # A lane's leaves are those of the argument, and then those inside its entries of Shards.
        self._leaves = delivery.leaves
        self._positions = dict.fromkeys(self._leaves, plan.tensors)
        self._resident: Mapping[int, ResidentPlan] = dict.fromkeys(self._leaves, _NO_SHARDS)
        if plan.resident:
            self._open_shards(delivery, pieces)
        self.replicas = len(plan.tensors) + len(self._resident[min(self._leaves)].replicas)
        self.resident = range(len(plan.tensors), self.replicas)
        self.tensors = {
            lane: list(map(leaves.__getitem__, self._positions[lane]))
            for lane, leaves in self._leaves.items()
        }

    def _open_shards(self, delivery: Delivery, pieces: Pieces) -> None:
        plan, start = self._argument.plan, len(self._argument.leaves)
        inside, self._resident = open_entries(delivery, pieces)
        self._leaves = {lane: own + inside[lane] for lane, own in delivery.leaves.items()}
        for lane, resident in self._resident.items():
            positions = chain(resident.replicas, resident.pieces)
            self._positions[lane] = [*plan.tensors, *map(start.__add__, positions)]

    def piece_groups(self, lane: int) -> Sequence[PieceGroup]:
        """The lane's pieces, grouped by the axes that split them."""
        return self._resident[lane].groups

    def paths(self, lane: int) -> list[str]:
        """The path of each of the lane's tensors."""
        structures = self._argument.plan.structure, *self._resident[lane].structures
        paths = [path for structure in structures for path in structure.paths()]
        return [paths[position] for position in self._positions[lane]]

    def build(self, lane: int, tensors: Iterable[Tensor]) -> Any:
        """The tree that the lane's function gets, with these in place of its tensors."""
        plan, leaves = self._argument.plan, self._leaves[lane].copy()
        for position, tensor in zip(self._positions[lane], tensors):
            leaves[position] = tensor
        if plan.resident:
            for position, entry in zip(plan.resident, self._build_entries(lane, leaves)):
                leaves[position] = entry
        return plan.structure.build(leaves)

    def gradients(
        self,
        summed: list[Tensor | None],
        copies: Copies,
        pieces: Mapping[int, Sequence[Tensor | None]],
        moves: Moves,
        sharded: Mapping[int, Shards[Any]],
    ) -> Any:
        """The tree of gradients, with each where its parameter is.

        Args:
            summed: The replicas' gradients, on the output device.
            copies: Those that every lane has a copy of already. If there are any, no lane is idle.
            pieces: Each lane's gradients of its pieces. Unless all are None, no lane is idle.
            moves: For all lanes, including any that were idle.
            sharded: The gradients of the Shards from `fpar.shard`, by position.
        """
        argument, plan = self._argument, self._argument.plan
        leaves: list[Any] = [None] * len(argument.leaves)
        for position, grad in zip(plan.tensors, summed):
            leaves[position] = grad
        params = list(map(argument.leaves.__getitem__, plan.tensors))
        for device in set(map(_device_of, params)) - {moves.output_device}:
            _move_gradients(leaves, plan.tensors, params, device)
        if len(plan.resident) > len(sharded):
            trees = self._resident_gradients(summed, copies, pieces, moves)
            for k, (position, shards) in enumerate(argument.shards()):
                values = {lane: own[k] for lane, own in trees.items()}
                leaves[position] = make_shards(values, shards.devices, layout_of(shards))
        for position, shards in sharded.items():
            leaves[position] = shards
        for position, layout in argument.gathered.items():
            leaves[position] = reshard(leaves[position], layout)
        return plan.structure.build(leaves)

    def _resident_gradients(
        self,
        summed: list[Tensor | None],
        copies: Copies,
        pieces: Mapping[int, Sequence[Tensor | None]],
        moves: Moves,
    ) -> dict[int, list[Any]]:
        """Each lane's entries, with copies of the summed gradients and with the lane's own."""
        missing = {i: g for i in self.resident if i not in copies and (g := summed[i]) is not None}
        trees, first = {}, min(self._leaves)
        for lane, sent in moves.broadcast(list(missing.values()), copy=True).items():
            # Lanes are numbered anew if some are idle. They then all have the same plan.
            like = lane if self._leaves.keys() == moves.places.keys() else first
            leaves: list[Any] = [None] * len(self._leaves[like])
            kept = [(i, by_lane[lane]) for i, by_lane in copies.items()]
            own = enumerate(pieces.get(lane, ()), self.replicas)
            for i, grad in chain(zip(missing, sent), kept, own):
                leaves[self._positions[like][i]] = grad
            trees[lane] = moves.from_lane(lane, self._build_entries(like, leaves))
        return trees

    def _build_entries(self, lane: int, leaves: list[Any]) -> list[Any]:
        inside = iter(leaves[len(self._argument.leaves) :])
        return [structure.build(inside) for structure in self._resident[lane].structures]


def _move_gradients(
    grads: list[Any], positions: list[int], params: list[Tensor], device: torch.device
) -> None:
    """Move to `device` the gradients of the parameters that are there."""
    there = [i for i, p in zip(positions, params) if p.device == device and grads[i] is not None]
    for i, grad in zip(there, move([grads[i] for i in there], streams.current(device))):
        grads[i] = grad
