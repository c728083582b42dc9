"""Find out from the call stack whether a part of torch is the caller, where nothing else shows it.

If `f` calls one of these functions, the answer is about the code that called `f`.
"""

from __future__ import annotations

import sys
from types import FrameType

OPTIMIZER_MODULE = "torch.optim.optimizer"
PARAMETER_MODULE = "torch.nn.parameter"
_COMPILER = ("torch._dynamo", "torch._functorch._aot", "torch._inductor", "torch._subclasses")
# The modules whose frames may lie between an op's caller and a `__torch_function__`.
_DISPATCH = ("contextlib", "torch._", "torch.autograd", "torch.overrides", "torch.utils")


def called_by_optimizer() -> bool:
    """Return whether the caller is an optimizer, which is reading its `params`."""
    return _module(sys._getframe(2)) == OPTIMIZER_MODULE


def called_by_parameter() -> bool:
    """Return whether the caller is the constructor of `nn.Parameter`."""
    return _module(sys._getframe(2)) == PARAMETER_MODULE


def called_by_compiler() -> bool:
    """Return whether the caller is the compiler, which inspects its inputs' `.data` and `.grad`."""
    return _module(sys._getframe(2)).startswith(_COMPILER)


def called_by_first_run_check() -> bool:
    """Return whether the caller is `isinstance`, in the check on a compiled graph's first run."""
    frame = sys._getframe(2).f_back
    if frame is None or frame.f_code.co_name != "__torch_dispatch__":
        return False
    return _module(frame).startswith(_COMPILER)


def called_by_fpar() -> bool:
    """In a `__torch_function__`, return whether fpar called the op, rather than the user."""
    frame: FrameType | None = sys._getframe(2)
    while frame is not None:
        module = _module(frame)
        if frame.f_code.co_name != "__torch_function__" and not module.startswith(_DISPATCH):
            return module.startswith("fpar.")
        frame = frame.f_back
    return False


def _module(frame: FrameType) -> str:
    return frame.f_globals.get("__name__", "")
