"""A private copy of a Module's Python structure, sharing its tensors.

Nothing is cached: one walk that copies costs little more than checking that a plan still holds.
"""

from __future__ import annotations

import copy
from collections import OrderedDict
from collections.abc import Iterable
from itertools import chain
from operator import is_
from typing import Any

from torch import Tensor, nn
from torch.jit import ScriptModule

from fpar._torch.modules import hooks, parametrized
from fpar._torch.modules.references import ATOMS, CONTAINERS, References, is_table, items, refill

State = dict[str, Any]  # A Module's `__dict__`, or one of the tables in it.
Slot = tuple[State, str, Any]  # A shell's table, a key, and the Module's own tensor.

_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
_TORCHS_OWN = frozenset([*vars(nn.Module()), parametrized.CACHE])
_new, _set = object.__new__, object.__setattr__


class Shell:
    """`root` behaves as `module` does, but what is put in its tables stays out of `module`."""

    def __init__(self, module: nn.Module) -> None:
        self.slots: dict[str, Slot] = {}  # Parameters and buffers, by every name that they have.
        self.attributes: list[Slot] = []  # Plain tensors.
        self.buffered: list[tuple[nn.Module, State]] = []
        self.scripted: list[str] = []
        self._twins: dict[int, Any] = {}
        self._modules: list[nn.Module] = []
        self._states: list[State] = []
        self._objects: list[tuple[State, str]] = []
        self._hooks: list[tuple[dict[int, Any], int]] = []
        self._derived: set[tuple[int, str]] = set()  # Attributes that are remade from the weights.
        self._copies: list[tuple[Any, Any]] = []
        self._originals: dict[int, Any] = {}
        self.root = self._copy(module, "")

    def _copy(self, module: nn.Module, prefix: str) -> nn.Module:
        # This runs for every submodule on every call, hence the unrolled loops.
        kind, state = type(module), module.__dict__.copy()
        if issubclass(kind, ScriptModule):  # Its state is in C++.
            self.scripted.append(prefix)
            return module
        children = state["_modules"]
        if children and isinstance(children.get("parametrizations"), nn.ModuleDict):
            kind = parametrized.caching_privately(kind, tuple(children["parametrizations"]))
            state[parametrized.CACHE] = {}
        twin = self._twins[id(module)] = _new(kind)
        _set(twin, "__dict__", state)
        self._modules.append(module)
        self._states.append(state)

        if (
            state["_forward_hooks"]
            or state["_forward_pre_hooks"]
            or state["_backward_hooks"]
            or state["_backward_pre_hooks"]
        ):
            self._copy_hooks(state)
        else:
            state["_forward_hooks"], state["_forward_pre_hooks"] = OrderedDict(), OrderedDict()
            state["_backward_hooks"], state["_backward_pre_hooks"] = OrderedDict(), OrderedDict()
        for name in state.keys() - _TORCHS_OWN:
            held = type(state[name])
            if held not in ATOMS and not (
                held is tuple and ATOMS.issuperset(map(type, state[name]))
            ):
                self._note_attribute(state, name)

        slots = self.slots
        state["_non_persistent_buffers_set"] = state["_non_persistent_buffers_set"].copy()
        table = state["_parameters"] = state["_parameters"].copy()
        for name in table:
            if table[name] is not None:
                slots[prefix + name] = table, name, table[name]
        table = state["_buffers"] = state["_buffers"].copy()
        if table:
            self.buffered.append((module, state))
            for name in table:
                if table[name] is not None:
                    slots[prefix + name] = table, name, table[name]
        table = state["_modules"] = {}
        for name in children:
            child = children[name]
            if id(child) in self._twins:
                table[name] = self._alias(child, f"{prefix}{name}.")
            else:
                table[name] = None if child is None else self._copy(child, f"{prefix}{name}.")
        return twin

    def _alias(self, module: nn.Module, prefix: str) -> nn.Module:
        """Give a submodule that appears twice its second set of names."""
        twin = self._twins[id(module)]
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
            self._derived.add((id(state), name))
        else:
            self._objects.append((state, name))

    def _copy_hooks(self, state: State) -> None:
        for kind in _HOOKS:
            table = state[kind] = hooks.visible(state[kind])
            for key, hook in table.items():
                if name := hooks.derived_weight(hook):
                    self._derived.add((id(state), name))
                else:
                    self._hooks.append((table, key))

    def redirect(self, args: tuple[Any, ...], lane: Any) -> tuple[Any, ...]:
        """Point all that refers to the Module at the shell, and return `args` so pointed."""
        callables = [*filter(callable, args)]
        if not (self._objects or self._hooks or callables):
            return args
        places: list[tuple[dict[Any, Any], Any]] = [*self._objects, *self._hooks]
        values = [table[key] for table, key in places]
        containers = {
            id(value): value
            for value in values
            if issubclass(type(value), CONTAINERS) and not is_table(value)
        }
        swaps = self._twins | {key: copy.copy(value) for key, value in containers.items()}
        nested = [c for c in containers.values() if not ATOMS.issuperset(map(type, items(c)))]
        references = References(chain(values, callables, *map(items, nested)), swaps)
        if self._hooks and lane is not None:
            hooks.guard_stores(lane, values[len(self._objects) :], references)
        for container in nested:
            refill(swaps[id(container)], references.redirect_items(container))
        for (table, key), value in zip(places, values):
            table[key] = references.redirect(value)
        args = tuple(map(references.redirect, args))
        self._copies = [(old, swaps[key]) for key, old in containers.items()] + references.copies
        originals = references.objects | containers
        self._originals = {id(swaps[key]): originals[key] for key in originals.keys() & swaps}
        self._made = swaps  # Alive, so that the ids above stay theirs.
        return args

    def watch(self) -> None:
        """Remember the shell as it is, for `publish`."""
        self._before = [*map(dict.copy, self._states)]
        self._contents = [items(new) for _, new in self._copies]

    def publish(self, lane: Any, whole: bool) -> None:
        """Give the Module the attributes that the call set, such as an auxiliary loss.

        Unless the shell is `whole`, flags and counters may describe what stays behind in it.
        """
        changes = self._changes()
        refills = [
            (old, new)
            for (old, new), before in zip(self._copies, self._contents)
            if len(now := items(new)) != len(before) or not all(map(is_, now, before))
        ]
        if changes and not (whole and all(map(_same_structure, self._modules, self._states))):
            changes = [change for change in changes if type(change[2]) not in ATOMS]
        if not changes and not refills:
            return
        back = self._originals | {id(self._twins[id(m)]): m for m in self._modules}
        values = chain((value for *_, value in changes), *(items(new) for _, new in refills))
        references = References(values, back)
        if lane is not None:
            lane.take_turns()
        for own, name, value in changes:
            own[name] = references.redirect(value)
        for old, new in refills:
            refill(old, references.redirect_items(new))

    def _changes(self) -> list[tuple[State, str, Any]]:
        same_sizes = sum(map(len, self._states)) == sum(map(len, self._before))
        if same_sizes and all(map(is_, _values(self._states), _values(self._before))):
            return []
        return [
            (module.__dict__, name, value)
            for module, state, before in zip(self._modules, self._states, self._before)
            for name, value in state.items()
            if before.get(name, before) is not value and (id(state), name) not in self._derived
        ]


def _values(states: list[State]) -> Iterable[Any]:
    return chain.from_iterable(map(dict.values, states))


def _same_structure(module: nn.Module, state: State) -> bool:
    tables = ("_parameters", "_buffers", "_modules", *_HOOKS)
    return all(state[name].keys() <= module.__dict__[name].keys() for name in tables)
