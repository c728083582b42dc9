"""Copy plain tensors from one place to another. Autograd is no concern here."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from fpar._streams import Place, hand_over, on, side_stream


def copy_tensors(
    tensors: Sequence[Tensor], source: Place, target: Place, non_blocking: bool = False
) -> list[Tensor]:
    """Independent copies that are safe to use in `target`. The originals are ready in `source`.

    Later writes to the originals, by the host or in `source`, do not reach the copies.
    """
    if source.device == target.device:
        with on(source):
            copies = [tensor.clone() for tensor in tensors]
        hand_over(copies, source, target)
        return copies
    if source.stream is None and target.stream is not None:
        inbound = target if target.chosen else Place(target.device, side_stream(target.device, 0))
        with on(inbound):
            copies = [_staged(tensor).to(target.device, non_blocking=True) for tensor in tensors]
        hand_over(copies, inbound, target)
        return copies
    # torch orders a copy between devices against the current streams of both.
    non_blocking = non_blocking or target.stream is not None
    with on(source), on(target):
        return [tensor.to(target.device, non_blocking=non_blocking) for tensor in tensors]


def _staged(tensor: Tensor) -> Tensor:
    """The device reads pinned memory later, by when the caller may have written to it."""
    if tensor.layout == torch.strided and tensor.is_pinned():
        return torch.empty_like(tensor, pin_memory=True).copy_(tensor)
    return tensor
