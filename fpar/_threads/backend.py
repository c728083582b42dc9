"""The group whose lanes are threads of this process."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from functools import lru_cache, reduce
from typing import Any

import torch
from torch import Tensor
from typing_extensions import Self

from fpar._comm.backend import Backend, Parts, Reducer
from fpar._comm.communicator import Communicator
from fpar._devices.discovery import CPU, JobDevices, resolve_devices
from fpar._devices.streams import CPU_PLACE, Place, check_streams, current, lane_places
from fpar._devices.transfer import add, broadcast, move, total
from fpar._partition.argument import Argument
from fpar._shards import Shards
from fpar._threads.communicator import ThreadPeers
from fpar._threads.reducer import DeviceSum, HostSum
from fpar._trees.structure import flatten


class ThreadBackend(Backend):
    """See `Group`."""

    def __init__(self, caller: str, places: Sequence[Place]) -> None:
        self.caller, self._places = caller, places
        self.places = dict(enumerate(places))
        self.devices = tuple([place.device for place in places])
        self.output_device = self.devices[0]
        self.cpu_lanes = places.count(CPU_PLACE)

    def subset(self, lanes: Sequence[int]) -> Backend:
        subset = ThreadBackend(self.caller, [self._places[lane] for lane in lanes])
        subset.output_device = self.output_device
        return subset

    def broadcast(self, tensors: list[Tensor], *, copy: bool = False, guard: bool = False) -> Parts:
        return dict(enumerate(broadcast(tensors, self._places, copy=copy, guard=guard)))

    def scatter(self, pieces: Sequence[list[Tensor]]) -> Parts:
        return {i: move(pieces[i], place, copy=True) for i, place in self.places.items()}

    def gather(self, parts: Parts, device: torch.device) -> list[list[Tensor]]:
        target = current(device)
        return [move(parts[i], target, place) for i, place in self.places.items()]

    def reduce(self, parts: Parts, device: torch.device) -> list[Tensor]:
        return total([parts[i] for i in self.places], self._places, current(device))

    def gather_objects(self, values: dict[int, Any]) -> list[Any]:
        return [values[i] for i in self.places]

    def peers(self) -> Communicator:
        return ThreadPeers(len(self._places))

    def gradient_sum(self) -> Reducer:
        return DeviceSum(self._places, current(self.output_device))


class Host(ThreadBackend):
    """Threads that are all on the CPU. It never changes, so calls share it."""

    on_host = True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        pass

    def subset(self, lanes: Sequence[int]) -> Backend:
        return host(self.caller, len(lanes))

    def total_loss(self, losses: dict[int, Tensor]) -> Tensor:
        return reduce(add, losses.values())

    def gradient_sum(self) -> Reducer:
        return HostSum(len(self._places))


@lru_cache(maxsize=64)
def host(caller: str, count: int) -> Host:
    return Host(caller, [CPU_PLACE] * count)


def open_backend(
    caller: str, devices: Any, streams: Any, arguments: Sequence[Argument] = ()
) -> Backend:
    """The group for a user's `devices`, which default to those of the arguments' Shards."""
    for argument in arguments:
        if devices is None and argument.resident:
            devices = argument.leaves[argument.resident[0]].devices
    devices = resolve_devices(devices, caller)
    for argument in arguments:
        for position in argument.resident:
            if (held := argument.leaves[position].devices) != devices:
                raise ValueError(
                    f"{caller}: {argument.path(position)} is Shards on {_names(held)}, but the "
                    f"call runs on {_names(devices)}. Shards never move: use the same devices, "
                    "or gather them first."
                )
    if type(devices) is not tuple and isinstance(devices, JobDevices):
        return devices.backend(caller, streams, arguments)
    if devices.count(CPU) < len(devices):
        return ThreadBackend(caller, lane_places(devices, streams, caller))
    if streams is not None:
        check_streams(devices, streams, caller)
    return host(caller, len(devices))


class Preparing:
    """A context for checking a call's arguments, up to the point where its group is entered.

    In a job, the other processes are told of an error. Otherwise they would take this process's
    next call for the one that they are making.
    """

    __slots__ = ("_caller", "_devices", "_trees")

    def __init__(self, caller: str, devices: Any, *trees: Any) -> None:
        self._caller, self._devices, self._trees = caller, devices, trees

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        if error is None or JobDevices.current is None:
            return
        found = []
        with contextlib.suppress(ValueError):  # The trees themselves may be at fault.
            is_shards = lambda node, _=None: type(node) is Shards
            leaves = flatten(self._trees, self._caller, "", None, is_shards)[0]
            found = [shards.devices for shards in filter(is_shards, leaves)]
        default = JobDevices.current if self._devices is None and not found else self._devices
        for devices in *found, default:
            if isinstance(devices, JobDevices):
                return devices.announce(self._caller, error)


def _names(devices: Sequence[torch.device]) -> str:
    return repr(devices if isinstance(devices, JobDevices) else [str(d) for d in devices])
