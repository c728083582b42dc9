"""One seed for each call of a map, and from that seed a generator for each lane and device."""

from __future__ import annotations

import threading
from typing import NamedTuple

import torch
from torch._C import DispatchKey

from fpar._torch import checkpoints
from fpar._torch.compiling import never_compiled
from fpar._torch.random_defaults import (
    CPU,
    Loan,
    default_generator,
    default_state,
    has_state,
    is_capturing,
    known_draws,
    plain_dispatch,
    set_default_state,
)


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

    Attributes:
        caller: The generators of the lane that makes this call, if it is nested in another.
    """

    _base: int | None = None
    drawn = False  # Whether `advance_caller` has been called.
    _defers = _owes_advance = False

    def __init__(self, replays: bool = False) -> None:
        self.replays = replays
        self.caller = current.generators
        self._lock = threading.Lock()

    def restore_caller(self) -> None:
        """Give the caller's thread its own generators back. Call this in that thread.

        Ctrl-C can interrupt a lane that runs in that thread while it enters or leaves `Generators`.
        """
        _make_current(self.caller)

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
            if self.caller is not None and not self.caller.seeds.replays:
                self.caller.seeds.advance_caller()
            if self._defers:
                self._owes_advance = True
            else:
                self._advance()
            self.drawn = True

    def defer_advance(self) -> None:
        """Leave the CPU's default generator alone until `finish`, since a lane may replay it."""
        if self.caller is not None:
            self.caller.seeds.defer_advance()
        else:
            self.base()
            with self._lock:
                self._defers = True

    def finish(self) -> None:
        if self._owes_advance:
            self._owes_advance = False
            self._advance()

    def _advance(self) -> None:
        known_draws[CPU] += self.caller is None
        seed = _draw_seed(self._source())
        known_draws[CPU] += self.caller is None  # A replay may have started in between.
        if self._base is None:
            self._base = seed

    def _source(self) -> torch.Generator:
        return torch.default_generator if self.caller is None else self.caller.on(CPU)


class Access(NamedTuple):
    """What a lane may do with torch's default generators.

    Attributes:
        card: The accelerator whose default generator is the lane's generator, if there is one.
        unseeded: Whether that generator goes on from its own state, rather than the lane's seed.
        exclusive: Other devices whose default generator no other lane uses.
        shared: The lane's device, if other lanes may use its default generator.
    """

    card: torch.device | None = None
    unseeded: bool = False
    exclusive: tuple[torch.device, ...] = ()
    shared: tuple[torch.device, ...] = ()


_NO_ACCESS = Access()


