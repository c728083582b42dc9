"""One seed for each call of a map, and from that seed a generator for each lane and device."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Iterable, Iterator

import torch
from torch._C import DispatchKey, DispatchKeySet

from fpar._torch import checkpoints
from fpar._torch.compiling import never_compiled

CPU = torch.device("cpu")


def _choose_key() -> DispatchKey:
    """Return the dispatch key on which fpar registers its kernels for the random ops.

    The key must rank below the Python key. A dispatch mode runs its ops with all higher keys off,
    and a tracer that ran after our kernel would record the lane's generator in its graph.

    In torch 2.13 the Fake key ranks low enough and is unused. Where it is not available, we use
    BackendSelect. That key is always on, so draws outside lanes then pay for a Python call.
    """
    fake = torch._C._dispatch_key_parse("Fake")
    below_modes = torch._C._dispatch_keyset_full_after(DispatchKey.Python).has(fake)
    usable = below_modes and not torch._C._dispatch_has_backend_fallback(fake)
    return fake if usable else DispatchKey.BackendSelect


KEY = _choose_key()
_KEY_IS_ALWAYS_ON = DispatchKey.BackendSelect == KEY
_set_key_included = torch._C._dispatch_tls_set_dispatch_key_included


class _Current(threading.local):
    generators: Generators | None = None  # None means torch's default generators.


current = _Current()


def _make_current(generators: Generators | None) -> None:
    """Make this thread draw from `generators`, or from torch's default generators if None."""
    current.generators = generators
    if not _KEY_IS_ALWAYS_ON:
        _set_key_included(KEY, generators is not None)


class Seeds:
    """The base seed of one call, from which the seeds of its lanes are derived.

    The seed comes from the caller's generator. That generator is advanced only if a lane draws, so
    a call that uses no randomness leaves it as it was.

    Args:
        replays: Whether the seed is for a checkpoint's recomputation. A recomputation repeats
            earlier draws and then restores the generators, so its draws do not count.
    """

    _base: int | None = None
    drawn = False  # Whether the caller's generator has been advanced.

    def __init__(self, replays: bool = False) -> None:
        self.replays = replays
        self._caller = current.generators
        self._lock = threading.Lock()

    def restore_caller(self) -> None:
        """Give the caller's thread its own generators back. Call this in that thread.

        Ctrl-C can interrupt a lane that runs in that thread while it enters or leaves `Generators`.
        """
        _make_current(self._caller)

    # A lane that is compiling calls this. Waiting for the compiler under the lock would deadlock.
    @never_compiled
    def base(self) -> int:
        """Return the seed that `advance_caller` draws, without advancing the caller's generator."""
        with self._lock:
            if self._base is None:
                self._base = _draw_seed(self._source().clone_state())
            return self._base

    def replace_base(self, seed: int) -> None:
        """Use another process's seed. A draw still advances the caller's own generator."""
        self._base = seed

    @never_compiled
    def advance_caller(self) -> None:
        """Advance the caller's generator, at most once, so that its next call gets another seed."""
        with self._lock:
            if self.drawn:
                return
            if self._caller is not None:
                self._caller.seeds.advance_caller()
            seed = _draw_seed(self._source())
            if self._base is None:
                self._base = seed
            self.drawn = True

    def _source(self) -> torch.Generator:
        return torch.default_generator if self._caller is None else self._caller.on(CPU)


class Generators:
    """A lane's generators, one for each device. Each is created when it is first needed.

    While this context is entered, they take the place of the default generators in this thread.

    Args:
        index: Lanes with the same index draw the same numbers.
        reseeds: Give a generator a new seed after each op, which depends only on its last seed.
            Lanes with the same index then stay in step even if they draw different amounts.
    """

    _accelerator_seed: int | None = None  # It is set if the lane has seeded all accelerators.
    common = False  # Whether every lane draws the same numbers from these generators.

    def __init__(self, seeds: Seeds, index: int, reseeds: bool = False) -> None:
        self.seeds, self._index, self.reseeds = seeds, index, reseeds
        self._by_device: dict[torch.device, torch.Generator] = {}

    def __enter__(self) -> None:
        self._outer = current.generators
        _make_current(self)

    def __exit__(self, *exception: object) -> None:
        _make_current(self._outer)
        # A recomputation that leaves a generator changed has made draws that do count.
        if self.seeds.replays and not self.common and any(map(self._has_changed, self._by_device)):
            self.seeds.advance_caller()

    def on(self, device: torch.device) -> torch.Generator:
        """Return the generator for `device`, in order to read or set its state."""
        if device not in self._by_device:
            self._by_device[device] = self._new_generator(device)
        return self._by_device[device]

    def drawing_on(self, device: torch.device) -> torch.Generator:
        """Return the generator for `device`, and record that the lane draws from it."""
        if not (self.seeds.drawn or self.seeds.replays):
            self.seeds.advance_caller()
        return self.on(device)

    def after_draw(self, generator: torch.Generator) -> None:
        """Prepare one of the lane's generators for the next op."""
        if self.reseeds:
            if checkpoints.in_reentrant_checkpoint():
                raise RuntimeError(
                    "fpar: on this mesh, a reentrant checkpoint would recompute with other random "
                    "numbers. Pass use_reentrant=False to checkpoint."
                )
            generator.manual_seed(derive_seed(generator.initial_seed(), 0))

    def seed_accelerators(self, seed: int) -> None:
        """Seed the generators of all accelerators, including those that are created later."""
        self._accelerator_seed = seed
        for device, generator in list(self._by_device.items()):
            if device != CPU:
                generator.manual_seed(seed)

    def _has_changed(self, device: torch.device) -> bool:
        fresh = self._new_generator(device)
        with plain_dispatch():
            return not torch.equal(self._by_device[device].get_state(), fresh.get_state())

    def _new_generator(self, device: torch.device) -> torch.Generator:
        if device != CPU and self._accelerator_seed is not None:
            return torch.Generator(device).manual_seed(self._accelerator_seed)
        return torch.Generator(device).manual_seed(self._initial_seed(device))

    def _initial_seed(self, device: torch.device) -> int:
        seed = derive_seed(self.seeds.base(), self._index)
        # Lanes that must draw the same numbers may be on different devices.
        return seed if device == CPU else derive_seed(seed, 0 if self.reseeds else device.index)


