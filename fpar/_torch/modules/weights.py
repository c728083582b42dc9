"""Putting the given tensors into a shell, and passing on what the call assigned in their place."""

from __future__ import annotations

from collections.abc import Callable
from itertools import starmap
from operator import getitem, is_
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import UninitializedBuffer, UninitializedParameter
from torch.nn.utils import stateless
from torch.nn.utils._named_member_accessor import NamedMemberAccessor

from fpar._torch.modules.labels import Label
from fpar._torch.modules.replica import Replica, Slot, State
from fpar._torch.transforms import is_differentiated

_LAZY = frozenset({UninitializedParameter, UninitializedBuffer})
_USUAL = frozenset({Tensor, nn.Parameter})
_ABSENT = object()  # The old value of a buffer that the call registered.
_Place = tuple[State, str]


class Weights:
    """The tensors of one call. `aliases` protects the weights, if the call could write them."""

    def __init__(self, replica: Replica, given: dict[str, Any], aliases: Any) -> None:
        self._replica, self._given, self._lane, self._aliases = (
            replica,
            given,
            replica.lane,
            aliases,
        )
        self._buffers: list[tuple[Label, State, Any]] = []  # With what the call found in each.
        self._places: list[_Place] = []  # Of the other tensors.
        self._weights: list[Tensor] = []  # What the call found in those.
        self._own: set[int] = set()  # The ids of the Module's own tensors that the call uses.

    def place(self, module: nn.Module, tie: bool, strict: bool) -> None:
        """Fill the shell as `functional_call` would fill `module`, with torch's errors."""
        slots, given = self._replica.slots, self._given
        if not _USUAL.issuperset(map(type, given.values())):
            _check(given)
        tied: dict[int, Any] = {}
        others = []
        for name, value in given.items():
            if slot := slots.get(name):
                table, key, own = slot
                table[key] = value
                if tie and tied.setdefault(id(own), value) is not value:
                    stateless._untie_named_tensors_map(module, given)  # Raises.
            else:
                others.append(name)
        left = {}
        if len(given) - len(others) < len(slots):
            for name, slot in slots.items():
                if name not in given:
                    table, key, own = slot
                    if id(own) in tied:
                        table[key] = tied[id(own)]
                    elif table[key] is own:
                        left[name] = slot
        if strict and (others or left):
            with stateless._reparametrize_module(
                Replica(module, None).root, dict(given), tie, strict
            ):
                pass  # Raises.
        if left and not _LAZY.isdisjoint([type(own) for _, _, own in left.values()]):
            _check({name: own for name, (_, _, own) in left.items()})
        for name in others:
            slots[name] = self._place_by_path(name)
        self._own = {id(own) for _, _, own in left.values()}
        self._localise()
        self._placed = [(slot := slots[name])[0].get(slot[1]) for name in given]
        self._size = sum(map(len, self._replica.tables))

    def _place_by_path(self, name: str) -> Slot:
        """Set a plain attribute, a parameter that is None, or a name that the Module lacks."""
        if name.startswith(tuple(self._replica.scripted)):
            raise RuntimeError(
                f"functional_call: {name} is in a ScriptModule, whose tensors cannot be "
                "replaced for one call alone. Use the eager Module or torch.compile."
            )
        path, _, key = name.rpartition(".")
        accessor = NamedMemberAccessor(self._replica.root)
        owner = accessor.get_submodule(path)
        if isinstance(getattr(type(owner), key, None), property):
            raise ValueError(
                f"functional_call: {name} is a property, and setting it would change the tensors "
                "that all lanes share. Pass those, by their names in named_parameters()."
            )
        accessor.swap_tensor(name, self._given[name], allow_missing=True)
        table = next((t for t in (owner._parameters, owner._buffers) if key in t), vars(owner))
        self._replica.weights.add((id(table), key))
        return table, key, None

    def _localise(self) -> None:
        """Give the lane its own copies of the buffers, and aliases of all other tensors."""
        replica = self._replica
        self._buffers = [
            (Label("buffer", module, prefix, key), state["_buffers"], tensor)
            for module, prefix, state in replica.buffered
            for key, tensor in state["_buffers"].items()
        ]
        places = [(t, key) for t, key, _ in replica.slots.values() if t.get(key) is not None]
        if self._buffers:
            tables = {id(table) for _, table, _ in self._buffers}
            places = [place for place in places if id(place[0]) not in tables]
        if self._lane is not None:
            places += self._copy_buffers() if self._buffers else ()
            if self._aliases is None:
                self._follow(places)
            else:
                self._make_aliases(places)
            self._buffers = [(label, table, table[label.key]) for label, table, _ in self._buffers]
        self._places, self._weights = places, _values(places)

    def _copy_buffers(self) -> list[_Place]:
        """Copy the buffers, and return the places of those that are weights in all but name."""
        copied, differentiated = [], []
        for label, table, tensor in self._buffers:
            if tensor is not None and is_differentiated(tensor):
                differentiated.append((table, label.key))
            elif tensor is not None:
                copied.append((label, table, tensor))
        if copied:
            labels, tables, tensors = zip(*copied)
            shared = [id(tensor) in self._own for tensor in tensors]
            copies = self._lane.state.copy_buffers(self._lane, tensors, labels, shared)
            for label, table, copy in zip(labels, tables, copies):
                table[label.key] = copy
            if self._aliases is not None:
                self._aliases.replacements.update(zip(map(id, tensors), copies))
        return differentiated

    def _follow(self, places: list[_Place]) -> None:
        left = [(t, key) for t, key in places if id(t[key]) in self._own] if self._own else []
        for (table, key), moved in zip(left, self._lane.follow(_values(left)) if left else ()):
            table[key] = moved

    def _make_aliases(self, places: list[_Place]) -> None:
        own, attributes = self._own, self._replica.attributes
        given = [place for place in places if id(place[0][place[1]]) not in own] if own else places
        if own:
            left = [place for place in places if id(place[0][place[1]]) in own]
            self._replace(left, are_the_modules=True, follow=True)
        self._replace(given, are_the_modules=False, follow=False)
        if attributes:
            named = {(id(table), key) for table, key in places}
            unnamed = [
                (table, key) for table, key, _ in attributes if (id(table), key) not in named
            ]
            self._replace(unnamed, are_the_modules=True, follow=True, notes_reads=True)

    def _replace(self, places: list[_Place], **options: bool) -> None:
        keys, made = list(map(id, _values(places))), self._aliases.replacements
        new = dict(zip(keys, places))
        for key in made.keys() & new.keys() if made else ():
            del new[key]
        if firsts := list(new.values()):
            aliases = self._aliases.make(_values(firsts), firsts, self._replica.label, **options)
            made.update(zip(new, aliases))
        for (table, name), key in zip(places, keys):
            table[name] = made[key]

    def settle(
        self, is_kept: Callable[[State, str], bool], is_whole: Callable[[nn.Module], bool]
    ) -> bool:
        """Pass on the tensors that the call assigned, and say whether none had to be dropped.

        Args:
            is_kept: Whether an assignment to this place is meant for the Module.
            is_whole: Whether this Module got the rows of all lanes, so that they all did the same.
        """
        buffers = self._buffers
        if sum(map(len, self._replica.tables)) != self._size:
            buffers = buffers + self._new_buffers(is_kept)
        whole, held = True, {id(old) for _, _, old in buffers}
        for label, table, old in buffers:
            if (new := table.get(label.key)) is not old and is_kept(table, label.key):
                if self._lane is not None and new is not None and id(new) in held:
                    new = table[label.key] = new.clone()  # Each buffer is merged by itself.
                held.add(id(new))
                whole &= self._assign_buffer(label, old, new, is_whole)
        for (table, key), old in zip(self._places, self._weights):
            if (new := table.get(key)) is not old and is_kept(table, key):
                self._assign_parameter(self._replica.label(table, key), old, new)
        slots = self._replica.slots
        now = [(slot := slots[name])[0].get(slot[1]) for name in self._given]
        if not all(map(is_, now, self._placed)):
            changes = zip(list(self._given), now, self._placed)
            assigned = {name: new for name, new, old in changes if new is not old}
            self._write_back({n: new for n, new in assigned.items() if is_kept(*slots[n][:2])})
        return whole

    def _write_back(self, assigned: dict[str, Any]) -> None:
        given, lane = self._given, self._lane
        if lane is not None:
            # All lanes may have this same dict. It must end with the tensors that get their mean.
            kinds = {
                name: self._replica.label(*self._replica.slots[name][:2]).kind for name in assigned
            }
            merged = {name: given[name] for name, kind in kinds.items() if kind != "attribute"}
            lane.take_turns()
            lane.on_return.insert(0, lambda: given.update(merged))
        given.update(assigned)

    def _new_buffers(self, is_kept: Callable[[State, str], bool]) -> list[tuple[Label, State, Any]]:
        """The buffers that the call registered. A parameter that it registered is an error."""
        replica, found = self._replica, []
        known = {(id(table), key) for table, key, _ in replica.slots.values()}
        known |= {(id(table), label.key) for label, table, _ in self._buffers}
        twins = set(map(id, replica.states))
        for prefix, twin in replica.root.named_modules():
            if prefix and f"{prefix}.".startswith(tuple(replica.scripted)):
                continue
            made_here = id(vars(twin)) not in twins
            for key, _ in twin.named_parameters(recurse=False):
                is_new = (id(twin._parameters), key) not in known
                if is_new and is_kept(twin._parameters, key):
                    raise RuntimeError(
                        f"functional_call: the Module made the parameter {prefix and prefix + '.'}"
                        f"{key} as it ran, and each call would draw its own. Call the Module once "
                        "directly first."
                    )
            for key in () if made_here else twin._buffers:
                if (id(twin._buffers), key) not in known:
                    found.append((replica.label(twin._buffers, key), twin._buffers, _ABSENT))
        return found

    def _assign_buffer(
        self, label: Label, old: Any, new: Tensor | None, is_whole: Callable[[nn.Module], bool]
    ) -> bool:
        """Pass on one assignment, and say whether that was possible."""
        lane, module, key = self._lane, label.owner, label.key
        had_tensor = isinstance(old, Tensor)
        if lane is None:
            if not had_tensor or id(old) in self._own:
                module._buffers[key] = new
        elif had_tensor and new is not None and (_layout(new) == _layout(old) or is_whole(module)):
            if self._aliases is not None and self._aliases.has(old):
                self._aliases.rebind(old, new)
            else:
                lane.state.rebind(lane, old, new, label)
        elif is_whole(module):
            lane.take_turns()
            lane.state.note_assignment(module._buffers, key, (id(module), key))
            module._buffers[key] = new if new is None else lane.kept(new)
        elif label.is_cache:
            return False
        elif old is _ABSENT:
            lane.state.dropped.append(label)
            return False
        else:
            raise RuntimeError(
                f"functional_call: {type(module).__name__} changed its buffer {key!r} from "
                f"{_layout(old)} to {_layout(new)}, so the lanes' values cannot be merged. If it "
                "is a cache, register it with persistent=False. If it is state, call under "
                "fpar.whole_batch(module)."
            )
        return True

    def _assign_parameter(self, label: Label, old: Tensor, new: Any) -> None:
        """A new Parameter is an update. Any other tensor is derived from one, for this call."""
        if label.kind != "parameter" or not isinstance(new, nn.Parameter):
            return
        if any(new is tensor for tensor in self._weights):  # The call has tied two weights.
            return
        if self._lane is None:
            if id(old) in self._own:
                label.owner._parameters[label.key] = new
        elif self._aliases.has(old):
            self._aliases.rebind(old, new)


def _values(places: list[_Place]) -> list[Any]:
    return list(starmap(getitem, places))


def _check(tensors: dict[str, Any]) -> None:
    for name, value in tensors.items():
        if not isinstance(value, Tensor) and value is not None:
            raise TypeError(f"{name}: {value} is not an instance of torch.Tensor")
        if type(value) in _LAZY:
            raise ValueError(
                f"functional_call: {name} is not initialised, and each lane would draw its own. "
                "Run the lazy Module once on one device, then take its parameters."
            )


def _layout(tensor: Tensor | None) -> tuple[tuple[int, ...], torch.dtype] | None:
    return None if tensor is None else (tuple(tensor.shape), tensor.dtype)
