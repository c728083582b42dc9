"""Make a private copy of a Module's Python structure, which shares the Module's tensors.

Nothing is cached between calls. Checking that a cached copy is still valid would cost almost as
much as the single walk that makes a new one.
"""

from __future__ import annotations

import functools
from collections import OrderedDict
from collections.abc import Callable
from itertools import chain
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor, nn
from torch.jit import ScriptModule
from torch.nn.modules.module import _global_forward_hooks, _global_forward_pre_hooks

from fpar._torch.modules import hooks, parametrized
from fpar._torch.modules.labels import ORIGINAL, Kind, Label, Location, Table
from fpar._torch.modules.objects import ATOMS, is_large_data, items, new_without_finalizer
from fpar._torch.modules.settings import ModuleSettings

# A table of the replica, a key in it, and the tensor that the original Module has there.
Slot = tuple[Table, str, Tensor | None]

RNN_WEIGHT_LISTS = ("_flat_weights", "_flat_weight_refs")
_INTERNAL_NAMES = frozenset([*vars(nn.Module()), parametrized.CACHE, ORIGINAL])
_BUILTIN_CLASSES = frozenset(cls for cls in vars(nn).values() if isinstance(cls, type))
# These attributes hold functions, but cannot cause a write to a weight. A transformer layer's
# activation function never sees a weight, and `Module.compile` does not change what is written.
_HARMLESS = frozenset({"activation", "_compiled_call_impl"})
_hook_tables = itemgetter(*hooks.TABLES)
_new, _set = object.__new__, object.__setattr__


