"""`functional_call`, on a shell."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn
from torch._C._dynamo import eval_frame
from torch.nn.utils import stateless

from fpar._torch.here import here
from fpar._torch.modules import hooks, intercept, traced
from fpar._torch.modules.attributes import Attributes
from fpar._torch.modules.forward_changes import ForwardChanges
from fpar._torch.modules.labels import ORIGINAL
from fpar._torch.modules.replica import Replica
from fpar._torch.modules.weights import Weights

_installing = threading.Lock()
_torchs_call: Any = None
_REFUSED = (torch.jit.ScriptModule, torch.jit.ScriptFunction, nn.DataParallel)
# The checker sets this, to learn of each Module that is called.
observer: ContextVar[Callable[[nn.Module], None] | None] = ContextVar(
    "fpar_module_observer", default=None
)


def install() -> None:
    """Make `functional_call` work on a shell in lanes.

    It looks `stateless._functional_call` up at call time, so that one name covers every import.
    """
    global _torchs_call
    with _installing:
        if _torchs_call is None:
            _torchs_call = stateless._functional_call
            _never_compile(_functional_call)
            stateless._functional_call = _functional_call
            hooks.install()


def _functional_call(
    module: nn.Module,
    parameters_and_buffers: dict[str, Tensor],
    args: Any = None,
    kwargs: dict[str, Any] | None = None,
    *,
    tie_weights: bool = True,
    strict: bool = False,
) -> Any:
    given = parameters_and_buffers
    if here.lane is None or isinstance(module, _REFUSED):
        return _torchs_call(module, given, args, kwargs, tie_weights=tie_weights, strict=strict)
    args = () if args is None else args if isinstance(args, tuple) else (args,)
    return call_on_replica(module, given, "forward", args, kwargs or {}, tie_weights, strict)


def call_on_replica(
    module: nn.Module,
    given: dict[str, Any],
    method: str | Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    tie_weights: bool = True,
    strict: bool = False,
) -> Any:
    """Call a method of `module`, or a function of it, as if it held the `given` tensors."""
    lane: Any = here.lane
    if torch.compiler.is_dynamo_compiling():
        # The compiler only pretends to swap the tensors, so it needs no shell.
        if method == "forward" and traced.needs_no_replica(module, given, lane):
            return traced.call(module, given, args, kwargs, tie_weights, strict, lane is not None)
        torch._dynamo.graph_break("fpar gives each lane its own buffers and hooks")
    compiler = eval_frame.set_eval_frame(None)
    aliases = changes = None
    try:
        replica = Replica(module, lane)
        if lane is not None:
            if method != "forward" or not replica.is_stock() or lane.state.has_written_weights:
                aliases = lane.open_aliases()
            if ORIGINAL not in vars(module):  # Otherwise it is a lane's own replica.
                lane.state.note_call(lane, replica.settings)
        if (observe := observer.get()) is not None:
            observe(module)
        weights = Weights(replica, given, aliases)
        weights.place(module, tie_weights, strict)
        attributes = Attributes(replica, (*args, *kwargs.values()), aliases)
        if values := attributes.args:
            args, kwargs = values[: len(args)], dict(zip(kwargs, values[len(args) :]))
        run: Any = replica.root
        if not isinstance(method, str):
            changes = ForwardChanges(replica, attributes.containers(), method)
            run = functools.partial(method, run)
        elif method != "forward":
            run = intercept.method(run, method)
        if compiler and type(module).__module__.startswith("torch.nn."):
            args, run = (run, *args), _in_a_frame
        eval_frame.set_eval_frame(compiler)
        result = run(*args, **kwargs)
        eval_frame.set_eval_frame(None)
        is_kept = _always if changes is None else changes.stop()
        whole = weights.settle(is_kept, intercept.had_all_rows)
        if aliases is not None:
            aliases.settle(keep_flags=changes is None)
        attributes.publish(whole, is_kept)
        if lane is not None:
            lane.state.compare_replicas(lane)
    finally:
        eval_frame.set_eval_frame(None)
        if changes is not None:
            changes.stop()
        if aliases is not None:
            aliases.close()
        eval_frame.set_eval_frame(compiler)
    return result


def _always(*_: Any) -> bool:
    return True


def _in_a_frame(run: Any, /, *args: Any, **kwargs: Any) -> Any:
    """The compiler starts at no frame of torch's own, such as a Sequential's."""
    return run(*args, **kwargs)


def _never_compile(function: Any) -> None:
    """The compiler may inline `function`, but after a graph break it runs as it is written."""
    action = eval_frame._FrameAction
    strategy = eval_frame._FrameExecStrategy(action.SKIP, action.DEFAULT)
    eval_frame.set_code_exec_strategy(function.__code__, strategy)


_never_compile(call_on_replica)
