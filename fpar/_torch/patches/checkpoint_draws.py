"""Make a checkpoint that starts in a lane recompute under a `Replay` of that lane's draws.

This has to see every checkpoint's start and end, because a kernel outside ATen may draw in between
without passing through any code of fpar's.
"""

from __future__ import annotations

import contextlib
import functools
from typing import Any

from torch.utils import checkpoint as torch_checkpoint

from fpar._torch import checkpoints
from fpar._torch.compiling import never_compiled, skip_own_frame
from fpar._torch.random_defaults import default_state, set_default_state
from fpar._torch.random_replay import Replay
from fpar._torch.random_seeds import current, lane_generators

_REPLAY = "_fpar_replay"


@functools.cache
def install() -> None:
    _patch_hooks(torch_checkpoint._checkpoint_hook)
    if torch_checkpoint.CheckpointFunction.__module__ == checkpoints.MODULE:  # Or a library's own.
        _patch_reentrant(torch_checkpoint.CheckpointFunction)


@never_compiled
def _start() -> Replay:
    if (card := lane_generators().access.card) is not None:
        # Setting the state restarts the dropout of cuDNN's RNNs. The recomputation will set it, so
        # the forward pass has to as well.
        set_default_state(card, default_state(card))
    return Replay()


def _patch_hooks(hooks: Any) -> None:
    """Patch the saved-tensor hooks that are open during a non-reentrant checkpoint's forward."""
    enter, leave = hooks.__enter__, hooks.__exit__

    @never_compiled
    def on_enter(self: Any) -> None:
        enter(self)
        # The hooks are hidden while the compiler traces a checkpoint, and nothing is drawn then.
        if current.generators is not None and checkpoints.saving_is_hooked():
            try:
                replay = vars(self)[_REPLAY] = _start()
                checkpoints.recomputations()[0].contexts[Replay] = replay
            except BaseException:
                leave(self)
                raise

    @never_compiled
    def on_exit(self: Any, *exception: object) -> None:
        leave(self, *exception)
        if replay := vars(self).get(_REPLAY):
            replay.note_end()

    hooks.__enter__, hooks.__exit__ = on_enter, on_exit


def _patch_reentrant(function: Any) -> None:
    original_forward, original_backward = function.forward, function.backward

    @functools.wraps(original_forward)
    @skip_own_frame
    def forward(ctx: Any, *args: Any) -> Any:
        if current.generators is None:
            return original_forward(ctx, *args)
        setattr(ctx, _REPLAY, replay := _start())
        outputs = original_forward(ctx, *args)
        replay.note_end()
        return outputs

    @functools.wraps(original_backward)
    @skip_own_frame
    def backward(ctx: Any, *grads: Any) -> Any:
        with getattr(ctx, _REPLAY, contextlib.nullcontext)():
            return original_backward(ctx, *grads)

    function.forward, function.backward = staticmethod(forward), staticmethod(backward)
