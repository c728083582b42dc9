"""Take over the calls of chosen Modules in lanes, for as long as a context is open.

The Modules may be given as classes, be called directly or through a shell, and be compiled. Hooks
cannot cover all of that, so each class concerned has its `__call__` overridden while the context is
open. The override does nothing for other instances, in other threads, or outside lanes.
"""

from __future__ import annotations

import contextlib
import functools
import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import Any, Protocol

from torch import nn
from torch.nn.utils.parametrize import type_before_parametrizations
from torch.overrides import TorchFunctionMode

from fpar._torch.compiling import eager, never_compiled
from fpar._torch.graph import backward_id
from fpar._torch.here import here
from fpar._torch.modules.labels import original_id

Call = Callable[..., Any]


class Interceptor(Protocol):
    def matches(self, module: nn.Module) -> bool: ...

    def call(self, module: nn.Module, run: Call, args: Any, kwargs: Any) -> Any:
        """The result for a call of `module`, which `run` makes."""


class _Overrides:
    """The classes whose `__call__` is overridden now."""

    def __init__(self) -> None:
        self.count = 0  # Of open contexts. The compiler guards on this.
        self._lock = threading.Lock()
        self._users: Counter[type] = Counter()
        self._own: dict[type, Any] = {}  # What each class itself defines, or None.

    def add(self, classes: Sequence[Any]) -> None:
        with self._lock:
            self.count += 1
            self._users.update(classes)
            for cls in classes:
                if cls not in self._own:
                    self._own[cls] = vars(cls).get("__call__")
                    cls.__call__ = _override(cls, self._own[cls])

    def remove(self, classes: Sequence[Any]) -> None:
        with self._lock:
            self.count -= 1
            self._users -= Counter(classes)
            for cls in classes:
                if cls in self._users:
                    continue
                if (own := self._own.pop(cls)) is None:
                    del cls.__call__
                else:
                    cls.__call__ = own


overrides = _Overrides()
_active: ContextVar[tuple[Interceptor, ...]] = ContextVar("fpar_interceptors", default=())
_classes: ContextVar[tuple[type, ...]] = ContextVar("fpar_intercepted_classes", default=())
_NOTHING = contextlib.nullcontext()


@contextlib.contextmanager
def intercepting(modules: Sequence[Any], interceptor: Interceptor) -> Iterator[None]:
    """Send the calls of these Modules, or of Modules of these classes, to `interceptor`."""
    found = (m if isinstance(m, type) else type_before_parametrizations(m) for m in modules)
    classes = tuple(dict.fromkeys(found))
    overrides.add(classes)
    tokens = _active.set((*_active.get(), interceptor)), _classes.set((*_classes.get(), *classes))
    try:
        # Around a map, the lanes do this for themselves. Backward may be recomputing a lane's code.
        with recompiling() if here.lane or backward_id() >= 0 else _NOTHING:
            yield
    finally:
        _active.reset(tokens[0])
        _classes.reset(tokens[1])
        overrides.remove(classes)


def recompiling() -> AbstractContextManager[Any]:
    """A context for a lane, in which nothing runs that was compiled without the overrides."""
    return _mode_for(classes)() if (classes := _classes.get()) and _has_compiled() else _NOTHING


def method(module: nn.Module, name: str) -> Call:
    """A bound method of `module`, which is intercepted if its calls are."""
    run = getattr(module, name)
    return functools.partial(_dispatch, module, run) if _active.get() else run


def note_all_rows(module: nn.Module) -> None:
    """In this lane, the Module and its submodules have been given the rows of all lanes."""
    lane: Any = here.lane
    if lane is not None:
        lane.had_all_rows.update(map(original_id, module.modules()))


def had_all_rows(module: nn.Module) -> bool:
    lane: Any = here.lane
    return original_id(module) in lane.had_all_rows


@functools.lru_cache(maxsize=64)  # The compiler guards on the function's identity.
def _override(cls: Any, own: Any) -> Call:
    @never_compiled
    def __call__(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        run = super(cls, self).__call__ if own is None else functools.partial(own, self)
        if here.lane is None and not here.replaying:
            return run(*args, **kwargs)
        return _dispatch(self, run, *args, **kwargs)

    return __call__


@eager
def _dispatch(module: nn.Module, run: Call, /, *args: Any, **kwargs: Any) -> Any:
    for interceptor in reversed(_active.get()):
        if interceptor.matches(module):
            return interceptor.call(module, run, args, kwargs)
    return run(*args, **kwargs)


def _has_compiled() -> bool:
    return bool(getattr(sys.modules.get("torch._dynamo.convert_frame"), "FRAME_COUNTER", 0))


@functools.lru_cache(maxsize=64)
def _mode_for(classes: tuple[type, ...]) -> type[TorchFunctionMode]:
    """A mode that does nothing, of a class that stands for these.

    The compiler does not guard on `__call__`, but it does on the classes of the active modes.
    """

    class Intercepting(TorchFunctionMode):
        @never_compiled
        def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
            return func(*args, **(kwargs or {}))

    return Intercepting
