"""Check that torch still works as fpar expects, and install the patches, before the first lane."""

from __future__ import annotations

import threading

import torch
from torch._functorch import eager_transforms

from fpar._torch import modules, random, transforms
from fpar._torch.patches import forward_mode
from fpar._torch.switches import read_switches

_lock = threading.Lock()
_ready = False


def prepare() -> None:
    global _ready
    if _ready:
        return
    with _lock:
        if _ready:
            return
        try:
            _check_seams()
            read_switches()
            with transforms.untransformed():
                for patch in forward_mode, modules, random:
                    patch.install()
        except (AttributeError, ImportError, LookupError, TypeError) as error:
            raise RuntimeError(
                f"fpar relies on a detail of torch that torch {torch.__version__} has changed "
                f"({error}). Upgrade fpar, or install a torch that its docs list as tested."
            ) from error
        _ready = True


def _check_seams() -> None:
    """A patch works only while torch looks the patched name up at each call."""
    seams = [
        (eager_transforms.jvp_increment_nesting, "enter_jvp_nesting"),
        (eager_transforms.jvp_increment_nesting, "exit_jvp_nesting"),
        (torch.autograd.forward_ad.dual_level.__enter__, "enter_dual_level"),
        (torch.autograd.forward_ad.dual_level.__exit__, "exit_dual_level"),
        (torch.func.functional_call, "_functional_call"),
    ]
    for function, name in seams:
        while hasattr(function, "__wrapped__"):
            function = function.__wrapped__
        if name not in function.__code__.co_names:
            raise LookupError(f"{function.__qualname__} no longer calls {name}")
