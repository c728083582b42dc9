"""Intercept the calls of chosen Modules in lanes, for as long as a context is open.

The Modules may be given as instances or as classes. They may be called directly or through a
replica, and they may be compiled. Hooks cannot cover all of those cases, so each class concerned
has its `__call__` overridden while the context is open. The override does nothing for other
instances, in other threads, or outside lanes.
"""

from __future__ import annotations

import contextlib
import functools
import sys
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
from fpar._torch.patches.module_call import CallOverrides


class Interceptor(Protocol):
    """Decides which Modules to intercept, and what their calls return."""

    def matches(self, module: nn.Module) -> bool:
        """Return whether calls of this Module go to `call`."""

    def call(
        self,
        module: nn.Module,
        run: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> Any:
        """Return the result of a call of `module`. `run` makes the original call."""


_interceptors: ContextVar[tuple[Interceptor, ...]] = ContextVar("fpar_interceptors", default=())
_classes: ContextVar[tuple[type, ...]] = ContextVar("fpar_intercepted_classes", default=())
_NO_CONTEXT = contextlib.nullcontext()


@eager
def _dispatch(module: nn.Module, run: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    for interceptor in reversed(_interceptors.get()):
        if interceptor.matches(module):
            return interceptor.call(module, run, args, kwargs)
    return run(*args, **kwargs)


overrides = CallOverrides(_dispatch)


@contextlib.contextmanager
def intercepting(
    modules: Sequence[nn.Module | type[nn.Module]], interceptor: Interceptor
) -> Iterator[None]:
    """Send the calls of these Modules, or of Modules of these classes, to `interceptor`."""
    found = (m if isinstance(m, type) else type_before_parametrizations(m) for m in modules)
    classes = tuple(dict.fromkeys(found))
    overrides.add(classes)
    interceptors_token = _interceptors.set((*_interceptors.get(), interceptor))
    classes_token = _classes.set((*_classes.get(), *classes))
    try:
        # If this context is around a map, each lane enters `recompiling` for itself. Here it is
        # needed only inside a lane, or in a backward that may be recomputing a lane's code.
        with recompiling() if here.lane or backward_id() >= 0 else _NO_CONTEXT:
            yield
    finally:
        _interceptors.reset(interceptors_token)
        _classes.reset(classes_token)
        overrides.remove(classes)


def recompiling() -> AbstractContextManager[object]:
    """Return a context in which code that was compiled without the overrides is compiled again."""
    return _mode_for(classes)() if (classes := _classes.get()) and _has_compiled() else _NO_CONTEXT


def method(module: nn.Module, name: str) -> Callable[..., Any]:
    """Return a bound method of `module`, which is intercepted if the Module's calls are."""
    run = getattr(module, name)
    return functools.partial(_dispatch, module, run) if _interceptors.get() else run


def note_all_rows(module: nn.Module) -> None:
    """Record that in this lane, the Module and its submodules had the rows of all lanes."""
    if here.lane is not None:
        here.lane.module_state.had_all_rows.update(map(original_id, module.modules()))


def _has_compiled() -> bool:
    """Return whether torch.compile may have compiled anything, without importing it."""
    if "torch._dynamo" not in sys.modules:
        return False
    # If torch no longer has this counter, assume that it has compiled. That is only slower.
    return bool(getattr(sys.modules.get("torch._dynamo.convert_frame"), "FRAME_COUNTER", 1))


@functools.lru_cache(maxsize=64)
def _mode_for(classes: tuple[type, ...]) -> type[TorchFunctionMode]:
    """Return a class of mode that does nothing, and is different for each tuple of classes.

    The compiler does not guard on `__call__`, but it does guard on the classes of the active modes.
    """

    class Intercepting(TorchFunctionMode):
        @never_compiled
        def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
            return func(*args, **(kwargs or {}))

    return Intercepting
