"""The group whose lanes are threads of this process."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from fpar._devices import JobDevices, resolve_devices
from fpar._group import GradientSum, Group, Parts, Peers
from fpar._lanes.gradients import DeviceSum, HostSum
from fpar._lanes.peers import ThreadPeers
from fpar._streams import HOST, Place, current, lane_places
from fpar._transfer import add, fan_out, move, total
from fpar._trees.split import Argument


class Threads(Group):
    """See `Group`."""

    def __init__(self, caller: str, places: Sequence[Place]) -> None:
        self.caller, self._places = caller, places
        self.places = dict(enumerate(places))
        self.devices = tuple([place.device for place in places])
        self.home = self.devices[0]
        self._on_host = places.count(HOST) == len(places)

    def subset(self, lanes: Sequence[int]) -> Group:
        subset = Threads(self.caller, [self._places[lane] for lane in lanes])
        subset.home = self.home
        return subset

    def spread(self, tensors: list[Tensor], *, copy: bool = False, guard: bool = False) -> Parts:
        return dict(enumerate(fan_out(tensors, self._places, copy=copy, guard=guard)))

    def deal(self, pieces: Sequence[list[Tensor]]) -> Parts:
        return {i: move(pieces[i], place, copy=True) for i, place in self.places.items()}

    def collect(self, parts: Parts, device: torch.device) -> list[list[Tensor]]:
        target = current(device)
        return [move(parts[i], target, place) for i, place in self.places.items()]

    def total(self, parts: Parts, device: torch.device) -> list[Tensor]:
        return total([parts[i] for i in self.places], self._places, current(device))

    def total_loss(self, losses: dict[int, Tensor]) -> Tensor:
        return reduce(add, losses.values()) if self._on_host else super().total_loss(losses)

    def share(self, values: dict[int, Any]) -> list[Any]:
        return [values[i] for i in self.places]

    def peers(self) -> Peers:
        return ThreadPeers(self._places)

    def gradient_sum(self) -> GradientSum:
        if self._on_host:
            return HostSum(len(self._places))
        return DeviceSum(self._places, current(self.home))


def open_group(
    caller: str, devices: Any, streams: Any, arguments: Sequence[Argument] = ()
) -> Group:
    """The group for a user's `devices`, which default to those of the arguments' Shards."""
    resident = [(argument, *found) for argument in arguments for found in argument.shards()]
    if devices is None and resident:
        devices = resident[0][2].devices
    devices = resolve_devices(devices, caller)
    for argument, position, shards in resident:
        if shards.devices != devices:
            raise ValueError(
                f"{caller}: {argument.path(position)} is Shards on {_names(shards.devices)}, but "
                f"the call runs on {_names(devices)}. Shards never move: use the same devices, "
                "or gather them first."
            )
    if type(devices) is not tuple and isinstance(devices, JobDevices):
        return devices.group(caller, streams, arguments)
    return Threads(caller, lane_places(devices, streams, caller))


def _names(devices: Sequence[torch.device]) -> str:
    return repr(devices if isinstance(devices, JobDevices) else [str(d) for d in devices])
