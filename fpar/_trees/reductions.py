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

# Sums are not here: they are linear, so they are added up on the way rather than afterwards.
COMBINE: dict[Any, Callable[[Any, Any], Any]] = {
    "max": lambda a, b: a if a != a or a >= b else b,
    "min": lambda a, b: a if a != a or a <= b else b,
    "prod": operator.mul,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
}
HALVES = (torch.float16, torch.bfloat16)
OPS = ("sum", "mean", *COMBINE)


def check_op(op: Any, caller: str) -> None:
    if not isinstance(op, str) or op not in OPS:
        error = ValueError if isinstance(op, str) else TypeError
        raise error(f"{caller}: op is {op!r:.60}. Use one of {', '.join(map(repr, OPS))}.")


def summable(tensor: Tensor) -> Tensor:
    """Booleans are counted, as in `torch.sum`."""
    return tensor.long() if tensor.dtype == torch.bool else tensor


def widened(tensor: Tensor) -> Tensor:
    """In a dtype whose sum overflows only if the mean would."""
    if tensor.dtype == torch.float16:
        return tensor.float()
    return tensor if is_inexact(tensor) else tensor.long()


def accumulable(tensor: Tensor) -> Tensor:
    """In at least single precision. A long sum in half precision stops growing."""
    return tensor.float() if tensor.dtype in HALVES else tensor


def mean_from_sum(total: Tensor, count: int, like: Tensor) -> Tensor:
    """The mean, from the sum of `count` widened tensors."""
    divisible = total.layout == torch.strided or total.is_sparse
    mean = total / count if divisible else total * (1 / count)
    return mean.half() if like.dtype == torch.float16 else mean


def combine(op: str, values: Sequence[Any], where: object) -> Any:
    """Reduce tensors, arrays or numbers, in order."""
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
        # Unlike a chain of `maximum`, this shares a tie's gradient evenly.
        reduce = lambda tensors: getattr(torch.stack(list(tensors)), "a" + op)(0)
        if first.is_contiguous():
            return reduce(values)
        order = sorted(range(first.ndim), key=first.stride, reverse=True)  # Keep the memory format.
        return reduce(value.permute(order) for value in values).movedim(sorted(order), order)
    if op in ("max", "min") and is_array(first):
        return getattr(sys.modules["numpy"], op)(values, 0)
    return functools.reduce(COMBINE[op], values)
