"""The four moves between a caller and its lanes: broadcast and reduce, scatter and gather.

A value is either *global* or belongs to one lane. A global value is the caller's own, and is the
same in every process. Lanes' values are held in dicts by lane, which have entries only for the
lanes that this process runs.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from types import TracebackType
from typing import Any

import torch
from torch import Tensor
from typing_extensions import Self

from fpar._devices import streams
from fpar._devices.grid import Grid
from fpar._devices.streams import Place
from fpar._devices.transfer import broadcast, move, reduce
from fpar._mesh import arrange, grid_of
from fpar._trees.mapping import map_together
from fpar._trees.structure import Prefix

Parts = dict[int, list[Tensor]]  # Some tensors for each lane.


class Moves(ABC):
    """The moves to and from some lanes. As a context, it orders their streams within the caller's.

    Args:
        caller: The public function, for errors.
        devices: The device of each lane. It is a `Mesh` if the user passed one.
        places: The device and stream of each lane that this process runs.
        output_device: Where global results go by default.

    Attributes:
        grid: The axes of `devices`.
        with_streams: Those of `places` that have a stream.
    """

    def __init__(
        self,
        caller: str,
        devices: Sequence[torch.device],
        places: dict[int, Place],
        output_device: torch.device,
    ) -> None:
        self.caller, self.devices, self.places = caller, devices, places
        self.grid, self.output_device = grid_of(devices), output_device
        self.with_streams = [place for place in places.values() if place.stream is not None]

    @abstractmethod
    def broadcast(self, tensors: list[Tensor], *, copy: bool = False, guard: bool = False) -> Parts:
        """Give global tensors to every lane. Its backward is `reduce`.

        Args:
            copy: Give each lane a copy. Otherwise lanes on the tensors' device share them.
            guard: Make backward raise if a tensor has since been changed in place.
        """

    @abstractmethod
    def reduce(self, parts: Parts, device: torch.device) -> list[Tensor]:
        """The sum over lanes, in their order, as global tensors on `device`."""

    @abstractmethod
    def scatter(self, pieces: Sequence[Sequence[Tensor]]) -> Parts:
        """Give lane i a copy of the global tensors `pieces[i]`. Its backward is `gather`."""

    @abstractmethod
    def gather(self, parts: Parts, device: torch.device) -> list[list[Tensor]]:
        """Every lane's tensors, as global tensors on `device`."""

    @abstractmethod
    def gather_objects(
        self, values: dict[int, Any], name: str = "a lane", rules: Prefix | None = None
    ) -> list[Any]:
        """Every lane's tree. No tensor is moved: those of another process are meta tensors.

        Args:
            name: What the trees are, for errors.
            rules: A prefix of each tree. Subtrees that it marks `"keep"` need not be gathered.
        """

    def __enter__(self) -> Self:
        for place in self.with_streams:
            streams.wait(place, streams.current(place.device))
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self.wait_for_lanes()

    def wait_for_lanes(self) -> None:
        """Order later work on the caller's streams after all that the lanes have queued."""
        for place in self.with_streams:
            streams.wait(streams.current(place.device), place)

    def to_lane(self, lane: int, tree: Any) -> Any:
        """Hand a tree that stays on its device from the caller's stream to the lane's."""
        return self._switch_stream(lane, tree, inward=True) if self.with_streams else tree

    def from_lane(self, lane: int, tree: Any) -> Any:
        """Hand a tree that stays on its device from the lane's stream to the caller's."""
        return self._switch_stream(lane, tree, inward=False) if self.with_streams else tree

    def _switch_stream(self, lane: int, tree: Any, inward: bool) -> Any:
        place = self.places[lane]
        if place.stream == (callers := streams.current(place.device)).stream:
            return tree
        source, target = (callers, place) if inward else (place, callers)

        def switch(tensors: list[Tensor]) -> list[Tensor]:
            moved = iter(move([t for t in tensors if t.device == place.device], target, source))
            return [next(moved) if t.device == place.device else t for t in tensors]

        return map_together(switch, tree, self.caller)


class LocalMoves(Moves):
    """The moves for lanes that are all in this process."""

    def __init__(self, caller: str, places: Sequence[Place], grid: Grid | None = None) -> None:
        devices: Sequence[torch.device] = tuple([place.device for place in places])
        devices = devices if grid is None else arrange(devices, grid)
        super().__init__(caller, devices, dict(enumerate(places)), devices[0])
        self._places = places

    def broadcast(self, tensors: list[Tensor], *, copy: bool = False, guard: bool = False) -> Parts:
        return dict(enumerate(broadcast(tensors, self._places, copy=copy, guard=guard)))

    def reduce(self, parts: Parts, device: torch.device) -> list[Tensor]:
        return reduce([parts[i] for i in self.places], self._places, streams.current(device))

    def scatter(self, pieces: Sequence[Sequence[Tensor]]) -> Parts:
        return {i: move(pieces[i], place, copy=True) for i, place in self.places.items()}

    def gather(self, parts: Parts, device: torch.device) -> list[list[Tensor]]:
        target = streams.current(device)
        return [move(parts[i], target, place) for i, place in self.places.items()]

    def gather_objects(
        self, values: dict[int, Any], name: str = "a lane", rules: Prefix | None = None
    ) -> list[Any]:
        return list(map(values.__getitem__, self.places))
