"""Choose the back end for a call: threads of this process, or the processes of a job."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping, Sequence
from types import TracebackType
from typing import Any

from fpar._comm.backend import Backend
from fpar._devices.discovery import Devices, JobDevices, Streams
from fpar._mesh import Mesh, flat_devices, grid_of, resolve_mesh
from fpar._partition.argument import Argument
from fpar._shards import Shards
from fpar._threads.backend import thread_backend
from fpar._trees.structure import flatten
from fpar.distributed._backend import announce_failure, process_backend
from fpar.distributed._devices import ProcessDevices


def open_backend(
    caller: str,
    devices: Devices | None,
    streams: Streams | None,
    arguments: Sequence[Argument] = (),
    options: Mapping[str, object] | None = None,
    *,
    from_first_process: bool = False,
    choose: Callable[[], Devices] | None = None,
) -> Backend:
    """The back end for a user's `devices`, which default to those of the arguments' Shards.

    In a job, every process must pass the same arguments and options, and the back end checks that.

    Args:
        options: The call's options that decide what is sent or what it means, by name.
        from_first_process: The processes' tensors may have different values. The lanes get those
            of the first process.
        choose: Decides the devices if the user gave neither devices nor Shards.
    """
    resident = [argument for argument in arguments if argument.plan.resident]
    if devices is None and resident:
        for argument in resident:
            for _, shards in argument.shards():
                if devices is None or (type(devices) is not Mesh and type(shards.devices) is Mesh):
                    devices = shards.devices
    elif devices is None and choose is not None:
        devices = choose()
    devices = resolve_mesh(devices, caller)
    for argument in resident:
        argument.check_resident_on(devices)
    flat, grid = flat_devices(devices), grid_of(devices)
    if type(flat) is ProcessDevices:
        return process_backend(caller, flat, grid, streams, arguments, options, from_first_process)
    return thread_backend(caller, flat, grid, streams)


class Preparing:
    """A context for checking a call's arguments, up to the point where its back end is entered.

    In a job, it tells the other processes of an error. Otherwise they would take this process's
    next call for the one that they are making.

    Args:
        devices: The user's `devices`, which have not been checked.
        *trees: The arguments, in which any Shards show that the call is for a job.
    """

    __slots__ = ("_caller", "_devices", "_trees")

    def __init__(self, caller: str, devices: object, *trees: Any) -> None:
        self._caller, self._devices, self._trees = caller, devices, trees

    def __enter__(self) -> None:
        pass

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if error is None or JobDevices.current is None:
            return
        found = []
        with contextlib.suppress(ValueError):  # The trees themselves may be at fault.
            is_shards = lambda node, _=None: type(node) is Shards
            leaves = flatten(self._trees, self._caller, "", None, is_shards)[0]
            found = [shards.devices for shards in filter(is_shards, leaves)]
        default = JobDevices.current if self._devices is None and not found else self._devices
        for devices in map(flat_devices, [*found, default]):
            if isinstance(devices, ProcessDevices):
                return announce_failure(self._caller, devices, error)
