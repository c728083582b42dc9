"""Decide which lanes of a call use their card's default generator, and set up their generators.

Kernels outside ATen, CUDA graphs and cuDNN's RNNs know only the default generator. So a card's only
lane uses that one. If the call has no other lane, it draws just as plain torch would. Otherwise the
generator has the lane's seed until the call ends, because `torch.manual_seed` gives all cards the
same one.

Every lane keeps a private generator for the CPU. The default one is the source of the lanes' seeds,
and other threads, such as a data loader's, may be drawing from it.
"""

from __future__ import annotations

import functools
import threading
import traceback
from collections.abc import Sequence

import torch

from fpar._torch import checkpoints
from fpar._torch.graph import backward_id
from fpar._torch.random_defaults import CPU, Loan, is_capturing
from fpar._torch.random_replay import DrawWatch
from fpar._torch.random_seeds import Access, Generators, Seeds

# The call that is using each card's default generator. Several threads may be making calls.
_users: dict[torch.device, LaneGenerators] = {}
_users_lock = threading.Lock()


class LaneGenerators:
    """The generators of this process's lanes, for one run.

    Args:
        devices: Each lane's device.
        blocks: The block of the batch that each lane holds.
        reseeds: As in `Generators`.
        alone: Whether the call has just one lane, counting idle lanes and those of other processes.

    Attributes:
        lanes: Each lane's generators, between `open` and `close`.
    """

    def __init__(
        self,
        seeds: Seeds,
        devices: Sequence[torch.device],
        blocks: Sequence[int],
        reseeds: bool,
        alone: bool,
    ) -> None:
        self.seeds, self._alone = seeds, alone
        self._devices, self._blocks, self._reseeds = tuple(devices), blocks, reseeds
        self._in_checkpoint = _in_checkpoint()  # Once the run starts, its hooks may be hidden.
        self._loans: list[Loan] = []
        self._watches: list[DrawWatch] = []
        self.lanes: list[Generators] = []

    def open(self) -> None:
        """Call this in the caller's thread. Call `close` even if it fails."""
        caller = self.seeds.caller
        if caller is None and _users:  # Another thread's call has a seed that it has not drawn yet.
            with _users_lock:
                others = set(_users.values())
            for other in others:
                if not other._alone:
                    other.seeds.advance_caller()
        accesses = _accesses(self._devices, caller and caller.access)
        for device, block, access in zip(self._devices, self._blocks, accesses):
            if device != CPU and device in access.exclusive:
                self.lanes.append(self._for_only_lane(device, block, access))
            else:
                self.lanes.append(Generators(self.seeds, block, self._reseeds, access))
        if self._in_checkpoint:
            self.seeds.defer_advance()
        if self._in_checkpoint and backward_id() >= 0:
            # The lanes would not reach a generator that they share in the same order as before.
            shared = {device for lane in self.lanes for device in lane.access.shared}
            self._watches = list(map(DrawWatch, shared))

    def _for_only_lane(self, card: torch.device, block: int, access: Access) -> Generators:
        make = functools.partial(Generators, self.seeds, block, self._reseeds)
        others = tuple([device for device in access.exclusive if device != card])
        is_nested = self.seeds.caller is not None
        with _users_lock:
            if not is_nested and _users.setdefault(card, self) is not self:
                return make(Access(exclusive=others, shared=(card,)))
        # A checkpoint around the call is sure to restore only the CPU's generator.
        must_repeat = is_nested or self._in_checkpoint
        capturing = is_capturing(card)
        if self._alone and (capturing or not must_repeat):
            return make(Access(card, unseeded=True, exclusive=others))
        if capturing:
            return make(access)
        generators = make(Access(card, exclusive=others))
        self._loans.append(Loan(card, generators.initial_seed(card), resets=must_repeat))
        return generators

    def check(self) -> None:
        """Raise if a checkpoint around the call has recomputed draws that cannot be repeated."""
        for watch in self._watches:
            watch.check()

    def close(self) -> None:
        """Give the default generators back, and advance the caller's if a lane has drawn."""
        while self._loans:
            if self._loans.pop().end():
                self.seeds.advance_caller()
        self.seeds.finish()
        if _users:
            with _users_lock:
                for card in [card for card, user in _users.items() if user is self]:
                    del _users[card]


def _in_checkpoint() -> bool:
    """Return whether this thread is in the forward pass or the recomputation of a checkpoint."""
    if not checkpoints.saving_is_hooked() and backward_id() < 0:
        return checkpoints.in_reentrant_checkpoint()
    modules = (frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(None))
    return bool(checkpoints.recomputations()) or checkpoints.MODULE in modules


@functools.lru_cache(maxsize=64)
def _accesses(devices: tuple[torch.device, ...], caller: Access | None) -> list[Access]:
    """Return which default generators each lane has to itself, and which it shares.

    `caller` is that of the lane that makes this call, if it is nested in another.
    """

    def is_free(device: torch.device) -> bool:
        return caller is None or device == caller.card or device in caller.exclusive

    accesses = []
    for device in devices:
        has_device = devices.count(device) == 1 and is_free(device)
        has_cpu = device != CPU and len(devices) == 1 and is_free(CPU)
        exclusive = (device,) * has_device + (CPU,) * has_cpu
        accesses.append(Access(exclusive=exclusive, shared=() if has_device else (device,)))
    return accesses
