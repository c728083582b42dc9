"""Keep each lane's copies of the tensors that Modules may write.

In this package, a *plain* tensor is one outside any transform's wrappers, and a *base* is the plain
tensor inside a tensor that a lane has. A *resident* tensor came in `Shards`, so it is the lane's
own and needs no copy.
"""

from __future__ import annotations

import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from fpar._comm.backend import Backend
from fpar._devices import streams
from fpar._devices.streams import Place
from fpar._devices.transfer import move
from fpar._lanes.state import messages
from fpar._lanes.state.arguments import Delivered, LaneArguments
from fpar._lanes.state.compare import checksum
from fpar._lanes.state.entry import Entry, Rule
from fpar._lanes.state.placement import writable
from fpar._lanes.state.races import Races
from fpar._torch.context import without_modes
from fpar._torch.modules.labels import Label
from fpar._torch.modules.settings import ModuleSettings
from fpar._torch.transforms import is_batched, rewrapped, unwrapped, versions

if TYPE_CHECKING:
    from fpar._lanes.lane import Lane
    from fpar._lanes.state.lane_state import LaneState


class _Missing(NamedTuple):
    """A copy that a lane needs in place of `base`, to be made from `source` in `place`."""

    entry: Entry
    base: Tensor
    source: Tensor
    place: Place


