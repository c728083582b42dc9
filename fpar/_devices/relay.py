"""The binomial tree along which a large broadcast goes out, and its gradients come back."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fpar._devices.packing import MAX_PACKED_BYTES
from fpar._devices.streams import Place


class Hop(NamedTuple):
    """One copy between two cards."""

    sender: Place
    receiver: Place


def relay_tree(tensors: Sequence[Tensor], source: Place, targets: Sequence[Place]) -> list[Hop]:
    """The copies that take the tensors to each target's card, in order.

    The number of cards that have the tensors doubles in each round, so that the source sends three
    copies to reach eight cards, and not seven. The list is empty if that would gain nothing.
    """
    if source.stream is None or len(targets) < 3:
        return []
    first: dict[torch.device, Place] = {source.device: source}
    for target in targets:
        if target.stream is not None:
            first.setdefault(target.device, target)
    if len(first) < 4 or sum(t.numel() * t.itemsize for t in tensors) <= MAX_PACKED_BYTES:
        return []
    # Counting on from the source shares out the work when every card broadcasts, as in all_gather.
    start = source.device.index
    places = sorted(first.values(), key=lambda p: (p.device.index < start, p.device.index))
    return [Hop(places[k - (1 << k.bit_length() - 1)], places[k]) for k in range(1, len(places))]
