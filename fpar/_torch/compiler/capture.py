"""Run a function under Dynamo, which captures what it can as graphs and runs the rest eagerly."""

from __future__ import annotations

import functools
import gc
import inspect
import logging
import types
import weakref
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, TypeVar

import torch
import torch._dynamo
from torch import fx
from torch._C._dynamo.eval_frame import _FrameAction, _FrameExecStrategy
from torch._dynamo.types import ConvertFrameReturn
from torch.utils.weak import WeakIdKeyDictionary

from fpar._torch import copy_on_write
from fpar._torch.compiler.graphs import CompiledGraph
from fpar._torch.compiler.limits import (
    Unsupported,
    check_derivatives,
    check_effects,
    has_checkpoint,
    written_positions,
)
from fpar._torch.compiler.loss import LossGraph, call_loss, find_mark, scale_tensor
from fpar._torch.compiler.tracing import guard_forward_methods
from fpar._torch.context import has_function_mode
from fpar._torch.engine import only_reverse_mode
from fpar._torch.here import here
from fpar._torch.modules.call import in_a_frame
from fpar._torch.patches import forward_mode, shared_compiles

T = TypeVar("T")
# Returns a context to hold open while compiled code runs, given that code's name.
Observer = Callable[[str], AbstractContextManager[object]]

# How many versions of a function each card may have, and the CPU's lanes together. Training and
# evaluation each take several, for the shards' sizes.
_VERSIONS = 16
_log = logging.getLogger("fpar")


