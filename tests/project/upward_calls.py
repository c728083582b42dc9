"""Watch running code for calls that go from a lower layer to a method of a higher one.

An import shows only some of what a layer depends on: it can also be handed an object from above.
It may then use only the methods that a Protocol or an abstract class, declared in a layer that it
may import, gives that object. A callback is always allowed, even if it is a bound method. What
tells the two apart is that the caller of a callback does not know the method's name.
"""

import abc
import dis
import functools
import inspect
import sys
import threading
from typing import NamedTuple

from tests.project.layers import may_use

_WRAPPING_MODULES = "contextlib", "functools"


class Method(NamedTuple):
    owner: type
    name: str
    wrappers: list  # The code of its decorators.


def _functions(member):
    """The functions behind a method, a property or the like, from the outermost decorator in."""
    if isinstance(member, property):
        return [_functions(part)[0] for part in (member.fget, member.fset) if part]
    if isinstance(member, functools.cached_property):
        member = member.func
    chain = [member.__func__ if isinstance(member, (staticmethod, classmethod)) else member]
    while inspect.isfunction(chain[-1]) and hasattr(chain[-1], "__wrapped__"):
        chain.append(chain[-1].__wrapped__)
    return [[function for function in chain if inspect.isfunction(function)]]


@functools.cache
def _names_used_by(code):
    """The attributes that a piece of code names, with a dot or in a string for `getattr`."""
    kinds = "LOAD_ATTR", "LOAD_METHOD", "STORE_ATTR", "LOAD_CONST"
    found = (step.argval for step in dis.get_instructions(code) if step.opname in kinds)
    return {name for name in found if isinstance(name, str)}


class UpwardCalls:
    """A context that watches this thread, and the threads that start within it."""

    def __init__(self, package):
        self.declared, self.undeclared, self.threads = set(), set(), set()
        self._package = package
        modules = [module for name, module in sys.modules.items() if self._is_ours(name)]
        values = [value for module in modules for value in vars(module).values()]
        classes = {c for c in values if isinstance(c, type) and self._is_ours(c.__module__)}
        self._protocols = [c for c in classes if getattr(c, "_is_protocol", False)]
        self._methods = {
            chain[-1].__code__: Method(owner, name, [f.__code__ for f in chain[:-1]])
            for owner in classes
            for name, member in vars(owner).items()
            for chain in _functions(member)
            if chain and self._is_ours(chain[-1].__globals__["__name__"])
            if not name.startswith("__")  # Python itself declares the special methods.
        }

    def __enter__(self):
        threading.setprofile(self._on_event)
        sys.setprofile(self._on_event)
        return self

    def __exit__(self, *exception):
        sys.setprofile(None)
        threading.setprofile(None)

    def _is_ours(self, module):
        return module.partition(".")[0] == self._package

    def _on_event(self, frame, event, _):
        if event != "call" or (method := self._methods.get(frame.f_code)) is None:
            return
        self.threads.add(threading.get_ident())
        caller = frame.f_back
        while caller and (caller.f_code in method.wrappers or _module(caller) in _WRAPPING_MODULES):
            caller = caller.f_back
        if caller is None or not self._is_ours(user := _module(caller)):
            return
        if may_use(user, _module(frame)) or method.name not in _names_used_by(caller.f_code):
            return
        if inspect.ismethod(inspect.getattr_static(caller.f_locals.get("self"), method.name, None)):
            return  # A callback, which the caller happens to keep under the method's own name.
        receiver = frame.f_locals.get("self")
        kind = type(receiver) if isinstance(receiver, method.owner) else method.owner
        calls = self.declared if self._is_declared(user, kind, method.name) else self.undeclared
        calls.add(f"{user} calls {_module(frame)}.{method.owner.__name__}.{method.name}")

    def _is_declared(self, user, kind, name):
        abstract = [base for base in kind.__mro__ if isinstance(base, abc.ABCMeta)]
        satisfied = [protocol for protocol in self._protocols if _satisfies(kind, protocol)]
        return any(
            name in _members(interface)
            and (not self._is_ours(interface.__module__) or may_use(user, interface.__module__))
            for interface in abstract + satisfied
        )


def _module(frame):
    return frame.f_globals.get("__name__", "")


def _members(interface):
    data = (name for base in interface.__mro__ for name in inspect.get_annotations(base))
    return {*dir(interface), *data}


def _satisfies(kind, protocol):
    """Whether a class has all of a Protocol's methods. Its data may be set on each instance."""
    methods = inspect.getmembers(protocol, inspect.isfunction)
    return all(hasattr(kind, name) for name, _ in methods if not name.startswith("_"))
