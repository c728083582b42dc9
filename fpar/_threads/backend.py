"""The back end whose lanes are threads of this process."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import torch

from fpar._comm.backend import Backend, Communicators, Reducer
from fpar._comm.moves import LocalMoves
from fpar._comm.pieces import PieceExchange, Store
from fpar._devices.discovery import CPU, Streams
from fpar._devices.grid import Grid
from fpar._devices.streams import CPU_PLACE, Place, current, lane_places
from fpar._threads.communicator import ThreadCommunicators
from fpar._threads.pieces import ThreadExchange
from fpar._threads.reducer import ThreadReducer
from fpar._torch.random import Seeds


class ThreadBackend(LocalMoves, Backend):
    """See `Backend`. It keeps nothing about a call, so calls on the same places may share one."""

    smallest_bucket = 1 << 14

    def __init__(self, caller: str, places: Sequence[Place], grid: Grid) -> None:
        super().__init__(caller, places, grid)
        self.cpu_lanes = places.count(CPU_PLACE)

    def subset(self, lanes: Sequence[int], grid: Grid) -> Backend:
        subset = ThreadBackend(self.caller, [self.places[lane] for lane in lanes], grid)
        subset.output_device = self.output_device
        return subset

    def communicators(self, seeds: Seeds | None) -> Communicators:
        return ThreadCommunicators(len(self.places))

    def reducer(self, resident: range) -> Reducer:
        return ThreadReducer(self._places, current(self.output_device), resident)

    def piece_exchange(
        self, store: Store, active: Sequence[int], has_gradients: bool
    ) -> PieceExchange:
        return ThreadExchange(store, self.places, active, has_gradients)

    def finish(self, flags: set[str]) -> set[str]:
        return flags


def thread_backend(
    caller: str, devices: Sequence[torch.device], grid: Grid, streams: Streams | None
) -> ThreadBackend:
    """The back end for these devices, on the given streams or the default ones."""
    if streams is None and devices.count(CPU) == len(devices):
        return _cached(caller, grid)
    return ThreadBackend(caller, lane_places(devices, streams, caller), grid)


@functools.lru_cache(maxsize=64)
def _cached(caller: str, grid: Grid) -> ThreadBackend:
    """CPU lanes have no streams, so their places are the same in every call."""
    return ThreadBackend(caller, [CPU_PLACE] * len(grid.lanes), grid)
