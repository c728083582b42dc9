"""Let `checkpoint` run a lane's code again without the other lanes.

Backward may recompute in one lane only, or after the call has ended. So under a checkpoint each
answer that a lane gets from its map is kept, and the recomputation is given the same answers.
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
from fpar._torch.here import here
from fpar._trees.mapping import tree_map

P = ParamSpec("P")
T = TypeVar("T")


class _Playing(threading.local):
    lane: Any = None  # Where it runs. A map that is called meanwhile has real lanes.
    answers: Iterator[Any] | None = None


_playing = _Playing()
# The lane that has all rows, and the checkpoints that were open before it had.
_all_rows: ContextVar[tuple[Any, list[Any]] | None] = ContextVar("fpar_all_rows", default=None)


class _Tape:
    """The answers under one checkpoint, by how many maps enclosed the question."""

    def __init__(self) -> None:
        self.answers: dict[int, list[Any]] = {}

    @contextlib.contextmanager
    def __call__(self) -> Iterator[None]:
        before = _playing.lane, _playing.answers, here.replaying
        _playing.lane, _playing.answers = here.lane, iter(self.answers[min(self.answers)])
        here.replaying = True
        try:
            yield
        finally:
            _playing.lane, _playing.answers, here.replaying = before


def replaying() -> bool:
    return _playing.answers is not None and _playing.lane is here.lane


@contextlib.contextmanager
def with_all_rows() -> Iterator[None]:
    """Mark code that has the rows of all lanes, as a layer under `whole_batch` does."""
    token = _all_rows.set((here.lane, checkpoints.recomputations()))
    try:
        yield
    finally:
        _all_rows.reset(token)


def has_all_rows() -> bool:
    """Whether this code is inside `with_all_rows`. A recomputation will get the same answer."""
    if (mark := _all_rows.get()) is None or mark[0] is not here.lane:
        return False
    checkpoints.in_recomputations(with_all_rows, with_all_rows, mark[1])
    return True


def asks_the_map(fn: Callable[P, T]) -> Callable[P, T]:
    """Run `fn` out of sight of the compiler, of autocast and of any checkpoint."""

    @eager
    @functools.wraps(fn)
    def ask(*args: P.args, **kwargs: P.kwargs) -> T:
        with autocast_off():
            if not checkpoints.saving_is_hooked():
                return fn(*args, **kwargs)
            if _playing.answers is not None and replaying():
                return tree_map(torch.clone, next(_playing.answers))
            answer = outside_checkpoint(lambda: fn(*args, **kwargs))
            _record(answer)
            return answer

    return ask


def _record(answer: Any) -> None:
    if not (recomputations := checkpoints.recomputations()):
        return
    kept = tree_map(_snapshot, answer)
    nesting, lane = 0, current_lane()
    while lane and (lane := lane.call.parent):
        nesting += 1
    for recomputation in recomputations:
        tape: Any = recomputation.contexts.setdefault(_Tape, _Tape())
        tape.answers.setdefault(nesting, []).append(kept)


def _snapshot(tensor: torch.Tensor) -> torch.Tensor:
    """What is saved for backward depends on what requires grad, so that must be as it was."""
    copy = tensor.detach().clone()
    return copy.requires_grad_() if tensor.requires_grad else copy
