"""Checks that fpar can still detect an enclosing `checkpoint` and wrap its recomputation."""

from __future__ import annotations

import contextlib
import sys
from types import SimpleNamespace

from torch import Tensor
from torch.utils import checkpoint as torch_checkpoint

from fpar._torch import checkpoints
from fpar._torch.checks.names import require_use
from fpar._torch.checks.samples import sample
from fpar._torch.compatibility import require


def check_hooks_lead_to_frame() -> None:
    """Install a checkpoint's hooks for a stub of its state, and find the stub through them.

    Calling `checkpoint` itself would import the compiler.
    """
    if _is_torchs_own(torch_checkpoint.checkpoint):
        require_use(torch_checkpoint.checkpoint, "_checkpoint_hook")
    frame = SimpleNamespace(recompute_fn=lambda: None, unpack_error_cb=None)
    with torch_checkpoint._checkpoint_hook(frame):
        found = checkpoints.recomputations()
        _, unpack_hook = checkpoints.saving_is_hooked()
    require(found == [frame.recompute_fn], "a checkpoint's hooks no longer lead to its state")
    require_use(unpack_hook, "recompute_fn")


def check_recomputation() -> None:
    """Run a real checkpoint from end to end, if the program has imported the compiler anyway."""
    if "torch._dynamo" not in sys.modules or not _is_torchs_own(torch_checkpoint.checkpoint):
        return
    entered = []

    def context() -> contextlib.nullcontext[None]:
        entered.append(True)
        return contextlib.nullcontext()

    def forward(tensor: Tensor) -> Tensor:
        checkpoints.in_recomputations(context, context)
        return tensor.sin()

    output = torch_checkpoint.checkpoint(
        forward, sample(requires_grad=True), use_reentrant=False, preserve_rng_state=False
    )
    _ = output.grad_fn._saved_self  # Reading a saved tensor recomputes it, with no backward pass.
    require(entered, "a checkpoint's recomputation cannot be wrapped")


def check_reentrant() -> None:
    if not _is_torchs_own(torch_checkpoint.CheckpointFunction):
        return

    def forward(tensor: Tensor) -> Tensor:
        require(checkpoints.in_reentrant_checkpoint(), "a reentrant checkpoint cannot be detected")
        return tensor.sin()

    torch_checkpoint.CheckpointFunction.apply(forward, False, sample(requires_grad=True))


def _is_torchs_own(function: object) -> bool:
    """Some libraries replace torch's checkpointing with their own, which is not for us to run."""
    return function.__module__.partition(".")[0] == "torch"
