"""After a replica has run, give the Module what the call set or stored in plain attributes.

An auxiliary loss in `self.aux_loss` is the typical case, or a list that a hook appends to.
"""

from __future__ import annotations

import gc
from collections.abc import Collection
from itertools import chain
from operator import is_
from typing import Any, NamedTuple

from torch import Tensor, nn

from fpar._torch.memory import can_alias
from fpar._torch.modules import hooks
from fpar._torch.modules.attributes import Attributes
from fpar._torch.modules.forward_changes import IsKept
from fpar._torch.modules.labels import Label, Table, original_id
from fpar._torch.modules.objects import (
    ATOMS,
    CONTAINERS,
    Container,
    are_same,
    is_large_data,
    is_metric,
    items,
    refill,
)
from fpar._torch.modules.protocols import ModuleState
from fpar._torch.modules.references import References
from fpar._torch.modules.replica import Replica


class _Assignment(NamedTuple):
    """An attribute that the call has assigned."""

    module: nn.Module
    table: Table  # The `__dict__` of the Module's copy in the replica.
    name: str
    old: object
    new: object


class _Refill(NamedTuple):
    """A container whose items the call has changed."""

    original: Container
    copy: Container
    items_before: list[Any]


def pass_on_attributes(attributes: Attributes, complete: bool, is_kept: IsKept) -> None:
    """Make the changes in the original Module that the call made in the replica.

    Args:
        attributes: The record of how the replica was before it ran.
        complete: Whether the Module got every tensor that the call assigned.
        is_kept: Says whether a change is meant for the Module.
    """
    replica = attributes.replica
    assignments = _find_assignments(attributes, is_kept)
    if assignments and (not complete or replica.has_gained_members()):
        # A flag or a counter may describe something that stays behind in the replica. For example,
        # `self.cached_length` must not reach the Module without the cache.
        assignments = [each for each in assignments if type(each.new) not in ATOMS]
    refills = []
    for (original, copy), before in zip(attributes.copies, attributes.items_before):
        if not are_same(items(copy), before) and is_kept(copy, None):
            refills.append(_Refill(original, copy, before))
    if assignments or refills or attributes.hook_stores:
        _apply(attributes, assignments, refills)


def _find_assignments(attributes: Attributes, is_kept: IsKept) -> list[_Assignment]:
    replica = attributes.replica
    # `get_referents` is the quickest way to list the values of many dicts.
    if are_same(gc.get_referents(*replica.dicts), gc.get_referents(*attributes.dicts_before)):
        return []
    return [
        _Assignment(module, table, name, before.get(name), value)
        for module, table, before in zip(replica.modules, replica.dicts, attributes.dicts_before)
        for name, value in table.items()
        if (name not in before or before[name] is not value)
        and name not in hooks.TABLES
        and (id(table), name) not in replica.weight_attributes
        and is_kept(table, name)
    ]


def _apply(attributes: Attributes, assignments: list[_Assignment], refills: list[_Refill]) -> None:
    replica, state = attributes.replica, attributes.state
    # The new values may refer to the replica, and have to refer to the original objects instead.
    originals = {id(new): old for old, new in attributes.replaced}
    originals |= {id(replica.by_original[id(module)]): module for module in replica.modules}
    values = chain((each.new for each in assignments), *(items(each.copy) for each in refills))
    references = References(values, originals)

    if state is not None:
        # With the lock, the rest of this lane's function reads what this lane has stored.
        state.acquire_lock()
        _record(attributes, state, assignments, refills)
    for module, _, name, _, new in assignments:
        if state is None:
            module.__dict__[name] = references.redirect(new)
        else:
            state.assign(module, module.__dict__, name, references.redirect(new))
    if state is not None and state.is_distributed:
        _stop_metrics_syncing(replica, state)
    for original, copy, before in refills:
        if state is not None and replica.forward_hooks and type(original) is list:
            only_appended = len(copy) > len(before) and all(map(is_, copy, before))
            if only_appended:
                hooks.hide_earlier_appends(state, original, len(before))
        refill(original, references.redirect_items(copy))
    for store in attributes.hook_stores:  # A hook may have stored the replica that it was given.
        if not is_large_data(store) and not originals.keys().isdisjoint(map(id, items(store))):
            refill(store, references.redirect_items(store))


def _record(
    attributes: Attributes,
    state: ModuleState,
    assignments: list[_Assignment],
    refills: list[_Refill],
) -> None:
    """Tell the lane which tensors the Module is getting, and which to compare between lanes.

    An attribute is compared if it carries state from one call to the next. That is so if the call
    read a tensor that it then replaced, or if the attribute is part of a metric's state.
    """
    replica = attributes.replica
    read: Collection[int] = () if attributes.aliases is None else attributes.aliases.read
    stateful: list[tuple[Label, list[Tensor]]] = []  # Each with its new tensors.
    for module, table, name, old, new in assignments:
        state.note_published(_tensors_in(new))
        if any(id(tensor) in read for tensor in _tensors_in(old)) or _is_metric_state(module, name):
            stateful.append((replica.label(table, name), _tensors_in(new)))
    for original, copy, before in refills:
        state.before_refill(original)
        state.note_published(_tensors_in(copy))
        if location := attributes.locations.get(id(copy)):
            label, had = replica.label(*location), set(map(id, before))
            removed = had.difference(map(id, items(copy)))
            if not removed.isdisjoint(read) or _is_metric_state(label.owner, label.key):
                stateful.append((label, [x for x in _tensors_in(copy) if id(x) not in had]))
    for label, tensors in stateful:
        if tensors:
            state.compare_attribute(label, tensors, _is_metric_state(label.owner, label.key))


def _stop_metrics_syncing(replica: Replica, state: ModuleState) -> None:
    """Keep a metric's `compute` from adding up the processes' states, if each has seen all rows."""
    for module in replica.modules:
        if is_metric(module) and original_id(module) in state.had_all_rows:
            for name in "sync_on_compute", "_to_sync":
                state.assign(module, module.__dict__, name, False)


def _tensors_in(value: object) -> list[Tensor]:
    parts = items(value) if isinstance(value, (tuple, *CONTAINERS)) else [value]
    return [part for part in parts if isinstance(part, Tensor) and can_alias(part)]


def _is_metric_state(module: nn.Module, name: str) -> bool:
    return is_metric(module) and name in module.metric_state  # type: ignore[operator]
