"""Keep each lane's copies of the tensors that Modules may write."""

from __future__ import annotations

import dataclasses
import functools
import threading
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from fpar._comm.backend import Backend
from fpar._devices import streams
from fpar._devices.streams import Place
from fpar._devices.transfer import move
from fpar._lanes.lane import Lane
from fpar._lanes.state.arguments import Delivered, LaneArguments
from fpar._lanes.state.compare import checksum
from fpar._lanes.state.races import Races
from fpar._torch.context import without_modes
from fpar._torch.modules.labels import Label
from fpar._torch.modules.settings import ModuleSettings
from fpar._torch.transforms import is_batched, rewrapped, unwrapped, versions


@dataclasses.dataclass
class Entry:
    """One tensor of the caller's, and the lanes' copies. None is inside a transform's wrappers."""

    label: Label
    target: Tensor
    before: Tensor  # The target, or a snapshot of it if a lane works on the target itself.
    place: Place  # Where `before` is ready.
    copies: dict[int, Tensor] = dataclasses.field(default_factory=dict)
    # The version of each copy when it was made, or None if it is known to have been written.
    versions: dict[int, int | None] = dataclasses.field(default_factory=dict)
    assigned: dict[int, Sequence[Tensor]] = dataclasses.field(default_factory=dict)  # The latest.
    replaced: bool = False  # It is a parameter that a lane assigned another one in place of.
    compare_only: bool = False  # The lanes have made the update themselves.
    if_different: str | None = None  # The name of a rule in `messages`, in place of the usual one.

    def written(self) -> bool:
        """Whether a write is known of. One through `.data` or by a fused kernel is not."""
        return versions(list(self.copies.values())) != list(self.versions.values())


