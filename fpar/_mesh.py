"""`Mesh`, a sequence of devices with named axes."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, overload

import torch

from fpar._devices.discovery import Devices, JobDevices, resolve_devices
from fpar._devices.grid import Grid
from fpar._display import mesh as display
from fpar._trees.leaves import is_integer


class Mesh(Sequence[torch.device]):
    """Devices arranged in a grid with named axes. Pass it wherever `devices` is accepted.

    >>> mesh = fpar.Mesh(["cpu"] * 6, data=2, model=-1)
    >>> mesh.shape
    {'data': 2, 'model': 3}
    >>> list(fpar.parallel_apply(lambda: fpar.axis_index("model"), devices=mesh))
    [0, 1, 2, 0, 1, 2]

    Use a mesh to combine kinds of parallelism, for example to split the batch along one axis and
    the weights along another. `Dims` says which axis splits which dimension of a tensor. A
    collective takes the name of the axis to communicate along, as in `psum(x, "model")`.

    A mesh is also a flat sequence of its devices, so it supports `len` and indexing by lane. Two
    meshes are equal if they have the same devices, and the same axes in the same order.

    Args:
        devices: One device for each lane, in row-major order. Neighbors in this list are neighbors
            along the last axis. In a distributed job, pass `fpar.devices()`.
        **sizes: The name and size of each axis, in order. The sizes must multiply to the number of
            devices. One size may be -1, and is then computed from the others.
    """

    __module__ = "fpar"
    __slots__ = ("_devices", "_grid")
    _devices: Sequence[torch.device]
    _grid: Grid

    def __init__(self, devices: Devices | None, **sizes: int) -> None:
        self._devices = resolve_devices(flat_devices(devices), "Mesh")
        self._grid = Grid(tuple(sizes), _check_sizes(sizes, len(self._devices)), is_mesh=True)

    @property
    def shape(self) -> dict[str, int]:
        """A dict from the name of each axis to its size, in the order of the axes."""
        return dict(zip(map(str, self._grid.names), self._grid.sizes))

    def __len__(self) -> int:
        return len(self._devices)

    def __iter__(self) -> Iterator[torch.device]:
        return iter(self._devices)

    @overload
    def __getitem__(self, index: int) -> torch.device: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[torch.device]: ...
    def __getitem__(self, index: int | slice) -> torch.device | Sequence[torch.device]:
        if isinstance(index, str | tuple):
            raise TypeError(
                f"Mesh: it is indexed by lane, not by {index!r:.60}. For the size of an axis, use "
                "mesh.shape."
            )
        return self._devices[index]

    def __eq__(self, other: object) -> bool:
        return type(other) is Mesh and (self._grid, self._devices) == (other._grid, other._devices)

    def __hash__(self) -> int:
        return hash((self._grid, self._devices))

    def __getstate__(self) -> dict[str, Any]:
        return {"devices": self._devices, "shape": self.shape}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._devices, self._grid = state["devices"], grid_of_shape(state["shape"])

    def __repr__(self) -> str:
        return display.mesh_as_text(self._devices, self._grid)

    def _repr_html_(self) -> str:
        return display.mesh_as_html(self._devices, self._grid)


def arrange(devices: Sequence[torch.device], grid: Grid) -> Sequence[torch.device]:
    """Return the devices as a `Mesh` if `grid` is that of one, and otherwise as they are."""
    if not grid.is_mesh:
        return devices
    mesh = object.__new__(Mesh)
    mesh._devices, mesh._grid = devices, grid
    return mesh


def flat_devices(devices: Any) -> Any:
    """Return a mesh's devices without their axes. Anything else is returned as it is."""
    return devices._devices if type(devices) is Mesh else devices


def grid_of(devices: Sequence[torch.device]) -> Grid:
    """Return the axes of a mesh, or the one unnamed axis of any other sequence of devices."""
    return devices._grid if type(devices) is Mesh else _one_axis(len(devices))


@functools.cache
def _one_axis(size: int) -> Grid:
    return Grid((None,), (size,))


def grid_of_shape(shape: Mapping[str, int]) -> Grid:
    return Grid(tuple(shape), tuple(shape.values()), is_mesh=True)


def local_lanes(devices: Sequence[torch.device]) -> Sequence[int]:
    """Return the lanes that this process runs."""
    flat = flat_devices(devices)
    return flat.local if isinstance(flat, JobDevices) else range(len(flat))


def resolve_mesh(devices: Any, caller: str) -> Sequence[torch.device]:
    """Do what `resolve_devices` does, but keep the axes of a mesh."""
    if type(devices) is Mesh:  # One that was unpickled may name devices that this machine lacks.
        return arrange(resolve_devices(devices._devices, caller), devices._grid)
    return resolve_devices(devices, caller)


def describe_devices(devices: Sequence[torch.device]) -> str:
    """Return one line of text for an error message."""
    flat = flat_devices(devices)
    names = repr(flat if isinstance(flat, JobDevices) else [str(device) for device in flat])
    if type(devices) is not Mesh:
        return names
    return f"Mesh({names}, {display.describe_shape(devices._grid)})"


def _check_sizes(sizes: dict[str, Any], count: int) -> tuple[int, ...]:
    """Return the user's sizes with any -1 filled in, after checking that they fit the devices."""
    if not sizes:
        raise TypeError("Mesh: name at least one axis, as in Mesh(devices, data=2, model=-1).")
    for name, size in sizes.items():
        if not is_integer(size) or (size < 1 and size != -1):
            error = ValueError if is_integer(size) else TypeError
            raise error(
                f"Mesh: the size of the axis {name!r} is {size!r:.60}. Use a positive int, or -1 "
                "for the size that uses all the devices."
            )
    if len(free := [name for name, size in sizes.items() if size == -1]) > 1:
        raise ValueError(
            f"Mesh: the sizes of both {free[0]!r} and {free[1]!r} are -1. Give all but one a size."
        )
    known = math.prod(int(size) for size in sizes.values() if size != -1)
    if count % known if free else count != known:
        given = ", ".join(f"{name}={size}" for name, size in sizes.items())
        needed = f"a multiple of {known}" if free else known
        raise ValueError(
            f"Mesh: the sizes {given} need {needed} devices, but there are {count}. Make the sizes "
            "multiply to the number of devices. One size may be -1, and a device may be repeated."
        )
    return tuple(count // known if size == -1 else int(size) for size in sizes.values())


torch.serialization.add_safe_globals([Mesh])
