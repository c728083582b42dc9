"""Inspect an arbitrary Python object: what it refers to, and whether it could be written to."""

from __future__ import annotations

import dis
import enum
import functools
import gc
import logging
import operator
import os
import weakref
from collections import deque
from collections.abc import Collection
from types import (
    BuiltinFunctionType,
    CellType,
    CodeType,
    FunctionType,
    MethodType,
    ModuleType,
    NoneType,
)
from typing import Any

import torch

Container = list[Any] | dict[Any, Any] | set[Any] | deque[Any]

# The types whose values are immutable and refer to nothing else.
ATOMS = frozenset({NoneType, bool, int, float, complex, str, bytes, torch.dtype, torch.device})
CONTAINERS = (list, dict, set, deque)

_LONG = 256  # A longer container that starts with plain data is assumed to hold only data.
# A search does not look inside objects of these classes.
_INERT = (type, ModuleType, torch.Tensor, enum.Enum, logging.Logger, CodeType, torch.fx.Graph)
_STANDARD_LIBRARY = os.path.dirname(os.__file__)


def parts(value: Any) -> list[Any]:
    """Return the objects through which `value` could reach a Module."""
    kind = type(value)
    if kind is CellType:
        return gc.get_referents(value)
    if kind in weakref.ProxyTypes:
        try:
            return [value.__init__.__self__]
        except ReferenceError:
            return []
    if kind is FunctionType:
        return [
            *(value.__closure__ or ()),
            *(value.__defaults__ or ()),
            *(value.__kwdefaults__ or {}).values(),
            *vars(value).values(),
            *_globals(value),
        ]
    if kind is MethodType:
        return [value.__func__, value.__self__]
    if issubclass(kind, (tuple, frozenset, *CONTAINERS)):
        return [] if is_large_data(value) else items(value)
    if issubclass(kind, functools.partial):
        return [value.func, *value.args, *value.keywords.values(), *vars(value).values()]
    if issubclass(kind, weakref.ref):
        return [value()]
    if is_inert(kind):
        return []
    if kind.__dictoffset__:
        return list(vars(value).values())
    return gc.get_referents(value) if hasattr(kind, "__slots__") else []


def new_without_finalizer(kind: type) -> Any:
    """Return an instance that has no attributes, and whose `__del__` will never run.

    The `__del__` of a copy would release resources that the original still uses. Python finalises
    an object only once, so the instance starts as an object of another class, which is finalised
    and resurrected before it gets the class `kind`.
    """
    if not hasattr(kind, "__del__"):
        return object.__new__(kind)
    revived: list[Any] = []
    _Resurrecting(revived)
    vars(revived[0]).clear()
    revived[0].__class__ = kind
    return revived[0]


class _Resurrecting:
    def __init__(self, revived: list[Any]) -> None:
        self.revived = revived

    def __del__(self) -> None:
        self.revived.append(self)


def outer_values(function: FunctionType) -> list[Any]:
    """Return the values that `function` reads from enclosing and global scopes."""
    return gc.get_referents(*function.__closure__ or ()) + _globals(function)


def _globals(function: FunctionType) -> list[Any]:
    scope = function.__globals__
    return [scope[name] for name in global_names(function.__code__) if name in scope]


def may_assign(value: Any) -> bool:
    """Return whether `value` can store a result, or is a function that assigns to outer names."""
    kind = type(value)
    if kind is FunctionType:
        return _assigns_outer_names(value.__code__)
    if kind is BuiltinFunctionType:
        return isinstance(value.__self__, CONTAINERS)
    if issubclass(kind, (*CONTAINERS, torch.Tensor)):
        return True
    holds_state = bool(kind.__dictoffset__) or hasattr(kind, "__slots__")
    return holds_state and not (is_inert(kind) or issubclass(kind, functools.partial))


def is_inert(kind: type) -> bool:
    """Return whether a search for references should skip objects of this class."""
    # torch's private classes are skipped because the compiler's contexts lead to all its caches.
    return issubclass(kind, _INERT) or (
        kind.__module__.startswith("torch._") and not issubclass(kind, torch.nn.Module)
    )


def is_metric(module: torch.nn.Module) -> bool:
    """Return whether this is a torchmetrics `Metric`, which keeps state in plain attributes."""
    return hasattr(type(module), "metric_state")


def is_large_data(container: Collection[Any]) -> bool:
    """Return whether this is data, such as a vocabulary, that is too long to search every call."""
    if len(container) <= _LONG:
        return False
    first = next(iter(container.values() if isinstance(container, dict) else container))
    return not any(map(callable, items(first) if isinstance(first, (tuple, list)) else [first]))


def items(container: Collection[Any]) -> list[Any]:
    """Return a container's items. For a dict, those are its keys and then its values."""
    return [*container, *container.values()] if isinstance(container, dict) else list(container)


def are_same(ours: list[Any], theirs: list[Any]) -> bool:
    """Return whether two lists hold identical objects, in the same order."""
    return len(ours) == len(theirs) and all(map(operator.is_, ours, theirs))


def refill(container: Container, content: Collection[Any]) -> None:
    """Replace the contents of a container, in place."""
    container.clear()
    (container.update if isinstance(container, (dict, set)) else container.extend)(content)


@functools.lru_cache(maxsize=1024)
def global_names(code: CodeType) -> frozenset[str]:
    """Return the names of the globals that the code may use.

    For an installed library there are none to report, since its globals do not hold user Modules.
    """
    if "-packages" in code.co_filename or code.co_filename.startswith(_STANDARD_LIBRARY):
        return frozenset()
    inner = (global_names(c) for c in code.co_consts if isinstance(c, CodeType))
    names = (op.argval for op in dis.get_instructions(code) if op.opname.endswith("_GLOBAL"))
    return frozenset(names).union(*inner)


@functools.lru_cache(maxsize=1024)
def assigned_attributes(code: CodeType) -> frozenset[str]:
    """Return the names of the attributes that the code itself assigns, on any object."""
    inner = (assigned_attributes(c) for c in code.co_consts if isinstance(c, CodeType))
    names = (op.argval for op in dis.get_instructions(code) if op.opname == "STORE_ATTR")
    return frozenset(names).union(*inner)


@functools.lru_cache(maxsize=1024)
def _assigns_outer_names(code: CodeType) -> bool:
    return any(
        op.opname == "STORE_GLOBAL"
        or (op.opname == "STORE_DEREF" and op.argval in code.co_freevars)
        for op in dis.get_instructions(code)
    )
