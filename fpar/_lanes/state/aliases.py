"""Give a lane copy-on-write aliases of a Module's parameters and tensor attributes.

Buffers are copied before every call. Weights are too large for that, and are rarely written, so
the lanes share their memory until one of them is about to write.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Container, Iterator, Sequence
from operator import attrgetter
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from fpar._alerts import state_error
from fpar._lanes.state import messages
from fpar._lanes.state.placement import MovedTensors, writable
from fpar._lanes.state.table import StateTable
from fpar._torch import copy_on_write as cow
from fpar._torch.context import without_modes
from fpar._torch.memory import can_alias, same_view
from fpar._torch.modules.labels import Label, Location, Table
from fpar._torch.transforms import depth, untransformed, unwrapped, versions

if TYPE_CHECKING:
    from fpar._lanes.lane import Lane

# Fused kernels update running statistics without changing the version counter. A tensor with up to
# this many elements could hold such statistics, and is cheap to compare with a snapshot.
_SMALL = 4096
_requires_grad = attrgetter("requires_grad")


class _Group(NamedTuple):
    """The aliases from one call of `make`. Parallel lists keep the cost of each alias low."""

    aliases: list[Tensor]
    sources: list[Tensor]  # The tensors that the aliases stand for.
    classes: list[type]  # The classes that the aliases get back when the Module's call ends.
    versions: list[int]  # The aliases' versions when they were made.
    locations: Sequence[Location]
    describe: Callable[[Table, str], Label]
    owned_by_module: bool


class _Alias(NamedTuple):
    """One alias of a group. This is built only when something happens to the alias."""

    tensor: Tensor
    base: Tensor  # The plain tensor that it stands for.
    label: Label
    owned_by_module: bool


def _tracking_class(cls: type, notes_reads: bool) -> type:
    """Return the copy-on-write class for `cls`, or `cls` if it is such a class or can have none."""
    return cls if cls in cow.plain_classes else cow.copy_on_write_class(cls, notes_reads) or cls


def owner_among(candidates: Sequence[Aliases], tensor: Tensor) -> Aliases | None:
    """Return the one of `candidates` that made this alias, or None."""
    return next((aliases for aliases in candidates if aliases.has(tensor)), None)


class Aliases:
    """The aliases of one call of a Module in one lane.

    This implements `WeightAliases` and `AliasOwner`, which describe its public members.

    Args:
        lane: The lane.
        table: The Module state of the lane's call.
        moved: Moves tensors to the lane's device.
        running: The `Aliases` of the Module calls that are running in the lane. This object is in
            that list until it is closed.
    """

    def __init__(
        self, lane: Lane, table: StateTable, moved: MovedTensors, running: list[Aliases]
    ) -> None:
        self._lane, self._table, self._moved, self._running = lane, table, moved, running
        self.read: set[int] = set()
        self._groups: list[_Group] = []
        self._replacements: dict[int, Tensor] = {}  # What `make` returns, by the argument's id.
        # Two indexes, which are built when they are first needed.
        self._positions: dict[int, tuple[_Group, int]] = {}  # By the id of each alias.
        self._by_origin: dict[int, list[Tensor]] = {}  # The aliases, by the id of their `origin`.
        # The rest have the ids of aliases as their keys.
        self._copies: dict[int, Tensor] = {}  # The memory of those that have their own.
        self._own_version: set[int] = set()  # Those that have their own version counter too.
        # For those whose `requires_grad` has changed, the old flag. If the alias had to be detached
        # from its graph, this has the tensor that is still attached instead.
        self._old_flags: dict[int, Tensor | bool] = {}
        running.append(self)

    def make(
        self,
        tensors: Sequence[Tensor],
        locations: Sequence[Location],
        describe: Callable[[Table, str], Label],
        *,
        owned_by_module: bool,
        move: bool,
        notes_reads: bool = False,
    ) -> list[Tensor]:
        made, keys = self._replacements, list(map(id, tensors))
        new, where = dict(zip(keys, tensors)), dict(zip(keys, locations))
        for key in made.keys() & new.keys():
            del new[key], where[key]
        if new:
            lane, sources = self._lane, list(new.values())
            local = self._moved.to_device(sources) if move else sources
            # An object that was made for this lane alone can be its own alias, which adds no node
            # to the graph. `own` has the source of each such object.
            own = lane.leaf_sources
            if not move and not own.keys() >= new.keys():
                own = {**own, **self._table.arguments.own_objects(lane.index)}
            aliases = self._new_aliases(local, own)
            group = _Group(
                aliases,
                list(map(own.get, new, sources)),
                list(map(type, aliases)),
                versions(aliases),
                list(where.values()),
                describe,
                owned_by_module,
            )
            self._groups.append(group)
            self._positions.clear()
            self._by_origin.clear()
            classes = {cls: _tracking_class(cls, notes_reads) for cls in set(group.classes)}
            for alias, tensor, cls in zip(aliases, local, group.classes):
                if alias is not tensor or id(tensor) in own:
                    cow.set_class(alias, classes[cls])
            self._start_tracking(group)
            if len(self._table.backend.devices) > 1 and not all(map(_requires_grad, sources)):
                self._snapshot_small(group, local)
            made.update(zip(new, aliases))
        return list(map(made.__getitem__, keys))

    def note_copies(self, buffers: Sequence[Tensor], copies: Sequence[Tensor]) -> None:
        self._replacements.update(zip(map(id, buffers), copies))

    def _new_aliases(self, tensors: Sequence[Tensor], own: Container[int]) -> list[Tensor]:
        """Return a second object for each tensor that needs one and can have one, else the tensor.

        The new objects have ordinary classes.
        """
        aliases, is_transformed = list(tensors), depth() > 0
        if not (wanted := [i for i, key in enumerate(map(id, tensors)) if key not in own]):
            return aliases
        with torch.enable_grad():
            for i in wanted:
                tensor = tensors[i]
                cls: type = type(tensor)
                if cow.copy_on_write_class(cls) is None or not can_alias(tensor):
                    continue
                if cls in cow.plain_classes:
                    if owner_among(self._running, tensor):  # An enclosing call protects it already.
                        continue
                    cls = cow.plain_classes[cls]
                if is_transformed and unwrapped(tensor) is tensor:
                    aliases[i] = self._alias_from_outside_transforms(tensor, cls)
                else:
                    aliases[i] = cow.alias_of(tensor, cls)
        return aliases

    def _alias_from_outside_transforms(self, tensor: Tensor, cls: type) -> Tensor:
        with untransformed():
            alias = cow.alias_of(tensor, cls)
        (alias,) = writable(self._lane, [alias])
        cow.set_class(alias, cls)
        return alias

    def _start_tracking(self, group: _Group) -> None:
        """Record that the lane uses these tensors, and give it the copies that it has of them."""
        index, table = self._lane.index, self._table
        bases = list(map(unwrapped, group.sources)) if depth() else group.sources
        table.used[index].update(zip(map(id, bases), map(weakref.ref, bases)))
        if table.has_written_weights:
            for alias, base in zip(group.aliases, bases):
                if self.has(alias) and table.has_copy(index, base):
                    self._move_to_copy(alias, own_version=True)

    def _snapshot_small(self, group: _Group, tensors: Sequence[Tensor]) -> None:
        """Take snapshots of the shared tensors that a fused kernel could use as statistics."""
        lane, table = self._lane, self._table
        for position, (_, name) in enumerate(group.locations):
            if name in ("weight", "bias") or (tensor := tensors[position]).requires_grad:
                continue
            if not can_alias(tensor) or tensor.numel() > _SMALL or tensor.device != lane.device:
                continue
            alias = self._describe(group, position)
            origins = table.arguments.origins(lane.index)
            if alias.owned_by_module or origins.get(id(alias.base)) is alias.base:
                table.snapshot(lane, unwrapped(tensor), alias.label)

    def _index(self) -> dict[int, tuple[_Group, int]]:
        """Return the position of each tensor that this call gave its copy-on-write class."""
        if not self._positions:
            self._positions = {
                id(alias): (group, position)
                for group in self._groups
                for position, alias in enumerate(group.aliases)
                if type(alias) is not group.classes[position]
            }
        return self._positions

    def has(self, tensor: Tensor) -> bool:
        return id(tensor) in self._index()

    def _find(self, key: int) -> _Alias:
        return self._describe(*self._index()[key])

    def _describe(self, group: _Group, position: int) -> _Alias:
        label = group.describe(*group.locations[position])
        base = unwrapped(group.sources[position])
        # A tensor that a lane has stored in the Module during this map is still that lane's.
        owned_by_module = group.owned_by_module and id(base) not in self._table.published
        return _Alias(group.aliases[position], base, label, owned_by_module)

    def origin(self, tensor: Tensor) -> Tensor:
        base = self._find(id(tensor)).base
        origin = self._table.arguments.origins(self._lane.index).get(id(base))
        return base if origin is None else origin

    def before_write(self, tensor: Tensor, in_place: bool) -> Tensor:
        self.read.add(id(tensor))
        # As in torch, an in-place method counts as a new version, and a write to `.data` does not.
        for alias in self._aliases_of_the_same_tensor(tensor):
            copy = self._move_to_copy(alias, own_version=in_place)
        if in_place:
            if entry := self._table.entry_of(self._lane.index, copy):
                entry.versions[self._lane.index] = None
            else:  # The lane is working on the caller's tensor itself.
                torch.autograd.graph.increment_version(copy)
        return copy

    def _aliases_of_the_same_tensor(self, tensor: Tensor) -> list[Tensor]:
        """Return this alias, and all others on its device that stand for the same tensor.

        A tensor may have been passed under two names, or also be in one of the Module's lists.
        """
        if not self._by_origin:
            for group, position in self._index().values():
                alias = group.aliases[position]
                self._by_origin.setdefault(id(self.origin(alias)), []).append(alias)
        same = self._by_origin[id(self.origin(tensor))]
        return [alias for alias in same if alias.device == tensor.device]

    def _move_to_copy(self, tensor: Tensor, own_version: bool) -> Tensor:
        """Make an alias use the memory of the lane's copy, and return that copy."""
        key, lane = id(tensor), self._lane
        if key in self._copies:
            if not own_version or key in self._own_version:
                return self._copies[key]
            self._update_copy(tensor)
        else:
            alias = self._find(key)
            self._copies[key] = self._table.private_weight(
                lane, alias.base, alias.label, tensor.device
            )
        if (old := cow.move_to_memory(tensor, self._copies[key], own_version)) is not None:
            self._own_version.add(key)
            lane.replace_leaf(tensor, old)
            self._table.note_move(lane, tensor, old)
        return self._copies[key]

    def _update_copy(self, tensor: Tensor) -> None:
        """Point the copy at the alias's memory, which `.data = x` or `resize_` may change."""
        copy, inner = self._copies[id(tensor)], unwrapped(tensor)
        with without_modes():
            if not same_view(copy, inner):
                cow.set_data(copy, cow.data_of(inner))

    def rebind(self, old: Tensor, new: Tensor) -> None:
        alias = self._find(id(old))
        self._table.private_weight(self._lane, alias.base, alias.label, old.device)
        self._table.rebind(self._lane, alias.base, new, alias.label)
        self._copies.pop(id(old), None)

    def set_requires_grad(self, tensor: Tensor, value: bool) -> None:
        if value == tensor.requires_grad:
            return
        key = id(tensor)
        before = self._old_flags.pop(key, None)
        if isinstance(before, Tensor):  # Attach it to its graph again.
            cow.swap_contents(tensor, before)
            if key in self._copies:
                cow.move_to_memory(tensor, self._copies[key], own_version=True)
        elif value or (tensor.is_leaf and not depth() and key not in self._lane.leaf_sources):
            Tensor.requires_grad_(tensor, value)
            if before is None:
                self._old_flags[key] = not value
        else:
            # An alias may not be a leaf even though the caller's tensor is, and then torch would
            # refuse to clear the flag. Detaching the alias has the same effect.
            cow.swap_contents(tensor, attached := tensor.detach())
            self._old_flags[key] = attached

    def commit(self, keep_flags: bool) -> None:
        for alias in map(self._find, list(self._old_flags)):
            if keep_flags and alias.owned_by_module and alias.base.is_leaf:
                flag = alias.tensor.requires_grad
                self._table.on_success.append(functools.partial(alias.base.requires_grad_, flag))
        for alias in self._written_without_notice():
            self._handle_unnoticed_write(alias)
        for alias in map(self._find, self._copies):
            self._update_copy(alias.tensor)
            entry = self._table.entry_of(self._lane.index, self._copies[id(alias.tensor)])
            if entry and not self._is_argument(alias) and not self._is_shared(alias):
                self._table.write_through(self._lane, entry)

    def _written_without_notice(self) -> Iterator[_Alias]:
        """Yield the aliases whose version has changed although `before_write` was not called."""
        for group in self._groups:
            if (now := versions(group.aliases)) != group.versions:
                for position, alias in enumerate(group.aliases):
                    is_enclosing_calls = group.classes[position] in cow.plain_classes
                    is_known = is_enclosing_calls or id(alias) in self._own_version
                    if now[position] != group.versions[position] and not is_known:
                        yield self._describe(group, position)

    def _handle_unnoticed_write(self, alias: _Alias) -> None:
        """Handle a write through a view or by a function, which went to the original memory."""
        lane, table = self._lane, self._table
        is_argument = self._is_argument(alias)  # The call itself refuses writes to shared ones.
        is_shared = not is_argument and len(table.backend.devices) > 1 and self._is_shared(alias)
        if is_shared and len(table.backend.places) > 1:
            raise state_error(
                f"{table.backend.caller}: {alias.label} was modified through a view, by a function "
                "or in compiled code, and the lanes share it, so it may now hold every lane's "
                "write. Write to its `.data`, or register it as a buffer."
            )
        origin = table.arguments.origins(lane.index).get(id(alias.base), alias.base)
        inner = unwrapped(alias.tensor)
        if origin is not None and can_alias(inner) and not same_view(origin, inner):
            table.rebind(lane, alias.base, cow.data_of(inner), alias.label)
        elif is_shared:  # Each process has written to its own Module.
            table.compare_later(lane, alias.label, [cow.data_of(inner)], messages.diverged)
        if snapshot := table.snapshots.get(id(alias.base)):
            snapshot.compare_only = True  # This write must not be reported as a kernel's too.

    def _is_argument(self, alias: _Alias) -> bool:
        return id(alias.base) in self._table.arguments.origins(self._lane.index)

    def _is_shared(self, alias: _Alias) -> bool:
        """Return whether other lanes use this tensor too, given that it is not an argument."""
        if alias.owned_by_module:
            return True
        # Once this lane has the lock, the other lanes have come at least as far as it has.
        self._lane.acquire_lock()
        table = self._table
        others = (table.used[i] for i in table.backend.places if i != self._lane.index)
        refs = filter(None, (used.get(id(alias.base)) for used in others))
        return any(ref() is alias.base for ref in refs)

    def close(self) -> None:
        for key, before in list(self._old_flags.items()):
            self.set_requires_grad(self._find(key).tensor, before is not False)
        for group in self._groups:
            for alias, cls in zip(group.aliases, group.classes):
                if cls not in cow.plain_classes:
                    cow.set_class(alias, cls)
        self._running.remove(self)
        self._groups, self._positions, self._by_origin, self._replacements = [], {}, {}, {}
