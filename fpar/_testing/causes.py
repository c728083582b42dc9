"""Find the likely reason why a function gives another answer when it is split."""

from __future__ import annotations

import contextlib
from typing import Any

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

from fpar._testing.compare import Difference, first_difference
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


def likely_cause(trial: Trial, whole: Result, difference: Difference | None) -> str:
    """`difference` is None if the split call raised."""
    if difference is not None and difference.kind == "shape":
        return _WRONG_DIM
    spy = _BatchNormSpy()
    with spy:
        again = trial.whole(seed=1)
    if difference is None:
        return _BATCH_NORM if spy.seen else _WRONG_DIM
    if first_difference(again, whole, None, None):
        return _RANDOM
    if spy.seen:
        return _BATCH_NORM
    if difference.kind == "gradient":
        if "mean" in whole.rules:
            return _WEIGHT
        return _NOT_FROM_ROWS if "sum" in whole.rules else _MIXED_ROWS
    position = list(whole.structure.paths()).index(difference.path)
    if whole.rules[position] in ("mean", "sum"):
        with contextlib.suppress(TypeError, RuntimeError):  # Not every leaf can be ordered.
            return _wrong_reduction(trial, whole, position)
    return _MIXED_ROWS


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


class _BatchNormSpy(TorchFunctionMode):
    """Notes whether a function normalizes by the statistics of its own shard."""

    seen = False

    @never_compiled  # For the reason given in `sync_batch_norm`.
    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        self.seen |= func is F.batch_norm and bool(kwargs.get("training"))
        return func(*args, **kwargs)
