"""`functional_call`, on a shell."""

from __future__ import annotations

import threading
from typing import Any

import torch
from torch import Tensor, nn
from torch._C._dynamo import eval_frame
from torch.nn.utils import stateless

from fpar._torch.here import here
from fpar._torch.modules import hooks
from fpar._torch.modules.attributes import Attributes
from fpar._torch.modules.shell import Shell
from fpar._torch.modules.weights import Weights

_installing = threading.Lock()
_torchs_call: Any = None
_REFUSED = (torch.jit.ScriptModule, torch.jit.ScriptFunction, nn.DataParallel)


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
    return call_on_shell(module, given, "forward", args, kwargs or {}, tie_weights, strict)


def call_on_shell(
    module: nn.Module,
    given: dict[str, Any],
    method: str,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    tie_weights: bool = True,
    strict: bool = False,
) -> Any:
    """Call a method of `module` as if it held the `given` tensors, without putting them in it."""
    lane = here.lane
    if torch.compiler.is_dynamo_compiling():
        # The compiler only pretends to swap the tensors, so it needs no shell.
        if method == "forward" and _is_pure(module, given, lane):
            with stateless._reparametrize_module(module, given, tie_weights, strict):
                return module(*args, **kwargs)
        torch._dynamo.graph_break("fpar gives each lane its own buffers and hooks")
    compiler = eval_frame.set_eval_frame(None)
    try:
        shell = Shell(module, lane)
        weights = Weights(shell, given)
        weights.place(module, tie_weights, strict)
        attributes = Attributes(shell, (*args, *kwargs.values()))
        if values := attributes.args:
            args, kwargs = values[: len(args)], dict(zip(kwargs, values[len(args) :]))
        run = shell.root if method == "forward" else getattr(shell.root, method)
        if compiler and type(module).__module__.startswith("torch.nn."):
            args, run = (run, *args), _in_a_frame
        eval_frame.set_eval_frame(compiler)
        result = run(*args, **kwargs)
        eval_frame.set_eval_frame(None)
        attributes.publish(weights.settle())
    finally:
        eval_frame.set_eval_frame(compiler)
    return result


def _in_a_frame(run: Any, /, *args: Any, **kwargs: Any) -> Any:
    """The compiler starts at no frame of torch's own, such as a Sequential's."""
    return run(*args, **kwargs)


def _is_pure(module: nn.Module, given: dict[str, Any], lane: Any) -> bool:
    """Whether lanes can share `module` itself: it writes no buffer and need not move."""
    if lane is None:
        return True
    for part in module.modules():
        if part._forward_hooks or part._forward_pre_hooks:
            return False
        if part.training and any(b.dtype != torch.bool for b in part.buffers(recurse=False)):
            return False
    tensors = [*module.named_parameters(), *module.named_buffers()]
    return all(name in given or tensor.device == lane.device for name, tensor in tensors)


def _never_compile(function: Any) -> None:
    """The compiler may inline `function`, but after a graph break it runs as it is written."""
    action = eval_frame._FrameAction
    strategy = eval_frame._FrameExecStrategy(action.SKIP, action.DEFAULT)
    eval_frame.set_code_exec_strategy(function.__code__, strategy)


_never_compile(call_on_shell)
