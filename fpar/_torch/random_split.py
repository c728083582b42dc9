"""Give each lane a generator of its own in place of one that they would all draw from.

Threads that share a generator draw in whatever order they happen to run, and processes that each
have a copy of it draw the same numbers.
"""

from __future__ import annotations

import hashlib
import threading
import weakref
from typing import Any

import torch

from fpar._torch.random_seeds import mix, unseen

# A `torch.Generator` cannot be weakly referenced in torch 2.11, but an instance of a subclass can.
_Generator: type[torch.Generator] = (
    torch.Generator
    if torch.Generator.__weakrefoffset__
    else type("Generator", (torch.Generator,), {})
)

_sources: weakref.WeakKeyDictionary[torch.Generator, torch.Generator] = weakref.WeakKeyDictionary()
# By address, since a kernel is given another Python object for the same generator.
_split: weakref.WeakValueDictionary[int, torch.Generator] = weakref.WeakValueDictionary()
_lock = threading.Lock()


class SplitGenerators:
    """The lanes' generators in one call. Each source is advanced by one draw."""

    def __init__(self, lanes: int) -> None:
        self._lanes = lanes
        self._seeds: dict[int, tuple[torch.Generator, int]] = {}
        self._made: dict[tuple[int, int], torch.Generator] = {}

    def for_lane(self, source: torch.Generator, lane: int) -> torch.Generator:
        """The lane's generator, which for a single lane is `source` itself."""
        with _lock:
            if self._lanes == 1 or any(source is made for made in self._made.values()):
                return source
            if id(source) not in self._seeds:
                self._seeds[id(source)] = source, _take_seed(source)
            if (key := (id(source), lane)) not in self._made:
                seed = mix(self._seeds[id(source)][1], lane)
                made = self._made[key] = _Generator(source.device).manual_seed(seed)
                _sources[made], _split[made._cdata] = source, made  # type: ignore[attr-defined]
            return self._made[key]


def is_split(generator: torch.Generator) -> bool:
    """Whether this is a lane's generator that stands for one of the caller's."""
    return generator._cdata in _split  # type: ignore[attr-defined]


def source_of(value: Any) -> Any:
    """The caller's generator if `value` is a lane's, and otherwise `value`."""
    return _sources.get(value, value) if isinstance(value, _Generator) else value


def _take_seed(generator: torch.Generator) -> int:
    """A hash of the state, since reading a number that an accelerator has drawn takes a wait."""
    with unseen():
        state = bytes(generator.get_state().tolist())
        torch.empty((), device=generator.device).uniform_(generator=generator)
    return int.from_bytes(hashlib.blake2b(state, digest_size=8).digest(), "little")