class StateTable:
    """The Module state of one call of a map.

    A tensor that is neither the Module's nor an argument is ambiguous. The lanes may share it
    through a closure, or a lane may have made it and read it after the Module returns. To suit both
    cases, the first lane works on the tensor itself, and any others on copies of its old value.

    Attributes:
        parent: The state of the lane that called this map, if the map is nested.
        entries: The tensors that lanes have copies of, by the id of each target. An entry that is
            only compared has its Module's id and its name as the key.
        exempt: The ids of the arguments that lanes were allowed to write to.
        moved: By the id of each argument that now has its own memory, the tensor that it had.
        has_written_weights: Whether any lane has a copy of a tensor that it got as an alias.
        used: For each lane, the tensors that it made aliases of, by id.
        snapshots: Copies of some tensors that lanes share, which show whether a kernel wrote them.
        undo: For each attribute or container that lanes have changed, a function that restores it.
        published: The ids of the tensors that lanes have stored in those attributes and containers.
        dropped: The buffers that a lane registered, and that the Module does not get.
        on_success: Changes to the Modules that have to wait until no lane is running.
        replicas_in_use: For each lane, the resident tensors that its running Module may write, and
            that are meant to be equal in all lanes. They are keyed by id.
        has_entries_in_any_process: Whether any process of a job has state to merge. The call sets
            this after its lanes have ended.
    """

    has_entries_in_any_process = False

    def __init__(
        self, backend: Backend, deliveries: Sequence[Delivered], parent: Lane | None
    ) -> None:
        self.backend = backend
        self.parent: LaneState | None = None if parent is None else parent.module_state
        self.arguments = LaneArguments(deliveries, backend.places)
        self.entries: dict[Hashable, Entry] = {}
        self.exempt: set[int] = set()
        self.moved: dict[int, Tensor] = {}
        self.has_written_weights: bool = (
            self.parent is not None and self.parent.table.has_written_weights
        )
        self.used: dict[int, dict[int, weakref.ref[Tensor]]] = defaultdict(dict)
        self.snapshots: dict[int, Entry] = {}
        self.undo: dict[Hashable, Callable[[], object]] = {}
        self.published: set[int] = set()
        self.dropped: list[Label] = []
        self.on_success: list[Callable[[], object]] = []
        self.replicas_in_use: dict[int, dict[int, tuple[Label, Tensor]]] = defaultdict(dict)
        self.races = Races()
        # The entry for a lane's index and a tensor's id. Holding the tensor keeps its id valid.
        self._known: dict[tuple[int, int], tuple[Tensor, Entry]] = {}
        # The tensors with a graph that Modules have assigned, by the id of their detached copies.
        self._with_graph: dict[int, Tensor] = {}
        self._lock = threading.RLock()

    @property
    def has_remote_lanes(self) -> bool:
        """Whether other processes run some of the lanes. In a job with one lane, none does."""
        return len(self.backend.places) < len(self.backend.devices)

    def copy_buffers(
        self,
        lane: Lane,
        buffers: Sequence[Tensor],
        labels: Sequence[Label],
        shared: Sequence[bool],
    ) -> list[Tensor]:
        """Return the tensors that the lane may write in place of these buffers.

        `shared` marks the buffers that are the Module's own, which all lanes are known to share.
        """
        bases = list(map(unwrapped, buffers))
        copies = self.private_copies(lane, bases, labels, shared)
        results = []
        for buffer, base, copy in zip(buffers, bases, copies):
            if id(copy) in self._with_graph:
                results.append(self._with_graph[id(copy)])
            elif buffer is base:
                results.append(copy)
            else:
                results.append(buffer if copy is base else rewrapped(copy, buffer))
        return writable(lane, results)

    def private_copies(
        self,
        lane: Lane,
        bases: Sequence[Tensor],
        labels: Sequence[Label],
        shared: Sequence[bool],
    ) -> list[Tensor]:
        """Return the lane's copy of each plain tensor, and make the copies that it lacks."""
        with self._lock:
            with without_modes():
                found = [self._find(lane, *each) for each in zip(bases, labels, shared)]
                copies = self._make_missing(lane, found)
            arguments = self.arguments.origins(lane.index)
            for base, copy in zip(bases, copies):
                if id(base) in arguments and copy is not base and not base.requires_grad:
                    self.arguments.substitute(lane.index, base, copy)
        return copies

    def private_weight(
        self, lane: Lane, base: Tensor, label: Label, device: torch.device
    ) -> Tensor:
        """Return the lane's copy, on `device`, of a tensor that other lanes may have aliases of."""
        table: StateTable | None = self
        while table is not None:
            table.has_written_weights = True
            table = None if table.parent is None else table.parent.table
        (copy,) = self.private_copies(lane, [base], [label], [True])
        if copy.device != device and (entry := self.entry_of(lane.index, copy)):
            # The alias was not moved to the lane's device, as it is in a container or a closure.
            with self._lock, without_modes():
                (copy,) = move([copy], streams.current(device))
                self._remember(lane.index, entry, copy, base)
        return copy

    def _find(
        self, lane: Lane, base: Tensor, label: Label, shared: bool, direct: bool = True
    ) -> Tensor | _Missing:
        """Return the lane's copy of `base`, or else how to make it.

        With `direct`, a map's only lane needs no copy.
        """
        index, is_alone = lane.index, len(self.backend.devices) == 1
        if entry := self.entry_of(index, base):
            return entry.copies[index]
        origins = self.arguments.origins(index)
        if (original := origins.get(id(base), base)) is None:  # It is resident.
            is_compared = not is_alone and not label.is_norm_statistic
            if is_compared and self.arguments.is_replica(index, base):
                self.replicas_in_use[index][id(base)] = label, base
            return base

        target, shared = original, shared or id(base) in origins
        if (parent := self.parent) is not None:  # The enclosing map's lanes may share it too.
            target = parent.private_copy(target, label, shared)
            if target.device == parent.lane.device:  # That copy is ready on the parent's stream.
                streams.hand_off([target], parent.lane.place, streams.current(target.device))
        is_private = label.kind == "buffer" and self.arguments.was_copied_for(index, base, original)
        is_local = target.device == lane.device
        if direct and is_local and is_alone and not is_private and not lane.call.micro_batches:
            self.exempt |= {id(base), id(target)}
            return target

        if (entry := self.entries.get(id(target))) is None:
            before = target if shared else target.clone()
            entry = Entry(label, target, before, streams.current(target.device))
            self.entries[id(target)] = entry
        if is_private:
            copy = base
            self.exempt.add(id(base))
        elif index in entry.copies:  # The lane was given this tensor twice.
            copy = entry.copies[index]
        elif is_local and entry.before is not target and not entry.copies:
            copy = target  # This is the ambiguous case in the class's docstring.
            # The Module may free the target's memory by assigning to `.data`, on the lane's stream.
            streams.record([target], lane.place)
        elif base.device == lane.device and entry.before is original:
            return _Missing(entry, base, base, lane.place)
        else:
            return _Missing(entry, base, entry.before, entry.place)
        return self._adopt(index, entry, copy, base)

    def _make_missing(self, lane: Lane, found: Sequence[Tensor | _Missing]) -> list[Tensor]:
        """Make the missing copies together, so that small ones travel in one transfer."""
        by_place: dict[Place, dict[int, Tensor]] = defaultdict(dict)
        for item in found:
            if isinstance(item, _Missing):
                by_place[item.place][id(item.entry)] = item.source
        made: dict[int, Tensor] = {}
        for place, sources in by_place.items():
            made.update(zip(sources, move(list(sources.values()), lane.place, place, copy=True)))
        copies = []
        for item in found:
            if isinstance(item, _Missing):  # The lane may have been given the tensor twice.
                copy = item.entry.copies.get(lane.index, made[id(item.entry)])
                item = self._adopt(lane.index, item.entry, copy, item.base)
            copies.append(item)
        return copies

    def _adopt(self, lane: int, entry: Entry, copy: Tensor, base: Tensor) -> Tensor:
        entry.versions.setdefault(lane, versions([copy])[0])
        self._remember(lane, entry, copy, base)
        return copy

    def _remember(self, lane: int, entry: Entry, copy: Tensor, source: Tensor) -> None:
        entry.copies[lane] = copy
        self._known[lane, id(copy)] = copy, entry
        self._known[lane, id(source)] = source, entry

    def entry_of(self, lane: int, tensor: Tensor) -> Entry | None:
        """Return the entry for a tensor that the lane has a copy of, or for that copy."""
        known = self._known.get((lane, id(tensor)))
        return known[1] if known else None

    def has_copy(self, lane: int, base: Tensor) -> bool:
        """Return whether the lane has to read a copy, as `base` may not hold the lane's value."""
        if (target := self.arguments.origins(lane).get(id(base), base)) is None:
            return False
        entry = self.entries.get(id(target))
        if entry is not None and (lane in entry.copies or entry.before is not target):
            return True
        parent = self.parent
        return parent is not None and parent.table.has_copy(parent.lane.index, target)

    def rebind(self, lane: Lane, old: Tensor, new: Tensor, label: Label) -> None:
        """Record that the Module assigned `new` in place of `old`.

        `new` becomes the lane's copy. `old` is not overwritten, because autograd may have saved it.
        """
        # The lane's next call of the Module has to differentiate through the new value, unless a
        # micro-batch's backward comes between them.
        keeps_graph = new.requires_grad and not (lane.call.micro_batches or is_batched(new))
        with_graph, old, new = new, unwrapped(old), unwrapped(new)
        with self._lock, without_modes():
            # A map's only lane has been working on the tensor itself, so it has no entry yet.
            found = self._find(lane, old, label, shared=True, direct=False)
            (copy,) = self._make_missing(lane, [found])
            if (entry := self.entry_of(lane.index, copy)) is None:  # It is resident.
                old.copy_(new)
                return
            entry.versions[lane.index] = None
            entry.replaced = label.kind == "parameter" and not self.arguments.is_piece(entry.target)
            # Over many micro-batches, the earlier assignments would add up to a lot of memory.
            for earlier in entry.assigned.get(lane.index, ()):
                self._known.pop((lane.index, id(earlier)), None)
                self._with_graph.pop(id(earlier), None)
            detached = new.detach()
            entry.assigned[lane.index] = detached, new
            self._remember(lane.index, entry, detached, new)
            if keeps_graph:
                self._with_graph[id(detached)] = with_graph

    def write_through(self, lane: Lane, entry: Entry) -> None:
        """Write the lane's copy to the target now, because the lane may read the target next."""
        with self._lock, without_modes():
            copy, target = entry.copies[lane.index], entry.target
            if copy is not target and (copy.shape, copy.device) == (target.shape, target.device):
                if entry.before is target:
                    entry.before, entry.place = target.clone(), streams.current(target.device)
                target.data.copy_(copy)

    def compare_later(self, lane: Lane, label: Label, tensors: list[Tensor], rule: Rule) -> None:
        """Record state that the lane has updated by itself, to report `rule` if lanes differ."""
        with self._lock, without_modes():
            parts = [unwrapped(tensor).detach().reshape(-1).to(lane.device) for tensor in tensors]
            value = torch.cat(parts)
            fresh = Entry(label, value, value, lane.place, compare_only=True, if_different=rule)
            entry = self.entries.setdefault((id(label.owner), label.key), fresh)
            entry.copies[lane.index], entry.versions[lane.index] = value, None

    def compare_replicas(self, lane: Lane) -> None:
        """Record a checksum of each of the lane's `replicas_in_use`, after its Module returns."""
        replicas = self.replicas_in_use[lane.index]
        while replicas:
            label, base = replicas.pop(next(iter(replicas)))
            with without_modes():
                summary = checksum(base, lane.device)
            self.compare_later(lane, label, [summary], messages.drifts)

    def note_call(self, lane: int, settings: ModuleSettings) -> None:
        """Record how a lane found a Module's attributes, here and in every enclosing map."""
        if len(self.backend.places) > 1:
            with self._lock:
                self.races.note(lane, settings, self.undo)
        if self.parent is not None:
            self.parent.table.note_call(self.parent.lane.index, settings)

    def snapshot(self, lane: Lane, base: Tensor, label: Label) -> None:
        """Save the value of a shared tensor, so that `merge` can tell whether a kernel wrote it."""
        with self._lock, without_modes():
            if id(base) not in self.snapshots:
                self.snapshots[id(base)] = Entry(label, base, base.clone(), lane.place)

    def note_move(self, lane: Lane, tensor: Tensor, old: Tensor) -> None:
        """Record that the Python object `tensor` has its own memory, and `old` has what it had."""
        if id(tensor) in self.arguments.own_objects(lane.index):
            self.moved.setdefault(id(tensor), old)
            if id(tensor) in self.exempt:
                self.exempt.add(id(old))

    def hand_off_to_caller(self) -> list[Entry]:
        """Make the lanes' tensors safe to use on the caller's streams.

        Returns the entries whose `before` was made by a lane.
        """
        self.backend.wait_for_lanes()
        entries = [*self.entries.values(), *self.snapshots.values()]
        entries = [e for e in entries if e.before is not e.target or e.compare_only]
        for entry in entries:
            streams.record([entry.before, entry.target], streams.current(entry.before.device))
        return entries

    def roll_back(self) -> None:
        """Undo what the lanes of a failed call did to the caller's tensors and attributes."""
        with without_modes():
            for entry in self.hand_off_to_caller():
                if entry.before.shape == entry.target.shape and 0 not in entry.target.stride():
                    entry.target.data.copy_(entry.before)
        for undo in reversed(self.undo.values()):
            undo()
