"""Keeping each lane's hooks, and what they catch, to itself."""

from __future__ import annotations

import contextvars
import functools
import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from fpar._torch.here import here
from fpar._torch.modules.objects import may_assign

TABLES = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
_REGISTRARS = (
    "register_forward_pre_hook",
    "register_forward_hook",
    "register_full_backward_pre_hook",
    "register_full_backward_hook",
    "register_backward_hook",
)

_registering = threading.Lock()
_owners: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
# A context variable, so that the lanes of a nested call run the hooks of the lane that made it.
_lineage: contextvars.ContextVar[frozenset[int]] = contextvars.ContextVar("lineage")
_NOBODY: frozenset[int] = frozenset()


def install() -> None:
    """Note the lane that registers each hook on a Module."""
    for name in _REGISTRARS:
        setattr(nn.Module, name, _recording(getattr(nn.Module, name)))


def _recording(register: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(register)
    def recording(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling() or (lane := here.lane) is None:
            return register(self, *args, **kwargs)
        with _registering:
            # To save time, shells in lanes share a Module's tables while those are empty.
            state = self.__dict__
            state.update({name: OrderedDict() for name in TABLES if not state[name]})
            handle = register(self, *args, **kwargs)
            _owners[handle.id] = lane
        _lineage.set(_lineage.get(_NOBODY) | {id(lane)})
        return handle

    return recording


def visible(table: dict[int, Any]) -> dict[int, Any]:
    """A copy of a table of hooks, without those that other lanes registered."""
    mine = _lineage.get(_NOBODY)
    with _registering:
        entries = list(table.items())
    return OrderedDict(
        (key, hook)
        for key, hook in entries
        if (owner := _owners.get(key)) is None or here.lane is None or id(owner) in mine
    )


def derived_weight(hook: Any) -> str | None:
    """The attribute that this hook computes before each forward, if it is one of torch's."""
    if isinstance(hook, (WeightNorm, SpectralNorm)):
        return hook.name
    return hook._tensor_name if isinstance(hook, BasePruningMethod) else None


def refuse_unsupported(hook: Any) -> None:
    """Raise for a backward hook that is known to need the Module's own parameters."""
    owner = getattr(getattr(hook, "func", hook), "__self__", None)
    if type(owner).__module__.partition(".")[0] == "opacus":
        raise TypeError(
            f"functional_call: the Module has the hooks of Opacus's {type(owner).__name__}, which "
            "store per-sample gradients on parameters that the lanes do not have. Use the plain "
            "Module with vmap(grad(loss)), as in the per-sample gradient recipe in fpar's docs "
            '("Using torch.func").'
        )


def guard_stores(lane: Any, reached: list[Any]) -> None:
    """Take turns if hooks can store outside the Module, where the lane's function may read it."""
    if any(map(may_assign, reached)):
        lengths = [(store, len(store)) for store in reached if type(store) is list]
        lane.take_turns()
        for store, length in lengths:
            set_aside(lane, store, length)


def set_aside(lane: Any, store: list[Any], length: int) -> None:
    """Hide what earlier lanes appended until this one returns. The caller then sees it all."""
    if others := store[length:]:
        del store[length:]
        lane.on_return.append(functools.partial(store.__setitem__, slice(length, length), others))
