"""Find the Python objects that a function can reach, which its lanes would therefore share."""

from __future__ import annotations

import dataclasses
import functools
import sys
from collections.abc import Iterator
from types import CellType, FunctionType, MethodType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from fpar._torch.modules.objects import (
    ATOMS,
    CONTAINERS,
    global_names,
    is_inert,
    is_large_data,
    refill,
)
from fpar._torch.modules.settings import tables_of

ABSENT = object()  # The value of an entry that does not exist.


@dataclasses.dataclass
class Holder:
    """A mutable place that holds values: a dict, a list, a set or a closure's cell.

    Attributes:
        store: The object that holds the values.
        path: The name by which the user would refer to it. Its entries' paths begin with this.
        dotted: Whether its entries are attributes or variables, rather than items.
        kind: "parameter", "buffer" or "attribute" for a Module's own dicts, and otherwise "object".
        module: The Module that it belongs to, directly or through other objects.
        names: For a function's globals, the names that the function uses.
        hidden: The entries to ignore because they are torch's own bookkeeping.
    """

    store: Any
    path: str
    dotted: bool
    kind: str
    module: nn.Module | None
    names: frozenset[str] | None = None
    hidden: frozenset[str] = frozenset()

    def read(self) -> dict[Any, Any]:
        """Return the entries. A cell, list or set has a single entry, whose key is None."""
        store = self.store
        if isinstance(store, CellType):
            try:
                return {None: store.cell_contents}
            except ValueError:  # The variable has not been assigned yet.
                return {}
        if not isinstance(store, dict):
            return {None: list(store)}
        keys = list(store) if self.names is None else sorted(self.names & store.keys())
        return {key: store[key] for key in keys if key not in self.hidden}

    def write(self, key: Any, value: Any) -> None:
        """Set an entry to a value that `read` returned, or delete it if the value is `ABSENT`."""
        if not isinstance(self.store, dict):
            refill(self.store, value)
        elif value is ABSENT:
            del self.store[key]
        else:
            self.store[key] = value

    def path_of(self, key: Any) -> str:
        if key is None:
            return self.path
        return f"{self.path}.{key}".lstrip(".") if self.dotted else f"{self.path}[{key!r}]"


@dataclasses.dataclass
class Found:
    """A tensor or a generator, with its path and the holder that it was found in."""

    value: Any
    path: str
    holder: Holder | None


def walk(root: Any, path: str, seen: dict[int, object]) -> Iterator[Holder | Found]:
    """Yield the holders, tensors and generators that `root` leads to, breadth first.

    Objects whose ids are in `seen` are skipped, and each new object is added to it.
    """
    level: list[tuple[Any, str, Holder | None]] = [(root, path, None)]
    while level:
        current, level = level, []
        for value, path, parent in current:
            if type(value) in ATOMS or id(value) in seen:
                continue
            seen[id(value)] = value
            if issubclass(type(value), (Tensor, torch.Generator)):
                yield Found(value, path, parent)
                continue
            level += [(part, path + step, parent) for step, part in _fixed_parts(value)]
            for holder in _holders(value, path, parent.module if parent else None):
                yield holder
                for key, entry in holder.read().items():
                    if isinstance(holder.store, (dict, CellType)):
                        level.append((entry, holder.path_of(key), holder))
                    else:
                        level += [(item, f"{path}[{i}]", holder) for i, item in enumerate(entry)]


def _fixed_parts(value: Any) -> list[tuple[str, Any]]:
    """Return the path step and the value of each immutable reference that an object holds."""
    kind = type(value)
    if kind is MethodType:
        return [("", value.__func__), ("", value.__self__)]
    if kind is FunctionType:
        defaults = *(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()
        return [("", default) for default in defaults]
    if issubclass(kind, functools.partial):
        return [("", part) for part in (value.func, *value.args, *value.keywords.values())]
    if issubclass(kind, tuple):
        return [] if is_large_data(value) else [(f"[{i}]", item) for i, item in enumerate(value)]
    calls = (vars(kind).get(name) for name in ("__call__", "forward"))
    return [("", call) for call in calls if type(call) is FunctionType]


def _holders(value: Any, path: str, module: nn.Module | None) -> Iterator[Holder]:
    """Yield the mutable places in an object. `module` is the Module that it belongs to."""
    kind = type(value)
    if issubclass(kind, nn.Module):
        for table_kind, table, hidden in tables_of(value):
            yield Holder(table, path, True, table_kind, value, hidden=hidden)
    elif kind is FunctionType:
        for name, cell in zip(value.__code__.co_freevars, value.__closure__ or ()):
            yield Holder(cell, name, True, "object", None)
        if names := global_names(value.__code__):
            yield Holder(value.__globals__, "", True, "object", None, names)
    elif issubclass(kind, CONTAINERS):
        weights = isinstance(value, dict) and isinstance(next(iter(value.values()), 0), Tensor)
        if weights or not is_large_data(value):
            yield Holder(value, path, False, "object", module)
    elif kind.__dictoffset__ and _may_hold_state(kind):
        yield Holder(vars(value), path, True, "object", module)


def _may_hold_state(kind: type) -> bool:
    """Return whether to look inside objects of this class.

    The standard library's objects, such as locks and queues, are skipped because they are designed
    to be shared.
    """
    package = kind.__module__.partition(".")[0]
    safe = package in sys.stdlib_module_names or package == "fpar"
    return kind is SimpleNamespace or package == "__main__" or not (safe or is_inert(kind))
