"""Tell the changes that a replica's `forward` makes from those that the user's function makes.

`functional(module, fn)` promises that `fn` may change its replica freely, without any effect on the
Module. But what `forward` assigns, such as a counter or an auxiliary loss, is state that has to
reach the Module. Hooks on the replica find that state by comparing snapshots around each call.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn

from fpar._torch.compiling import never_compiled
from fpar._torch.modules.hooks import INTERNAL_KEY
from fpar._torch.modules.objects import Container, are_same, assigned_attributes, is_metric, items
from fpar._torch.modules.replica import Replica

# Says whether a change in the replica is meant for the Module. Its arguments are a table and a key,
# or a container and None.
IsKept = Callable[[object, str | None], bool]

_watching: ContextVar[tuple[ForwardChanges, ...]] = ContextVar("fpar_replicas", default=())


def keep_everything(_holder: object, _key: str | None) -> bool:
    """The `IsKept` for a call of a method, in which the Module's own code makes every change."""
    return True


class ForwardChanges:
    """Watches a replica from now until `stop`, while the user's function `fn` runs on it.

    Args:
        replica: The replica to watch.
        containers: The replica's copies of the Module's containers.
        fn: The user's function.
    """

    def __init__(
        self, replica: Replica, containers: list[Container], fn: Callable[..., Any]
    ) -> None:
        self._dicts, self._containers = replica.dicts, containers
        self._tables = [*replica.dicts, *replica.tables]
        self._dict_ids = set(map(id, replica.dicts))
        self._changed: set[tuple[int, str | None]] = set()
        code = getattr(fn, "__code__", None)
        self._assigned_by_fn = assigned_attributes(code) if code else frozenset()
        self._buffers = [(table, table.copy()) for _, _, table in replica.buffered]
        self._metrics = [d for m, d in zip(replica.modules, replica.dicts) if is_metric(m)]
        self._outermost: nn.Module | None = None  # The submodule whose call is in progress.
        # Outside lanes the replica holds the caller's own tensors, so if `fn` freezes them, that
        # has to be undone.
        tensors = () if replica.in_lane else (t.get(key) for t, key, _ in replica.slots.values())
        self._requires_grad = [(t, t.requires_grad) for t in tensors if t is not None]
        for state in replica.dicts:
            first, last = (INTERNAL_KEY, _on_call), (INTERNAL_KEY, _on_return)
            state["_forward_pre_hooks"] = OrderedDict([first, *state["_forward_pre_hooks"].items()])
            state["_forward_hooks"] = OrderedDict([*state["_forward_hooks"].items(), last])
        _watching.set((*_watching.get(), self))

    def begin(self, module: nn.Module) -> None:
        """Take a snapshot, if this call of a submodule is not inside another one."""
        if self._outermost is None and id(vars(module)) in self._dict_ids:
            self._outermost = module
            self._before = list(map(dict.copy, self._tables)), list(map(items, self._containers))

    def end(self, module: nn.Module | None) -> None:
        """Record what differs from the snapshot, if this is the call that `begin` took it for."""
        if module is None or module is not self._outermost:
            return
        self._outermost = None
        tables, contents = self._before
        for table, before in zip(self._tables, tables):
            if not are_same([*table.values()], [*before.values()]):
                names = (n for n in table if n not in before or before[n] is not table[n])
                self._changed.update((id(table), name) for name in names)
        for container, content in zip(self._containers, contents):
            if not are_same(items(container), content):
                self._changed.add((id(container), None))
        del self._before

    def _note_updates_by_methods(self) -> None:
        """Record the state that a method such as `update` changed, since no hook sees that call.

        That is every buffer, and every attribute of a metric, unless `fn` itself assigns the name.
        """
        for table, before in self._buffers:
            for name, old in before.items():
                if name not in self._assigned_by_fn and _have_same_form(table.get(name), old):
                    self._changed.add((id(table), name))
        for state in self._metrics:
            names = state.keys() - self._assigned_by_fn - {"training"}
            self._changed.update((id(state), name) for name in names)
            self._changed.update((id(state[name]), None) for name in names)

    def stop(self) -> IsKept:
        """Stop watching, and return a test for the changes that are meant for the Module."""
        self.end(self._outermost)  # If a call raised, its last hook has not run.
        self._note_updates_by_methods()
        _watching.set(tuple(other for other in _watching.get() if other is not self))
        for state in self._dicts:
            state["_forward_pre_hooks"].pop(INTERNAL_KEY, None)
            state["_forward_hooks"].pop(INTERNAL_KEY, None)
        for tensor, flag in self._requires_grad:
            if tensor.requires_grad != flag:
                tensor.requires_grad_(flag)
        return lambda holder, key: (id(holder), key) in self._changed


def _have_same_form(new: Tensor | None, old: Tensor | None) -> bool:
    """Return False for a buffer that `to` or `half` has converted, which is not an update."""
    if new is None or old is None:
        return False
    return (new.shape, new.dtype, new.device) == (old.shape, old.dtype, old.device)


@never_compiled
def _on_call(module: nn.Module, _args: object) -> None:
    if not torch.compiler.is_dynamo_compiling():
        for changes in _watching.get():
            changes.begin(module)


@never_compiled
def _on_return(module: nn.Module, _args: object, _output: object) -> None:
    if not torch.compiler.is_dynamo_compiling():
        for changes in _watching.get():
            changes.end(module)
