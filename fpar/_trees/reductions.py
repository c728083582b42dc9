"""The ways of reducing over lanes, shared by `reduce`, `out_dims` and `all_reduce`."""

from __future__ import annotations

import functools
import operator
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fpar._trees.leaves import is_array, is_inexact

# The reductions that are applied after gathering the lanes' values. "sum" and "mean" are not among
# them: they are linear, so the back end adds the values up as it moves them. `a != a` is true for
# NaN, which "max" and "min" propagate.
COMBINE: dict[Any, Callable[[Any, Any], Any]] = {
    "max": lambda a, b: a if a != a or a >= b else b,
    "min": lambda a, b: a if a != a or a <= b else b,
    "prod": operator.mul,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
}
HALVES = (torch.float16, torch.bfloat16)
# How many units in the last place count as rounding when lanes compute one value in different
# orders, as the steps of a ring do.
_ULPS, _ULPS_IN_HALF_PRECISION = 16, 2
OPS = ("sum", "mean", *COMBINE)


def check_op(op: object, caller: str) -> None:
    """Raise unless the user's `op` names a reduction."""
    if not isinstance(op, str) or op not in OPS:
        error = ValueError if isinstance(op, str) else TypeError
        raise error(f"{caller}: op is {op!r:.60}. Use one of {', '.join(map(repr, OPS))}.")


def summable(tensor: Tensor) -> Tensor:
    """Convert booleans to integers, so that a sum counts them as `torch.sum` does."""
    return tensor.long() if tensor.dtype == torch.bool else tensor


def widened(tensor: Tensor) -> Tensor:
    """Convert to a dtype in which the sum for a mean does not overflow unless the mean would."""
    if tensor.dtype == torch.float16:
        return tensor.float()
    return tensor if is_inexact(tensor) else tensor.long()


def accumulable(tensor: Tensor) -> Tensor:
    """Convert half precision to single, because a long sum in half precision stops growing."""
    return tensor.float() if tensor.dtype in HALVES else tensor


def mean_from_sum(total: Tensor, count: int, like: Tensor) -> Tensor:
    """Return the mean, given the sum of `count` `widened` tensors and one of the originals."""
    divisible = total.layout == torch.strided or total.is_sparse
    mean = total / count if divisible else total * (1 / count)
    return mean.half() if like.dtype == torch.float16 else mean


def agree(a: Tensor, b: Tensor, exactly: bool = False) -> Tensor:
    """Return a flag for each element, which is set if the two are equal or both NaN.

    Unless `exactly` is set, they may differ by the rounding error of the largest element.
    """
    a, b = a.detach(), b.detach()
    same = (a == b) | ((a != a) & (b != b))
    if exactly or not is_inexact(a) or a.itemsize == 1 or a.is_nested or not a.numel():
        return same
    ulps = _ULPS_IN_HALF_PRECISION if a.dtype in HALVES else _ULPS
    largest = a.abs().nan_to_num(0, 0, 0).amax()
    return same | ((a - b).abs() <= ulps * torch.finfo(a.dtype).eps * largest)


def combine(op: str, values: Sequence[Any], where: object) -> Any:
    """Reduce tensors, arrays or numbers in order, with one of the ops in `COMBINE`.

    `where` names the leaf at the start of an error message.
    """
    first = values[0]
    if isinstance(first, Tensor):
        if op != "prod" and first.layout != torch.strided:
            raise TypeError(
                f"{where} is {first.layout}, but op {op!r} needs dense tensors. Convert it."
            )
        inexact, unordered = is_inexact(first), first.is_complex()
    else:
        inexact, unordered = isinstance(first, (float, complex)), isinstance(first, complex)
    if (op in ("and", "or", "xor") and inexact) or (op in ("max", "min") and unordered):
        kind = getattr(first, "dtype", type(first).__name__)
        needs = "real numbers" if op in ("max", "min") else "integers or booleans"
        raise TypeError(f"{where} is {kind}, but op {op!r} needs {needs}. Convert it first.")
    if op in ("max", "min") and isinstance(first, Tensor):
        # Unlike a chain of `maximum` calls, `amax` divides the gradient evenly among tied values.
        reduce = lambda tensors: getattr(torch.stack(list(tensors)), "a" + op)(0)
        if first.is_contiguous():
            return reduce(values)
        order = sorted(range(first.ndim), key=first.stride, reverse=True)  # Keep the memory format.
        return reduce(value.permute(order) for value in values).movedim(sorted(order), order)
    if op in ("max", "min") and is_array(first):
        return getattr(sys.modules["numpy"], op)(values, 0)
    return functools.reduce(COMBINE[op], values)
