"""One lane of one call, as the code that runs in it sees it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fpar._comm.communicator import Communicator
from fpar._devices.streams import Place, current
from fpar._devices.transfer import broadcast
from fpar._lanes.lock import AWAY, FREE, HOLDING, Turns, take_turn, wait_for_holder
from fpar._torch.here import here
from fpar._torch.modules.intercept import recompiling
from fpar._torch.modules.labels import Label
from fpar._torch.transforms import rewrapped, untransformed, unwrapped
from fpar._trees.structure import flatten
from fpar._workers.event import SpinEvent


class Lane:
    """`here.lane`, while the lane runs."""

    communicator: Communicator  # It is set before the lane starts.
    callers_gate: SpinEvent  # Where the caller waits for the lanes.
    collectives = 0
    rows_done = 0  # In earlier micro-batches.

    def __init__(self, call: Any, index: int, place: Place, turns: Turns) -> None:
        self.call, self.index, self.place, self.turns = call, index, place, turns
        self.device = place.device
        self._callers_place = place if place.stream is None else current(place.device)
        self.effect_tokens: list[Tensor] = []  # What this lane's backward is sure to reach.
        self.on_return: list[Callable[[], None]] = []
        self.aliases: list[Any] = []  # Those of the Module calls that are running.
        self.leaves: dict[int, Tensor] = {}  # See `differentiate`: the sources, by each leaf's id.
        self._leaf_list: list[Tensor] = []
        self.had_all_rows: set[int] = set()  # The ids of the Modules that ran under whole_batch.
        self.followed: dict[tuple[int, bool], tuple[Tensor, Tensor]] = {}

    @property
    def number(self) -> int:
        """The lane's position in the user's `devices`, some of which may be idle."""
        active = self.call.active
        return active[self.index] if active else self.index

    def invoke(self, fn: Callable[..., Any], *args: Any) -> Any:
        """Call the user's function."""
        turns = self.turns
        turns[self.index] = FREE
        if HOLDING in turns.values():
            wait_for_holder(turns)
        try:
            with recompiling():
                result = fn(*args)
            if turns[self.index] == HOLDING:  # The next lane may refill a container in it.
                leaves, _, structure = flatten(result, self.call.backend.caller, "output")
                result = structure.build(leaves)
            return result
        finally:
            while self.on_return:
                self.on_return.pop(0)()
            turns[self.index] = AWAY

    def take_turns(self) -> None:
        """Run alone among the lanes that ask, until the user's function returns."""
        take_turn(self.turns, self.index)

    def follow(self, tensors: list[Tensor]) -> list[Tensor]:
        """A Module's own tensors on this lane's device."""
        device, grad = self.device, torch.is_grad_enabled()
        # A parameter's gradient accumulates on the stream that first uses it: the caller's, then.
        switch = grad and self._callers_place.stream != self.place.stream
        trained = lambda t: isinstance(t, torch.nn.Parameter) and t.requires_grad
        away = {id(t): t for t in tensors if t.device != device or (switch and trained(t))}
        if not away:
            return tensors
        new = [tensor for key, tensor in away.items() if (key, grad) not in self.followed]
        for tensor, moved in zip(new, broadcast(new, [self.place], self._callers_place)[0]):
            self.followed[id(tensor), grad] = tensor, moved
        return [self.followed[id(t), grad][1] if id(t) in away else t for t in tensors]

    @property
    def state(self) -> Any:
        """The call's `StateTable`."""
        return self.call.open_state()

    def open_aliases(self) -> Any:
        """The `Aliases` for one call of a Module, which the caller has to close."""
        return self.call.open_aliases(self)

    def maker_of(self, alias: Tensor) -> Any:
        """The open `Aliases` that made this alias, or None."""
        return next((aliases for aliases in self.aliases if aliases.has(alias)), None)

    def private_copy(self, tensor: Tensor, label: Label, shared: bool) -> Tensor:
        """This lane's copy of a plain tensor, for the lanes of a nested call to update."""
        if aliases := self.maker_of(tensor):
            return aliases.before_write(tensor, in_place=True)
        return self.state.private_copies(self, [tensor], [label], [shared])[0]

    def writable(self, tensors: list[Tensor]) -> list[Tensor]:
        """grad_and_value may have opened a transform, which refuses writes to outside tensors."""
        if not self.effect_tokens or self.call.depth:
            return tensors
        return [rewrapped(t, self.effect_tokens[0]) if unwrapped(t) is t else t for t in tensors]

    def own_generator(self, generator: torch.Generator) -> torch.Generator:
        """This lane's generator in place of one that a Module holds."""
        if self.call.parent is not None:
            generator = self.call.parent.own_generator(generator)
        return self.call.generators.for_lane(generator, self.index)

    def kept(self, tensor: Tensor) -> Tensor:
        """The tensor as state that outlives the call: with no graph and outside any transform."""
        with untransformed():
            return unwrapped(tensor).detach()

    def differentiate(self, leaves: list[Tensor], sources: list[Tensor]) -> None:
        """Say which tensors stand for the parameters in this lane, and in no other."""
        self.effect_tokens, self._leaf_list = leaves[:1], leaves
        self.leaves = dict(zip(map(id, leaves), sources))

    def replace_leaf(self, leaf: Tensor, holder: Tensor) -> None:
        """The Python object `leaf` has been given a new tensor, and `holder` has its old one."""
        if id(leaf) in self.leaves:
            self._leaf_list[:] = [holder if x is leaf else x for x in self._leaf_list]

    def finish(self) -> None:
        """Let go of the tensors. A graph may keep the lane alive."""
        self.effect_tokens, self.followed, self.leaves, self._leaf_list = [], {}, {}, []


def current_lane() -> Lane | None:
    """Return the lane that this thread is running, or None outside lanes."""
    return here.lane  # type: ignore[return-value]  # Only a `Lane` is ever stored there.
