"""Find the likely reason why a function gives another answer when it is split."""

from __future__ import annotations

import contextlib
from typing import Any

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

from fpar._testing.compare import Difference, first_difference
from fpar._testing.state import Change
from fpar._testing.trial import Result, Trial
from fpar._torch.compiling import never_compiled

_RANDOM = (
    "fn draws random numbers, as dropout does, and lanes draw their own. Check it in evaluation "
    "mode, or pass the noise in with the batch."
)
_BATCH_NORM = (
    "batch statistics. Batch norm in training mode normalizes each shard by itself: run it under "
    "fpar.sync_batch_norm(), or in evaluation mode."
)
_WRONG_DIM = (
    "a wrong dim. in_dims and out_dims must name the batch dimension of each leaf, with None for a "
    'leaf that has none, and "mean" or "sum" for an output that is reduced over rows.'
)
_MIXED_ROWS = (
    "one row's result depends on other rows. Either fn uses batch statistics, which need "
    "collectives such as fpar.pmean, or in_dims names a wrong dim, such as time."
)
_WEIGHT = (
    "a mean over something other than rows, such as unmasked tokens. Pass weight=, a function "
    "from a shard to the number of things that its mean is over."
)
_NOT_FROM_ROWS = (
    "a term that does not come from rows, such as a regularizer, and so counts once for each "
    "lane; add it outside fn. Or else fn uses batch statistics."
)
_HOOK = (
    "a gradient hook inside fn, which sees one lane's part of the gradient. Clip or transform the "
    "gradients after they have been summed."
)
_STATE = (
    "a Module keeps state that depends on the whole batch, such as a count of its rows. Call it "
    "under fpar.whole_batch(module)."
)


def race(path: str) -> str:
    return (
        f"a race. fn changes {path}, which all lanes share. Change it outside fn, or return the "
        "value. To change a Module for one call, or in place of calling it directly, use "
        "fpar.functional(model, lambda m, x: ...)."
    )


def likely_cause(trial: Trial, whole: Result, difference: Difference | None) -> str:
    """`difference` is None if the split call raised."""
    if difference is None and trial.alerts:
        return "the state of a Module, as that error says."
    if difference is not None and difference.kind == "shape":
        return _WRONG_DIM
    spy = _Spy()
    with spy:
        again = trial.whole(seed=1)
    shared = _shared_changes(whole)
    if difference is None:
        return _BATCH_NORM if spy.batch_norm else race(shared[0]) if shared else _WRONG_DIM
    if first_difference(again, whole, None, None):
        return _RANDOM
    if trial.alerts and (difference.kind == "state" or not spy.batch_norm):
        return trial.alerts[0].partition(": ")[2]
    if spy.batch_norm and (difference.kind != "state" or "running_" in difference.path):
        return _BATCH_NORM
    if shared:
        return race(shared[0])
    if difference.kind == "state":
        return _STATE
    if difference.kind == "gradient":
        if spy.hook:
            return _HOOK
        if "mean" in whole.rules:
            return _WEIGHT
        return _NOT_FROM_ROWS if "sum" in whole.rules else _MIXED_ROWS
    position = list(whole.structure.paths()).index(difference.path)
    if whole.rules[position] in ("mean", "sum"):
        with contextlib.suppress(TypeError, RuntimeError):  # Not every leaf can be ordered.
            return _wrong_reduction(trial, whole, position)
    return _MIXED_ROWS


def _shared_changes(whole: Result) -> list[str]:
    """The paths of what the function changes, other than through a functional call.

    Lists come last, since most of them are logs.
    """

    def is_shared(change: Change) -> bool:
        holder = change.holder
        if holder is None:
            return False
        # A functional call gives each lane its own of a Module's tables and containers.
        is_helper = holder.kind == "object" and holder.dotted
        return is_helper or id(holder.module) not in whole.called

    shared = {path: change for path, change in whole.changes.items() if is_shared(change)}
    return sorted(shared, key=lambda path: isinstance(shared[path].new, list))


def _wrong_reduction(trial: Trial, whole: Result, position: int) -> str:
    lanes = torch.as_tensor(trial.in_each_lane(whole, position)).detach().cpu().double()
    want = torch.as_tensor(whole.leaves[position]).detach().cpu().double()
    rule, finite = whole.rules[position], ~lanes.isnan()  # The mean of nothing is NaN.
    low, high = lanes.where(finite, torch.inf).amin(0), lanes.where(finite, -torch.inf).amax(0)
    if rule == "mean" and torch.allclose(lanes.sum(0), want, rtol=1e-3):
        return 'fn returns a sum over its rows, but out_dims says "mean". Use "sum".'
    if not bool(((low <= want) & (want <= high)).all()):
        return _NOT_FROM_ROWS if rule == "sum" else _MIXED_ROWS
    if rule == "sum":
        return 'fn returns a mean, but out_dims says "sum". Use "mean".'
    return f"{_WEIGHT} If that is right already, look for batch statistics."


class _Spy(TorchFunctionMode):
    """Notes whether a function uses batch norm in training mode, or hooks a gradient."""

    batch_norm = hook = False

    @never_compiled  # For the reason given in `sync_batch_norm`.
    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        self.batch_norm |= func is F.batch_norm and bool(kwargs.get("training"))
        self.hook |= func is torch.Tensor.register_hook
        return func(*args, **kwargs)
