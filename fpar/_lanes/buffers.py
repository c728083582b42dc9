"""Give each lane its own copy of a Module's buffers, and merge the copies at the end."""

from __future__ import annotations

import contextlib
import dataclasses
import threading
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from fpar import _streams as streams
from fpar._group import Group, Parts
from fpar._lanes.lane import Lane
from fpar._streams import Place
from fpar._torch.context import autocast_off
from fpar._torch.transforms import is_differentiated, rewrapped, untransformed, unwrapped, versions
from fpar._transfer import move
from fpar._trees.containers import open_container
from fpar._trees.leaves import is_inexact


class Delivered(Protocol):
    """An argument that the lanes have been given."""

    @property
    def trees(self) -> Any:
        """By lane."""

    def given(self, lane: int) -> Iterable[tuple[Tensor, Tensor | None]]:
        """Each of a lane's tensors with the caller's behind it, or with None if it is resident."""


@dataclasses.dataclass
class Entry:
    """One buffer of the caller's. All its tensors are outside any transform's wrappers."""

    target: Tensor
    before: Tensor  # The target, or a snapshot of it if a lane works on the target itself.
    place: Place  # Where `before` is ready.
    vector: bool  # It could hold running statistics, whose updates bump no version counter.
    training: bool = False
    copies: dict[int, Tensor] = dataclasses.field(default_factory=dict)
    versions: dict[int, int | None] = dataclasses.field(default_factory=dict)

    def written(self) -> bool:
        return versions(list(self.copies.values())) != list(self.versions.values())

    def changed(self) -> bool:
        if self.written():
            return True
        if self.vector and all(t.is_cpu for t in (self.before, *self.copies.values())):
            return not all(torch.equal(copy, self.before) for copy in self.copies.values())
        return self.vector and self.training  # Comparing would make the host wait.