class Replica:
    """A copy of a Module and its submodules. What is put in its tables stays out of the original.

    Attributes:
        root: The copy of the Module itself, which behaves as the Module does.
        in_lane: Whether the replica was made in a lane.
        dicts: The `__dict__` of the copy of each of `modules`.
        by_original: The copy of each of `modules`, by the id of the original.
        settings: The attributes of `modules`, as they were when they were copied.
        tables: The copies' dicts of submodules, parameters and buffers.
        slots: The parameters and buffers that are not None, under every name that they have.
        buffered: Each original that has buffers, with its path and its copy's dict of buffers.
        tensor_attributes: The plain attributes that hold a tensor.
        objects: The other plain attributes that could lead to a Module or a tensor.
        weight_attributes: The plain attributes that were given as weights or that torch derives
            from weights, each as the id of a table and a key.
        scripted: The paths of the ScriptModules, which cannot be copied and so are shared.
        forward_hooks: The forward hooks and pre-hooks, each as a dict of hooks and a key in it.
        backward_hooks: The backward hooks and pre-hooks.
        custom_classes: The classes that are not from `torch.nn`, each with its constructor.
    """

    _has_max_norm = False  # An embedding with `max_norm` writes to its weight.

    def __init__(self, module: nn.Module, in_lane: bool) -> None:
        self.in_lane = in_lane
        self.settings = ModuleSettings()
        self._records = self.settings.records
        self.dicts: list[Table] = []
        self.by_original: dict[int, nn.Module] = {}
        self.tables: list[Table] = []
        self.slots: dict[str, Slot] = {}
        self.buffered: list[tuple[nn.Module, str, Table]] = []
        self.tensor_attributes: list[Location] = []
        self.objects: list[Location] = []
        self.weight_attributes: set[tuple[int, str]] = set()
        self.scripted: list[str] = []
        self.forward_hooks: list[tuple[dict[int, hooks.Hook], int]] = []
        self.backward_hooks: list[hooks.Hook] = []
        self.custom_classes: dict[type, Callable[[type], nn.Module]] = {}
        self._owners: dict[int, tuple[Kind, nn.Module, str]] = {}  # By the id of each table.
        self.original, self.root = module, self._copy(module, "")
        if in_lane and self.objects:
            self._copy_unregistered()

    def _copy_unregistered(self) -> None:
        """Copy the Modules that are not registered as submodules, such as a teacher in a list."""
        for state, name in self.objects:  # This list grows as those Modules are copied.
            value = state[name]
            is_listed = type(value) in (list, tuple, dict) and not is_large_data(value)
            for i, part in enumerate(items(value) if is_listed else [value]):
                is_new = issubclass(type(part), nn.Module) and id(part) not in self.by_original
                # A Module that is kept on another device must not be moved to the lane's.
                if is_new and _device(part) in (None, _device(self.original)):
                    prefix = self.label(state, name).prefix
                    self._copy(part, f"{prefix}{name}[{i}].")
                    self._owners.clear()

    def _copy(self, module: nn.Module, prefix: str) -> nn.Module:
        # This runs for every submodule on every call, so it avoids helper functions.
        cls: type = type(module)
        builtin = cls if cls in _BUILTIN_CLASSES else None
        if not builtin and issubclass(cls, ScriptModule):  # Its state is in C++.
            self.scripted.append(prefix)
            return module
        state = module.__dict__.copy()
        names, children = tuple(state), state["_modules"]
        self._records.append((module, prefix, names))
        self.settings.values += state.values()

        copy = _new(cls) if builtin else self._new_custom(cls, state)
        _set(copy, "__dict__", state)
        self.by_original[key := id(module)] = copy
        state.setdefault(ORIGINAL, key)
        self.dicts.append(state)
        if "max_norm" in state and builtin and state["max_norm"] is not None:
            self._has_max_norm = True

        if any(_hook_tables(state)) or not self.in_lane:
            self._copy_hooks(module, state)
        for name in _open_attributes(names, builtin):
            if (held := type(state[name])) not in ATOMS and (
                held is not tuple or not ATOMS.issuperset(map(type, state[name]))
            ):
                self._note_attribute(state, name)

        parameters = state["_parameters"] = state["_parameters"].copy()
        buffers = state["_buffers"] = state["_buffers"].copy()
        copies: Table = {}
        state["_modules"] = copies
        self.tables += copies, parameters, buffers
        for name in parameters:
            if (tensor := parameters[name]) is not None:
                self.slots[prefix + name] = parameters, name, tensor
        if buffers:
            self.buffered.append((module, prefix, buffers))
            for name in buffers:
                if (tensor := buffers[name]) is not None:
                    self.slots[prefix + name] = buffers, name, tensor
        for name in children:
            if (child := children[name]) is None:
                copies[name] = None
            elif id(child) in self.by_original:
                copies[name] = self._add_names(child, f"{prefix}{name}.")
            else:
                copies[name] = self._copy(child, f"{prefix}{name}.")
        return copy

    @property
    def modules(self) -> list[nn.Module]:
        """The original Module and then its submodules, in the same order as `dicts`."""
        return [module for module, _, _ in self._records]

    def _new_custom(self, cls: type, state: Table) -> nn.Module:
        """Return an empty instance of a class that is not from `torch.nn`."""
        if isinstance(parametrizations := state["_modules"].get("parametrizations"), nn.ModuleDict):
            cls = parametrized.with_private_cache(cls, tuple(parametrizations))
            state[parametrized.CACHE] = {}
        if cls not in self.custom_classes:
            self.custom_classes[cls] = new_without_finalizer if hasattr(cls, "__del__") else _new
        return self.custom_classes[cls](cls)

    def _add_names(self, module: nn.Module, prefix: str) -> nn.Module:
        """Return the copy of a submodule that appears twice, and record its second set of names."""
        copy = self.by_original[id(module)]
        for path, part in copy.named_modules(prefix=prefix[:-1], remove_duplicate=False):
            for table in (part._parameters, part._buffers):
                for name, tensor in table.items():
                    if tensor is not None:
                        self.slots[f"{path}.{name}"] = table, name, tensor
        return copy

    def _note_attribute(self, state: Table, name: str) -> None:
        if issubclass(type(state[name]), Tensor):
            self.tensor_attributes.append((state, name))
        elif name in RNN_WEIGHT_LISTS:
            state[name] = state[name].copy()
            self._note_derived(state, name)
        else:
            self.objects.append((state, name))

    def _note_derived(self, state: Table, name: str) -> None:
        self.weight_attributes.add((id(state), name))
        self.settings.derived.add((state[ORIGINAL], name))

    def _copy_hooks(self, module: nn.Module, state: Table) -> None:
        for kind in hooks.TABLES:
            table = state[kind] = hooks.visible(state[kind]) if state[kind] else OrderedDict()
            for key, hook in list(table.items()):
                if "backward" in kind:
                    if self.in_lane:
                        hooks.refuse_unsupported(hook)
                    self.backward_hooks.append(hook)
                    # torch holds the Module of an old-style hook weakly, so keep the copy alive.
                    is_full = state["_is_full_backward_hook"]
                    held = None if is_full else self.by_original[id(module)]
                    table[key] = functools.partial(_call_with_original, hook, module, held)
                elif name := hooks.derived_weight(hook):
                    self._note_derived(state, name)
                elif key == hooks.INTERNAL_KEY:  # It watches the replica of an enclosing call.
                    del table[key]
                else:
                    self.forward_hooks.append((table, key))

    def may_write_weights(self) -> bool:
        """Return whether `forward` could write to a tensor that is not a buffer.

        It cannot if it runs only torch's own layers, with no hooks and no functions of the user's.
        """
        if self.forward_hooks or _global_forward_pre_hooks or _global_forward_hooks:
            return True
        if self.tensor_attributes or self._has_max_norm:
            return True
        for cls in self.custom_classes:
            if cls.__module__ != "torch._dynamo.eval_frame":  # The wrapper from torch.compile.
                return True
        for state, name in self.objects:
            if name not in _HARMLESS and "_orig_mod" not in state["_modules"]:
                return True
        return False

    def label(self, table: Table, key: str) -> Label:
        """Return the label for an entry in a copy's `__dict__`, parameters or buffers."""
        if not self._owners:
            for (module, prefix, _), state in zip(self._records, self.dicts):
                self._owners[id(state)] = "attribute", module, prefix
                self._owners[id(state["_parameters"])] = "parameter", module, prefix
                self._owners[id(state["_buffers"])] = "buffer", module, prefix
        return Label(*self._owners[id(table)], key)

    def has_gained_members(self) -> bool:
        """Return whether the replica has a tensor, submodule or hook that the original lacks."""
        return not all(
            state[name].keys() <= module.__dict__[name].keys()
            for module, state in zip(self.modules, self.dicts)
            for name in ("_parameters", "_buffers", "_modules", *hooks.TABLES)
        )


def _device(module: nn.Module) -> torch.device | None:
    return next((tensor.device for tensor in chain(module.parameters(), module.buffers())), None)


def _call_with_original(
    hook: hooks.Hook, module: nn.Module, _held: nn.Module | None, _copy: nn.Module, *grads: Any
) -> Any:
    """Call a backward hook with the original Module.

    Backward comes after the call has ended, so anything stored in the replica would be lost.
    """
    return hook(module, *grads)


@functools.lru_cache(maxsize=512)
def _open_attributes(names: tuple[str, ...], builtin_class: type | None) -> tuple[str, ...]:
    """Return those of a Module's attribute names whose values could be any object.

    A class from `torch.nn` lists its plain options in `__constants__`, so those are left out.
    """
    options = getattr(builtin_class, "__constants__", ())
    return tuple(name for name in names if name not in _INTERNAL_NAMES and name not in options)
