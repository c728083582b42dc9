"""Tell what a replica's `forward` changes from what the user's function changes.

`functional(module, fn)` promises that `fn` may change its replica freely. But what `forward`
assigns, such as a counter or an auxiliary loss, is state that has to reach the Module.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn

from fpar._torch.compiling import never_compiled
from fpar._torch.modules.objects import are_same, assigned_attributes, is_metric, items

_KEY = -1  # No hook of torch's has this id.
_running: ContextVar[tuple[ForwardChanges, ...]] = ContextVar("fpar_replicas", default=())


class ForwardChanges:
    """The places in a shell whose changes are state, and not the work of the function `fn`."""

    def __init__(self, replica: Any, containers: list[Any], fn: Callable[..., Any]) -> None:
        self._states, self._containers = replica.states, containers
        self._tables = [*replica.states, *replica.tables]
        self._twins = set(map(id, replica.states))
        self._changed: set[tuple[int, Any]] = set()
        code = getattr(fn, "__code__", None)
        self._fns_own = assigned_attributes(code) if code else frozenset()
        self._buffers = [
            (state["_buffers"], state["_buffers"].copy()) for *_, state in replica.buffered
        ]
        self._metrics = [s for m, s in zip(replica.modules, replica.states) if is_metric(m)]
        self._outermost: nn.Module | None = None  # The Module whose call is being watched.
        # Outside lanes the replica holds the caller's own tensors, and `fn` may freeze them.
        tensors = () if replica.lane else (t.get(key) for t, key, _ in replica.slots.values())
        self._flags = [(t, t.requires_grad) for t in tensors if t is not None]
        for state in replica.states:
            before = state["_forward_pre_hooks"].items()
            state["_forward_pre_hooks"] = OrderedDict([(_KEY, _on_call), *before])
            state["_forward_hooks"] = OrderedDict(
                [*state["_forward_hooks"].items(), (_KEY, _on_return)]
            )
        _running.set((*_running.get(), self))

    def begin(self, module: nn.Module) -> None:
        if self._outermost is None and id(vars(module)) in self._twins:
            self._outermost = module
            self._before = list(map(dict.copy, self._tables)), list(map(items, self._containers))

    def end(self, module: nn.Module | None) -> None:
        if module is None or module is not self._outermost:
            return
        self._outermost = None
        tables, contents = self._before
        for table, before in zip(self._tables, tables):
            if not are_same([*table.values()], [*before.values()]):
                names = (name for name in table if before.get(name, before) is not table[name])
                self._changed.update((id(table), name) for name in names)
        for container, content in zip(self._containers, contents):
            if not are_same(items(container), content):
                self._changed.add((id(container), None))
        del self._before

    def _note_updates_by_methods(self) -> None:
        """The function may call a method such as `update` by name, which no hook sees."""
        for table, before in self._buffers:
            for name, old in before.items():
                if name not in self._fns_own and _is_like(table.get(name), old):
                    self._changed.add((id(table), name))
        for state in self._metrics:
            names = state.keys() - self._fns_own - {"training"}
            self._changed.update((id(state), name) for name in names)
            self._changed.update((id(state[name]), None) for name in names)

    def stop(self) -> Callable[[Any, Any], bool]:
        """Stop watching. The result says whether `forward` changed an entry or a container."""
        self.end(self._outermost)  # It may have raised.
        self._note_updates_by_methods()
        _running.set(tuple(other for other in _running.get() if other is not self))
        for state in self._states:
            state["_forward_pre_hooks"].pop(_KEY, None)
            state["_forward_hooks"].pop(_KEY, None)
        for tensor, flag in self._flags:
            if tensor.requires_grad != flag:
                tensor.requires_grad_(flag)
        return lambda holder, key: (id(holder), key) in self._changed


def _is_like(new: Tensor | None, old: Tensor | None) -> bool:
    """A buffer that `to` or `half` has converted is not."""
    if new is None or old is None:
        return False
    return (new.shape, new.dtype, new.device) == (old.shape, old.dtype, old.device)


@never_compiled
def _on_call(module: nn.Module, _args: Any) -> None:
    if not torch.compiler.is_dynamo_compiling():
        for changes in _running.get():
            changes.begin(module)


@never_compiled
def _on_return(module: nn.Module, _args: Any, _output: Any) -> None:
    if not torch.compiler.is_dynamo_compiling():
        for changes in _running.get():
            changes.end(module)


HOOKS = (_on_call, _on_return)
