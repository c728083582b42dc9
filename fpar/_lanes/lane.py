"""One lane of one call of a map, as the code that runs in the lane sees it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

from torch import Tensor

from fpar._comm.backend import Communicators
from fpar._comm.communicator import BackendCommunicator, Communicator, SingleLane
from fpar._devices.grid import Axes, Grid
from fpar._devices.streams import Place, current
from fpar._lanes.lock import AWAY, FREE, HOLDING, LockStatuses, acquire, wait_for_holder
from fpar._lanes.sharded import LaneShards
from fpar._lanes.state.lane_state import LaneState
from fpar._torch.here import here
from fpar._torch.lazy import materialized
from fpar._torch.modules.intercept import recompiling
from fpar._trees.mapping import map_together
from fpar._trees.structure import flatten
from fpar._workers.event import SpinEvent

if TYPE_CHECKING:
    from fpar._lanes.call import Call

_NO_LEAVES: Mapping[int, Tensor] = MappingProxyType({})


class Lane:
    """One thread or process that runs the user's function on one device.

    Attributes:
        call: The call of a map that the lane belongs to.
        index: The lane's position among the lanes that run.
        place: The lane's device and stream.
        callers_place: The stream that the caller of the map uses on that device.
        lock_statuses: The lock that the lanes of this process share. See `lock.py`.
        communicators: What connects the lanes. It is set before the lane starts.
        callers_event: The event on which the caller waits for the lanes.
        rows_done: How many rows the lane has processed in earlier micro-batches.
        effect_tokens: Tensors that the lane's backward is sure to reach.
        shards: The lane's access to the call's sharded arguments, if there are any.
        on_ppermute: Called with the tensors that `ppermute` returns here, if it is set.
        leaf_sources: The parameter that each of the lane's leaves stands for, by the leaf's id.
    """

    communicators: Communicators
    callers_event: SpinEvent
    rows_done = 0
    shards: LaneShards | None = None
    on_ppermute: Callable[[list[Tensor]], None] | None = None
    leaf_sources = _NO_LEAVES
    _leaves: list[Tensor] | None = None
    _module_state: LaneState | None = None

    def __init__(self, call: Call, index: int, place: Place, lock_statuses: LockStatuses) -> None:
        self.call, self.index, self.place, self.lock_statuses = call, index, place, lock_statuses
        self.device = place.device
        self.callers_place = place if place.stream is None else current(place.device)
        self.effect_tokens: list[Tensor] = []
        self._slices: dict[Axes, BackendCommunicator] = {}

    @property
    def number(self) -> int:
        """The lane's position in the user's `devices`, some of which may be idle."""
        active = self.call.active
        return active[self.index] if active else self.index

    @property
    def module_state(self) -> LaneState:
        """The lane's part of the Module state, which is created when it is first needed."""
        if (state := self._module_state) is None:
            # The lanes of a nested map may get here at the same time, and must share one object.
            state = vars(self).setdefault("_module_state", LaneState(self, self.call.open_state()))
        return state

    @property
    def used_collectives(self) -> bool:
        """Whether the lane has exchanged any tensors with others."""
        return bool(self._slices) and any(each.sequence_number for each in self._slices.values())

    def communicator_over(self, axes: Axes) -> Communicator:
        """Return the communicator for the lane's slice along these axes."""
        if (found := self._slices.get(axes)) is not None:
            return found
        grid = self.call.grid
        if len(axes) < len(grid.sizes) and grid.size(axes) == 1:
            return SingleLane(grid.select(axes), 0, [self.index])
        return self.slice_over(axes)

    def slice_over(self, axes: Axes) -> BackendCommunicator:
        """Return the back end's communicator for a slice that has several lanes, or all."""
        if (found := self._slices.get(axes)) is None:
            own, slices = _slices(self.call.grid, axes)
            made = self.communicators.for_slice(self.index, own, slices[self.index])
            found = self._slices.setdefault(axes, made)  # A nested map's lanes may ask at once.
        return found

    def invoke(self, fn: Callable[..., Any], *args: Any) -> Any:
        """Call the user's function, and release the lock afterwards if the lane took it."""
        statuses = self.lock_statuses
        statuses[self.index] = FREE
        if HOLDING in statuses.values():
            wait_for_holder(statuses)
        try:
            with recompiling():
                result = fn(*args)
            if self.shards is not None:  # A lazy tensor cannot outlive the function.
                copy = lambda tensors: list(map(materialized, tensors))
                result = map_together(copy, result, self.call.backend.caller)
            if statuses[self.index] == HOLDING:
                # The result may include a shared container that the next lane will refill.
                leaves, _, structure = flatten(result, self.call.backend.caller, "output")
                result = structure.build(leaves)
            return result
        finally:
            if (state := self._module_state) is not None:
                while state.on_return:
                    state.on_return.pop(0)()
            statuses[self.index] = AWAY

    def acquire_lock(self) -> None:
        """Acquire the lock, so that this lane runs alone until the user's function returns."""
        acquire(self.lock_statuses, self.index)

    def differentiate(self, leaves: list[Tensor], sources: Sequence[Tensor]) -> None:
        """Record the leaves that this lane's backward will compute gradients for.

        Each leaf stands for the parameter at the same position in `sources`, and no other lane may
        have it. If a Module writes to a leaf, its entry in `leaves` is replaced.
        """
        self.effect_tokens, self._leaves = leaves[:1], leaves
        self.leaf_sources = dict(zip(map(id, leaves), sources))

    def replace_leaf(self, leaf: Tensor, holder: Tensor) -> None:
        """Record that the Python object `leaf` has a new tensor, and `holder` has its old one.

        The old tensor is the one that receives the gradient.
        """
        if self._leaves is not None and id(leaf) in self.leaf_sources:
            self._leaves[:] = [holder if x is leaf else x for x in self._leaves]

    def finish(self) -> None:
        """Release the lane's tensors, because an autograd graph may keep the lane alive."""
        self.effect_tokens, self.leaf_sources, self._leaves = [], _NO_LEAVES, None
        self.on_ppermute = self.shards = None
        if self._module_state is not None:
            del self._module_state


@functools.lru_cache(maxsize=256)
def _slices(grid: Grid, axes: Axes) -> tuple[Grid, list[tuple[int, ...]]]:
    """Return the grid of a slice along these axes, and the lanes in each lane's slice."""
    return grid.select(axes), [grid.slice_of(lane, axes) for lane in grid.lanes]


def current_lane() -> Lane | None:
    """Return the lane that this thread is running, or None outside lanes."""
    return here.lane  # type: ignore[return-value]  # Only a `Lane` is ever stored there.