class StateTable:
    """The Module state of one call.

    A tensor that is neither the Module's nor an argument may be shared through a closure, or may
    have been made in the lane and be read there afterwards. To suit both, one lane works on such a
    tensor itself, and any others on copies of how it was.

    Attributes:
        entries: By the id of each one's target.
        exempt: The ids of arguments that lanes were allowed to write to.
        moved: For the id of each argument that now has memory of its own, the tensor that it was.
        has_written_weights: Whether there is an entry for a tensor that lanes got as an alias.
        used: For each lane, the tensors that it made aliases of, by id.
        snapshots: For some tensors that lanes share, a copy that shows whether a kernel wrote them.
        undo: For each attribute or container that lanes have changed, how to put it back.
        published: The ids of the tensors that lanes have stored in those.
        dropped: The buffers that a lane registered, and that the Module does not get.
        on_success: Changes to the Modules that have to wait until no lane is running.
        replicas_in_use: For each lane, the resident replicas that its running Module may write.
    """

    has_entries_in_any_process = False  # The call sets this after its lanes have ended.

    def __init__(
        self, backend: Backend, deliveries: Sequence[Delivered], parent: Lane | None
    ) -> None:
        self.backend, self.parent = backend, parent
        self.arguments = LaneArguments(deliveries, backend.places)
        self.entries: dict[Hashable, Entry] = {}
        self.exempt: set[int] = set()
        self.moved: dict[int, Tensor] = {}
        self.has_written_weights: bool = parent is not None and parent.state.has_written_weights
        self.used: dict[int, dict[int, weakref.ref[Tensor]]] = {lane: {} for lane in backend.places}
        self.snapshots: dict[int, Entry] = {}
        self.undo: dict[Hashable, Callable[[], None]] = {}
        self.published: set[int] = set()
        self.dropped: list[Label] = []
        self.on_success: list[Callable[[], object]] = []
        self.replicas_in_use: dict[int, dict[int, Any]] = {lane: {} for lane in backend.places}
        self.races: Races = Races()
        self._known: dict[tuple[int, int], tuple[Tensor, Entry]] = {}  # By lane and tensor.
        self._with_graph: dict[int, Tensor] = {}  # What was assigned, by the id of its copy.
        self._lock = threading.RLock()

    def copy_buffers(
        self, lane: Lane, buffers: list[Tensor], labels: list[Label], shared: list[bool]
    ) -> list[Tensor]:
        """What the lane may write in place of buffers. `shared` marks the Module's own."""
        bases = list(map(unwrapped, buffers))
        copies = self.private_copies(lane, bases, labels, shared)
        results = [b if a is c else rewrapped(c, b) for a, b, c in zip(bases, buffers, copies)]
        if self._with_graph:
            results = [self._with_graph.get(id(c), r) for c, r in zip(copies, results)]
        return lane.writable(results)

    def private_copies(
        self, lane: Lane, bases: list[Tensor], labels: list[Label], shared: list[bool]
    ) -> list[Tensor]:
        """The lane's copy of each plain tensor, made now if it has none."""
        with self._lock:
            with without_modes():
                copies = [self._copy(lane, *facts) for facts in zip(bases, labels, shared)]
            for base, copy in zip(bases, copies):
                if copy is not base and not base.requires_grad:
                    self.arguments.substitute(lane.index, base, copy)
        return copies

    def private_weight(
        self, lane: Lane, base: Tensor, label: Label, device: torch.device
    ) -> Tensor:
        """`private_copies` for a tensor that other lanes may be reading through their aliases."""
        table: Any = self
        while table is not None:
            table.has_written_weights, table = True, table.parent and table.parent.state
        (copy,) = self.private_copies(lane, [base], [label], [True])
        if copy.device != device and (entry := self.entry_of(lane.index, copy)):
            # The alias has not followed the lane, because it came from a container or a closure.
            with self._lock, without_modes():
                (copy,) = move([copy], streams.current(device))
                self._remember(lane.index, entry, copy, base)
        return copy

    def _copy(
        self, lane: Lane, base: Tensor, label: Label, shared: bool, direct: bool = True
    ) -> Tensor:
        if entry := self.entry_of(lane.index, base):
            return entry.copies[lane.index]
        origins = self.arguments.origins(lane.index)
        if (original := origins.get(id(base), base)) is None:  # Resident, so the lane's own.
            is_compared = len(self.backend.devices) > 1 and not label.is_norm_statistic
            if is_compared and self.arguments.is_replica(lane.index, base):
                self.replicas_in_use[lane.index][id(base)] = label, base
            return base
        target, shared = original, shared or id(base) in origins
        if self.parent is not None:  # Other lanes of the enclosing call may be using it too.
            target = self.parent.private_copy(target, label, shared)
            if target.device == self.parent.device:  # That copy is ready on the parent's stream.
                streams.hand_off([target], self.parent.place, streams.current(target.device))
        own = label.kind == "buffer" and self.arguments.was_copied_for(lane.index, base, original)
        here = target.device == lane.device
        alone = len(self.backend.devices) == 1 and not lane.call.micro_batches
        if direct and here and alone and not own:
            self.exempt |= {id(base), id(target)}
            return target
        if (entry := self.entries.get(id(target))) is None:
            before = target if shared else target.clone()
            entry = Entry(label, target, before, streams.current(target.device))
            self.entries[id(target)] = entry
        if own:
            copy = base
            self.exempt.add(id(base))
        elif lane.index in entry.copies:  # The lane was given this tensor twice.
            copy = entry.copies[lane.index]
        elif here and entry.before is not target and not entry.copies:
            copy = target
        elif base.device == lane.device and entry.before is original:
            (copy,) = move([base], lane.place, lane.place, copy=True)
        else:
            (copy,) = move([entry.before], lane.place, entry.place, copy=True)
        entry.versions.setdefault(lane.index, versions([copy])[0])
        self._remember(lane.index, entry, copy, base)
        return copy

    def compare_replicas(self, lane: Lane) -> None:
        """A Module has returned, and may have written replicas that stay on their devices."""
        replicas = self.replicas_in_use[lane.index]
        while replicas:
            label, base = replicas.pop(next(iter(replicas)))
            with without_modes():
                summary = checksum(base, lane.device)
            self.compare_later(lane, label, [summary], "drifts")

    def _remember(self, lane: int, entry: Entry, copy: Tensor, *others: Tensor) -> None:
        entry.copies[lane] = copy
        for tensor in copy, *others:
            self._known[lane, id(tensor)] = tensor, entry

    def entry_of(self, lane: int, tensor: Tensor) -> Entry | None:
        """The entry for a tensor that the lane has a copy of, or for that copy."""
        known = self._known.get((lane, id(tensor)))
        return known[1] if known else None

    def has_copy(self, lane: int, base: Tensor) -> bool:
        """Whether the lane has to read a copy, because the tensor does not hold its value."""
        if (target := self.arguments.origins(lane).get(id(base), base)) is None:
            return False
        entry = self.entries.get(id(target))
        if entry is not None and (lane in entry.copies or entry.before is not target):
            return True
        return self.parent is not None and self.parent.state.has_copy(self.parent.index, target)

    def rebind(self, lane: Lane, old: Tensor, new: Tensor, label: Label) -> None:
        """The Module assigned `new` in place of `old`, which autograd may have saved."""
        # The lane's next call has to differentiate through it, unless a backward comes between.
        graph = (
            new if new.requires_grad and not (lane.call.micro_batches or is_batched(new)) else None
        )
        old, new = unwrapped(old), unwrapped(new)
        with self._lock, without_modes():
            # A lone lane has been working on the tensor itself, so it has no entry yet.
            copy = self._copy(lane, old, label, True, direct=False)
            if (entry := self.entry_of(lane.index, copy)) is None:
                old.copy_(new)  # It is resident.
                return
            entry.versions[lane.index] = None
            entry.replaced = label.kind == "parameter" and not self.arguments.is_piece(entry.target)
            # Over many micro-batches, the earlier assignments would add up to a lot of memory.
            for earlier in entry.assigned.get(lane.index, ()):
                self._known.pop((lane.index, id(earlier)), None)
                self._with_graph.pop(id(earlier), None)
            entry.assigned[lane.index] = kept, new = new.detach(), new
            self._remember(lane.index, entry, kept, new)
            if graph is not None:
                self._with_graph[id(kept)] = graph

    def work_in_place(self, lane: Lane, entry: Entry) -> None:
        """Write the lane's copy to the target now, since the lane may read that next."""
        with self._lock, without_modes():
            copy, target = entry.copies[lane.index], entry.target
            if copy is not target and (copy.shape, copy.device) == (target.shape, target.device):
                if entry.before is target:
                    entry.before, entry.place = target.clone(), streams.current(target.device)
                target.data.copy_(copy)

    def compare_later(self, lane: Lane, label: Label, tensors: list[Tensor], rule: str) -> None:
        """The lane has updated state by itself, and all lanes should have got these tensors."""
        with self._lock, without_modes():
            parts = [unwrapped(tensor).detach().reshape(-1).to(lane.device) for tensor in tensors]
            value = torch.cat(parts)
            fresh = Entry(label, value, value, lane.place, compare_only=True, if_different=rule)
            entry = self.entries.setdefault((id(label.owner), label.key), fresh)
            entry.copies[lane.index], entry.versions[lane.index] = value, None

    def note_assignment(self, table: dict[str, Any], name: str, key: Hashable) -> None:
        """A lane is about to assign to one of the Module's own dicts."""
        if name in table:
            self.undo.setdefault(key, functools.partial(table.__setitem__, name, table[name]))
        else:
            self.undo.setdefault(key, functools.partial(table.pop, name, None))

    def note_call(self, lane: Lane, settings: ModuleSettings) -> None:
        """Record how the lane found a Module, here and in every enclosing call."""
        if len(self.backend.places) > 1:
            with self._lock:
                self.races.note(lane.index, settings, self.undo)
        if self.parent is not None:
            self.parent.state.note_call(self.parent, settings)

    def snapshot(self, lane: Lane, base: Tensor, label: Label) -> None:
        with self._lock, without_modes():
            if id(base) not in self.snapshots:
                self.snapshots[id(base)] = Entry(label, base, base.clone(), lane.place)

    def note_move(self, lane: Lane, tensor: Tensor, old: Tensor) -> None:
        """The Python object `tensor` is on the lane's own memory now, and `old` on what it had."""
        if id(tensor) in self.arguments.own_objects(lane.index):
            self.moved.setdefault(id(tensor), old)
            if id(tensor) in self.exempt:
                self.exempt.add(id(old))

    def take_over(self) -> list[Entry]:
        """Order the caller's streams after the lanes', and return the entries with a snapshot."""
        self.backend.wait_for_lanes()
        entries = [*self.entries.values(), *self.snapshots.values()]
        entries = [e for e in entries if e.before is not e.target or e.compare_only]
        for entry in entries:  # A lane made these, and the caller is about to read them.
            streams.record([entry.before, entry.target], streams.current(entry.before.device))
        return entries

    def roll_back(self) -> None:
        """Undo what the lanes of a failed call did to the caller's tensors and attributes."""
        with without_modes():
            for entry in self.take_over():
                if entry.before.shape == entry.target.shape and 0 not in entry.target.stride():
                    entry.target.data.copy_(entry.before)
        for undo in reversed(self.undo.values()):
            undo()
