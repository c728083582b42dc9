"""Notice when the user's function writes to an argument that the lanes share."""

from __future__ import annotations

from collections.abc import Iterator

from fpar._comm.backend import Backend
from fpar._lanes.state.table import StateTable
from fpar._partition.argument import Argument
from fpar._partition.delivery import Delivery
from fpar._torch import transforms
from fpar._torch.lazy import write_error
from fpar._torch.memory import can_alias
from fpar._trees.mapping import tree_leaves


class SharedTensors:
    """The tensors of an argument that one device's lanes share, and their versions at the start."""

    __slots__ = ("_plan", "_tensors", "_versions")

    def __init__(self, delivery: Delivery, lane: int) -> None:
        self._plan = delivery.argument.plan
        self._tensors = list(map(delivery.leaves[lane].__getitem__, self._plan.shared))
        self._versions = transforms.versions(self._tensors)

    def check_unchanged(self, state: StateTable | None) -> None:
        """Raise if a tensor has a new version, unless it was a Module that wrote to it."""
        tensors, structure = self._tensors, self._plan.structure
        if state is not None and state.moved:
            tensors = [state.moved.get(id(tensor), tensor) for tensor in tensors]
        if (versions := transforms.versions(tensors)) == self._versions:
            return
        for position, tensor, old, new in zip(self._plan.shared, tensors, self._versions, versions):
            if old != new and not (state and id(transforms.unwrapped(tensor)) in state.exempt):
                raise RuntimeError(
                    f"{structure.caller}: fn modified {structure.path(position)} in place, but the "
                    "lanes share it. Clone it first, or give each lane its own with fpar.replicate."
                )


class GatheredTensors:
    """The whole tensors that were made of some sharded ones, to which a write would be lost."""

    def __init__(self, argument: Argument, position: int) -> None:
        self._what_happened = (
            f"{argument.plan.structure.caller}: fn modified a tensor of {argument.path(position)}"
        )
        self._tensors = tree_leaves(argument.leaves[position])
        self._before = self._marks()

    def _marks(self) -> tuple[list[int], list[int]]:
        """Return the versions, and the addresses, which an assignment to `.data` changes."""
        dense = filter(can_alias, map(transforms.unwrapped, self._tensors))
        return transforms.versions(self._tensors), [tensor.data_ptr() for tensor in dense]

    def check_unchanged(self, state: StateTable | None) -> None:
        if self._marks() != self._before:
            raise write_error(self._what_happened)


def shared_tensors(delivery: Delivery, backend: Backend) -> Iterator[SharedTensors]:
    """One for each device. Lanes on one device get aliases, which have one version counter."""
    for lane in {place.device: lane for lane, place in backend.places.items()}.values():
        yield SharedTensors(delivery, lane)
