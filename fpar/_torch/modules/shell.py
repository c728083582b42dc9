"""A private copy of a Module's Python structure, sharing its tensors.

Nothing is cached: one walk that copies is cheaper than checking that a plan still holds.
"""

from __future__ import annotations

import copy
from collections import OrderedDict
from itertools import chain
from operator import is_
from typing import Any

from torch import Tensor, nn
from torch.jit import ScriptModule
from torch.nn.utils import parametrize

from fpar._torch.modules import hooks
from fpar._torch.modules.references import ATOMS, CONTAINERS, References, is_table, items, refill

Slot = tuple[dict[str, Any], str, Tensor]  # A shell's table, a key, and the Module's own tensor.

_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
_HOOK_FLAGS = (
    "_forward_pre_hooks_with_kwargs",
    "_forward_hooks_with_kwargs",
    "_forward_hooks_always_called",
)
_TORCHS_OWN = frozenset(vars(nn.Module()))
_PARAMETRIZED, _VARIANTS = "_fpar_parametrized", "_fpar_variants"


class Shell:
    """`root` behaves as `module` does, but what is put in its tables stays out of `module`."""

    def __init__(self, module: nn.Module) -> None:
        self.twins: dict[int, Any] = {}
        self.pairs: list[tuple[nn.Module, nn.Module]] = []
        self.slots: dict[str, Slot] = {}  # Parameters and buffers, by every name that they have.
        self.attributes: list[Slot] = []  # Plain tensors.
        self.scripted: list[tuple[str, nn.Module]] = []
        self._objects: list[tuple[dict[str, Any], str]] = []
        self._hooks: list[tuple[dict[int, Any], int]] = []
        self._derived: set[tuple[int, str]] = set()
        self._copies: list[tuple[Any, Any]] = []
        self.root = self._visit(module, "")

    def _visit(self, module: nn.Module, prefix: str, above: tuple[int, ...] = ()) -> nn.Module:
        own, key = module.__dict__, id(module)
        twin = self.twins.get(key)
        if twin is None:
            if isinstance(module, ScriptModule):  # Its state is in C++.
                self.scripted.append((prefix, module))
                return module
            twin = self._copy(module)
        elif key in above:
            return twin
        state, slots = twin.__dict__, self.slots
        for kind in ("_parameters", "_buffers"):
            if table := state[kind]:
                for name, tensor in table.items():
                    if tensor is not None:
                        slots[prefix + name] = table, name, tensor
        if children := own["_modules"]:
            table, above = state["_modules"], (*above, key)
            for name, child in children.items():
                if child is not None:
                    table[name] = self._visit(child, f"{prefix}{name}.", above)
        return twin

    def _copy(self, module: nn.Module) -> nn.Module:
        state, kind = module.__dict__.copy(), type(module)
        if "parametrizations" in state["_modules"] and parametrize.is_parametrized(module):
            kind, state[_PARAMETRIZED] = _caching_privately(module), {}
        twin = self.twins[id(module)] = object.__new__(kind)
        object.__setattr__(twin, "__dict__", state)
        self.pairs.append((module, twin))
        for name in ("_parameters", "_buffers", "_modules", "_non_persistent_buffers_set"):
            state[name] = state[name].copy()
        for name in _HOOK_FLAGS:
            state[name] = state[name].copy() if state[name] else OrderedDict()
        for name in _HOOKS:
            state[name] = self._copy_hooks(state[name], state) if state[name] else OrderedDict()
        for name in state.keys() - _TORCHS_OWN:
            value = state[name]
            if type(value) in ATOMS or (
                type(value) is tuple and ATOMS.issuperset(map(type, value))
            ):
                continue
            if issubclass(type(value), Tensor):
                self.attributes.append((state, name, value))
            elif name != _PARAMETRIZED:
                self._objects.append((state, name))
        if isinstance(module, nn.RNNBase):
            self._derived |= {(id(state), "_flat_weights"), (id(state), "_flat_weight_refs")}
        return twin

    def _copy_hooks(self, table: dict[int, Any], state: dict[str, Any]) -> dict[int, Any]:
        private = OrderedDict(item for item in list(table.items()) if hooks.is_visible(item[0]))
        for key, hook in private.items():
            if name := hooks.derived_weight(hook):
                self._derived.add((id(state), name))
            else:
                self._hooks.append((private, key))
        return private

    def redirect(self, args: tuple[Any, ...], lane: Any) -> tuple[Any, ...]:
        """Point all that refers to the Module at the shell, and return `args` so pointed."""
        places: list[tuple[dict[Any, Any], Any]] = [*self._objects, *self._hooks]
        callables = [arg for arg in args if callable(arg)]
        if not places and not callables:
            return args
        values = [table[key] for table, key in places]
        containers = {
            id(value): value
            for value in values
            if issubclass(type(value), CONTAINERS) and not is_table(value)
        }
        swaps = self.twins | {key: copy.copy(value) for key, value in containers.items()}
        private = set(swaps)
        contents = chain.from_iterable(map(items, containers.values()))
        references = References(
            [v for v in chain(values, callables, contents) if type(v) not in ATOMS], swaps
        )
        if self._hooks and lane is not None:
            hooks.guard_stores(lane, values[len(self._objects) :], references, private)
        for key, container in containers.items():
            refill(swaps[key], references.redirect_items(container))
        for (table, key), value in zip(places, values):
            table[key] = references.redirect(value)
        args = tuple(map(references.redirect, args))
        derived = {id(s[name]) for s, name in self._objects if (id(s), name) in self._derived}
        copies = [(value, swaps[key]) for key, value in containers.items()] + references.copies
        self._copies = [(old, new) for old, new in copies if id(new) not in derived]
        self._swaps, self._originals = swaps, references.objects | containers
        return args

    def watch(self) -> None:
        """Remember the shell as it is, for `publish`."""
        self._states = [twin.__dict__.copy() for _, twin in self.pairs]
        self._contents = [items(new) for _, new in self._copies]

    def publish(self, lane: Any, whole: bool) -> None:
        """Give the Module the attributes that the call set, such as an auxiliary loss.

        Unless the shell is `whole`, flags and counters may describe what stays behind in it.
        """
        changes = [
            (module.__dict__, name, value)
            for (module, twin), before in zip(self.pairs, self._states)
            if len(state := twin.__dict__) != len(before)
            or not all(map(is_, state.values(), before.values()))
            for name, value in state.items()
            if before.get(name, before) is not value and (id(state), name) not in self._derived
        ]
        refills = [
            (old, new)
            for (old, new), before in zip(self._copies, self._contents)
            if len(now := items(new)) != len(before) or not all(map(is_, now, before))
        ]
        if changes and not (whole and all(_same_structure(*pair) for pair in self.pairs)):
            changes = [change for change in changes if type(change[2]) not in ATOMS]
        if not changes and not refills:
            return
        back = {id(twin): module for module, twin in self.pairs}
        if self._copies:
            back |= {id(self._swaps[k]): v for k, v in self._originals.items() if k in self._swaps}
        contents = chain.from_iterable(items(new) for _, new in refills)
        references = References([*(value for *_, value in changes), *contents], back)
        if lane is not None:
            lane.take_turns()
        for own, name, value in changes:
            own[name] = references.redirect(value)
        for old, new in refills:
            refill(old, references.redirect_items(new))


