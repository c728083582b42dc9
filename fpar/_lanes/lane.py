"""One lane of one call, as the code that runs in it sees it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fpar._lanes.gate import Gate
from fpar._lanes.turns import AWAY, FREE, HOLDING, Turns, take_turn, wait_for_holder
from fpar._streams import Place, current
from fpar._transfer import fan_out
from fpar._trees.structure import flatten


class Lane:
    """`here.lane`, while the lane runs."""

    callers_gate: Gate  # Where the caller waits for the lanes.
    collectives = 0
    rows_done = 0  # In earlier micro-batches.

    def __init__(self, call: Any, index: int, place: Place, turns: Turns) -> None:
        self.call, self.index, self.place, self.turns = call, index, place, turns
        self.device = place.device
        self._callers_place = place if place.stream is None else current(place.device)
        self.anchors: list[Tensor] = []  # What this lane's backward is sure to reach.
        self.on_return: list[Callable[[], None]] = []
        self.followed: dict[tuple[int, bool], tuple[Tensor, Tensor]] = {}

    def invoke(self, fn: Callable[..., Any], *args: Any) -> Any:
        """Call the user's function."""
        turns = self.turns
        turns[self.index] = FREE
        if HOLDING in turns.values():
            wait_for_holder(turns)
        try:
            result = fn(*args)
            if turns[self.index] == HOLDING:  # The next lane may refill a container in it.
                leaves, _, structure = flatten(result, self.call.group.caller, "output")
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
        for tensor, moved in zip(new, fan_out(new, [self.place], self._callers_place)[0]):
            self.followed[id(tensor), grad] = tensor, moved
        return [self.followed[id(t), grad][1] if id(t) in away else t for t in tensors]

    def adopt(
        self, buffers: list[Tensor], shared: list[bool], training: list[bool]
    ) -> list[Tensor]:
        """What this lane may update in place of a Module's buffers."""
        return self.call.open_ledger().adopt(self, buffers, shared, training)

    def rebind(self, old: Tensor, new: Tensor) -> None:
        """The Module assigned `new` to the buffer that `adopt` gave as `old`."""
        self.call.open_ledger().rebind(self, old, new)
