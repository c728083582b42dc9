"""What the maps need from a set of lanes, whether those are threads or processes.

A value is either *whole*, the caller's own and the same in every process, or belongs to one lane.
Lanes' values are held in dicts by lane, which have only the lanes that this process runs.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from types import TracebackType
from typing import Any, Protocol

import torch
from torch import Tensor
from typing_extensions import Self

from fpar._comm.communicator import Communicator
from fpar._devices import streams
from fpar._devices.streams import Place
from fpar._devices.transfer import move
from fpar._trees.mapping import map_together
from fpar._trees.structure import Prefix

Parts = dict[int, list[Tensor]]


class Reducer(Protocol):
    """Adds up the lanes' gradients for one training step, perhaps while backward still runs."""

    def backward(
        self,
        lane: Any,
        loss: Tensor,
        scale: float,
        leaves: list[Tensor],
        own: Sequence[Tensor] = (),
    ) -> None:
        """Run the lane's last backward, of `scale * loss`. Earlier ones left theirs in `leaves`.

        The gradients of the lane's `own` leaves are not summed, and stay in their `.grad`.
        """

    def result(self) -> list[Tensor | None]:
        """The whole gradient of each leaf, on the home device; None where no lane had one."""


class Backend(ABC):
    """The lanes of one call. As a context, it orders their streams within the caller's."""

    caller: str  # The public function, for errors.
    devices: Sequence[torch.device]
    places: dict[int, Place]
    output_device: torch.device  # Where whole results go by default.
    cpu_lanes = 0  # How many lanes share this process's cores.
    is_distributed = False  # Whether the lanes are the processes of a job.
    on_host = False  # Whether that is all of them, so that there is no stream and nothing to send.

    def __enter__(self) -> Self:
        for place in self.places.values():
            if place.stream is not None:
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
        for place in self.places.values():
            if place.stream is not None:
                streams.wait(streams.current(place.device), place)

    def to_lane(self, lane: int, tree: Any) -> Any:
        """A tree that stays on its device, made safe to use on the lane's stream."""
        return self._switch_stream(lane, tree, inward=True)

    def from_lane(self, lane: int, tree: Any) -> Any:
        """A lane's tree that stays on its device, made safe to use on the caller's stream."""
        return self._switch_stream(lane, tree, inward=False)

    def _switch_stream(self, lane: int, tree: Any, inward: bool) -> Any:
        place = self.places[lane]
        if place.stream is None or place.stream == (mine := streams.current(place.device)).stream:
            return tree
        source, target = (mine, place) if inward else (place, mine)

        def switch(tensors: list[Tensor]) -> list[Tensor]:
            moved = iter(move([t for t in tensors if t.device == place.device], target, source))
            return [next(moved) if t.device == place.device else t for t in tensors]

        return map_together(switch, tree, self.caller)

    def expect(self, what: str, value: object) -> None:
        """Note an option that every process must have been given alike."""
        return None

    def total_loss(self, losses: dict[int, Tensor]) -> Tensor:
        """The `total` of the lanes' losses, on the home device."""
        return self.reduce({lane: [loss] for lane, loss in losses.items()}, self.output_device)[0]

    def foretell_loss(self, loss: Tensor) -> None:
        """From a lane: the detached loss that `total_loss` will get, so that it can leave early."""
        return None

    def outline(self, trees: dict[int, Any], name: str, dims: Prefix) -> list[Any]:
        """`share` for trees that are to be joined. Subtrees to `"keep"` are not shared."""
        return self.gather_objects(trees)

    def any_lane_has_state(self, here: bool) -> bool:
        """Whether a lane has copies of a Module's tensors, given whether this process's has."""
        return here

    @abstractmethod
    def subset(self, lanes: Sequence[int]) -> Backend:
        """A group of only these lanes, numbered from 0."""

    @abstractmethod
    def broadcast(self, tensors: list[Tensor], *, copy: bool = False, guard: bool = False) -> Parts:
        """Whole tensors in every lane. Without `copy` they may be shared. Backward is `total`."""

    @abstractmethod
    def scatter(self, pieces: Sequence[list[Tensor]]) -> Parts:
        """A copy of the whole tensors `pieces[i]` in lane i. Backward is `collect`."""

    @abstractmethod
    def gather(self, parts: Parts, device: torch.device) -> list[list[Tensor]]:
        """All lanes' tensors, as whole ones on `device`."""

    @abstractmethod
    def reduce(self, parts: Parts, device: torch.device) -> list[Tensor]:
        """The sum over lanes, in their order, as whole tensors on `device`."""

    @abstractmethod
    def gather_objects(self, values: dict[int, Any]) -> list[Any]:
        """All lanes' trees. Another process's tensors are stand-ins with only shape and dtype."""

    @abstractmethod
    def peers(self) -> Communicator:
        """A new connection between the lanes, for one run."""

    @abstractmethod
    def gradient_sum(self) -> Reducer:
        """A new sum, for one training step."""