def _same_structure(module: nn.Module, twin: nn.Module) -> bool:
    own, state = module.__dict__, twin.__dict__
    tables = ("_parameters", "_buffers", "_modules", *_HOOKS)
    return all(state[name].keys() <= own[name].keys() for name in tables)


def _caching_privately(module: nn.Module) -> type:
    """A parametrized Module's class, but for `parametrize.cached`.

    torch keys that cache by the original Module, so every shell would get the first one's weight.
    """
    kind = type(module)
    names = tuple(module._modules["parametrizations"]._modules)  # type: ignore[union-attr]
    if _VARIANTS not in vars(kind):  # Kept on the class, so that the compiler sees one type.
        setattr(kind, _VARIANTS, {})
    variants = getattr(kind, _VARIANTS)
    if names not in variants:
        properties = {name: _parametrized(name, getattr(kind, name)) for name in names}
        variants[names] = type(kind.__name__, kind.__bases__, {**vars(kind), **properties})
    return variants[names]


def _parametrized(name: str, original: property) -> property:
    def get(self: Any) -> Tensor:
        if not parametrize._cache_enabled:
            return self.parametrizations[name]()
        cache = getattr(self, _PARAMETRIZED)
        if name not in cache:
            cache[name] = self.parametrizations[name]()
        return cache[name]

    return property(get, original.fset)
