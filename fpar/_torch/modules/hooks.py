"""Keeping each lane's hooks, and what they catch, to itself."""

from __future__ import annotations

import contextvars
import functools
import weakref
from collections import OrderedDict
from typing import Any

import torch
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm
from torch.utils.hooks import RemovableHandle

from fpar._torch.here import here
from fpar._torch.modules.references import References, may_assign

_owners: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
# A context variable, so that the lanes of a nested call run the hooks of the lane that made it.
_lineage: contextvars.ContextVar[frozenset[int]] = contextvars.ContextVar("lineage")
_NOBODY: frozenset[int] = frozenset()


def record_owners() -> None:
    """Note the lane that registers each hook. All of torch's hooks take their id from a handle."""
    original = RemovableHandle.__init__

    @functools.wraps(original)
    def __init__(self: RemovableHandle, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        if not torch.compiler.is_dynamo_compiling() and (lane := here.lane) is not None:
            _owners[self.id] = lane
            _lineage.set(_lineage.get(_NOBODY) | {id(lane)})

    RemovableHandle.__init__ = __init__  # type: ignore[method-assign]


def visible(table: dict[int, Any]) -> dict[int, Any]:
    """A copy of a table of hooks, without those that other lanes registered."""
    mine = _lineage.get(_NOBODY)
    return OrderedDict(
        (key, hook)
        for key, hook in list(table.items())
        if (owner := _owners.get(key)) is None or here.lane is None or id(owner) in mine
    )


def derived_weight(hook: Any) -> str | None:
    """The attribute that this hook computes before each forward, if it is one of torch's."""
    if isinstance(hook, (WeightNorm, SpectralNorm)):
        return hook.name
    return hook._tensor_name if isinstance(hook, BasePruningMethod) else None


def guard_stores(lane: Any, hooks: list[Any], references: References) -> None:
    """Take turns if a hook can store outside the Module, where the lane's function may read it."""
    reached = references.reachable(hooks)
    if not any(map(may_assign, reached)):
        return
    lists = [references.redirect(v) for v in reached if type(v) is list]
    lengths = [len(store) for store in lists]
    lane.take_turns()
    # The lane sees only what it appended, and the caller sees what all of them did.
    for store, length in zip(lists, lengths):
        if others := store[length:]:
            del store[length:]
            put_back = functools.partial(store.__setitem__, slice(length, length), others)
            lane.on_return.append(put_back)
