"""Keep the hooks that a lane registers, and the values that hooks store, private to that lane."""

from __future__ import annotations

import functools
import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from torch import nn
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm
from torch.utils.hooks import RemovableHandle

from fpar._torch.here import RunningLane, here
from fpar._torch.modules.objects import may_assign
from fpar._torch.modules.protocols import ModuleState

Hook = Callable[..., Any]

# The attributes in which a Module keeps its hooks.
TABLES = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
INTERNAL_KEY = -1  # The key of fpar's own hooks in those tables. torch's keys are never negative.

_lock = threading.Lock()
# The lane that registered each hook, by the hook's key.
_owners: weakref.WeakValueDictionary[int, RunningLane] = weakref.WeakValueDictionary()
# The ids of the lanes whose hooks run here. It is a context variable, so that the lanes of a nested
# map also run the hooks of the lane that called that map.
_visible_lanes: ContextVar[frozenset[int]] = ContextVar("fpar_hook_lanes", default=frozenset())


def register_for_lane(
    lane: RunningLane, module: nn.Module, register: Callable[[], RemovableHandle]
) -> RemovableHandle:
    """Call `register`, which adds a hook to `module`, and record the hook as the lane's."""
    with _lock:
        # To save time, replicas in lanes share a Module's tables of hooks while those are empty.
        # So the new hook has to go into a new table.
        state = module.__dict__
        state.update({name: OrderedDict() for name in TABLES if not state[name]})
        handle = register()
        _owners[handle.id] = lane
    _visible_lanes.set(_visible_lanes.get() | {id(lane)})
    return handle


def visible(table: dict[int, Hook]) -> dict[int, Hook]:
    """Return a copy of a table of hooks, without the hooks that other lanes registered."""
    lanes = _visible_lanes.get()
    with _lock:
        entries = list(table.items())
    return OrderedDict(
        (key, hook)
        for key, hook in entries
        if (owner := _owners.get(key)) is None or here.lane is None or id(owner) in lanes
    )


def derived_weight(hook: Hook) -> str | None:
    """If this is one of torch's hooks that compute a weight before `forward`, return its name."""
    if isinstance(hook, (WeightNorm, SpectralNorm)):
        return hook.name
    return hook._tensor_name if isinstance(hook, BasePruningMethod) else None


def refuse_unsupported(hook: Hook) -> None:
    """Raise for a backward hook that is known to need the Module's own parameters."""
    owner = getattr(getattr(hook, "func", hook), "__self__", None)
    if type(owner).__module__.partition(".")[0] == "opacus":
        raise TypeError(
            f"functional_call: the Module has the hooks of Opacus's {type(owner).__name__}, which "
            "store per-sample gradients on parameters that the lanes do not have. Use the plain "
            "Module with vmap(grad(loss)), as in the per-sample gradient recipe in fpar's docs "
            '("Using torch.func").'
        )


def lock_if_hooks_can_store(state: ModuleState, reached: list[Any]) -> None:
    """Run the lanes one at a time, if hooks can store a value outside the Module.

    The lane's function may read that value after the call, and must not get another lane's.
    `reached` has all the objects that the hooks refer to, directly or not.
    """
    if any(map(may_assign, reached)):
        lengths = [(store, len(store)) for store in reached if type(store) is list]
        state.acquire_lock()
        for store, length in lengths:
            hide_earlier_appends(state, store, length)


def hide_earlier_appends(state: ModuleState, store: list[Any], length: int) -> None:
    """Remove what earlier lanes appended to a list beyond `length`, until this lane returns.

    The lane then sees only its own items, and the caller sees those of all lanes, in order.
    """
    if earlier := store[length:]:
        del store[length:]
        state.on_return.append(functools.partial(store.__setitem__, slice(length, length), earlier))


def has_global_hooks() -> bool:
    """Return whether any hook is registered for all Modules."""
    return bool(nn.modules.module._has_any_global_hook())