class _CommonGenerators(Generators):
    """Generators that have the same seed in every lane and on every device."""

    common = True

    def __init__(self, seeds: Seeds, seed: int, reseeds: bool) -> None:
        super().__init__(seeds, 0, reseeds)
        self._seed = seed

    def _initial_seed(self, device: torch.device) -> int:
        return self._seed


class Snapshot:
    """The states of this lane's generators for some devices, from which draws can be repeated."""

    def __init__(self, devices: Iterable[torch.device]) -> None:
        self._devices = {CPU, *(device for device in devices if device.type != "meta")}
        self._start = self._end = self._states()
        self._reseeds = _current().reseeds

    def note_end(self) -> bool:
        """Record where the draws ended, and return whether there were any."""
        self._end = self._states()
        return not _equal_states(self._start, self._end)

    @contextlib.contextmanager
    def replaying(self) -> Iterator[None]:
        """Return a context in which this thread makes the same draws again, on other generators."""
        generators = _replay_generators(self._reseeds)
        with generators:
            try:
                with plain_dispatch():
                    for device, state in zip(self._devices, self._start):
                        generators.on(device).set_state(state)
                yield
                if not _equal_states(self._states(), self._end):
                    raise RuntimeError(
                        "compile=True: this backward has to run compiled code again eagerly, but "
                        "that drew other random numbers. Leave out compile=True."
                    )
            finally:
                generators._by_device.clear()  # These draws must not advance the caller's.

    def _states(self) -> list[torch.Tensor]:
        generators = [_current().on(device) for device in self._devices]
        with plain_dispatch():
            return [generator.get_state() for generator in generators]


def _equal_states(ours: list[torch.Tensor], theirs: list[torch.Tensor]) -> bool:
    with plain_dispatch():
        return all(map(torch.equal, ours, theirs))


def replay_privately() -> None:
    """Make the checkpoints that enclose a draw recompute it on generators of their own.

    In a backward pass after the call has ended, they would otherwise all use torch's default
    generators, perhaps from several threads at once.
    """
    context = functools.partial(_replay_generators, _current().reseeds)
    checkpoints.in_recomputations(_replay_generators, context)


def _replay_generators(reseeds: bool) -> Generators:
    return Generators(Seeds(replays=True), 0, reseeds)


def propose_seed() -> int:
    """Draw a seed from this lane's generator, for use with `common_generators`.

    The caller's generator is advanced only if something is later drawn with that seed.
    """
    replay_privately()
    return _draw_seed(_current().on(CPU))


def common_generators(seed: int) -> Generators:
    """Return a context in which all lanes that pass the same seed draw the same numbers."""
    return _CommonGenerators(_current().seeds, seed, _current().reseeds)


def _current() -> Generators:
    assert current.generators is not None  # This is a lane, or a checkpoint's recomputation of one.
    return current.generators


@contextlib.contextmanager
def plain_dispatch() -> Iterator[None]:
    """Send ops straight to their back end, past all transforms, modes and lanes' generators."""
    plain, none = DispatchKeySet(DispatchKey.BackendSelect), DispatchKeySet(DispatchKey.Undefined)
    with torch._C.DisableTorchFunction(), torch._C._ForceDispatchKeyGuard(plain, none):
        yield


def _draw_seed(generator: torch.Generator) -> int:
    with plain_dispatch():
        return int(torch.empty((), dtype=torch.int64, device=CPU).random_(generator=generator))


def derive_seed(seed: int, index: int) -> int:
    """Return output number `index` of the SplitMix64 generator that starts at `seed`."""
    z = (seed + (index + 1) * 0x9E3779B97F4A7C15) % 2**64
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    z = (z ^ z >> 27) * 0x94D049BB133111EB % 2**64
    return z ^ z >> 31
