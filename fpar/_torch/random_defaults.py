"""torch's default generators: read and set their states, and lend a card's to a lane."""

from __future__ import annotations

import collections
import contextlib
import functools
import threading
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch._C import DispatchKey, DispatchKeySet

CPU = torch.device("cpu")

# How often fpar itself has let something draw from each device's default generator.
known_draws: collections.Counter[torch.device] = collections.Counter()
_locks: dict[torch.device, threading.RLock] = {}


def lock(device: torch.device) -> threading.RLock:
    """Return the lock that a lane holds while it uses the device's default generator."""
    return _locks.get(device) or _locks.setdefault(device, threading.RLock())


def default_generator(device: torch.device) -> torch.Generator:
    if device == CPU:
        return torch.default_generator
    if device.type == "mps":
        return torch.mps._get_default_mps_generator()
    return torch.get_device_module(device).default_generators[device.index]


def is_capturing(card: torch.device) -> bool:
    """Return whether this thread's work on that kind of device is being captured in a graph."""
    module: Any = torch.get_device_module(card)
    return hasattr(module, "is_current_stream_capturing") and module.is_current_stream_capturing()


def default_state(device: torch.device) -> Tensor:
    with lock(device), plain_dispatch():
        return default_generator(device).get_state()


def set_default_state(device: torch.device, state: Tensor) -> None:
    with lock(device), plain_dispatch():
        default_generator(device).set_state(state)


def has_state(generator: torch.Generator, state: Tensor) -> bool:
    with plain_dispatch():
        return torch.equal(generator.get_state(), state)


def has_default_state(device: torch.device, state: Tensor) -> bool:
    with lock(device):
        return has_state(default_generator(device), state)


class Loan:
    """Gives a card's default generator a lane's seed. `end` puts its own state back.

    cuDNN keeps a dropout state for RNNs, which it builds again after the default generator has been
    seeded or given a state. That waits for the card. So where the device allows it, the default
    generator is only pointed at the state of a second generator, and it is that one that is seeded.

    Args:
        resets: Do seed the default generator, so that even an RNN's masks depend only on `seed`.
    """

    def __init__(self, card: torch.device, seed: int, resets: bool) -> None:
        self._card, default = card, default_generator(card)
        spare = None if resets else _spare_generator(card)
        with lock(card), plain_dispatch():
            known_draws[card] += 1
            if spare is None:
                self._restore = functools.partial(default.set_state, default.get_state())
                default.manual_seed(seed)
            else:
                own = default.graphsafe_get_state()
                self._restore = functools.partial(default.graphsafe_set_state, own)
                default.graphsafe_set_state(spare.manual_seed(seed))
            self._start = default.get_state()

    def end(self) -> bool:
        """Return whether anything has drawn from the generator."""
        with lock(self._card), plain_dispatch():
            known_draws[self._card] += 1
            drew = not torch.equal(default_generator(self._card).get_state(), self._start)
            self._restore()
        return drew


@functools.cache
def _spare_generator(card: torch.device) -> torch.Generator | None:
    """Return a generator whose state the default one can share, if the device has such a thing.

    Every call uses the same one, because a CUDA graph keeps the state that it was captured with.
    """
    try:
        return torch.Generator(card).graphsafe_get_state()
    except NotImplementedError:
        return None


@contextlib.contextmanager
def plain_dispatch() -> Iterator[None]:
    """Send ops straight to their back end, past all transforms, modes and lanes' generators."""
    plain, none = DispatchKeySet(DispatchKey.BackendSelect), DispatchKeySet(DispatchKey.Undefined)
    with torch._C.DisableTorchFunction(), torch._C._ForceDispatchKeyGuard(plain, none):
        yield