class Ledger:
    """The buffers that one call's lanes have used.

    A buffer that is neither the Module's nor an argument may be shared through a closure, or may
    have been made in the lane and be read there afterwards. To suit both, the first lane to
    ask works on the buffer itself, and later ones on copies of how it was.
    """

    def __init__(self, group: Group, deliveries: Sequence[Delivered], parent: Lane | None) -> None:
        self.group, self.deliveries, self.parent = group, deliveries, parent
        self.entries: dict[int, Entry] = {}
        self.exempt: set[int] = set()  # The ids of arguments that lanes were allowed to write to.
        self._known: dict[tuple[int, int], tuple[Tensor, Entry]] = {}  # By lane and tensor.
        self._origins: dict[int, dict[int, Tensor | None]] = {}
        self._lock = threading.RLock()

    def adopt(
        self, lane: Lane, buffers: list[Tensor], shared: list[bool], training: list[bool]
    ) -> list[Tensor]:
        results, replaced = [], {}
        differentiated = list(map(is_differentiated, buffers))
        with self._lock, _plain():
            for buffer, skip, *facts in zip(buffers, differentiated, shared, training):
                base = unwrapped(buffer)
                copy = base if skip else self._copy(lane, base, buffer.ndim == 1, *facts)
                results.append(copy)
                if copy is not base:
                    replaced[id(base)] = copy
        for delivery in self.deliveries if replaced else ():
            _substitute(delivery.trees[lane.index], replaced)
        results = [b if unwrapped(b) is c else rewrapped(c, b) for b, c in zip(buffers, results)]
        if lane.anchors and not lane.call.depth:
            # grad_and_value may have opened a transform, which refuses writes to outside tensors.
            results = [rewrapped(r, lane.anchors[0]) if unwrapped(r) is r else r for r in results]
        return lane.follow(results) if any(differentiated) else results

    def _copy(self, lane: Lane, base: Tensor, vector: bool, shared: bool, training: bool) -> Tensor:
        if known := self._known.get((lane.index, id(base))):
            known[1].training |= training
            return known[1].copies[lane.index]
        origins = self._origins_of(lane.index)
        target = origins.get(id(base), base)
        if target is None:  # Resident.
            return base
        # It was copied on the way in, and no other lane on its card got the same copy.
        others = (self._origins_of(i) for i in self.group.places if i != lane.index)
        own = target is not base and not any(id(base) in theirs for theirs in others)
        shared = shared or id(base) in origins
        if self.parent is not None:  # Other lanes of the enclosing call may be using it too.
            target = unwrapped(self.parent.adopt([target], [shared], [training])[0])
            if target.device == self.parent.device:  # That copy is ready on the parent's stream.
                streams.hand_over([target], self.parent.place, streams.current(target.device))
        here = target.device == lane.device
        if here and len(self.group.devices) == 1 and not own:
            self.exempt.add(id(target))
            return target
        if (entry := self.entries.get(id(target))) is None:
            before = target if shared else target.clone()
            vector = vector and target.is_floating_point() and target.layout == torch.strided
            entry = Entry(target, before, streams.current(target.device), vector)
            self.entries[id(target)] = entry
        if own:
            copy = base
            self.exempt.add(id(base))
        elif here and entry.before is not target and not entry.copies:
            copy = target
        else:
            (copy,) = move([entry.before], lane.place, entry.place, copy=True)
        entry.training |= training
        entry.copies[lane.index], entry.versions[lane.index] = copy, versions([copy])[0]
        for tensor in base, copy:
            self._known[lane.index, id(tensor)] = tensor, entry
        return copy

    def _origins_of(self, lane: int) -> dict[int, Tensor | None]:
        """The caller's tensor behind each that the lane was given; None for resident ones."""
        if lane not in self._origins:
            self._origins[lane] = {
                id(unwrapped(tensor)): None if source is None else unwrapped(source)
                for delivery in self.deliveries
                for tensor, source in delivery.given(lane)
            }
        return self._origins[lane]

    def rebind(self, lane: Lane, old: Tensor, new: Tensor) -> None:
        old, new = unwrapped(old), unwrapped(new)
        with self._lock, _plain():
            kept = new.detach()
            if known := self._known.get((lane.index, id(old))):
                entry = known[1]
                entry.copies[lane.index], entry.versions[lane.index] = kept, None
                for tensor in new, kept:
                    self._known[lane.index, id(tensor)] = tensor, entry
            else:
                old.data.copy_(kept)

    def commit(self, rows: Sequence[int] | None) -> None:
        """Give each changed buffer the mean of its copies, weighted by the lanes' rows."""
        entries = list(self.entries.values())
        with _plain():
            changed = [sorted(entry.copies) if entry.changed() else [] for entry in entries]
            writers = self.group.writers([entry.target for entry in entries], changed)
            alike: dict[Any, list[Entry]] = {}
            for entry, lanes in zip(entries, writers):
                if lanes := [lane for lane in lanes if rows and rows[lane]] or lanes:
                    key = entry.target.dtype, entry.target.device, *lanes
                    alike.setdefault(key, []).append(entry)
            for (_, device, *lanes), entries in alike.items():
                values = self._flat_copies(entries, lanes, device)
                mean = weighted_mean(values, [(rows and rows[lane]) or 1 for lane in lanes])
                for entry, value in zip(entries, mean.split([e.target.numel() for e in entries])):
                    target = entry.target if entry.written() else entry.target.data
                    with torch.inference_mode(target.is_inference()), torch.no_grad():
                        target.copy_(value.view(target.shape))

    def _flat_copies(
        self, entries: list[Entry], lanes: list[int], device: torch.device
    ) -> list[Tensor]:
        parts: Parts = {lane: [] for lane in self.group.places}
        for lane in parts.keys() & lanes:
            with streams.on(self.group.places[lane]):
                parts[lane] = [torch.cat([entry.copies[lane].reshape(-1) for entry in entries])]
        collected = self.group.collect(parts, device)
        return [collected[lane][0] for lane in lanes]

    def roll_back(self) -> None:
        with _plain():
            for entry in self.entries.values():
                if entry.before is not entry.target:
                    with streams.on(entry.place):
                        entry.target.data.copy_(entry.before)


def weighted_mean(values: Sequence[Tensor], weights: Sequence[float]) -> Tensor:
    """In the values' dtype, and exact wherever they all agree."""
    first, whole = values[0], sum(weights)
    inexact = is_inexact(first)
    wide = torch.promote_types(first.dtype, torch.float32) if inexact else torch.int64
    start = first.to(wide)
    offset = torch.zeros_like(start)
    for value, weight in zip(values[1:], weights[1:]):
        offset = offset + torch.where(value == first, 0, value.to(wide) - start) * weight
    return (start + (offset / whole if inexact else (2 * offset + whole) // (2 * whole))).to(first)


@contextlib.contextmanager
def _plain() -> Iterator[None]:
    # Outside inference mode, so that the copies have version counters.
    with untransformed(), torch.inference_mode(False), torch.no_grad(), autocast_off():
        yield


def _substitute(tree: Any, copies: dict[int, Tensor]) -> None:
    """Put the copies into the lane's own arguments, so that it can read its updates there."""
    if opened := open_container(tree):
        for key, child in zip(opened[0].keys, list(opened[1])):
            if not isinstance(child, Tensor):
                _substitute(child, copies)
            elif isinstance(tree, (dict, list)) and id(unwrapped(child)) in copies:
                tree[key] = rewrapped(copies[id(unwrapped(child))], child)
