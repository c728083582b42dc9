"""Repeat a lane's draws, for a checkpoint's recomputation or a compiled graph's second run."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from fpar._torch.compiling import never_compiled
from fpar._torch.random_defaults import (
    CPU,
    default_state,
    has_default_state,
    has_state,
    known_draws,
    plain_dispatch,
    set_default_state,
)
from fpar._torch.random_seeds import Generators, Seeds, lane_generators


class Replay:
    """Create this where code that may be run again starts, and call `note_end` where it ends.

    A kernel outside ATen draws from the default generator even if the lane has a private one. The
    only sign of that is that the default generator has advanced. Its draws can be repeated if no
    other lane uses that generator. Otherwise the second run raises.
    """

    def __init__(self) -> None:
        lane = lane_generators()
        self._reseeds, self._access = lane.reseeds, lane.access
        if CPU in lane.access.exclusive:
            lane.seeds.defer_advance()
        devices = (*lane.access.exclusive, *lane.access.shared)
        self._default_states = {device: default_state(device) for device in devices}

    @never_compiled
    def note_end(self) -> list[torch.device]:
        """Return the devices from whose default generators the code may have drawn."""
        self._default_states = {
            device: state
            for device, state in self._default_states.items()
            if not has_default_state(device, state)
        }
        return list(self._default_states)

    @contextlib.contextmanager
    def __call__(self) -> Iterator[Generators]:
        """Return the context for a second run. The caller sets the states of the generators in it.

        They are new private generators. In a backward pass after the call has ended, the lanes
        would otherwise all use torch's default ones, perhaps from several threads at once.
        """
        generators = Generators(Seeds(replays=True), 0, self._reseeds, self._access)
        with generators, contextlib.ExitStack() as stack:
            for device, state in self._default_states.items():
                if device in self._access.shared:
                    # This runs even though a checkpoint ends its recomputation with an exception.
                    stack.callback(DrawWatch(device).check)
                else:
                    stack.callback(set_default_state, device, default_state(device))
                    set_default_state(device, state)
            yield generators


class DrawWatch:
    """Watches a default generator that lanes share, while their code is run a second time."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._count, self._state = device, known_draws[device], default_state(device)

    def check(self) -> None:
        """Raise if the generator has advanced, unless fpar itself may have caused that."""
        device = self._device
        if not has_default_state(device, self._state) and known_draws[device] == self._count:
            raise RuntimeError(
                f"fpar: something drew from the default generator of {device} while a checkpoint "
                "or compiled code ran again for backward, so the gradient may belong to other "
                "random numbers than the loss. Lanes share that generator, and cannot repeat the "
                "draws of an extension's kernel or of an op that is given it by name. Use one lane "
                "for each device, or draw outside the checkpoint. If it was another thread that "
                "drew, give that thread a torch.Generator of its own."
            )


class Snapshot:
    """The states of this lane's generators for some devices, from which draws can be repeated.

    Attributes:
        has_draws: After `note_end`, whether there were draws that `replaying` would repeat.
    """

    def __init__(self, devices: Iterable[torch.device]) -> None:
        self._devices = {CPU, *(device for device in devices if device.type != "meta")}
        self._start = self._end = self._states()
        self._replay = Replay()

    def note_end(self) -> bool:
        """Record where the draws ended, and return whether there may have been any."""
        self._end, advanced = self._states(), self._replay.note_end()
        exclusive = lane_generators().access.exclusive
        self.has_draws = not self._is_at(self._start) or any(d in exclusive for d in advanced)
        return self.has_draws or bool(advanced)

    @contextlib.contextmanager
    def replaying(self) -> Iterator[None]:
        """Return a context in which this thread makes the same draws again."""
        with self._replay():
            before = self._states()
            try:
                self._set_states(self._start)
                yield
                if not self._is_at(self._end):
                    raise RuntimeError(
                        "compile=True: this backward has to run compiled code again eagerly, but "
                        "that drew other random numbers. Leave out compile=True."
                    )
            finally:
                self._set_states(before)

    def _generators(self) -> list[torch.Generator]:
        return [lane_generators().on(device) for device in self._devices]

    def _states(self) -> list[Tensor]:
        generators = self._generators()
        with plain_dispatch():
            return [generator.get_state() for generator in generators]

    def _set_states(self, states: list[Tensor]) -> None:
        for generator, state in zip(self._generators(), states):
            with plain_dispatch():
                generator.set_state(state)

    def _is_at(self, states: list[Tensor]) -> bool:
        return all(map(has_state, self._generators(), states))
