"""Find the likely reason why a function gives another answer when it is split."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

from fpar._lanes.row_sums import SUMS_ROWS, weight_sums
from fpar._mesh import Mesh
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
_PIECES = (
    "a missing or a surplus collective. Where a mesh's axis splits a weight, each lane has only a "
    "part of a product with it, which needs a psum over that axis. A term that every lane has "
    "whole, such as a bias, must be added after that psum."
)
_UNMATCHED_DIMS = (
    "the Dims of the weights may not match each other. If an axis splits a layer's outputs, it "
    f"must split that layer's bias and the next layer's inputs too. Or else there is {_PIECES}"
)
_SURPLUS = (
    "a surplus collective. fn sums over {}, but no weight is split, so no lane has a partial "
    "result. Scatter the weights with Dims for that axis, or remove the sum."
)
_STATE = (
    "a Module keeps state that depends on the whole batch, such as a count of its rows. Call it "
    "under fpar.whole_batch(module)."
)


def race_message(path: str) -> str:
    """Return the explanation for a race on the shared object at `path`."""
    return (
        f"a race. fn changes {path}, which all lanes share. Change it outside fn, or return the "
        "value. To change a Module for one call, or in place of calling it directly, use "
        "fpar.functional(model, lambda m, x: ...)."
    )


def likely_cause(trial: Trial, unsplit: Result, difference: Difference | Exception) -> str:
    """Return the most likely explanation of a difference, or of the split call's exception.

    This runs the function again with another seed, to see whether it is random and which ops it
    uses.
    """
    for message in *trial.alerts, *getattr(difference, "__notes__", ()):
        if SUMS_ROWS in message:
            return message.partition(": ")[2]
    if isinstance(difference, Exception) and trial.alerts:
        return "the state of a Module, as that error says."
    if isinstance(difference, Difference) and difference.kind == "shape":
        return _WRONG_DIM
    detector, summed_axes = _OpDetector(), list[str]()
    token = weight_sums.set(summed_axes)
    try:
        with detector:
            reseeded = trial.unsplit(seed=1)
    finally:
        weight_sums.reset(token)
    surplus = _SURPLUS.format(summed_axes[0]) if summed_axes and not trial.pieces else None
    shared, has_pieces = _shared_changes(unsplit), trial.pieces and type(trial.devices) is Mesh
    if isinstance(difference, Exception):
        if detector.batch_norm:
            return _BATCH_NORM
        if shared:
            return race_message(shared[0])
        if has_pieces:
            return _UNMATCHED_DIMS if _is_shape_error(difference) else _PIECES
        return surplus or _WRONG_DIM
    if first_difference(reseeded, unsplit, None, None):
        return _RANDOM
    if trial.alerts and (difference.kind == "state" or not detector.batch_norm):
        return trial.alerts[0].partition(": ")[2]
    if detector.batch_norm and (difference.kind != "state" or "running_" in difference.path):
        return _BATCH_NORM
    if shared:
        return race_message(shared[0])
    if difference.kind == "state":
        return _STATE
    if has_pieces and not detector.hook:
        return _PIECES
    if surplus and not detector.hook:
        return surplus
    if difference.kind == "gradient":
        if detector.hook:
            return _HOOK
        if "mean" in unsplit.rules:
            return _WEIGHT
        return _NOT_FROM_ROWS if "sum" in unsplit.rules else _MIXED_ROWS
    position = list(unsplit.structure.paths()).index(difference.path)
    if unsplit.rules[position] in ("mean", "sum"):
        with contextlib.suppress(TypeError, RuntimeError):  # Not every leaf can be ordered.
            return _wrong_reduction(trial, unsplit, position)
    return _MIXED_ROWS


def _is_shape_error(error: Exception) -> bool:
    """Whether an op of torch's has refused the shapes of its operands."""
    return isinstance(error, RuntimeError) and bool(re.search("shape|size", str(error)))


def _shared_changes(unsplit: Result) -> list[str]:
    """Return the paths of the objects that the function changes outside a functional call.

    Lists come last, because most of them are harmless logs.
    """

    def is_shared(change: Change) -> bool:
        holder = change.holder
        if holder is None:
            return False
        # A functional call gives each lane its own copy of a Module's attributes and containers,
        # but not of the other objects that the Module refers to.
        is_helper = holder.kind == "object" and holder.dotted
        return is_helper or id(holder.module) not in unsplit.called

    shared = {path: change for path, change in unsplit.changes.items() if is_shared(change)}
    return sorted(shared, key=lambda path: isinstance(shared[path].new, list))


def _wrong_reduction(trial: Trial, unsplit: Result, position: int) -> str:
    """Explain a wrong "mean" or "sum" output by comparing the lanes' values with the right one."""
    lanes = torch.as_tensor(trial.in_each_lane(unsplit, position)).detach().cpu().double()
    want = torch.as_tensor(unsplit.leaves[position]).detach().cpu().double()
    rule, finite = unsplit.rules[position], ~lanes.isnan()  # The mean of an empty shard is NaN.
    low, high = lanes.where(finite, torch.inf).amin(0), lanes.where(finite, -torch.inf).amax(0)
    if rule == "mean" and torch.allclose(lanes.sum(0), want, rtol=1e-3):
        return 'fn returns a sum over its rows, but out_dims says "mean". Use "sum".'
    if not bool(((low <= want) & (want <= high)).all()):
        return _NOT_FROM_ROWS if rule == "sum" else _MIXED_ROWS
    if rule == "sum":
        return 'fn returns a mean, but out_dims says "sum". Use "mean".'
    return f"{_WEIGHT} If that is right already, look for batch statistics."


class _OpDetector(TorchFunctionMode):
    """Detects whether a function uses batch norm in training mode or registers a gradient hook."""

    batch_norm = hook = False

    @never_compiled  # For the reason given in `sync_batch_norm`.
    def __torch_function__(
        self,
        func: Callable[..., Any],
        _: object,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        self.batch_norm |= func is F.batch_norm and bool(kwargs.get("training"))
        self.hook |= func is torch.Tensor.register_hook
        return func(*args, **kwargs)
