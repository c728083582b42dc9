"""Recognise parts of torch as the caller, where they offer no other sign.

Each function asks about whoever called the function that calls it.
"""

from __future__ import annotations

import sys
from types import FrameType
from typing import Any

_COMPILER = ("torch._dynamo", "torch._functorch._aot", "torch._inductor", "torch._subclasses")
_PLUMBING = ("contextlib", "torch._", "torch.autograd", "torch.overrides", "torch.utils")


def called_by_optimizer() -> bool:
    """Whether it is an optimizer, reading its `params`."""
    return _module(sys._getframe(2)) == "torch.optim.optimizer"


def called_by_parameter() -> bool:
    """Whether it is the constructor of `nn.Parameter`."""
    return _module(sys._getframe(2)) == "torch.nn.parameter"


def called_by_compiler() -> bool:
    """Whether it is the compiler, which inspects the `.data` and `.grad` of its inputs."""
    return _module(sys._getframe(2)).startswith(_COMPILER)


def called_by_first_run_check() -> bool:
    """Whether it is `isinstance`, in the mode that watches the first run of a compiled graph."""
    frame = sys._getframe(2).f_back
    if frame is None or frame.f_code.co_name != "__torch_dispatch__":
        return False
    return _module(frame).startswith(_COMPILER)


def called_by_fpar() -> bool:
    """From a `__torch_function__`: whether the op is one of fpar's own, and not the user's."""
    frame: Any = sys._getframe(2)
    while frame.f_code.co_name == "__torch_function__" or _module(frame).startswith(_PLUMBING):
        frame = frame.f_back
    return _module(frame).startswith("fpar.")


def _module(frame: FrameType) -> str:
    return frame.f_globals.get("__name__", "")
