"""What a shell holds besides weights: pointed at the shell for the call, and back afterwards."""

from __future__ import annotations

import functools
import gc
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable, Sequence
from itertools import chain
from operator import is_
from types import FunctionType, MappingProxyType, MethodType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fpar._torch.memory import can_alias
from fpar._torch.modules import hooks
from fpar._torch.modules.intercept import had_all_rows
from fpar._torch.modules.objects import (
    ATOMS,
    CONTAINERS,
    are_same,
    is_metric,
    is_table,
    items,
    outer_values,
    refill,
)
from fpar._torch.modules.references import References
from fpar._torch.modules.replica import Replica, State

_PLAIN = frozenset({*CONTAINERS, Counter, OrderedDict, defaultdict})  # Subclasses may be frozen.


class _Change(NamedTuple):
    """An attribute that the call has assigned."""

    module: nn.Module
    state: State  # The `__dict__` of the Module's twin.
    name: str
    value: Any
    old: Any


class Attributes:
    """Gives a shell its own containers, and copies of whatever refers to the Module."""

    args: tuple[Any, ...] = ()  # The call's arguments, if they had to be redirected.
    _copies: Sequence[tuple[Any, Any]] = ()  # Of containers and of helpers' `__dict__`s.
    _contents: Sequence[list[Any]] = ()  # Of those copies, before the call.
    _stores: Sequence[Any] = ()  # Containers outside the Module that hooks can reach.
    _places: Any = MappingProxyType({})  # By the id of each copy, the attribute that it is in.
    _originals: Sequence[tuple[Any, Any]] = ()

    def __init__(self, replica: Replica, args: tuple[Any, ...], aliases: Any) -> None:
        self._replica, self._aliases = replica, aliases
        if replica.kinds:
            self._bind_careless_classes()
        if (
            replica.objects
            or replica.forward_hooks
            or replica.backward_hooks
            or any(map(callable, args))
        ):
            self._redirect(args)
        self._states = [*map(dict.copy, replica.states)]

    def _bind_careless_classes(self) -> None:
        """A class's `forward` may say `model` where it means `self`."""
        replica = self._replica
        for kind in replica.kinds:
            forward = getattr(kind, "forward", None)
            if type(forward) is FunctionType and any(
                id(value) in replica.twins for value in outer_values(forward)
            ):
                for module, state in zip(replica.modules, replica.states):
                    if type(module) is kind and "forward" not in state:
                        state["forward"] = MethodType(forward, module)
                        replica.objects.append((state, "forward"))

    def _redirect(self, args: tuple[Any, ...]) -> None:
        replica = self._replica
        places: list[tuple[dict[Any, Any], Any]] = [*replica.objects, *replica.forward_hooks]
        values = [table[key] for table, key in places]
        containers, contents = _containers(values[: len(replica.objects)])
        swaps = replica.twins | {key: value.copy() for key, value in containers.items()}
        # Backward hooks are left as they are: in torch too, they run after the weights are back.
        all_hooks = values[len(replica.objects) :] + replica.backward_hooks
        roots = chain(values, all_hooks, filter(callable, args), *contents.values())
        references = References(roots, swaps)
        if all_hooks:
            reached = references.reachable(all_hooks)
            self._stores = [value for value in reached if isinstance(value, CONTAINERS)]
            if replica.lane is not None:
                hooks.guard_stores(replica.lane, reached)
        for key in contents:
            refill(swaps[key], references.redirect_items(containers[key]))
        for (table, name), value in zip(places, values):
            table[name] = references.redirect(value)
        lent = (
            [] if self._aliases is None else self._protect_contents([*map(swaps.get, containers)])
        )
        self.args = tuple(map(references.redirect, args))
        self._copies = [(old, swaps[key]) for key, old in containers.items()] + references.copies
        self._contents = [items(new) for _, new in self._copies]
        originals = references.objects | containers
        self._originals = [(originals[key], swaps[key]) for key in originals.keys() & swaps] + lent

    def _protect_contents(self, copies: list[Any]) -> list[tuple[Any, Any]]:
        """Give the lane its own of the tensors and generators that attributes hold.

        Those are in the shell's `copies` of the Module's containers, or in tuples. Returns each
        original with its replacement.
        """
        self._places = dict.fromkeys(map(id, copies))
        pairs: list[tuple[Any, Any]] = []
        for place in self._replica.objects:
            state, name = place
            state[name] = self._protected(state[name], place, pairs)
        return pairs

    def _protected(self, value: Any, place: tuple[State, str], pairs: list[Any]) -> Any:
        replica, new = self._replica, value
        if isinstance(value, Tensor):
            if id(value) not in (made := self._aliases.replacements):
                options = {"are_the_modules": True, "follow": False, "notes_reads": True}
                (made[id(value)],) = self._aliases.make([value], [place], replica.label, **options)
            new = made[id(value)]
        elif isinstance(value, torch.Generator):
            new = replica.lane.own_generator(value)
        elif type(value) is tuple and not is_table(value):
            parts = [self._protected(part, place, pairs) for part in value]
            new = value if are_same(parts, list(value)) else tuple(parts)
        elif id(value) in self._places and self._places[id(value)] is None:
            self._places[id(value)] = place
            if not ATOMS.issuperset(map(type, items(value))):
                each = lambda parts: [self._protected(part, place, pairs) for part in parts]
                keys: Any = each(value)
                refill(
                    value,
                    dict(zip(keys, each(value.values()))) if isinstance(value, dict) else keys,
                )
        if new is not value:
            pairs.append((value, new))
        return new

    def containers(self) -> list[Any]:
        """The shell's copies of the Module's containers, and of its helpers' `__dict__`s."""
        return [new for _, new in self._copies]

    def publish(self, whole: bool, is_kept: Callable[[Any, Any], bool]) -> None:
        """Give the Module what the call set or stored, such as an auxiliary loss.

        Unless the shell is `whole`, flags and counters may describe what stays behind in it.
        `is_kept` says whether a change to a place or a container is meant for the Module.
        """
        replica, lane = self._replica, self._replica.lane
        changes = [change for change in self._changes() if is_kept(change.state, change.name)]
        if changes and not (whole and replica.is_like_its_module()):
            changes = [change for change in changes if type(change.value) not in ATOMS]
        if not (changes or self._copies or self._stores):
            return
        refills = [
            (old, new, before)
            for (old, new), before in zip(self._copies, self._contents)
            if not are_same(items(new), before) and is_kept(new, None)
        ]
        if not (changes or refills or self._stores):
            return
        back = {id(new): old for old, new in self._originals}
        back |= {id(replica.twins[id(module)]): module for module in replica.modules}
        values = chain((change.value for change in changes), *(items(new) for _, new, _ in refills))
        references = References(values, back)
        if lane is not None:
            lane.take_turns()  # So that the lane's function reads its own.
            self._record(changes, refills)
        for module, _, name, value, _ in changes:
            module.__dict__[name] = references.redirect(value)
        if lane is not None and lane.call.backend.is_distributed:
            self._stop_metrics_syncing()
        for old, new, before in refills:
            is_log = type(old) is list and replica.forward_hooks and len(new) > len(before)
            if lane is not None and is_log and all(map(is_, new, before)):
                hooks.set_aside(lane, old, len(before))
            refill(old, references.redirect_items(new))
        for store in self._stores:  # A hook may have stored the shell that it was called with.
            if not is_table(store) and not back.keys().isdisjoint(map(id, items(store))):
                refill(store, references.redirect_items(store))

    def _record(self, changes: list[_Change], refills: list[tuple[Any, Any, list[Any]]]) -> None:
        """Tell the call what to undo if it fails, and what to compare between the lanes."""
        replica, table = self._replica, self._replica.lane.state
        read = () if self._aliases is None else self._aliases.read
        states = []  # Of each attribute that carries state from call to call, what is new.
        for module, state, name, value, old in changes:
            table.note_assignment(module.__dict__, name, (id(module), name))
            table.published.update(map(id, _tensors_in(value)))
            was_read = any(id(tensor) in read for tensor in _tensors_in(old))
            if was_read or _is_metric_state(module, name):
                states.append((replica.label(state, name), _tensors_in(value)))
        for old, new, before in refills:
            table.undo.setdefault(id(old), functools.partial(refill, old, old.copy()))
            table.published.update(map(id, _tensors_in(new)))
            if place := self._places.get(id(new)):
                label, had, has = (
                    replica.label(*place),
                    set(map(id, before)),
                    set(map(id, items(new))),
                )
                if not (had - has).isdisjoint(read) or _is_metric_state(label.owner, label.key):
                    states.append((label, [x for x in _tensors_in(new) if id(x) not in had]))
        for label, tensors in states if len(table.backend.devices) > 1 else ():
            of_metric = _is_metric_state(label.owner, label.key)
            if tensors:
                # In a job a metric may be adding up the processes' states by itself.
                raises = of_metric and not table.backend.is_distributed
                table.compare_later(
                    replica.lane, label, tensors, "conflicts" if raises else "accumulates"
                )

    def _stop_metrics_syncing(self) -> None:
        """A metric that had all rows has the whole state, which `compute` must not add up again."""
        table = self._replica.lane.state
        for module in self._replica.modules:
            if is_metric(module) and had_all_rows(module):
                for name in "sync_on_compute", "_to_sync":
                    table.note_assignment(module.__dict__, name, (id(module), name))
                    module.__dict__[name] = False

    def _changes(self) -> list[_Change]:
        replica = self._replica
        # `get_referents` is the quickest way to list the values of many dicts.
        now, then = gc.get_referents(*replica.states), gc.get_referents(*self._states)
        if are_same(now, then):
            return []
        return [
            _Change(module, state, name, value, before.get(name))
            for module, state, before in zip(replica.modules, replica.states, self._states)
            for name, value in state.items()
            if before.get(name, before) is not value
            and name not in hooks.TABLES
            and (id(state), name) not in replica.weights
        ]


def _tensors_in(value: Any) -> list[Tensor]:
    parts = items(value) if isinstance(value, (tuple, *CONTAINERS)) else [value]
    return [part for part in parts if isinstance(part, Tensor) and can_alias(part)]


def _is_metric_state(module: nn.Module, name: str) -> bool:
    return is_metric(module) and name in module.metric_state  # type: ignore[operator]


def _containers(values: list[Any]) -> tuple[dict[int, Any], dict[int, list[Any]]]:
    """By id: the containers among and within `values`, and their items that are not atoms."""
    containers, contents = {}, {}
    while values:
        value = values.pop()
        if type(value) in _PLAIN and id(value) not in containers and not is_table(value):
            containers[id(value)] = value
            if objects := [item for item in items(value) if type(item) not in ATOMS]:
                contents[id(value)] = objects
                values += objects
    return containers, contents
