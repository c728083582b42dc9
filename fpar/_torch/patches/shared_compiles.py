"""Let lanes that reach a `torch.compile`d function together share one compilation.

Each lane misses dynamo's cache and queues for its lock, and dynamo does not look again once it has
the lock. So it would compile once for each lane, and give up at `recompile_limit`.
"""

from __future__ import annotations

import functools
import sys
import weakref
from collections.abc import Callable
from typing import Any

from torch._C._dynamo import eval_frame

# Dynamo caches a result only after the lock is released, and then drops it. By its frame's key.
_not_yet_cached: weakref.WeakValueDictionary[Any, Any] = weakref.WeakValueDictionary()


def share_compiles(in_lane: Callable[[], bool]) -> None:
    """Patch dynamo if it is in use. Importing it takes a second, so call this before each map."""
    if "torch._dynamo.eval_frame" in sys.modules:
        _patch(in_lane)


@functools.cache
def _patch(in_lane: Callable[[], bool]) -> None:
    from torch._dynamo.convert_frame import CatchErrorsWrapper, compile_lock

    original: Any = CatchErrorsWrapper.__call__

    def on_cache_miss(self: Any, frame: Any, *args: Any, **kwargs: Any) -> Any:
        if not in_lane():
            return original(self, frame, *args, **kwargs)
        with compile_lock:
            backend, region = _backend_of(self), _region()
            key = id(frame.f_code), id(backend), region
            latest = getattr(_not_yet_cached.get(key), "guarded_code", None)  # Before the cache.
            for entry in filter(None, [*_cached(frame, backend, region), latest]):
                if entry.guard_manager.check(frame.f_locals):
                    return _borrow(entry)
            result = _not_yet_cached[key] = original(self, frame, *args, **kwargs)
            return result

    # To honour `disable(recursive=False)`, dynamo looks for the first frame outside its own file.
    # The lines are past that file's end, so that a traceback quotes none of them for these.
    file = sys.modules[CatchErrorsWrapper.__module__].__file__ or ""
    on_cache_miss.__code__ = on_cache_miss.__code__.replace(co_filename=file, co_firstlineno=10**5)
    CatchErrorsWrapper.__call__ = on_cache_miss  # type: ignore[method-assign]

    # In torch 2.11 a `fullgraph` call turns compiling off for the whole process, and then restores
    # what it found. Lanes that overlap would leave it off.
    dynamo: Any = sys.modules["torch._dynamo.eval_frame"]
    if switch := getattr(dynamo, "set_eval_frame_override", None):
        dynamo.set_eval_frame_override = lambda value: None if in_lane() else switch(value)


def _backend_of(callback: Any) -> Any:
    while hasattr(callback, "_torchdynamo_orig_backend"):
        callback = callback._torchdynamo_orig_backend
    return callback


def _region() -> int | None:
    """torch 2.13 divides the cache into regions."""
    return getattr(eval_frame, "get_eval_frame_isolate_recompiles_id", lambda: None)()


def _cached(frame: Any, backend: Any, region: int | None) -> list[Any]:
    return [
        entry
        for entry in eval_frame._debug_get_cache_entry_list(frame.f_code)
        if entry.backend == backend and getattr(entry, "isolate_recompiles_id", None) == region
    ]


def _borrow(entry: Any) -> Any:
    """Run `entry`'s code this once.

    Dynamo caches whatever it is given. A second entry with the same guards would outlive the
    first's invalidation, so this one's never pass. It claims to be for another object, which
    keeps it out of the count for `recompile_limit`.
    """
    from torch._dynamo.guards import GuardManagerWrapper
    from torch._dynamo.types import GuardedCode, wrap_guarded_code

    never: Any = GuardManagerWrapper()
    never.root.add_lambda_guard(lambda _: False, ["False  # shared between lanes"], None)
    never.global_scope, never.closure_vars = entry.guard_manager.global_scope, {}
    never.id_matched_objs = {"<lane>": weakref.ref(never)}
    return wrap_guarded_code(GuardedCode(entry.code, never, entry.compile_id))
