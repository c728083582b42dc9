"""Say how two results differ, beyond what rounding explains."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fpar._testing.reachable import ABSENT
from fpar._testing.state import Change
from fpar._testing.trial import Result, Trial, dense
from fpar._torch.modules.labels import Label
from fpar._trees.leaves import as_tensor, is_array, is_inexact, is_number

# Looser than torch.testing's: splitting changes the order of long sums.
_RTOL = {torch.float64: 1e-8, torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 5e-2}
_NOISE = 0.01  # A gradient that should be zero holds the rounding errors of larger ones.


class Difference(NamedTuple):
    path: str
    how: str
    kind: str  # "shape", "value", "gradient" or "state".


def first_difference(
    split: Result, whole: Result, rtol: float | None, atol: float | None
) -> Difference | None:
    got, want = split.outputs(), whole.outputs()
    for path in want:
        own = _default_rtol(want[path]) if rtol is None else rtol
        if found := _compare(got[path], want[path], own, atol, 0.0):
            return Difference(path, *found)
    coarsest = max(map(_default_rtol, filter(torch.is_tensor, want.values())), default=0.0)
    floor = _NOISE * _largest(whole.grads.values())
    for path, grad in whole.grads.items():
        own = max(coarsest, _default_rtol(grad)) if rtol is None else rtol
        if found := _compare(split.grads[path], grad, own, atol, floor):
            return Difference(f"the gradient of {path}", found[0], "gradient")
    return None


def state_difference(
    trial: Trial, split: Result, whole: Result, rtol: float | None, atol: float | None
) -> Difference | None:
    """The first piece of state that the two calls leave with different values."""
    counters = _counters(trial, whole)
    if any(map(_is_first_value, whole.changes.values())):
        # Only the next call would show whether the Module builds on it, and warn if so.
        trial.split(whole, keep=_is_first_value)
        trial.split(whole)
    for path, change in (whole.changes | split.changes).items():
        is_state = path in counters or _is_state(path, change, trial.alerts)
        if is_state and trial.state.is_lasting(change, whole.called & split.called):
            got, want = (
                r.changes[path].new if path in r.changes else change.old for r in (split, whole)
            )
            if got is ABSENT or want is ABSENT:
                return Difference(path, "is set by only one of the two calls", "state")
            got, want = _as_one(got), _as_one(want)
            own = _default_rtol(want) if rtol is None else rtol
            if found := _compare(got, want, own, atol, 0.0):
                return Difference(f"afterwards {path}", found[0], "state")
    return None


def _is_first_value(change: Change) -> bool:
    """Whether a Module has put a tensor in an attribute that had none."""
    in_module = change.holder is not None and change.holder.kind == "attribute"
    return in_module and isinstance(change.new, Tensor) and not isinstance(change.old, Tensor)


def _is_state(path: str, change: Change, alerts: list[str]) -> bool:
    """An attribute that is only assigned, such as an auxiliary loss, is not."""
    holder = change.holder
    if change.in_place or holder is None or holder.module is None:
        return change.in_place
    if holder.kind == "buffer":
        return not Label("buffer", holder.module, "", change.key).is_cache
    name = path.partition("[")[0].rpartition(".")[2]
    return holder.kind == "parameter" or any(f"{name}' (in " in alert for alert in alerts)


def _counters(trial: Trial, whole: Result) -> set[str]:
    """The paths of the numbers and lists of tensors in Modules that a second call would add to."""

    def amount(change: Change | None) -> Any:
        if change is None or change.holder is None or change.holder.module is None:
            return None
        if isinstance(change.new, list) and any(map(torch.is_tensor, change.new)):
            return len(change.new)
        return change.new if is_number(change.new) else None

    if not (
        paths := [path for path, change in whole.changes.items() if amount(change) is not None]
    ):
        return set()
    trial.whole(keep=lambda change: amount(change) is not None)
    again = trial.whole().changes
    return {path for path in paths if amount(again.get(path)) != amount(whole.changes[path])}


def _as_one(value: Any) -> Any:
    """A list of tensors, such as a metric keeps, as one tensor."""
    if isinstance(value, list) and value and all(map(torch.is_tensor, value)):
        return torch.cat([tensor.detach().reshape(-1).cpu() for tensor in value])
    return value


def _default_rtol(value: Any) -> float:
    tensor = _as_numbers(value)
    if tensor is None or not is_inexact(tensor):
        return 0.0
    dtypes = [torch.float32 if is_number(value) else tensor.real.dtype]  # Perhaps an `item()`.
    if isinstance(value, Tensor) and torch.is_autocast_enabled(value.device.type):
        dtypes.append(torch.get_autocast_dtype(value.device.type))
    return max(_RTOL.get(dtype, _RTOL[torch.bfloat16]) for dtype in dtypes)


def _as_numbers(value: Any) -> Tensor | None:
    if is_array(value):
        value = as_tensor(value)
    elif is_number(value):
        wide = torch.cdouble if isinstance(value, complex) else torch.double
        value = torch.tensor(value, dtype=torch.long if hasattr(value, "__index__") else wide)
    return dense(value.detach()).cpu() if isinstance(value, Tensor) else None


def _largest(tensors: Iterable[Tensor]) -> float:
    sizes = [dense(tensor).abs().nan_to_num(0, 0, 0) for tensor in tensors]
    return max((float(size.max()) for size in sizes if size.numel()), default=0.0)


def _compare(
    split: Any, whole: Any, rtol: float, atol: float | None, floor: float
) -> tuple[str, str] | None:
    """How they differ, and the kind of difference."""
    got, want = _as_numbers(split), _as_numbers(whole)
    if got is None or want is None:
        equal = (
            sys.modules["numpy"].array_equal(split, whole) if is_array(whole) else split == whole
        )
        return None if equal is True else (f"is {split!r:.60}, not {whole!r:.60}", "value")
    if got.shape != want.shape:
        return f"has shape {tuple(got.shape)}, not {tuple(want.shape)}", "shape"
    if got.dtype != want.dtype and not is_number(whole):
        return f"has dtype {got.dtype}, not {want.dtype}", "value"
    if is_inexact(want) or got.dtype != want.dtype:
        wide = torch.promote_types(want.dtype, torch.double)
        got, want = got.to(wide), want.to(wide)
        if atol is None:
            atol = rtol * max(floor, _largest([want]))
        wrong = ~torch.isclose(got, want, rtol, atol, equal_nan=True)
    else:
        wrong = got != want
    if not wrong.any():
        return None
    index = tuple(wrong.nonzero()[0].tolist())
    how = f"is {got[index].item():.7g}, not {want[index].item():.7g}"
    if index:
        how += f", at index {index}; {int(wrong.sum())} of {wrong.numel()} elements differ"
    return how, "value"
