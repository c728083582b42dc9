"""Find the first difference between a split and an unsplit run that rounding does not explain."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from fpar._testing.reachable import ABSENT
from fpar._testing.state import Change
from fpar._testing.trial import Result, Trial, dense
from fpar._torch.modules.labels import Label
from fpar._trees.leaves import as_tensor, is_array, is_inexact, is_number

# These are looser than the defaults of `torch.testing`, because splitting changes the order of long
# sums.
_RTOL = {torch.float64: 1e-8, torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 5e-2}
# A gradient that should be zero contains the rounding errors of larger ones. So a gradient's
# tolerance is computed as if it were at least this fraction of the largest gradient.
_NOISE = 0.01

Kind = Literal["shape", "value", "gradient", "state"]


class Difference(NamedTuple):
    """A mismatch. `path` and `how` are the subject and the rest of a sentence about it."""

    path: str
    how: str
    kind: Kind


def first_difference(
    split: Result, unsplit: Result, rtol: float | None, atol: float | None
) -> Difference | None:
    """Return the first output that differs, or else the first gradient, or else None."""
    got, want = split.outputs(), unsplit.outputs()
    for path in want:
        leaf_rtol = _default_rtol(want[path]) if rtol is None else rtol
        if found := _compare(got[path], want[path], leaf_rtol, atol, 0.0):
            return Difference(path, *found)
    coarsest = max(map(_default_rtol, filter(torch.is_tensor, want.values())), default=0.0)
    floor = _NOISE * _largest(unsplit.grads.values())
    for path, grad in unsplit.grads.items():
        leaf_rtol = max(coarsest, _default_rtol(grad)) if rtol is None else rtol
        if found := _compare(split.grads[path], grad, leaf_rtol, atol, floor):
            return Difference(f"the gradient of {path}", found[0], "gradient")
    return None


def state_difference(
    trial: Trial, split: Result, unsplit: Result, rtol: float | None, atol: float | None
) -> Difference | None:
    """Return the first piece of state that the two runs leave with different values, if any."""
    counters = _counters(trial, unsplit)
    if any(map(_is_first_value, unsplit.changes.values())):
        # Only a second call shows whether the Module builds on such a value, and warns if it does.
        trial.split(unsplit, keep=_is_first_value)
        trial.split(unsplit)
    for path, change in (unsplit.changes | split.changes).items():
        is_state = path in counters or _is_state(path, change, trial.alerts)
        if is_state and trial.state.is_lasting(change, unsplit.called & split.called):
            got, want = (
                r.changes[path].new if path in r.changes else change.old for r in (split, unsplit)
            )
            if got is ABSENT or want is ABSENT:
                return Difference(path, "is set by only one of the two calls", "state")
            got, want = _concatenated(got), _concatenated(want)
            leaf_rtol = _default_rtol(want) if rtol is None else rtol
            if found := _compare(got, want, leaf_rtol, atol, 0.0):
                return Difference(f"afterwards {path}", found[0], "state")
    return None


def _is_first_value(change: Change) -> bool:
    """Return whether a Module has put a tensor in an attribute that did not hold one."""
    in_module = change.holder is not None and change.holder.kind == "attribute"
    return in_module and isinstance(change.new, Tensor) and not isinstance(change.old, Tensor)


def _is_state(path: str, change: Change, alerts: list[str]) -> bool:
    """Return whether a change is to state that later calls depend on.

    An attribute that is assigned but never read back, such as an auxiliary loss, is not state.
    """
    holder = change.holder
    if change.in_place or holder is None or holder.module is None:
        return change.in_place
    if holder.kind == "buffer":
        return not Label("buffer", holder.module, "", change.key).is_cache
    name = path.partition("[")[0].rpartition(".")[2]
    return holder.kind == "parameter" or any(f"{name}' (in " in alert for alert in alerts)


def _counters(trial: Trial, unsplit: Result) -> set[str]:
    """Return the paths of the Modules' numbers and lists of tensors that grow with each call."""

    def amount(change: Change | None) -> Any:
        if change is None or change.holder is None or change.holder.module is None:
            return None
        if isinstance(change.new, list) and any(map(torch.is_tensor, change.new)):
            return len(change.new)
        return change.new if is_number(change.new) else None

    if not (
        paths := [path for path, change in unsplit.changes.items() if amount(change) is not None]
    ):
        return set()
    trial.unsplit(keep=lambda change: amount(change) is not None)
    again = trial.unsplit().changes
    return {path for path in paths if amount(again.get(path)) != amount(unsplit.changes[path])}


def _concatenated(value: Any) -> Any:
    """Join a list of tensors, such as a metric accumulates, into one. Return others unchanged."""
    if isinstance(value, list) and value and all(map(torch.is_tensor, value)):
        return torch.cat([tensor.detach().reshape(-1).cpu() for tensor in value])
    return value


def _default_rtol(value: Any) -> float:
    """Return the tolerance for the lowest precision that the value may have been computed in."""
    tensor = _as_numbers(value)
    if tensor is None or not is_inexact(tensor):
        return 0.0
    # A Python float may have come from calling `item()` on a float32 tensor.
    dtypes = [torch.float32 if is_number(value) else tensor.real.dtype]
    if isinstance(value, Tensor) and torch.is_autocast_enabled(value.device.type):
        dtypes.append(torch.get_autocast_dtype(value.device.type))
    return max(_RTOL.get(dtype, _RTOL[torch.bfloat16]) for dtype in dtypes)


def _as_numbers(value: Any) -> Tensor | None:
    """Return a tensor, array or number as a dense CPU tensor, or None for any other value."""
    if is_array(value):
        value = as_tensor(value)
    elif is_number(value):
        wide = torch.cdouble if isinstance(value, complex) else torch.double
        dtype = torch.long if hasattr(value, "__index__") else wide
        value = torch.tensor(value, dtype=dtype, device="cpu")  # The default may lack float64.
    return dense(value.detach()).cpu() if isinstance(value, Tensor) else None


def _largest(tensors: Iterable[Tensor]) -> float:
    """Return the largest finite magnitude in the tensors."""
    sizes = [dense(tensor).abs().nan_to_num(0, 0, 0) for tensor in tensors]
    return max((float(size.max()) for size in sizes if size.numel()), default=0.0)


def _compare(
    split: Any, unsplit: Any, rtol: float, atol: float | None, floor: float
) -> tuple[str, Kind] | None:
    """Return a description of how two values differ and the kind of difference, or None.

    The default `atol` is `rtol` times the larger of `floor` and the largest expected magnitude.
    """
    got, want = _as_numbers(split), _as_numbers(unsplit)
    if got is None or want is None:
        equal = (
            sys.modules["numpy"].array_equal(split, unsplit)
            if is_array(unsplit)
            else split == unsplit
        )
        return None if equal is True else (f"is {split!r:.60}, not {unsplit!r:.60}", "value")
    if got.shape != want.shape:
        return f"has shape {tuple(got.shape)}, not {tuple(want.shape)}", "shape"
    if got.dtype != want.dtype and not is_number(unsplit):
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
