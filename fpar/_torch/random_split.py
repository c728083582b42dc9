"""Give each lane its own generator in place of a `torch.Generator` that all lanes were given.

Threads that share a generator draw in whatever order they happen to run. Processes that each have a
copy of it all draw the same numbers. Splitting the generator solves both problems.
"""

from __future__ import annotations

import hashlib
import threading
import weakref
from collections.abc import Sequence
from typing import TypeVar

import torch

from fpar._torch.random_defaults import plain_dispatch
from fpar._torch.random_seeds import derive_seed

T = TypeVar("T")

# A `torch.Generator` cannot be weakly referenced in torch 2.11, but an instance of a subclass can.
_Generator: type[torch.Generator] = (
    torch.Generator
    if torch.Generator.__weakrefoffset__
    else type("Generator", (torch.Generator,), {})
)

# The source of each split generator.
_sources: weakref.WeakKeyDictionary[torch.Generator, torch.Generator] = weakref.WeakKeyDictionary()
# The split generators by C++ address, since a kernel gets a new Python object for a generator.
_split: weakref.WeakValueDictionary[int, torch.Generator] = weakref.WeakValueDictionary()
_lock = threading.Lock()


class SplitGenerators:
    """The generators that one call has split off for its lanes.

    Each source generator is advanced by one draw, however many lanes use it.

    Args:
        blocks: For each lane, the block of the batch that it holds. Lanes that hold the same block
            draw the same numbers.

    Attributes:
        are_shared: Whether any two lanes hold the same block.
    """

    __slots__ = ("_made", "_seeds", "are_shared", "blocks")

    def __init__(self, blocks: Sequence[int]) -> None:
        self.blocks, self.are_shared = blocks, blocks[-1] + 1 < len(blocks)
        # By the source's id. The entry keeps the source alive, so that the id stays valid.
        self._seeds: dict[int, tuple[torch.Generator, int]] = {}
        self._made: dict[tuple[int, int], torch.Generator] = {}  # By the source's id and the lane.

    def for_lane(self, source: torch.Generator, lane: int) -> torch.Generator:
        """Return the lane's generator for `source`. A call's only lane gets `source` itself."""
        with _lock:
            if len(self.blocks) == 1 or any(source is made for made in self._made.values()):
                return source
            if id(source) not in self._seeds:
                self._seeds[id(source)] = source, _take_seed(source)
            if (key := (id(source), lane)) not in self._made:
                seed = derive_seed(self._seeds[id(source)][1], self.blocks[lane])
                made = self._made[key] = _Generator(source.device).manual_seed(seed)
                _sources[made], _split[made._cdata] = source, made  # type: ignore[attr-defined]
            return self._made[key]


def is_split(generator: torch.Generator) -> bool:
    """Return whether `generator` was split off from one of the caller's generators."""
    return generator._cdata in _split  # type: ignore[attr-defined]


def source_of(value: T) -> T | torch.Generator:
    """Return the generator that `value` was split from, or `value` itself if there is none."""
    return _sources.get(value, value) if isinstance(value, _Generator) else value


def _take_seed(generator: torch.Generator) -> int:
    """Return a seed that depends on the generator's state, and advance the generator.

    The seed is a hash of the state, because reading a drawn number would wait for the accelerator.
    """
    with plain_dispatch():
        state = bytes(generator.get_state().tolist())
        torch.empty((), device=generator.device).uniform_(generator=generator)
    return int.from_bytes(hashlib.blake2b(state, digest_size=8).digest(), "little")
