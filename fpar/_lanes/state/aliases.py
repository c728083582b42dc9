"""Give a lane copy-on-write aliases of a Module's parameters and tensor attributes.

Buffers are copied before every call. Weights are too large for that, and are rarely written, so
the lanes share their memory until one is about to write.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Iterator, Sequence
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fpar._alerts import state_error
from fpar._lanes.lane import Lane
from fpar._torch import copy_on_write as cow
from fpar._torch.context import without_modes
from fpar._torch.memory import can_alias, same_view
from fpar._torch.modules.labels import Label
from fpar._torch.transforms import depth, untransformed, unwrapped, versions

# Fused kernels update running statistics without a trace in the version counter. A tensor of up to
# this many elements could be one, and is cheap to compare with a snapshot.
_SMALL = 4096
_requires_grad = attrgetter("requires_grad")

Place = tuple[dict[str, Any], str]  # A table of a shell, and a key in it.
Describe = Callable[[dict[str, Any], str], Label]


class _Batch(NamedTuple):
    aliases: list[Tensor]
    sources: list[Tensor]
    classes: list[type]  # What the aliases go back to.
    versions: list[int]
    places: Sequence[Place]
    describe: Describe
    are_the_modules: bool  # Whether they are the Module's own, rather than passed to it.


class _Alias(NamedTuple):
    tensor: Tensor
    base: Tensor  # The plain tensor that it stands for.
    label: Label
    is_the_modules: bool


class Aliases:
    """The aliases of one call of a Module in one lane.

    Attributes:
        read: The ids of the aliases of attributes whose values have been used.
        replacements: What the shell holds in place of each tensor, by that tensor's id.
    """

    def __init__(self, lane: Lane) -> None:
        self._lane, self._table = lane, lane.state
        self._batches: list[_Batch] = []
        self._index: dict[int, tuple[_Batch, int]] = {}
        self._copies: dict[int, Tensor] = {}  # The memory of those that have their own.
        self._own_version: set[int] = set()
        self._trainable: dict[int, Tensor | bool] = {}  # How `requires_grad` was, if it changed.
        self.read: set[int] = set()
        self.replacements: dict[int, Tensor] = {}
        self._by_origin: dict[int, list[Tensor]] = {}
        lane.aliases.append(self)

    def make(
        self,
        sources: list[Tensor],
        places: Sequence[Place],
        describe: Describe,
        *,
        are_the_modules: bool,
        follow: bool,
        notes_reads: bool = False,
    ) -> list[Tensor]:
        """An alias of each of these distinct tensors, on the lane's device if they `follow` it."""
        lane, table = self._lane, self._table
        tensors = lane.follow(sources) if follow else sources
        # An object made for this lane can be its own alias, which adds nothing to the graph.
        own, keys = lane.leaves, list(map(id, sources))
        if not follow and not own.keys() >= set(keys):
            own = own | table.arguments.own_objects(lane.index)
        aliases = [t if id(t) in own else self._new_alias(t) for t in tensors]
        classes = list(map(type, aliases))
        batch = _Batch(
            aliases,
            list(map(own.get, keys, sources)),
            classes,
            [],
            places,
            describe,
            are_the_modules,
        )
        self._batches.append(batch)
        self._index.clear()
        self._by_origin.clear()
        for alias, tensor, kind in zip(aliases, tensors, classes):
            if (alias is not tensor or id(tensor) in own) and kind not in cow.plain_classes:
                cow.set_class(alias, cow.copy_on_write_class(kind, notes_reads) or kind)
        bases = list(map(unwrapped, batch.sources)) if depth() else batch.sources
        table.used[lane.index].update(zip(map(id, bases), map(weakref.ref, bases)))
        if table.has_written_weights:
            for alias, base in zip(aliases, bases):
                if self.has(alias) and table.has_copy(lane.index, base):
                    self._privatise(alias, own_version=True)
        if len(table.backend.devices) > 1 and not all(map(_requires_grad, sources)):
            self._snapshot_small(batch, tensors)
        batch.versions.extend(versions(aliases))
        return aliases

    def _new_alias(self, tensor: Tensor) -> Tensor:
        """A second object for the tensor, or the tensor itself if it cannot or need not have it."""
        kind = cow.plain_classes.get(type(tensor), type(tensor))
        if cow.copy_on_write_class(kind) is None or not can_alias(tensor):
            return tensor
        if kind is not type(tensor) and self._lane.maker_of(tensor):  # An enclosing call's alias.
            return tensor
        if not depth() or unwrapped(tensor) is not tensor:
            return cow.alias_of(tensor, kind)
        with untransformed():
            alias = cow.alias_of(tensor, kind)
        (alias,) = self._lane.writable([alias])
        cow.set_class(alias, kind)
        return alias

    def _snapshot_small(self, batch: _Batch, tensors: list[Tensor]) -> None:
        lane, table = self._lane, self._table
        for position, tensor in enumerate(tensors):
            if tensor.requires_grad or batch.places[position][1] in ("weight", "bias"):
                continue
            if not can_alias(tensor) or tensor.numel() > _SMALL or tensor.device != lane.device:
                continue
            alias = self._describe(batch, position)
            if (
                alias.is_the_modules
                or table.arguments.origins(lane.index).get(id(alias.base)) is alias.base
            ):
                table.snapshot(lane, unwrapped(tensor), alias.label)

    def has(self, tensor: Tensor) -> bool:
        """Whether this call gave the tensor its copy-on-write class."""
        if not self._index:
            self._index = {
                id(alias): (batch, position)
                for batch in self._batches
                for position, alias in enumerate(batch.aliases)
                if type(alias) is not batch.classes[position]
            }
        return id(tensor) in self._index

    def _find(self, tensor: Tensor) -> _Alias:
        self.has(tensor)
        return self._describe(*self._index[id(tensor)])

    def _describe(self, batch: _Batch, position: int) -> _Alias:
        label = batch.describe(*batch.places[position])
        base = unwrapped(batch.sources[position])
        is_the_modules = batch.are_the_modules and id(base) not in self._table.published
        return _Alias(batch.aliases[position], base, label, is_the_modules)

    def has_origin(self, tensor: Tensor) -> bool:
        return self.origin(tensor) is not tensor

    def origin(self, tensor: Tensor) -> Tensor:
        """The caller's tensor that an alias stands for."""
        base = self._find(tensor).base
        origin = self._table.arguments.origins(self._lane.index).get(id(base))
        return base if origin is None else origin

    def before_write(self, tensor: Tensor, in_place: bool) -> Tensor:
        """Move an alias to the lane's own copy, and return that.

        As in torch, an `in_place` method counts as a new version, and a write to `.data` does not.
        """
        self.read.add(id(tensor))
        for twin in self._aliases_of_the_same_tensor(tensor):  # This one is among them.
            copy = self._privatise(twin, own_version=in_place)
        if in_place:
            if entry := self._table.entry_of(self._lane.index, copy):
                entry.versions[self._lane.index] = None
            else:  # It is the caller's tensor itself.
                torch.autograd.graph.increment_version(copy)
        return copy

    def _aliases_of_the_same_tensor(self, tensor: Tensor) -> list[Tensor]:
        """A tensor may have been passed under two names, or be in one of the Module's lists too."""
        if not self._by_origin:
            self.has(tensor)
            for batch, position in self._index.values():
                alias = batch.aliases[position]
                self._by_origin.setdefault(id(self.origin(alias)), []).append(alias)
        same = self._by_origin[id(self.origin(tensor))]
        return [alias for alias in same if alias.device == tensor.device]

    def _privatise(self, tensor: Tensor, own_version: bool) -> Tensor:
        key, lane = id(tensor), self._lane
        if key in self._copies:
            if not own_version or key in self._own_version:
                return self._copies[key]
            self._update_copy(tensor)
        else:
            alias = self._find(tensor)
            self._copies[key] = self._table.private_weight(
                lane, alias.base, alias.label, tensor.device
            )
        if (old := cow.move_to_memory(tensor, self._copies[key], own_version)) is not None:
            self._own_version.add(key)
            lane.replace_leaf(tensor, old)
            self._table.note_move(lane, tensor, old)
        return self._copies[key]

    def _update_copy(self, tensor: Tensor) -> None:
        """Follow `.data = ...`, `resize_` and the like, which change the alias and not its copy."""
        copy, inner = self._copies[id(tensor)], unwrapped(tensor)
        with without_modes():
            if not same_view(copy, inner):
                cow.set_data(copy, cow.data_of(inner))

    def rebind(self, old: Tensor, new: Tensor) -> None:
        """The Module assigned `new` in place of an alias."""
        alias = self._find(old)
        self._table.private_weight(self._lane, alias.base, alias.label, old.device)
        self._table.rebind(self._lane, alias.base, new, alias.label)
        self._copies.pop(id(old), None)

    def set_requires_grad(self, tensor: Tensor, value: bool) -> None:
        """An alias may not be a leaf where the caller's tensor is, and torch would then refuse."""
        if value == tensor.requires_grad:
            return
        before = self._trainable.pop(id(tensor), None)
        if isinstance(before, Tensor):
            cow.swap_contents(tensor, before)
            if id(tensor) in self._copies:
                cow.move_to_memory(tensor, self._copies[id(tensor)], own_version=True)
        elif value or (tensor.is_leaf and not depth() and id(tensor) not in self._lane.leaves):
            Tensor.requires_grad_(tensor, value)
            if before is None:
                self._trainable[id(tensor)] = not value
        else:
            cow.swap_contents(tensor, attached := tensor.detach())
            self._trainable[id(tensor)] = attached

    def settle(self, keep_flags: bool) -> None:
        """After the Module has returned: pass on its writes, or raise for one that cannot be.

        Args:
            keep_flags: Whether the Module's own tensors get the aliases' `requires_grad`.
        """
        for alias in map(self._describe_by_id, list(self._trainable)):
            if keep_flags and alias.is_the_modules and alias.base.is_leaf:
                flag = alias.tensor.requires_grad
                self._table.on_success.append(functools.partial(alias.base.requires_grad_, flag))
        for alias in self._with_new_version():
            self._unnoticed_write(alias)
        for alias in map(self._describe_by_id, self._copies):
            self._update_copy(alias.tensor)
            entry = self._table.entry_of(self._lane.index, self._copies[id(alias.tensor)])
            if entry and not self._is_argument(alias) and not self._is_shared(alias):
                self._table.work_in_place(self._lane, entry)

    def _describe_by_id(self, key: int) -> _Alias:
        return self._describe(*self._index[key])

    def _with_new_version(self) -> Iterator[_Alias]:
        for batch in self._batches:
            if (now := versions(batch.aliases)) != batch.versions:
                for position, alias in enumerate(batch.aliases):
                    inherited = batch.classes[position] in cow.plain_classes
                    known = inherited or id(alias) in self._own_version
                    if now[position] != batch.versions[position] and not known:
                        yield self._describe(batch, position)

    def _unnoticed_write(self, alias: _Alias) -> None:
        """The alias was written through a view or by a function, in the memory that it had."""
        lane, table = self._lane, self._table
        is_argument = self._is_argument(alias)  # `Call.check_writes` refuses the shared ones.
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
        elif is_shared:  # Each process has written its own.
            table.compare_later(lane, alias.label, [cow.data_of(inner)], "diverged")
        if snapshot := table.snapshots.get(id(alias.base)):
            snapshot.compare_only = True  # This write is accounted for.

    def _is_argument(self, alias: _Alias) -> bool:
        return id(alias.base) in self._table.arguments.origins(self._lane.index)

    def _is_shared(self, alias: _Alias) -> bool:
        """Whether a tensor that is no argument has reached other lanes too."""
        if alias.is_the_modules:
            return True
        self._lane.take_turns()  # By then the other lanes have come as far as this one.
        others = (used for i, used in self._table.used.items() if i != self._lane.index)
        refs = filter(None, (used.get(id(alias.base)) for used in others))
        return any(ref() is alias.base for ref in refs)

    def close(self) -> None:
        """Make the aliases ordinary tensors, whether or not the Module has raised."""
        for key, before in list(self._trainable.items()):
            self.set_requires_grad(self._describe_by_id(key).tensor, before is not False)
        for batch in self._batches:
            for alias, kind in zip(batch.aliases, batch.classes):
                if kind not in cow.plain_classes:
                    cow.set_class(alias, kind)
        self._lane.aliases.remove(self)
        self._batches, self._index, self._by_origin, self.replacements = [], {}, {}, {}
