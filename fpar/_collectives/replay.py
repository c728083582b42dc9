"""Let `checkpoint` run a lane's code again without the other lanes.

Backward may recompute in one lane only, or after the call has ended. So under a checkpoint, the
result of each collective and of each call such as `axis_index` is recorded. The recomputation gets
those results in order, and makes no real calls.
"""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, ParamSpec, TypeVar

import torch

from fpar._lanes.lane import current_lane
from fpar._torch import checkpoints
from fpar._torch.compiling import eager
from fpar._torch.context import autocast_off, outside_checkpoint
from fpar._torch.here import RunningLane, here
from fpar._trees.mapping import tree_map

P = ParamSpec("P")
T = TypeVar("T")


class _Replay(threading.local):
    # The lane in which the recomputation runs. A map that it calls has other lanes, which are real.
    lane: RunningLane | None = None
    results: Iterator[Any] | None = None


_replay = _Replay()
# The lane that has all rows, and the checkpoints that were open before it had.
_all_rows: ContextVar[tuple[RunningLane | None, list[Any]] | None] = ContextVar(
    "fpar_all_rows", default=None
)


class _Recording:
    """The results under one checkpoint, by how many maps enclosed the call that gave them."""

    def __init__(self) -> None:
        self.results: dict[int, list[Any]] = {}

    @contextlib.contextmanager
    def __call__(self) -> Iterator[None]:
        before = _replay.lane, _replay.results, here.replaying
        _replay.lane, _replay.results = here.lane, iter(self.results[min(self.results)])
        here.replaying = True
        try:
            yield
        finally:
            _replay.lane, _replay.results, here.replaying = before


def replaying() -> bool:
    return _replay.results is not None and _replay.lane is here.lane


@contextlib.contextmanager
def with_all_rows() -> Iterator[None]:
    """Mark code that has the rows of all lanes, as a layer under `whole_batch` does."""
    token = _all_rows.set((here.lane, checkpoints.recomputations()))
    try:
        yield
    finally:
        _all_rows.reset(token)


def has_all_rows() -> bool:
    """Whether this code is inside `with_all_rows`. A recomputation will get the same result."""
    if (mark := _all_rows.get()) is None or mark[0] is not here.lane:
        return False
    checkpoints.in_recomputations(with_all_rows, with_all_rows, mark[1])
    return True


def replayable(fn: Callable[P, T]) -> Callable[P, T]:
    """Run `fn` unseen by the compiler and autocast, and record its result for any checkpoint."""

    @eager
    @functools.wraps(fn)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        with autocast_off():
            if not checkpoints.saving_is_hooked():
                return fn(*args, **kwargs)
            if _replay.results is not None and replaying():
                return tree_map(torch.clone, next(_replay.results))
            result = outside_checkpoint(lambda: fn(*args, **kwargs))
            _record(result)
            return result

    return call


def _record(result: Any) -> None:
    if not (recomputations := checkpoints.recomputations()):
        return
    kept = tree_map(_snapshot, result)
    nesting, lane = 0, current_lane()
    while lane and (lane := lane.call.parent):
        nesting += 1
    for recomputation in recomputations:
        recording: Any = recomputation.contexts.setdefault(_Recording, _Recording())
        recording.results.setdefault(nesting, []).append(kept)


def _snapshot(tensor: torch.Tensor) -> torch.Tensor:
    """What is saved for backward depends on what requires grad, so that must be as it was."""
    copy = tensor.detach().clone()
    return copy.requires_grad_() if tensor.requires_grad else copy
