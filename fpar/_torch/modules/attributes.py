"""Before a replica runs, make its plain attributes and hooks refer to the replica.

A bound method, a closure or a list may refer to the original Module, which does not hold the given
tensors. The replica gets copies of such objects, and its own copies of the Module's containers.
"""

from __future__ import annotations

from collections import Counter, OrderedDict, defaultdict
from collections.abc import Mapping, Sequence
from itertools import chain
from types import FunctionType, MappingProxyType, MethodType
from typing import Any

import torch
from torch import Tensor

from fpar._torch.modules import hooks
from fpar._torch.modules.labels import Location
from fpar._torch.modules.objects import (
    ATOMS,
    CONTAINERS,
    Container,
    are_same,
    is_large_data,
    items,
    outer_values,
    refill,
)
from fpar._torch.modules.protocols import ModuleState, WeightAliases
from fpar._torch.modules.references import References
from fpar._torch.modules.replica import Replica

# Only these exact classes are copied, because a subclass may be immutable.
_COPIED_CLASSES = frozenset({*CONTAINERS, Counter, OrderedDict, defaultdict})


class Attributes:
    """Redirects a replica's attributes, and records what is needed to find changes to them later.

    Attributes:
        replica: The replica.
        state: The lane's Module state, or None outside lanes.
        aliases: What protects the tensors that attributes hold, if they need it.
        args: The call's arguments if they have been redirected too, and otherwise empty.
        dicts_before: A snapshot of each of the replica's `dicts` when it starts to run.
        copies: Each container or helper object's `__dict__` that was copied, with its copy.
        items_before: The items of each of those copies when the replica starts to run.
        locations: By the id of a container's copy, the attribute through which it is reached.
        hook_stores: The containers outside the Module that hooks can reach.
        replaced: Each object that the replica has a replacement for, with that replacement.
    """

    args: tuple[Any, ...] = ()
    copies: Sequence[tuple[Container, Container]] = ()
    items_before: Sequence[list[Any]] = ()
    locations: Mapping[int, Location] = MappingProxyType({})
    hook_stores: Sequence[Container] = ()
    replaced: Sequence[tuple[object, object]] = ()

    def __init__(
        self,
        replica: Replica,
        args: tuple[Any, ...],
        state: ModuleState | None,
        aliases: WeightAliases | None,
    ) -> None:
        self.replica, self.state, self.aliases = replica, state, aliases
        if replica.custom_classes:
            self._bind_forwards_that_name_a_module()
        if (
            replica.objects
            or replica.forward_hooks
            or replica.backward_hooks
            or any(map(callable, args))
        ):
            self._redirect(args)
        self.dicts_before = [*map(dict.copy, replica.dicts)]

    def _bind_forwards_that_name_a_module(self) -> None:
        """Handle a `forward` that uses a variable such as `model` where it means `self`.

        The method becomes an attribute of the instance, so that it is redirected like any other.
        """
        replica = self.replica
        for cls in replica.custom_classes:
            forward = getattr(cls, "forward", None)
            if type(forward) is not FunctionType:
                continue
            if not replica.by_original.keys().isdisjoint(map(id, outer_values(forward))):
                for module, table in zip(replica.modules, replica.dicts):
                    if type(module) is cls and "forward" not in table:
                        table["forward"] = MethodType(forward, module)
                        replica.objects.append((table, "forward"))

    def _redirect(self, args: tuple[Any, ...]) -> None:
        replica, state = self.replica, self.state
        locations: list[tuple[dict[Any, Any], Any]] = [*replica.objects, *replica.forward_hooks]
        values = [table[key] for table, key in locations]
        containers, contents = _find_containers(values[: len(replica.objects)])
        swaps: dict[int, Any] = {key: value.copy() for key, value in containers.items()}
        swaps |= replica.by_original
        all_hooks = values[len(replica.objects) :] + replica.backward_hooks
        roots = chain(values, all_hooks, filter(callable, args), *contents.values())
        references = References(roots, swaps)
        if all_hooks:
            reached = references.reachable(all_hooks)
            self.hook_stores = [value for value in reached if isinstance(value, CONTAINERS)]
            if state is not None:
                hooks.lock_if_hooks_can_store(state, reached)

        for key in contents:
            refill(swaps[key], references.redirect_items(containers[key]))
        # Backward hooks are not redirected. In torch too, they run after the weights are restored.
        for (table, name), value in zip(locations, values):
            table[name] = references.redirect(value)
        protected: list[tuple[object, object]] = []
        if state is not None and self.aliases is not None:
            protector = _Protector(replica, state, self.aliases, [swaps[key] for key in containers])
            for location in replica.objects:
                table, name = location
                table[name] = protector.protect(table[name], location)
            self.locations, protected = protector.locations, protector.replaced
        self.args = tuple(map(references.redirect, args))

        self.copies = [(old, swaps[key]) for key, old in containers.items()] + references.copies
        self.items_before = [items(new) for _, new in self.copies]
        originals = references.objects | containers
        self.replaced = [(originals[k], swaps[k]) for k in originals.keys() & swaps] + protected


class _Protector:
    """Gives a lane its own versions of the tensors and generators inside attributes.

    It looks inside tuples, and inside the replica's `copies` of the Module's containers.
    """

    def __init__(
        self, replica: Replica, state: ModuleState, aliases: WeightAliases, copies: list[Container]
    ) -> None:
        self._replica, self._state, self._aliases = replica, state, aliases
        self._copies = set(map(id, copies))
        self.locations: dict[int, Location] = {}
        self.replaced: list[tuple[object, object]] = []

    def protect(self, value: Any, location: Location) -> Any:
        """Return what the lane should use in place of `value`, which is found at `location`."""
        new = value
        if isinstance(value, Tensor):
            (new,) = self._aliases.make(
                [value],
                [location],
                self._replica.label,
                owned_by_module=True,
                move=False,
                notes_reads=True,
            )
        elif isinstance(value, torch.Generator):
            new = self._state.own_generator(value)
        elif type(value) is tuple and not is_large_data(value):
            parts = [self.protect(part, location) for part in value]
            new = value if are_same(parts, list(value)) else tuple(parts)
        elif id(value) in self._copies and id(value) not in self.locations:
            self.locations[id(value)] = location
            if not ATOMS.issuperset(map(type, items(value))):
                self._protect_items(value, location)
        if new is not value:
            self.replaced.append((value, new))
        return new

    def _protect_items(self, container: Container, location: Location) -> None:
        protected = [self.protect(item, location) for item in container]
        if isinstance(container, dict):
            values = [self.protect(value, location) for value in container.values()]
            refill(container, dict(zip(protected, values)))
        else:
            refill(container, protected)


def _find_containers(values: list[Any]) -> tuple[dict[int, Container], dict[int, list[Any]]]:
    """Find the containers to copy, among `values` and nested inside them.

    Returns the containers by id, and under the same ids their items that are not atoms.
    """
    containers, contents = {}, {}
    while values:
        value = values.pop()
        if (
            type(value) in _COPIED_CLASSES
            and id(value) not in containers
            and not is_large_data(value)
        ):
            containers[id(value)] = value
            if objects := [item for item in items(value) if type(item) not in ATOMS]:
                contents[id(value)] = objects
                values += objects
    return containers, contents
