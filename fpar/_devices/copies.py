"""Copy plain tensors from one place to another. Autograd is no concern here."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from fpar._devices.packing import Bucket, plan
from fpar._devices.streams import INBOUND, Place, hand_off, on, side_place
from fpar._torch.memory import is_ordinary

# torch never gives pinned memory back, so larger tensors are left to the driver's own staging.
_MOST_STAGED = 1 << 27


def copy_tensors(
    tensors: Sequence[Tensor], source: Place, target: Place, non_blocking: bool = False
) -> list[Tensor]:
    """Independent copies that are safe to use in `target`. The originals are ready in `source`.

    Later writes to the originals, by the host or in `source`, do not reach the copies.
    """
    device = target.device
    if source.device == device:
        with on(source):
            copies = [tensor.clone() for tensor in tensors]
        hand_off(copies, source, target)
        return copies
    if source.device.type == "cpu" and target.stream is not None:
        inbound = target if target.chosen else side_place(device, INBOUND)
        with on(inbound):
            copies = _upload(tensors, device)
        hand_off(copies, inbound, target)
        return copies
    # torch orders a copy between devices against the current streams of both.
    with on(source), on(target):
        if target.stream is not None and source.stream is not None:
            return _packed(tensors, device, lambda t: t.to(device, non_blocking=True))
        if source.stream is not None and device.type == "cpu" and not non_blocking:
            return _packed(tensors, device, lambda t: t.to(device))
        # The host could not unpack what it has not waited for.
        return [tensor.to(device, non_blocking=non_blocking) for tensor in tensors]


def _upload(tensors: Sequence[Tensor], device: torch.device) -> list[Tensor]:
    if device.type == "mps":  # It shares the host's memory, and may read the source late.
        return [tensor.to(device) for tensor in tensors]

    def send(tensor: Tensor) -> Tensor:
        if not is_ordinary(tensor):
            return tensor.to(device)
        # The device reads pinned memory later, by when the caller may have written to its own.
        if tensor.nbytes <= _MOST_STAGED:
            staged = torch.empty_like(tensor, pin_memory=True).copy_(tensor)
            return staged.to(device, non_blocking=True)
        return tensor.to(device)

    return _packed(tensors, device, send, lambda flat: flat.to(device, non_blocking=True))


def _packed(
    tensors: Sequence[Tensor],
    device: torch.device,
    send: Callable[[Tensor], Tensor],
    send_flat: Callable[[Tensor], Tensor] | None = None,
) -> list[Tensor]:
    copies = list(tensors)
    for positions in plan(tensors):
        if len(positions) == 1:
            copies[positions[0]] = send(tensors[positions[0]])
            continue
        bucket = Bucket([tensors[position] for position in positions], device)
        for position, copy in zip(positions, bucket.unpack((send_flat or send)(bucket.pack()))):
            copies[position] = copy
    return copies
