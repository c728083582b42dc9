"""One seed for each call, and from it a generator for each lane and device."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import torch
from torch._C import DispatchKey, DispatchKeySet

from fpar._torch import checkpoints
from fpar._torch.patches.shared_compiles import share_compiles

CPU = torch.device("cpu")


def _choose_key() -> DispatchKey:
    # The key must rank below Python's: a dispatch mode runs its ops with all higher keys off, and
    # a tracer would bake the lane's generator into its graph. Fake does by torch 2.13, and is so
    # far unused. BackendSelect is on everywhere, so with it draws outside lanes pay a Python call.
    fake = torch._C._dispatch_key_parse("Fake")
    below_modes = torch._C._dispatch_keyset_full_after(DispatchKey.Python).has(fake)
    usable = below_modes and not torch._C._dispatch_has_backend_fallback(fake)
    return fake if usable else DispatchKey.BackendSelect


KEY = _choose_key()
_has_key = torch._C._dispatch_tls_is_dispatch_key_included
_set_key = torch._C._dispatch_tls_set_dispatch_key_included


class _Current(threading.local):
    generators: Generators | None = None


current = _Current()


def _in_lane() -> bool:
    return current.generators is not None


class Seeds:
    """The seed of one call's lanes, taken from the caller's generator only if a lane draws.

    Args:
        replays: It serves a checkpoint that repeats earlier draws and then puts the generators
            back. Those draws do not count.
    """

    _base: int | None = None
    drawn = False

    def __init__(self, replays: bool = False) -> None:
        self.replays = replays
        self._caller, self._had_key = current.generators, _has_key(KEY)
        self._lock = threading.Lock()
        share_compiles(_in_lane)

    def recover(self) -> None:
        """In the caller's thread: undo a lane whose way in or out was cut short by Ctrl-C."""
        current.generators = self._caller
        _set_key(KEY, self._had_key)

    def base(self) -> int:
        """The seed that `settle` draws, read ahead without advancing the caller's generator."""
        with self._lock:
            if self._base is None:
                self._base = _draw_seed(self._source().clone_state())
            return self._base

    def settle(self) -> None:
        """Advance the caller's generator, once, so that its next call draws other numbers."""
        with self._lock:
            if self.drawn:
                return
            if self._caller is not None:
                self._caller.seeds.settle()
            seed = _draw_seed(self._source())
            if self._base is None:
                self._base = seed
            self.drawn = True

    def _source(self) -> torch.Generator:
        return torch.default_generator if self._caller is None else self._caller.on(CPU)


class Generators:
    """A lane's generators. While this is entered, they are the thread's defaults."""

    _reseeded: int | None = None
    common = False  # Whether every lane draws the same numbers from these.

    def __init__(self, seeds: Seeds, index: int) -> None:
        self.seeds, self._index = seeds, index
        self._made: dict[torch.device, torch.Generator] = {}

    def __enter__(self) -> None:
        self._outer, self._had_key = current.generators, _has_key(KEY)
        current.generators = self
        _set_key(KEY, True)

    def __exit__(self, *exception: Any) -> None:
        _set_key(KEY, self._had_key)
        current.generators = self._outer
        if self.seeds.replays and not self.common and any(map(self._has_moved, self._made)):
            self.seeds.settle()

    def _has_moved(self, device: torch.device) -> bool:
        fresh = torch.Generator(device).manual_seed(self._first_seed(device))
        with unseen():
            return not torch.equal(self._made[device].get_state(), fresh.get_state())

    def on(self, device: torch.device) -> torch.Generator:
        """The generator for `device`, to read or set its state."""
        if device not in self._made:
            self._made[device] = torch.Generator(device).manual_seed(self._first_seed(device))
        return self._made[device]

    def drawing_on(self, device: torch.device) -> torch.Generator:
        """The generator for `device`, to draw from."""
        if not (self.seeds.drawn or self.seeds.replays):
            self.seeds.settle()
        return self.on(device)

    def seed_accelerators(self, seed: int) -> None:
        self._reseeded = seed
        for device, generator in list(self._made.items()):
            if device != CPU:
                generator.manual_seed(seed)

    def _first_seed(self, device: torch.device) -> int:
        if device == CPU:
            return mix(self.seeds.base(), self._index)
        if self._reseeded is not None:
            return self._reseeded
        return mix(mix(self.seeds.base(), self._index), device.index)


class _CommonGenerators(Generators):
    """Generators that have the same seed in every lane, whatever its device."""

    common = True

    def __init__(self, seeds: Seeds, seed: int) -> None:
        super().__init__(seeds, 0)
        self._seed = seed

    def _first_seed(self, device: torch.device) -> int:
        return self._seed if device == CPU or self._reseeded is None else self._reseeded


def replay_privately() -> None:
    """Have the checkpoints that enclose a draw repeat it on generators of their own.

    In a backward after the call they would otherwise all use the default generators, perhaps from
    several threads at once.
    """
    checkpoints.in_recomputations(_for_replay, _for_replay)


def _for_replay() -> Generators:
    return Generators(Seeds(replays=True), 0)


def propose_seed() -> int:
    """A seed from this thread's generator. The caller's is advanced only if the seed is used."""
    replay_privately()
    return _draw_seed(_current().on(CPU))


def common_generators(seed: int) -> Generators:
    """A context in which lanes that pass the same seed draw the same numbers."""
    return _CommonGenerators(_current().seeds, seed)


def _current() -> Generators:
    assert current.generators is not None  # This is a lane, or a checkpoint's replay of one.
    return current.generators


@contextlib.contextmanager
def unseen() -> Iterator[None]:
    """With no other dispatch key on, no transform, dispatch mode or lane sees an op."""
    plain, none = DispatchKeySet(DispatchKey.BackendSelect), DispatchKeySet(DispatchKey.Undefined)
    with torch._C.DisableTorchFunction(), torch._C._ForceDispatchKeyGuard(plain, none):
        yield


def _draw_seed(generator: torch.Generator) -> int:
    with unseen():
        return int(torch.empty((), dtype=torch.int64, device=CPU).random_(generator=generator))


def mix(seed: int, index: int) -> int:
    """Output number `index` of SplitMix64."""
    z = (seed + (index + 1) * 0x9E3779B97F4A7C15) % 2**64
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    z = (z ^ z >> 27) * 0x94D049BB133111EB % 2**64
    return z ^ z >> 31
