"""The arithmetic of a mesh: where each lane is, and which lanes share a slice with it.

Lanes are numbered in row-major order. A *slice* along some axes is a set of lanes whose
coordinates differ only on those axes.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from fpar._trees.rows import balanced

Axes = tuple[int, ...]  # Some of a grid's axes, by position.


class Grid(NamedTuple):
    """The axes of a call's lanes, without their devices.

    Attributes:
        names: The name of each axis. A plain list of devices has one axis, named None unless the
            map gives it a name.
        sizes: The number of lanes along each axis.
        is_mesh: Whether the user passed a `Mesh`.
    """

    names: tuple[Hashable, ...]
    sizes: tuple[int, ...]
    is_mesh: bool = False

    @property
    def axes(self) -> Axes:
        return tuple(range(len(self.sizes)))

    @property
    def lanes(self) -> range:
        return range(math.prod(self.sizes))

    def size(self, axes: Axes) -> int:
        """Return the number of lanes in a slice along these axes."""
        return math.prod(map(self.sizes.__getitem__, axes))

    def others(self, axes: Axes) -> Axes:
        """Return the axes that are not among these."""
        return tuple([axis for axis in self.axes if axis not in axes])

    def select(self, axes: Axes) -> Grid:
        """Return the grid of a slice along these axes."""
        names, sizes = map(self.names.__getitem__, axes), map(self.sizes.__getitem__, axes)
        return Grid(tuple(names), tuple(sizes), self.is_mesh)

    def coordinates(self, lane: int) -> tuple[int, ...]:
        return _coordinates(self.sizes)[lane]

    def positions(self, axes: Axes) -> tuple[int, ...]:
        """Return each lane's position in its slice along these axes, in the order given."""
        return _positions(self.sizes, axes)

    def slices(self, axes: Axes) -> tuple[tuple[int, ...], ...]:
        """Return the lanes of each slice along these axes, in the order of their positions."""
        return _slices(self.sizes, axes)

    def slice_of(self, lane: int, axes: Axes) -> tuple[int, ...]:
        return self.slices(axes)[self.positions(self.others(axes))[lane]]

    def divide(self, lengths: Sequence[int], axes: Axes) -> list[int]:
        """Split each length into balanced parts along the first axis, then each of those, etc."""
        parts = list(lengths)
        for axis in axes:
            parts = [part for length in parts for part in balanced(length, self.sizes[axis])]
        return parts

    def describe(self, axes: Axes | None = None) -> str:
        """Return the names of some axes or of all, such as `'data' and 'model'`."""
        *rest, last = map(repr, self.names if axes is None else self.select(axes).names)
        return f"{', '.join(rest)} and {last}" if rest else last

    def describe_lane(self, lane: int) -> str:
        """Return a lane's coordinates, such as `data=0, model=2`."""
        return ", ".join(f"{name}={i}" for name, i in zip(self.names, self.coordinates(lane)))

    def unknown_axis(self, name: object) -> str:
        """Return the end of an error message about a name that is not one of the axes."""
        if self.names == (None,):
            return (
                f"the axis {name!r:.60}, but the devices have no named axes. Pass a mesh as the "
                f"devices, such as fpar.Mesh(devices, {name!s:.60}=-1)."
            )
        return f"the axis {name!r:.60}, but there is only {self.describe()}. Use one of those."


@functools.lru_cache(maxsize=256)
def with_axes(action: str, grid: Grid) -> str:
    """Return a collective's name with the axes that it spans, such as `psum over 'model'`."""
    is_named = grid.names and all(isinstance(name, str) for name in grid.names)
    return f"{action} over {grid.describe()}" if is_named else action


@functools.lru_cache(maxsize=64)
def _coordinates(sizes: tuple[int, ...]) -> list[tuple[int, ...]]:
    return list(itertools.product(*map(range, sizes)))


@functools.lru_cache(maxsize=256)
def _positions(sizes: tuple[int, ...], axes: Axes) -> tuple[int, ...]:
    step = lambda position, axis, at: position * sizes[axis] + at[axis]
    return tuple(
        functools.reduce(functools.partial(step, at=at), axes, 0) for at in _coordinates(sizes)
    )


@functools.lru_cache(maxsize=256)
def _slices(sizes: tuple[int, ...], axes: Axes) -> tuple[tuple[int, ...], ...]:
    others = [axis for axis in range(len(sizes)) if axis not in axes]
    order, width = _positions(sizes, (*others, *axes)), math.prod(sizes[axis] for axis in axes)
    lanes = sorted(range(len(order)), key=order.__getitem__)
    return tuple(tuple(lanes[start : start + width]) for start in range(0, len(lanes), width))
