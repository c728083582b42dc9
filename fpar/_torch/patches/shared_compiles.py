"""Let lanes that reach a `torch.compile`d function at the same time share one compilation.

Each lane misses dynamo's cache and then waits for dynamo's lock. Dynamo does not look in the cache
again once it has the lock, so it would compile once for each lane and give up at `recompile_limit`.
This patch adds that second look.

If dynamo's internals have changed, the patch does nothing, and each lane compiles for itself.
"""

from __future__ import annotations

import contextlib
import functools
import sys
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

from torch._C._dynamo import eval_frame

from fpar._torch.compatibility import SIGNS_OF_CHANGE
from fpar._torch.patches import card_limits, compiling_flag
from fpar._torch.random_seeds import current

if TYPE_CHECKING:
    from torch._dynamo.types import CacheEntry, ConvertFrameReturn, DynamoFrameType, GuardedCode

F = TypeVar("F", bound=Callable[..., Any])
_Key = tuple[int, int, int | None]  # The ids of the code and the back end, and the cache region.

# Dynamo adds a result to its cache only after it has released the lock. Until then, the result can
# be found here. The entry disappears when dynamo drops the result, just after caching it.
_not_yet_cached: weakref.WeakValueDictionary[_Key, ConvertFrameReturn] = (
    weakref.WeakValueDictionary()
)


def install_if_imported() -> None:
    """Patch dynamo if the program has imported it. Importing it here would take a second."""
    if "torch._dynamo.eval_frame" in sys.modules:
        _install()


@functools.cache
def _install() -> None:
    others = compiling_flag.install, card_limits.install
    for patch in _patch_cache_miss, _patch_fullgraph_switch, *others:
        with contextlib.suppress(*SIGNS_OF_CHANGE):
            patch()


def _in_lane() -> bool:
    """Return whether this thread runs a lane's code, which includes a checkpoint's rerun of it."""
    return current.generators is not None


def _patch_cache_miss() -> None:
    from torch._dynamo.convert_frame import CatchErrorsWrapper, compile_lock

    original = CatchErrorsWrapper.__call__

    def on_cache_miss(
        self: CatchErrorsWrapper, frame: DynamoFrameType, *args: Any, **kwargs: Any
    ) -> ConvertFrameReturn:
        if not _in_lane():
            return original(self, frame, *args, **kwargs)
        with compile_lock:
            with contextlib.suppress(*SIGNS_OF_CHANGE):
                if (compiled := _find_compiled(self, frame)) is not None:
                    return _for_one_use(compiled)
            with compiling_flag.for_this_thread(), card_limits.total_for_each_card(frame):
                result = original(self, frame, *args, **kwargs)
            with contextlib.suppress(*SIGNS_OF_CHANGE):
                card_limits.note_compilation(frame, result)
                # Removing an entry runs a frame that dynamo skips, so skips must not be entries.
                if result.guarded_code is not None:
                    _not_yet_cached[_key(self, frame)] = result
            return result

    CatchErrorsWrapper.__call__ = as_part_of_dynamo(on_cache_miss)  # type: ignore[method-assign]


def as_part_of_dynamo(function: F) -> F:
    """Make a function through which Dynamo compiles a frame claim to be in Dynamo's own file.

    To honour `disable(recursive=False)`, Dynamo looks for the first frame outside that file. The
    line numbers are past the end of the file, so that a traceback does not quote unrelated lines.
    """
    file = sys.modules["torch._dynamo.convert_frame"].__file__ or ""
    function.__code__ = function.__code__.replace(co_filename=file, co_firstlineno=10**5)
    return function


def _patch_fullgraph_switch() -> None:
    """Keep lanes from turning the compiler off for good in torch 2.11.

    In that version, a `fullgraph` call turns compiling off for the whole process and afterwards
    restores the value that it found. Lanes that overlap would restore each other's "off".
    """
    dynamo = vars(sys.modules["torch._dynamo.eval_frame"])
    if switch := dynamo.get("set_eval_frame_override"):
        dynamo["set_eval_frame_override"] = lambda value: None if _in_lane() else switch(value)


def _find_compiled(callback: object, frame: DynamoFrameType) -> CacheEntry | GuardedCode | None:
    """Return compiled code for the frame that has the same back end and whose guards pass."""
    # Read this before the cache, or a result could move from here to there and be missed in both.
    latest = getattr(_not_yet_cached.get(_key(callback, frame)), "guarded_code", None)
    backend, region = _backend_of(callback), _region()
    cached = [
        entry
        for entry in eval_frame._debug_get_cache_entry_list(frame.f_code)
        if entry.backend == backend and getattr(entry, "isolate_recompiles_id", None) == region
    ]
    for entry in filter(None, [*cached, latest]):
        if entry.guard_manager.check(frame.f_locals):
            return entry
    return None


def _key(callback: object, frame: DynamoFrameType) -> _Key:
    return id(frame.f_code), id(_backend_of(callback)), _region()


def _backend_of(callback: object) -> object:
    while hasattr(callback, "_torchdynamo_orig_backend"):
        callback = callback._torchdynamo_orig_backend
    return callback


def _region() -> int | None:
    """Return the current region of the cache, or None in versions of torch that have no regions."""
    return getattr(eval_frame, "get_eval_frame_isolate_recompiles_id", lambda: None)()


def _for_one_use(compiled: CacheEntry | GuardedCode) -> ConvertFrameReturn:
    """Return a result that makes dynamo run already compiled code for the current call only.

    Dynamo caches every result that it is given. A second entry with the same guards would survive
    when the first one is invalidated, so this result has a guard that never passes. It also claims
    to be specialised on a different object, so that it does not count towards `recompile_limit`.
    """
    from torch._dynamo.guards import GuardManagerWrapper
    from torch._dynamo.types import GuardedCode, wrap_guarded_code

    never: Any = GuardManagerWrapper()
    never.root.add_lambda_guard(lambda _: False, ["False  # shared between lanes"], None)
    never.global_scope, never.closure_vars = compiled.guard_manager.global_scope, {}
    never.id_matched_objs = {"<lane>": weakref.ref(never)}
    return wrap_guarded_code(GuardedCode(compiled.code, never, compiled.compile_id))
