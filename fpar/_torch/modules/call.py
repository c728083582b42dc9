"""The steps of one call of a Module on a replica."""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import torch
from torch import nn
from torch._C._dynamo import eval_frame

from fpar._torch.compiling import skip_own_frame
from fpar._torch.here import here
from fpar._torch.modules import intercept, traced
from fpar._torch.modules.attribute_updates import pass_on_attributes
from fpar._torch.modules.attributes import Attributes
from fpar._torch.modules.forward_changes import ForwardChanges, keep_everything
from fpar._torch.modules.labels import ORIGINAL
from fpar._torch.modules.replica import Replica
from fpar._torch.modules.weight_updates import pass_on_weights
from fpar._torch.modules.weights import Weights

# The checker in `fpar.testing` sets this, to be told of each Module that is called.
observer: ContextVar[Callable[[nn.Module], None] | None] = ContextVar(
    "fpar_module_observer", default=None
)


@skip_own_frame
def call_on_replica(
    module: nn.Module,
    given: dict[str, Any],
    method: str | Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    tie_weights: bool = True,
    strict: bool = False,
) -> Any:
    """Call a method of `module`, or a function of it, as if it held the `given` tensors.

    `tie_weights` and `strict` mean what they do in `torch.func.functional_call`.
    """
    lane = here.lane
    if torch.compiler.is_dynamo_compiling():
        # The compiler only pretends to swap the tensors, so it often needs no replica.
        if method == "forward" and traced.needs_no_replica(module, given, lane):
            return traced.call(module, given, args, kwargs, tie_weights, strict, lane is not None)
        torch._dynamo.graph_break("fpar gives each lane its own buffers and hooks")
    # The compiler is switched off for fpar's own work, and on again while the replica runs.
    compiler = eval_frame.set_eval_frame(None)
    state = aliases = changes = None
    try:
        replica = Replica(module, lane is not None)
        if lane is not None:
            state = lane.module_state
            # A Module that is itself a replica belongs to one lane, so it cannot be raced on.
            settings = None if ORIGINAL in module.__dict__ else replica.settings
            aliases = state.begin_call(settings, method != "forward" or replica.may_write_weights())
        if (observe := observer.get()) is not None:
            observe(module)
        weights = Weights(replica, given, state, aliases)
        weights.place(tie_weights, strict)
        attributes = Attributes(replica, (*args, *kwargs.values()), state, aliases)
        if values := attributes.args:
            args, kwargs = values[: len(args)], dict(zip(kwargs, values[len(args) :]))

        run: Callable[..., Any] = replica.root
        if not isinstance(method, str):
            changes = ForwardChanges(replica, [new for _, new in attributes.copies], method)
            run = functools.partial(method, run)
        elif method != "forward":
            run = intercept.method(replica.root, method)
        if compiler and type(module).__module__.startswith("torch.nn."):
            args, run = (run, *args), in_a_frame
        eval_frame.set_eval_frame(compiler)
        result = run(*args, **kwargs)
        eval_frame.set_eval_frame(None)

        is_kept = keep_everything if changes is None else changes.stop()
        complete = pass_on_weights(weights, is_kept)
        if aliases is not None:
            aliases.commit(keep_flags=changes is None)
        pass_on_attributes(attributes, complete, is_kept)
        if state is not None:
            state.end_call()
    finally:
        eval_frame.set_eval_frame(None)
        if changes is not None:
            changes.stop()
        if aliases is not None:
            aliases.close()
        eval_frame.set_eval_frame(compiler)
    return result


def in_a_frame(run: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Give the compiler a frame to start in. It skips torch's own, such as a Sequential's."""
    return run(*args, **kwargs)
