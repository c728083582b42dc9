"""Batch norm over the rows of all lanes."""

from __future__ import annotations

import math
from contextlib import AbstractContextManager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fpar._collectives.axis import BATCH_AXES
from fpar._collectives.operands import Operands
from fpar._collectives.replay import has_all_rows, replayable, replaying
from fpar._lanes.lane import current_lane
from fpar._torch import checkpoints, transforms
from fpar._torch.compiling import break_graph_at_subgraphs, eager, never_compiled
from fpar._torch.here import here
from fpar._torch.modules.labels import LOOSE_STATISTIC

_STATISTICS, _AFFINE = ("running_mean", "running_var"), ("weight", "bias")
_PARAMETERS: dict[Any, tuple[str, ...]] = {
    F.batch_norm: ("input", *_STATISTICS, *_AFFINE, "training", "momentum", "eps"),
    **dict.fromkeys(
        [torch.batch_norm, torch.ops.aten.batch_norm, torch.ops.aten.batch_norm.default],
        ("input", *_AFFINE, *_STATISTICS, "training", "momentum", "eps"),
    ),
}


@eager
def sync_batch_norm() -> AbstractContextManager[Any]:
    """Return a context manager in which batch norm uses the statistics of the whole batch.

    >>> norm, x = torch.nn.BatchNorm1d(1, momentum=1.0), torch.tensor([[0.0], [0.0], [3.0]])
    >>> with fpar.sync_batch_norm():
    ...     y = fpar.data_parallel(fpar.functional(norm), {}, x, ["cpu", "cpu"])
    >>> norm.running_mean, norm.running_var
    (tensor([1.]), tensor([3.]))

    Without it, each lane normalizes its own shard, so the result depends on the split. With it,
    the outputs, gradients and running statistics equal those of one device. The model needs no
    conversion.

    Enter it around a call such as `data_parallel`, or inside the function that the call runs.
    Each batch norm in training mode then becomes a collective, so every lane must run it. It
    applies to the `BatchNorm` layers, `F.batch_norm` and `torch.batch_norm`, but not to
    TorchScript or `torch.native_batch_norm`. It has no effect on code that runs outside a lane.
    """
    return _SyncBatchNormMode()


class _SyncBatchNormMode(TorchFunctionMode):
    """The context is the mode itself: the compiler drops a mode that any other context enters."""

    def __init__(self) -> None:
        super().__init__()
        self._outer = checkpoints.recomputations()  # These will enter the context again anyway.

    # Compiled as a frame of its own, this gets no guard on a `func` such as `Tensor.dim`, and would
    # then answer every other call on such a tensor with that one's result.
    @never_compiled
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling():
            break_graph_at_subgraphs(func)
        else:
            checkpoints.in_recomputations(sync_batch_norm, sync_batch_norm, self._outer)
        if func in _PARAMETERS:
            return _batch_norm(func, args, kwargs)
        return func(*args, **kwargs)


@eager
def _batch_norm(func: Any, args: Any, kwargs: Any) -> Tensor:
    names = _PARAMETERS[func]
    given = dict(zip(names, args)) | {name: kwargs[name] for name in names if name in kwargs}
    if not given.pop("training") or (here.lane is None and not replaying()) or has_all_rows():
        return func(*args, **kwargs)
    if checkpoints.in_reentrant_checkpoint():
        raise RuntimeError(
            "sync_batch_norm: a reentrant checkpoint would recompute this batch norm from one "
            "shard alone. Pass use_reentrant=False to checkpoint."
        )
    _check(**given)
    return _normalise(**given)


def _normalise(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    momentum: float,
    eps: float,
) -> Tensor:
    x = input.to(torch.promote_types(input.dtype, torch.float32))
    dims = [0, *range(2, x.ndim)]
    per_channel = lambda vector: vector.reshape(len(vector), *[1] * (x.ndim - 2))
    total, count = _psum((x.detach().sum(dims), math.prod(x.shape[dim] for dim in dims)))
    if count == 1:
        raise ValueError(
            "sync_batch_norm: Expected more than 1 value per channel when training, but all lanes "
            "together have 1. Use a larger batch, or evaluation mode."
        )
    # Taking the moments about a first estimate of the mean avoids catastrophic cancellation. The
    # result does not depend on that estimate, so it needs no backward.
    guess = total / max(count, 1)
    x = x - per_channel(guess)
    error, square = _psum(torch.stack([x.sum(dims), (x * x).sum(dims)])) / max(count, 1)
    variance = square - error * error
    if count and running_mean is not None and running_var is not None:
        batch = [guess + error.detach(), variance.detach() * (count / (count - 1))]
        _update([running_mean, running_var], batch, momentum)
    scale = (variance + eps).rsqrt()
    if weight is not None:
        scale = scale * weight
    shift = -error * scale if bias is None else bias - error * scale
    return (x * per_channel(scale) + per_channel(shift)).to(input.dtype)


@replayable
def _psum(statistics: Any) -> Any:
    """`psum`, under a name that the user will know in an error."""
    operands = Operands("sync_batch_norm", statistics, BATCH_AXES)
    return operands.result(operands.all_reduce(operands.tensors), sum)


def _update(running: list[Tensor], batch: list[Tensor], momentum: float) -> None:
    if (lane := current_lane()) is None:
        return  # A recomputation after the call, whose buffers have been merged already.
    # Lanes may share them, if they did not come through a Module's replica.
    running = lane.module_state.copy_buffers(running, [LOOSE_STATISTIC] * 2, [False] * 2)
    for buffer, value in zip(running, batch):
        value = buffer.detach().to(value.dtype).lerp(value, momentum)
        if transforms.is_batched(value):
            buffer.copy_(value)
        else:  # Like torch's kernel, unseen by version counters and by `grad`'s ban on mutation.
            value = transforms.unwrapped(value)
            with transforms.untransformed():
                transforms.unwrapped(buffer).data.copy_(value)


def _check(input: Tensor, momentum: float, eps: float, **vectors: Tensor | None) -> None:
    if input.ndim < 2 or not input.is_floating_point():
        raise ValueError(
            f"sync_batch_norm: the input is {input.dtype} of shape {tuple(input.shape)}, but must "
            "be floating, with rows and channels."
        )
    if eps <= 0:
        raise ValueError(f"sync_batch_norm: eps must be positive during training, but is {eps}.")
    if (vectors["running_mean"] is None) != (vectors["running_var"] is None):
        raise ValueError("sync_batch_norm: pass both running_mean and running_var, or neither.")
    for name, vector in vectors.items():
        if vector is not None and vector.shape != input.shape[1:2]:
            raise ValueError(
                f"sync_batch_norm: {name} has shape {tuple(vector.shape)}, but the input has "
                f"{input.shape[1]} channels. It needs one entry for each."
            )
