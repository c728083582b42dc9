"""Count Dynamo's recompilations for each card, so that many cards do not use up its limits.

Dynamo's guards and Inductor's code both name a card's index, so each card needs its own version of
a function. Dynamo would count those against one `recompile_limit`, and then run the rest eagerly.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from fpar._torch.here import here

if TYPE_CHECKING:
    from torch._dynamo.types import ConvertFrameReturn, DynamoFrameType

# For each function's code, the compilations that lanes on cards have made, as `(compile_id, card)`.
# Only its id stays with a cache entry after Dynamo has invalidated that.
_compilations = WeakIdKeyDictionary()


def install() -> None:
    """Leave out other cards' entries where Dynamo leaves out those for other Module instances."""
    from torch._dynamo import cache_size

    original = cache_size._has_same_id_matched_objs

    def counts(frame: DynamoFrameType, cache_entry: Any) -> bool:
        for compile_id, card in _compilations.get(frame.f_code, ()):
            if card != _card() and compile_id is getattr(cache_entry, "compile_id", None):
                return False
        return original(frame, cache_entry)

    cache_size._has_same_id_matched_objs = counts


@contextlib.contextmanager
def total_for_each_card(frame: DynamoFrameType) -> Iterator[None]:
    """Multiply the limit on all of a function's versions by its number of cards.

    The caller must hold Dynamo's lock, because in torch 2.11 the option is process-wide.
    """
    cards = {_card(), *(card for _, card in _compilations.get(frame.f_code, ()))}
    config = torch._dynamo.config
    with config.patch(accumulated_recompile_limit=config.accumulated_recompile_limit * len(cards)):
        yield


def note_compilation(frame: DynamoFrameType, result: ConvertFrameReturn) -> None:
    if result.guarded_code is not None and (card := _card()) is not None:
        _compilations.setdefault(frame.f_code, []).append((result.guarded_code.compile_id, card))


def _card() -> torch.device | None:
    return here.lane.device if here.lane is not None and here.lane.device.type != "cpu" else None
