"""What a shell holds besides weights: pointed at the shell for the call, and back afterwards."""

from __future__ import annotations

import gc
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Sequence
from itertools import chain
from operator import is_
from types import FunctionType, MethodType
from typing import Any

from fpar._torch.modules import hooks
from fpar._torch.modules.objects import (
    ATOMS,
    CONTAINERS,
    is_table,
    items,
    outer_values,
    refill,
)
from fpar._torch.modules.references import References
from fpar._torch.modules.shell import Shell, State

_PLAIN = frozenset({*CONTAINERS, Counter, OrderedDict, defaultdict})  # Subclasses may be frozen.


class Attributes:
    """Gives a shell its own containers, and copies of whatever refers to the Module."""

    args: tuple[Any, ...] = ()  # The call's arguments, if they had to be redirected.
    _copies: Sequence[tuple[Any, Any]] = ()  # Of containers and of helpers' `__dict__`s.
    _contents: Sequence[list[Any]] = ()  # Of those copies, before the call.
    _stores: Sequence[Any] = ()  # Containers outside the Module that hooks can reach.
    _originals: Sequence[tuple[Any, Any]] = ()

    def __init__(self, shell: Shell, args: tuple[Any, ...]) -> None:
        self._shell = shell
        if shell.kinds:
            self._bind_careless_classes()
        if shell.objects or shell.forward_hooks or shell.backward_hooks or any(map(callable, args)):
            self._redirect(args)
        self._states = [*map(dict.copy, shell.states)]

    def _bind_careless_classes(self) -> None:
        """A class's `forward` may say `model` where it means `self`."""
        shell = self._shell
        for kind in shell.kinds:
            forward = getattr(kind, "forward", None)
            if type(forward) is FunctionType and any(
                id(value) in shell.twins for value in outer_values(forward)
            ):
                for module, state in zip(shell.modules, shell.states):
                    if type(module) is kind and "forward" not in state:
                        state["forward"] = MethodType(forward, module)
                        shell.objects.append((state, "forward"))

    def _redirect(self, args: tuple[Any, ...]) -> None:
        shell = self._shell
        places: list[tuple[dict[Any, Any], Any]] = [*shell.objects, *shell.forward_hooks]
        values = [table[key] for table, key in places]
        containers, contents = _containers(values[: len(shell.objects)])
        swaps = shell.twins | {key: value.copy() for key, value in containers.items()}
        # Backward hooks are left as they are: in torch too, they run after the weights are back.
        all_hooks = values[len(shell.objects) :] + shell.backward_hooks
        roots = chain(values, all_hooks, filter(callable, args), *contents.values())
        references = References(roots, swaps)
        if all_hooks:
            reached = references.reachable(all_hooks)
            self._stores = [value for value in reached if isinstance(value, CONTAINERS)]
            if shell.lane is not None:
                hooks.guard_stores(shell.lane, reached)
        for key in contents:
            refill(swaps[key], references.redirect_items(containers[key]))
        for (table, name), value in zip(places, values):
            table[name] = references.redirect(value)
        self.args = tuple(map(references.redirect, args))
        self._copies = [(old, swaps[key]) for key, old in containers.items()] + references.copies
        self._contents = [items(new) for _, new in self._copies]
        originals = references.objects | containers
        self._originals = [(originals[key], swaps[key]) for key in originals.keys() & swaps]

    def publish(self, whole: bool) -> None:
        """Give the Module what the call set or stored, such as an auxiliary loss.

        Unless the shell is `whole`, flags and counters may describe what stays behind in it.
        """
        shell, lane = self._shell, self._shell.lane
        changes = self._changes()
        if changes and not (whole and shell.is_like_its_module()):
            changes = [change for change in changes if type(change[2]) not in ATOMS]
        if not (changes or self._copies or self._stores):
            return
        refills = [
            (old, new, before)
            for (old, new), before in zip(self._copies, self._contents)
            if len(now := items(new)) != len(before) or not all(map(is_, now, before))
        ]
        if not (changes or refills or self._stores):
            return
        back = {id(new): old for old, new in self._originals}
        back |= {id(shell.twins[id(module)]): module for module in shell.modules}
        values = chain((value for *_, value in changes), *(items(new) for _, new, _ in refills))
        references = References(values, back)
        if lane is not None:
            lane.take_turns()  # So that the lane's function reads its own.
        for own, name, value in changes:
            own[name] = references.redirect(value)
        for old, new, before in refills:
            is_log = type(old) is list and shell.forward_hooks and len(new) > len(before)
            if lane is not None and is_log and all(map(is_, new, before)):
                hooks.set_aside(lane, old, len(before))
            refill(old, references.redirect_items(new))
        for store in self._stores:  # A hook may have stored the shell that it was called with.
            if not is_table(store) and not back.keys().isdisjoint(map(id, items(store))):
                refill(store, references.redirect_items(store))

    def _changes(self) -> list[tuple[State, str, Any]]:
        shell = self._shell
        # `get_referents` is the quickest way to list the values of many dicts.
        now, then = gc.get_referents(*shell.states), gc.get_referents(*self._states)
        if len(now) == len(then) and all(map(is_, now, then)):
            return []
        return [
            (module.__dict__, name, value)
            for module, state, before in zip(shell.modules, shell.states, self._states)
            for name, value in state.items()
            if before.get(name, before) is not value
            and name not in hooks.TABLES
            and (id(state), name) not in shell.weights
        ]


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
