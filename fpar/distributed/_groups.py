"""The process groups for a mesh's slices, and the search for processes that wait for each other.

With one group, processes that disagree always meet, and their handshake shows it. With several,
they may wait in different groups for ever. So a process that has waited for a while writes what it
is waiting for to the job's store, and reads what the others wrote. A call that runs smoothly never
touches the store.

A record says how many handshakes the process has started in each group, and in which group it
waits. If P waits for handshake n of a group, and a member Q waits elsewhere with fewer than n
started there, then P's cannot end before Q's does. That stays true however old Q's record is, so a
cycle of such records is always a real deadlock.
"""

from __future__ import annotations

import contextlib
import functools
import json
from collections.abc import Iterable, Sequence
from itertools import combinations
from typing import NamedTuple, cast

import torch.distributed as dist

from fpar._devices.grid import Grid

Ranks = tuple[int, ...]  # Some of the job's processes, in ascending order.


class Group:
    """Some of the job's processes, this one among them.

    Attributes:
        control: A Gloo group for handshakes.
        data: The group for tensors. On the CPU it is the same group as `control`.
        handshakes: How many this process has started in the group.
    """

    def __init__(self, ranks: Ranks, control: dist.ProcessGroup, data: dist.ProcessGroup) -> None:
        self.ranks, self.control, self.data = ranks, control, data
        self.key = ",".join(map(str, ranks))
        self.handshakes = 0

    def destroy(self) -> None:
        """Destroy torch's groups, and let go of them so that their threads end."""
        for group in dict.fromkeys([self.data, self.control]):
            # This fails if the user has destroyed the default group, and with it all others.
            with contextlib.suppress(ValueError, AssertionError):
                dist.destroy_process_group(group)
        self.control = self.data = cast("dist.ProcessGroup", None)


def members(lanes: Sequence[int], ranks: Sequence[int], processes: int) -> Ranks:
    """Return the processes in a slice's group, given the process that runs each lane.

    A process that has no lane repeats lane 0, so it belongs to that lane's groups.
    """
    idle = set(range(processes)).difference(ranks) if 0 in lanes else set()
    return tuple(sorted(idle.union(map(ranks.__getitem__, lanes))))


@functools.lru_cache(maxsize=64)
def slice_groups(grid: Grid, ranks: Ranks, processes: int) -> list[Ranks]:
    """Return the members of every group that the grid's lanes may need, besides that of all."""
    long_axes = [axis for axis in grid.axes if grid.sizes[axis] > 1]
    return [
        members(lanes, ranks, processes)
        for count in range(1, len(long_axes))
        for axes in combinations(long_axes, count)
        for lanes in grid.slices(axes)
    ]


class _Record(NamedTuple):
    group: str  # The key of the group in which the process waits, or "" if it has never waited.
    action: str
    handshakes: dict[str, int]


class WaitRecords:
    """What each process last waited for. Every process must make one before any searches."""

    def __init__(self, store: dist.Store, rank: int, processes: int) -> None:
        self._store, self._rank = store, rank
        self._keys = [f"fpar/waiting/{peer}" for peer in range(processes)]
        self._store.set(self._keys[rank], json.dumps(_Record("", "", {})))

    def find_deadlock(
        self, group: Group, action: str, groups: Iterable[Group]
    ) -> list[tuple[int, str]]:
        """Record that this process waits in `group`, and return any cycle that it is part of.

        The result has the rank and the action of each process in the cycle, starting with this one.
        Every cycle passes through a slice's group, so only those that wait in one search for it.
        """
        own = _Record(group.key, action, {each.key: each.handshakes for each in groups})
        # If the process that serves the store has died, the connection will find that out.
        with contextlib.suppress(RuntimeError):
            self._store.set(self._keys[self._rank], json.dumps(own))
            if len(group.ranks) < len(self._keys):
                records = [_Record(*json.loads(text)) for text in self._store.multi_get(self._keys)]
                return [(rank, records[rank].action) for rank in _cycle(records, self._rank)]
        return []


def _cycle(records: list[_Record], start: int) -> list[int]:
    """Return a shortest cycle of waiting processes that begins at `start`, or an empty list."""
    paths, seen = [[start]], {start}
    for path in paths:
        group, _, handshakes = records[path[-1]]
        for peer in map(int, group.split(",")):
            if records[peer].group and records[peer].handshakes.get(group, 0) < handshakes[group]:
                if peer == start:
                    return path
                if peer not in seen:
                    seen.add(peer)
                    paths.append([*path, peer])
    return []