class Generators:
    """A lane's generators, one for each device. A private one is created when it is first needed.

    While this context is entered, they take the place of the default generators in this thread.

    Args:
        index: Lanes with the same index draw the same numbers.
        reseeds: Give a generator a new seed after each op, which depends only on its last seed.
            Lanes with the same index then stay in step even if they draw different amounts.
    """

    _accelerator_seed: int | None = None  # It is set if the lane has seeded all accelerators.
    _before_seeding: torch.Tensor | None = None  # The state of the card's default generator.
    common = False  # Whether every lane draws the same numbers from these generators.

    def __init__(
        self, seeds: Seeds, index: int, reseeds: bool = False, access: Access = _NO_ACCESS
    ) -> None:
        self.seeds, self._index, self.reseeds, self.access = seeds, index, reseeds, access
        self._by_device: dict[torch.device, torch.Generator] = {}
        self._saved_before_seeding: list[torch.Tensor] = []

    def __enter__(self) -> None:
        self._outer = current.generators
        _make_current(self)

    def __exit__(self, *exception: object) -> None:
        _make_current(self._outer)
        if self.seeds.replays and not self.common:
            # A recomputation that leaves a generator changed has made draws that do count.
            if any(map(self._has_changed, self._by_device)):
                self.seeds.advance_caller()
            self.seeds.finish()
        elif self._before_seeding is not None and self.access.card is not None:
            set_default_state(self.access.card, self._before_seeding)

    def on(self, device: torch.device) -> torch.Generator:
        """Return the generator for `device`, in order to read or set its state."""
        if device == self.access.card:
            return default_generator(device)
        if device not in self._by_device:
            self._by_device[device] = self._new_generator(device)
        return self._by_device[device]

    def seeding(self, device: torch.device) -> torch.Generator:
        """Return the generator for `device`, in order to seed it for the rest of the lane."""
        if self.access.unseeded and device == self.access.card and self._before_seeding is None:
            self._before_seeding = default_state(device)
        return self.on(device)

    def note_saved(self, device: torch.device, state: torch.Tensor) -> None:
        if self.access.unseeded and device == self.access.card and self._before_seeding is None:
            self._saved_before_seeding.append(state)

    def note_restored(self, state: torch.Tensor) -> None:
        """A lane that undoes its own seeding, as `fork_rng` does, leaves nothing to undo."""
        if any(state is saved for saved in self._saved_before_seeding):
            self._before_seeding = None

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
        if self.access.card is not None:
            self.seeding(self.access.card).manual_seed(seed)

    def _has_changed(self, device: torch.device) -> bool:
        fresh = self._new_generator(device)
        with plain_dispatch():
            return not has_state(self._by_device[device], fresh.get_state())

    def _new_generator(self, device: torch.device) -> torch.Generator:
        if device == CPU:
            return torch.Generator().manual_seed(self.initial_seed(device))
        if is_capturing(device):
            raise RuntimeError(
                f"fpar: a lane needs a random generator of its own on {device}, but none can be "
                "seeded while a graph is being captured. Capture a call that has a single lane."
            )
        seed = self._accelerator_seed
        return torch.Generator(device).manual_seed(
            self.initial_seed(device) if seed is None else seed
        )

    def initial_seed(self, device: torch.device) -> int:
        seed = derive_seed(self.seeds.base(), self._index)
        # Lanes that must draw the same numbers may be on different devices.
        return seed if device == CPU else derive_seed(seed, 0 if self.reseeds else device.index)


class _CommonGenerators(Generators):
    """Generators that have the same seed in every lane and on every device."""

    common = True

    def __init__(self, lane: Generators, seed: int) -> None:
        super().__init__(lane.seeds, 0, lane.reseeds, lane.access)
        self._seed = seed
        self._loan: Loan | None = None

    def __enter__(self) -> None:
        if self.access.card is not None and not self.access.unseeded:
            self._loan = Loan(self.access.card, self._seed, resets=True)
        super().__enter__()

    def __exit__(self, *exception: object) -> None:
        super().__exit__(*exception)
        if self._loan is not None and self._loan.end() and not self.seeds.replays:
            self.seeds.advance_caller()

    def initial_seed(self, device: torch.device) -> int:
        return self._seed


def propose_seed() -> int:
    """Draw a seed from this lane's generator, for use with `common_generators`.

    The caller's generator is advanced only if something is later drawn with that seed.
    """
    return _draw_seed(lane_generators().on(CPU))


def common_generators(seed: int) -> Generators:
    """Return a context in which all lanes that pass the same seed draw the same numbers."""
    return _CommonGenerators(lane_generators(), seed)


def lane_generators() -> Generators:
    assert current.generators is not None  # This is a lane, or a checkpoint's recomputation of one.
    return current.generators


def _draw_seed(generator: torch.Generator) -> int:
    with plain_dispatch():
        return int(torch.empty((), dtype=torch.int64, device=CPU).random_(generator=generator))


def derive_seed(seed: int, index: int) -> int:
    """Return output number `index` of the SplitMix64 generator that starts at `seed`."""
    z = (seed + (index + 1) * 0x9E3779B97F4A7C15) % 2**64
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    z = (z ^ z >> 27) * 0x94D049BB133111EB % 2**64
    return z ^ z >> 31
