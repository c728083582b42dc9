"""A private copy of a Module's Python structure, sharing its tensors.

Nothing is cached: one walk that copies costs little more than checking that a plan still holds.
"""

from __future__ import annotations

import functools
from collections import OrderedDict
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.jit import ScriptModule
from torch.nn.modules.module import _global_forward_hooks, _global_forward_pre_hooks

from fpar._torch.modules import forward_changes, hooks, parametrized
from fpar._torch.modules.labels import ORIGINAL, Kind, Label
from fpar._torch.modules.objects import ATOMS, blank, is_table, items
from fpar._torch.modules.settings import ModuleSettings

State = dict[str, Any]  # A Module's `__dict__`, or one of the tables in it.
Slot = tuple[State, str, Any]  # A shell's table, a key, and the Module's own tensor.

_TORCHS_OWN = frozenset([*vars(nn.Module()), parametrized.CACHE, ORIGINAL])
_STOCK = frozenset(kind for kind in vars(nn).values() if isinstance(kind, type))
# A transformer layer's activation function never sees a weight, and `compile` changes no writes.
_HARMLESS = frozenset({"activation", "_compiled_call_impl"})
_new, _set = object.__new__, object.__setattr__


class Replica:
    """`root` behaves as `module` does, but what is put in its tables stays out of `module`."""

    renormalises = False  # Whether it has an embedding that writes to its weight.

    def __init__(self, module: nn.Module, lane: Any) -> None:
        self.lane = lane  # None outside lanes.
        self.slots: dict[str, Slot] = {}  # Parameters and buffers, by every name that they have.
        self.attributes: list[Slot] = []  # Plain tensors.
        self.buffered: list[tuple[nn.Module, str, State]] = []  # With their paths.
        self.scripted: list[str] = []
        self.twins: dict[int, Any] = {}  # By the id of the original.
        self.settings = ModuleSettings()
        self.modules: list[nn.Module] = self.settings.modules  # The originals, and
        self.states: list[State] = []  # their twins' `__dict__`s.
        self.objects: list[tuple[State, str]] = []  # Attributes that could lead to a Module.
        self.weights: set[tuple[int, str]] = set()  # Attributes given, or made from the weights.
        self.forward_hooks: list[tuple[dict[int, Any], int]] = []
        self.backward_hooks: list[Any] = []
        self.kinds: dict[type, Any] = {}  # The classes that are not torch's, and how to make each.
        self.tables: list[State] = []  # Of parameters, buffers and submodules.
        self._holders: dict[int, tuple[Kind, nn.Module, str]] = {}  # By the id of each table.
        self.root = self._copy(module, "")
        if lane is not None and self.objects:
            self._copy_unregistered()

    def _copy_unregistered(self) -> None:
        """Copy the Modules that are kept in a list or the like, as a teacher often is."""
        for state, name in self.objects:  # It grows as those are copied.
            value = state[name]
            listed = type(value) in (list, tuple, dict) and not is_table(value)
            for i, part in enumerate(items(value) if listed else [value]):
                is_new = issubclass(type(part), nn.Module) and id(part) not in self.twins
                # One that is kept on another device must not follow the lane.
                if is_new and _device(part) in (None, _device(self.modules[0])):
                    prefix = self.label(state, name).prefix
                    self._copy(part, f"{prefix}{name}[{i}].")
                    self._holders.clear()

    def _copy(self, module: nn.Module, prefix: str) -> nn.Module:
        # This runs for every submodule on every call, hence the unrolled loops.
        kind, state = type(module), module.__dict__.copy()
        children, names, values = state["_modules"], tuple(state), [*state.values()]
        stock: Any = kind if kind in _STOCK else None
        if stock:
            twin: nn.Module = _new(kind)
            if state.get("max_norm") is not None:
                self.renormalises = True
        elif issubclass(kind, ScriptModule):  # Its state is in C++.
            self.scripted.append(prefix)
            return module
        else:
            if isinstance(children.get("parametrizations"), nn.ModuleDict):
                kind = parametrized.caching_privately(kind, tuple(children["parametrizations"]))
                state[parametrized.CACHE] = {}
            if kind not in self.kinds:
                self.kinds[kind] = blank if hasattr(kind, "__del__") else _new
            twin = self.kinds[kind](kind)
        self.twins[id(module)] = twin
        _set(twin, "__dict__", state)
        self.modules.append(module)
        self.states.append(state)
        settings = self.settings
        settings.prefixes.append(prefix)
        settings.names.append(names)
        settings.values += values
        state.setdefault(ORIGINAL, id(module))

        if (
            state["_forward_hooks"]
            or state["_forward_pre_hooks"]
            or state["_backward_hooks"]
            or state["_backward_pre_hooks"]
            or self.lane is None
        ):
            self._copy_hooks(module, state)
        for name in _users_names(names, stock):
            if (held := type(state[name])) not in ATOMS and (
                held is not tuple or not ATOMS.issuperset(map(type, state[name]))
            ):
                self._note_attribute(state, name)

        slots = self.slots
        table = state["_parameters"] = state["_parameters"].copy()
        for name in table:
            if table[name] is not None:
                slots[prefix + name] = table, name, table[name]
        table = state["_buffers"] = state["_buffers"].copy()
        if table:
            self.buffered.append((module, prefix, state))
            for name in table:
                if table[name] is not None:
                    slots[prefix + name] = table, name, table[name]
        table = state["_modules"] = {}
        self.tables += table, state["_parameters"], state["_buffers"]
        for name in children:
            child = children[name]
            if id(child) in self.twins:
                table[name] = self._alias(child, f"{prefix}{name}.")
            else:
                table[name] = None if child is None else self._copy(child, f"{prefix}{name}.")
        return twin

    def _alias(self, module: nn.Module, prefix: str) -> nn.Module:
        """Give a submodule that appears twice its second set of names."""
        twin = self.twins[id(module)]
        for path, part in twin.named_modules(prefix=prefix[:-1], remove_duplicate=False):
            for table in (part._parameters, part._buffers):
                for name, tensor in table.items():
                    if tensor is not None:
                        self.slots[f"{path}.{name}"] = table, name, tensor
        return twin

    def _note_attribute(self, state: State, name: str) -> None:
        if issubclass(type(state[name]), Tensor):
            self.attributes.append((state, name, state[name]))
        elif name in ("_flat_weights", "_flat_weight_refs"):  # An RNN's.
            state[name] = state[name].copy()
            self._note_derived(state, name)
        else:
            self.objects.append((state, name))

    def _copy_hooks(self, module: nn.Module, state: State) -> None:
        for kind in hooks.TABLES:
            table = state[kind] = hooks.visible(state[kind]) if state[kind] else OrderedDict()
            for key, hook in list(table.items()):
                if "backward" in kind:
                    if self.lane is not None:
                        hooks.refuse_unsupported(hook)
                    self.backward_hooks.append(hook)
                    # torch holds the Module of an old-style hook weakly.
                    held = self.twins[id(module)] if not state["_is_full_backward_hook"] else None
                    table[key] = functools.partial(_with_module, hook, module, held)
                elif name := hooks.derived_weight(hook):
                    self._note_derived(state, name)
                elif hook in forward_changes.HOOKS:  # Those of an enclosing call's shell.
                    del table[key]
                else:
                    self.forward_hooks.append((table, key))

    def is_stock(self) -> bool:
        """Whether its `forward` runs only torch's own layers, which write to buffers alone."""
        hooked = self.forward_hooks or _global_forward_pre_hooks or _global_forward_hooks
        if self.attributes or self.renormalises or hooked or not all(map(_is_compiled, self.kinds)):
            return False
        return all(
            name in _HARMLESS or "_orig_mod" in state["_modules"] for state, name in self.objects
        )

    def _note_derived(self, state: State, name: str) -> None:
        self.weights.add((id(state), name))
        self.settings.derived.add((state[ORIGINAL], name))

    def label(self, table: State, key: str) -> Label:
        """The label for a place in a twin's `__dict__`, or in one of its tables of tensors."""
        if not self._holders:
            for module, prefix, state in zip(self.modules, self.settings.prefixes, self.states):
                self._holders[id(state)] = "attribute", module, prefix
                self._holders[id(state["_parameters"])] = "parameter", module, prefix
                self._holders[id(state["_buffers"])] = "buffer", module, prefix
        return Label(*self._holders[id(table)], key)

    def is_like_its_module(self) -> bool:
        """Whether the shell has gained no tensor, submodule or hook that the Module lacks."""
        return all(
            state[name].keys() <= module.__dict__[name].keys()
            for module, state in zip(self.modules, self.states)
            for name in ("_parameters", "_buffers", "_modules", *hooks.TABLES)
        )


def _is_compiled(kind: type) -> bool:
    """Whether it is the wrapper that `torch.compile` puts around a Module."""
    return kind.__module__ == "torch._dynamo.eval_frame"


def _device(module: nn.Module) -> torch.device | None:
    return next((tensor.device for tensor in chain(module.parameters(), module.buffers())), None)


def _with_module(hook: Any, module: nn.Module, _held: Any, _twin: nn.Module, *grads: Any) -> Any:
    """Backward comes after the call, so what its hooks store must go to the Module itself."""
    return hook(module, *grads)


@functools.lru_cache(maxsize=512)
def _users_names(names: tuple[str, ...], stock: Any) -> tuple[str, ...]:
    """The attributes that could hold anything. A stock layer declares its plain settings."""
    settings = getattr(stock, "__constants__", ())
    return tuple(name for name in names if name not in _TORCHS_OWN and name not in settings)
