"""One lane's part of the Module state, through which a Module's call reaches all of it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from fpar._lanes.state import messages
from fpar._lanes.state.aliases import Aliases, owner_among
from fpar._lanes.state.placement import MovedTensors
from fpar._lanes.state.table import StateTable
from fpar._torch.modules.labels import Label, Table
from fpar._torch.modules.objects import Container, refill
from fpar._torch.modules.settings import ModuleSettings

if TYPE_CHECKING:
    from fpar._lanes.lane import Lane


class LaneState:
    """Implements `ModuleState` for a lane. That protocol describes the members."""

    def __init__(self, lane: Lane, table: StateTable) -> None:
        self.lane, self.table = lane, table
        self.had_all_rows: set[int] = set()
        self.on_return: list[Callable[[], None]] = []
        self._open_aliases: list[Aliases] = []  # Those of the Module calls that are running.
        self._moved = MovedTensors(lane)

    @property
    def is_distributed(self) -> bool:
        return self.table.backend.is_distributed

    def acquire_lock(self) -> None:
        self.lane.acquire_lock()

    def begin_call(self, settings: ModuleSettings | None, may_write: bool) -> Aliases | None:
        table = self.table
        if settings is not None:
            table.note_call(self.lane.index, settings)
        # Once a weight has been written, even a call that only reads needs the lane's copy of it.
        if may_write or table.has_written_weights:
            return Aliases(self.lane, table, self._moved, self._open_aliases)
        return None

    def end_call(self) -> None:
        if self.table.replicas_in_use:
            self.table.compare_replicas(self.lane)

    def owner_of(self, alias: Tensor) -> Aliases | None:
        return owner_among(self._open_aliases, alias)

    def to_device(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        return self._moved.to_device(tensors)

    def copy_buffers(
        self, buffers: Sequence[Tensor], labels: Sequence[Label], shared: Sequence[bool]
    ) -> list[Tensor]:
        return self.table.copy_buffers(self.lane, buffers, labels, shared)

    def private_copy(self, tensor: Tensor, label: Label, shared: bool) -> Tensor:
        """Return this lane's copy of a plain tensor, for the lanes of a nested map to update."""
        if aliases := self.owner_of(tensor):
            return aliases.before_write(tensor, in_place=True)
        return self.table.private_copies(self.lane, [tensor], [label], [shared])[0]

    def own_generator(self, generator: torch.Generator) -> torch.Generator:
        if self.table.parent is not None:
            generator = self.table.parent.own_generator(generator)
        return self.lane.call.generators.for_lane(generator, self.lane.index)

    def rebind(self, old: Tensor, new: Tensor, label: Label) -> None:
        self.table.rebind(self.lane, old, new, label)

    def note_dropped(self, label: Label) -> None:
        self.table.dropped.append(label)

    def assign(self, module: nn.Module, table: Table, name: str, value: object) -> None:
        undo: Callable[[], object] = functools.partial(table.pop, name, None)
        if name in table:
            undo = functools.partial(table.__setitem__, name, table[name])
        self.table.undo.setdefault((id(module), name), undo)
        table[name] = value

    def before_refill(self, container: Container) -> None:
        undo = functools.partial(refill, container, container.copy())
        self.table.undo.setdefault(id(container), undo)

    def note_published(self, tensors: Iterable[Tensor]) -> None:
        self.table.published.update(map(id, tensors))

    def compare_attribute(self, label: Label, tensors: list[Tensor], is_metric: bool) -> None:
        if len(self.table.backend.devices) > 1:
            # In a job, a metric may add up the processes' states by itself, so it only warns.
            is_error = is_metric and not self.is_distributed
            rule = messages.conflicts if is_error else messages.accumulates
            self.table.compare_later(self.lane, label, tensors, rule)
