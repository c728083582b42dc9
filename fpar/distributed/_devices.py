"""The devices of a job, one for each process."""

from __future__ import annotations

from collections.abc import Sequence
from typing import overload

import torch

from fpar._devices.discovery import JobDevices
from fpar.distributed._connection import Connection


class ProcessDevices(JobDevices):
    """One device for each of some processes. They stay valid when the job is joined again.

    Args:
        ranks: The process that owns each device.
        rank: This process.
    """

    connection: Connection | None = None  # That of the job which this process has joined.

    def __init__(self, devices: Sequence[torch.device], ranks: Sequence[int], rank: int) -> None:
        self._devices, self.ranks, self.rank = tuple(devices), tuple(ranks), rank
        self.local = (self.ranks.index(rank) if rank in self.ranks else 0,)

    def __len__(self) -> int:
        return len(self._devices)

    @overload
    def __getitem__(self, index: int) -> torch.device: ...
    @overload
    def __getitem__(self, index: slice) -> ProcessDevices: ...
    def __getitem__(self, index: int | slice) -> torch.device | ProcessDevices:
        if isinstance(index, slice):  # As a tuple they would mean lanes in this process.
            return self.subset(range(len(self))[index])
        return self._devices[index]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ProcessDevices) and vars(self) == vars(other)

    def __hash__(self) -> int:
        return hash((self._devices, self.ranks))

    def __repr__(self) -> str:
        named = (f"{device} in process {rank}" for device, rank in zip(self, self.ranks))
        return f"({', '.join(named)})"

    def subset(self, lanes: Sequence[int]) -> ProcessDevices:
        if not lanes:
            raise ValueError("fpar.distributed: that slice of the job's devices is empty.")
        return ProcessDevices([self[i] for i in lanes], [self.ranks[i] for i in lanes], self.rank)
