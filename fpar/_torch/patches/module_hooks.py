"""Patch the `register_*_hook` methods of `nn.Module`, to record which lane adds each hook."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from fpar._torch.here import here
from fpar._torch.modules.hooks import register_for_lane

_METHODS = (
    "register_forward_pre_hook",
    "register_forward_hook",
    "register_full_backward_pre_hook",
    "register_full_backward_hook",
    "register_backward_hook",
)
_installed = False


def install() -> None:
    """Install the patch, unless it is installed already."""
    global _installed
    if not _installed:
        patched = {name: _recording(getattr(nn.Module, name)) for name in _METHODS}
        for name, method in patched.items():
            setattr(nn.Module, name, method)
        _installed = True


def _recording(register: Callable[..., RemovableHandle]) -> Callable[..., RemovableHandle]:
    @functools.wraps(register)
    def recording(self: nn.Module, *args: Any, **kwargs: Any) -> RemovableHandle:
        if torch.compiler.is_dynamo_compiling() or (lane := here.lane) is None:
            return register(self, *args, **kwargs)
        return register_for_lane(lane, self, functools.partial(register, self, *args, **kwargs))

    return recording
