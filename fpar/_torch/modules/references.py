"""Copy closures, bound methods, containers and helper objects so they refer to other objects."""

from __future__ import annotations

import copy
import functools
import weakref
from collections.abc import Collection, Iterable
from types import (
    CellType,
    FunctionType,
    MethodType,
    SimpleNamespace,
)
from typing import Any

from fpar._torch.modules.objects import (
    ATOMS,
    CONTAINERS,
    Container,
    global_names,
    new_without_finalizer,
    parts,
    refill,
)


class References:
    """The graph of objects that `roots` refer to, in which some objects are to be replaced.

    An object is *stale* if it refers to one of those, directly or not. `redirect` copies stale
    objects, and leaves all others as they are.

    Attributes:
        swaps: The replacement for each object, by the object's id. Each new copy is added to it.
        objects: All the objects that were found, by id. The search stops at those in `swaps`.
        copies: Each container or helper object's `__dict__` that was copied, with its copy.
    """

    def __init__(self, roots: Iterable[Any], swaps: dict[int, Any]) -> None:
        self.swaps = swaps
        self.copies: list[tuple[Container, Container]] = []
        self._parts: dict[int, list[Any]] = {}
        holders: dict[int, list[int]] = {}
        self.objects: dict[int, Any] = {}
        pending = list(roots)
        while pending:
            value = pending.pop()
            if (key := id(value)) not in self._parts and key not in swaps:
                self.objects[key] = value
                self._parts[key] = found = [p for p in parts(value) if type(p) not in ATOMS]
                pending += found
                for part in found:
                    holders.setdefault(id(part), []).append(key)
        self._stale: set[int] = set()
        keys = [key for key in holders if key in swaps]
        while keys:
            fresh = set(holders.get(keys.pop(), ())) - self._stale
            self._stale |= fresh
            keys += fresh

    def reachable(self, roots: Iterable[Any]) -> list[Any]:
        """Return those of `objects` that are among `roots` or can be reached from them."""
        found, pending = {}, list(roots)
        while pending:
            value = pending.pop()
            if (key := id(value)) not in found and key in self._parts:
                found[key] = value
                pending += self._parts[key]
        return list(found.values())

    def redirect(self, value: Any) -> Any:
        """Return the replacement for `value`, a copy of it if it is stale, or else `value`."""
        key = id(value)
        if key not in self.swaps and key in self._stale:
            self.swaps[key] = self._copy(value)
        return self.swaps.get(key, value)

    def _copy(self, old: Any) -> Any:
        redirect = self.redirect
        if type(old) in weakref.ProxyTypes:
            return weakref.proxy(redirect(parts(old)[0]))
        if isinstance(old, weakref.WeakMethod):
            return weakref.WeakMethod(redirect(old()))
        if isinstance(old, weakref.ref):
            return weakref.ref(redirect(old()))
        if isinstance(old, MethodType):
            return MethodType(redirect(old.__func__), redirect(old.__self__))
        if isinstance(old, (tuple, frozenset)):
            return getattr(old, "_make", type(old))(map(redirect, old))
        if isinstance(old, FunctionType):
            return self._copy_function(old)
        # The remaining kinds can be part of a cycle, so each copy is recorded before it is filled.
        new: Any
        if isinstance(old, CellType):
            new = self.swaps[id(old)] = CellType()
            new.cell_contents = redirect(old.cell_contents)
        elif isinstance(old, functools.partial):
            new = self.swaps[id(old)] = copy.copy(old)
            keywords, names = ({k: redirect(d[k]) for k in d} for d in (old.keywords, vars(old)))
            new.__setstate__((redirect(old.func), tuple(map(redirect, old.args)), keywords, names))
        elif isinstance(old, CONTAINERS):
            new = self.swaps[id(old)] = copy.copy(old)
            refill(new, self.redirect_items(old))
            self.copies.append((old, new))
        else:
            new = self.swaps[id(old)] = _empty_like(old)
            vars(new).update({name: redirect(value) for name, value in vars(old).copy().items()})
            self.copies.append((vars(old), vars(new)))
        return new

    def redirect_items(self, container: Collection[Any]) -> Any:
        """Return the redirected items, as a dict for a dict and otherwise as a list."""
        if isinstance(container, dict):
            return {self.redirect(k): self.redirect(v) for k, v in list(container.items())}
        return [self.redirect(item) for item in list(container)]

    def _copy_function(self, old: FunctionType) -> FunctionType:
        scope = old.__globals__
        keys = {name: id(scope[name]) for name in global_names(old.__code__) if name in scope}
        stale = [name for name, key in keys.items() if key in self._stale or key in self.swaps]
        if stale:
            scope = scope.copy()
        closure = old.__closure__ and tuple(map(self.redirect, old.__closure__))
        new = self.swaps[id(old)] = FunctionType(old.__code__, scope, old.__name__, None, closure)
        scope.update({name: self.redirect(scope[name]) for name in stale})
        new.__defaults__ = old.__defaults__ and tuple(map(self.redirect, old.__defaults__))
        new.__kwdefaults__ = old.__kwdefaults__ and self.redirect_items(old.__kwdefaults__)
        vars(new).update(self.redirect_items(vars(old)))
        return new


def _empty_like(old: object) -> Any:
    """Return an object of the same class with no attributes, or raise if that is impossible."""
    kind = type(old)
    if kind is SimpleNamespace:
        return kind()
    if kind.__dictoffset__ and not any(vars(base).get("__slots__") for base in kind.__mro__):
        try:
            return new_without_finalizer(kind)
        except TypeError:  # The class is implemented in C.
            pass
    raise TypeError(
        f"functional_call: the Module refers to itself through a {kind.__qualname__}, which fpar "
        "cannot copy, so it would use its own weights and not the given ones. Reach submodules "
        "through `self`, a function or an ordinary object."
    )
