"""Make a Module's tensors usable in a lane: on its device and stream, and inside its transform."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from fpar._devices.transfer import broadcast
from fpar._torch.transforms import rewrapped, unwrapped

if TYPE_CHECKING:
    from fpar._lanes.lane import Lane


class MovedTensors:
    """Moves a Module's own tensors to one lane, once for all of that lane's calls of the Module."""

    def __init__(self, lane: Lane) -> None:
        self._lane = lane
        # Each tensor and its moved version, by the tensor's id and whether grad was enabled.
        self._moved: dict[tuple[int, bool], tuple[Tensor, Tensor]] = {}

    def to_device(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        """Return the tensors on the lane's device."""
        lane, moved, grad = self._lane, self._moved, torch.is_grad_enabled()
        device = lane.device
        # A parameter's gradient accumulates on the stream that first uses the parameter. That has
        # to be the caller's, so a trained parameter is handed over even if it is on this device.
        hand_off = grad and lane.callers_place.stream != lane.place.stream
        away = {id(t): t for t in tensors if t.device != device or (hand_off and _is_trained(t))}
        if not away:
            return tensors
        new = [tensor for key, tensor in away.items() if (key, grad) not in moved]
        for tensor, result in zip(new, broadcast(new, [lane.place], lane.callers_place)[0]):
            moved[id(tensor), grad] = tensor, result
        return [moved[id(t), grad][1] if id(t) in away else t for t in tensors]


def writable(lane: Lane, tensors: list[Tensor]) -> list[Tensor]:
    """Return the tensors in a form that the lane may write to.

    `grad_and_value` may have opened a transform, which refuses writes to tensors from outside it.
    In that case, those tensors are wrapped in the same way as the lane's leaves.
    """
    if not lane.effect_tokens or lane.call.depth:
        return tensors
    if unwrapped(leaf := lane.effect_tokens[0]) is leaf:
        return tensors
    return [rewrapped(t, leaf) if unwrapped(t) is t else t for t in tensors]


def _is_trained(tensor: Tensor) -> bool:
    return isinstance(tensor, nn.Parameter) and tensor.requires_grad
