"""Patch `torch.func.functional_call`, so that in a lane it runs on a replica of the Module.

`torch.func.functional_call` looks up `stateless._functional_call` each time it is called. Replacing
that one name therefore also reaches code that imported `functional_call` before the patch.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import stateless

from fpar._torch.compiling import skip_own_frame
from fpar._torch.here import here
from fpar._torch.modules.call import call_on_replica
from fpar._torch.random_seeds import current

# torch's own function raises for these, and its error is the one that the user should see.
_UNSUPPORTED = (torch.jit.ScriptModule, torch.jit.ScriptFunction, nn.DataParallel)
_original: Any = None


def install() -> None:
    """Install the patch, unless it is installed already."""
    global _original
    if _original is None:
        _original = stateless._functional_call
        stateless._functional_call = _functional_call


@skip_own_frame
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
    # After the call, each card's backward thread recomputes its lanes' checkpoints at the same
    # time. Like a lane, such a thread has generators of its own.
    is_outside = here.lane is None and current.generators is None
    if is_outside or isinstance(module, _UNSUPPORTED):
        return _original(module, given, args, kwargs, tie_weights=tie_weights, strict=strict)
    args = () if args is None else args if isinstance(args, tuple) else (args,)
    return call_on_replica(module, given, "forward", args, kwargs or {}, tie_weights, strict)