class Compiler:
    """Calls functions in a lane, compiled where that is possible."""

    def __init__(self, observer: Observer) -> None:
        self._observer = observer
        self._dynamo: Any = torch._dynamo.optimize(self._compile_graph)
        if callback := getattr(self._dynamo, "callback", None):  # Or the user has disabled Dynamo.
            self._convert = callback._torchdynamo_orig_backend
            callback._torchdynamo_orig_backend = self._frame_converter()
        shared_compiles.install_if_imported()
        self._entries: weakref.WeakKeyDictionary[object, dict[object, Callable[..., Any]]] = (
            weakref.WeakKeyDictionary()
        )
        # The code that could not be compiled, by id, because copies of one code object are equal.
        self._failed: dict[int, types.CodeType] = {}
        # The name of the user's function for each entry's code, by identity too.
        self._names = WeakIdKeyDictionary()
        self._name = ""  # That of the function being compiled.
        self._has_modes = False  # Whether it was called under a `TorchFunctionMode`.
        self._autograd_was_off = False
        self._notices: set[str] = set()

    def call(self, fn: Callable[..., Any], *args: Any) -> Any:
        """Return `fn(*args)`."""
        return self._enter(_call, fn, args)

    def call_loss(self, scale: float, fn: Callable[..., Any], *args: Any) -> Any:
        """Return `fn(*args)`, for the one backward that `loss.call_loss` describes."""
        return self._enter(call_loss, fn, args, scale_tensor(scale))

    def _enter(self, frame: Any, fn: Callable[..., Any], *args: Any) -> Any:
        """Call the frame under Dynamo.

        Dynamo keeps its graphs on the frame's code, and only a few for each. So every function of
        the user's gets its own copy of that code.
        """
        entries = self._entries.setdefault(source := _source_of(fn), {})
        if frame not in entries:
            entry = types.FunctionType(frame.__code__.replace(), frame.__globals__)
            self._names[entry.__code__] = getattr(source, "co_name", type(fn).__name__)
            entries.setdefault(frame, self._dynamo(entry))
        try:
            return entries[frame](fn, *args)
        except Exception:
            self._failed.clear()  # The compiler may have failed only on the user's own mistake.
            raise

    def _frame_converter(self) -> Callable[..., ConvertFrameReturn]:
        """Return Dynamo's function for compiling a frame, with fpar's options and fallbacks."""

        @functools.wraps(self._convert)
        def convert(frame: Any, *args: Any, **kwargs: Any) -> ConvertFrameReturn:
            code = frame.f_code
            if code not in self._names and _is_fpars_own(frame):
                return ConvertFrameReturn()
            # Tracing opens the process's one level of forward mode, so no lane may be using that.
            with forward_mode.lock, torch._C._PreserveDispatchKeyGuard():
                if id(code) in self._failed or not only_reverse_mode():
                    return _run_eagerly()
                try:
                    here.capturing = "whole" if code in self._names else "part"
                    self._name = self._names.get(code, _plain_name(code))
                    self._has_modes = has_function_mode()
                    self._autograd_was_off = _autograd_is_off()
                    with torch._dynamo.config.patch(_dynamo_options()):
                        return self._convert(frame, *args, **kwargs)
                except Exception as error:
                    result = self._give_up(code, getattr(error, "inner_exception", error))
                finally:
                    here.capturing = None
                # A failed trace can leave objects that set the thread's dispatch keys when they
                # are freed. If that happened later, it could turn autograd off in other code.
                if id(code) in self._failed:
                    gc.collect()
                return result

        return shared_compiles.as_part_of_dynamo(convert)

    def _give_up(self, code: types.CodeType, error: Exception) -> ConvertFrameReturn:
        if isinstance(error, Unsupported):
            return ConvertFrameReturn()  # The functions that the frame calls may still compile.
        self._failed[id(code)] = code
        reason = f"{type(error).__name__}: {error}".strip().partition("\n")[0]
        self._say(f"{self._name} runs eagerly, as it did not compile: {reason:.300}")
        return _run_eagerly()

    def _compile_graph(self, graph: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        """The back end that Dynamo calls with each graph."""
        mark, marker = find_mark(graph), functools.partial(self._observer, self._name)
        if has_checkpoint(graph):  # Only a backward that is compiled separately recomputes.
            mark = None
            if self._has_modes:
                raise Unsupported("Dynamo does not apply function modes inside a checkpoint")
        written = written_positions(graph)
        check_effects(graph, [inputs[i] for i in written])
        if mark is None:
            check_derivatives(graph, written)
        guard_forward_methods()
        self._say("compiling, which may take minutes. Later runs use torch's cache on disk.")
        code: Callable[..., Sequence[Any]]
        if mark is None:
            code = CompiledGraph(graph, inputs, written, marker)
        else:
            code = LossGraph(graph, inputs, mark)
        if _autograd_is_off() != self._autograd_was_off:
            raise RuntimeError("torch turned autograd off while it was tracing")
        watched = [i for i, value in enumerate(inputs) if copy_on_write.notes_reads(value)]

        def run(*inputs: Any) -> Any:
            for i in watched:
                copy_on_write.note_read(inputs[i])
            with marker():
                return code(*inputs)

        return run

    def _say(self, notice: str) -> None:
        if notice not in self._notices:
            self._notices.add(notice)
            _log.warning("fpar: %s", notice)


def _dynamo_options() -> dict[str, Any]:
    # transformers adds these methods, and calls them in forward. Each call would break the graph.
    log_once = {getattr(logging.Logger, name, None) for name in ("warning_once", "info_once")}
    ignored = torch._dynamo.config.ignore_logging_functions | (log_once - {None})
    return {
        "ignore_logging_functions": ignored,
        "nested_graph_breaks": False,  # `LossGraph` relies on a break leaving the whole loss out.
        "recompile_limit": _VERSIONS,
        "skip_nnmodule_hook_guards": False,  # Otherwise a hook that is added later would never run.
        "suppress_errors": False,
    }


def _call(fn: Callable[..., T], args: tuple[Any, ...]) -> T:
    return fn(*args)


def _autograd_is_off() -> bool:
    """Return whether this thread's ops skip autograd.

    Inference mode does not count, because Dynamo turns that mode off while it traces.
    """
    excluded = torch._C._dispatch_tls_is_dispatch_key_excluded(torch.DispatchKey.AutogradOther)
    return excluded and not torch.is_inference_mode_enabled()


def _is_fpars_own(frame: Any) -> bool:
    """Return whether the frame is fpar's, other than the one that calls a replica for Dynamo."""
    package = frame.f_globals.get("__name__", "").partition(".")[0]
    return package == "fpar" and frame.f_code is not in_a_frame.__code__


def _run_eagerly() -> ConvertFrameReturn:
    """Return the result that makes Dynamo leave a frame and its callees alone, this once."""
    skip = _FrameAction.SKIP
    return ConvertFrameReturn(_FrameExecStrategy(skip, skip), apply_to_code=False)


def _source_of(fn: Any) -> object:
    """Return what identifies a function across calls, even if it is a new closure in each."""
    while isinstance(fn := inspect.unwrap(fn), functools.partial):
        fn = fn.func
    return getattr(fn, "__code__", type(fn))


def _plain_name(code: types.CodeType) -> str:
    return code.co_name.removeprefix("torch_dynamo_resume_in_")
