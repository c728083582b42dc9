"""Copy plain tensors from one place to another, without regard to autograd."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from fpar._devices.packing import FlatLayout, group_for_transfer
from fpar._devices.streams import INBOUND, Place, hand_off, on, side_place
from fpar._torch.memory import copy_each, is_ordinary
from fpar._trees.specs import TensorSpec

# Tensors of up to this size are staged in pinned memory on their way to an accelerator. torch never
# frees pinned memory, so larger tensors are left to the driver's own staging.
_MAX_STAGED_BYTES = 1 << 27


def copy_tensors(
    tensors: Sequence[Tensor], source: Place, target: Place, non_blocking: bool = False
) -> list[Tensor]:
    """Return independent copies of the tensors that are safe to use in `target`.

    The originals must be ready in `source`. Later writes to them, whether by the CPU or on the
    source's stream, do not affect the copies.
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
    # torch orders a copy between two devices with respect to the current stream of each.
    with on(source), on(target):
        if target.stream is not None and source.stream is not None:
            return _copy_in_buckets(tensors, device, lambda t: t.to(device, non_blocking=True))
        if source.stream is not None and device.type == "cpu" and not non_blocking:
            return _copy_in_buckets(tensors, device, lambda t: t.to(device))
        # These are not packed, because the CPU cannot unpack a buffer that it has not waited for.
        return [tensor.to(device, non_blocking=non_blocking) for tensor in tensors]


def _upload(tensors: Sequence[Tensor], device: torch.device) -> list[Tensor]:
    """Copy CPU tensors to an accelerator on the current stream, if possible without blocking."""
    if device.type == "mps":  # It shares the CPU's memory, and could read the source too late.
        return [tensor.to(device) for tensor in tensors]

    def send(tensor: Tensor) -> Tensor:
        if not is_ordinary(tensor):
            return tensor.to(device)
        # The device reads pinned memory asynchronously, and by then the caller may have changed the
        # original. So the tensor is staged even if it is pinned already.
        if tensor.nbytes <= _MAX_STAGED_BYTES:
            staged = torch.empty_like(tensor, pin_memory=True).copy_(tensor)
            return staged.to(device, non_blocking=True)
        return tensor.to(device)

    return _copy_in_buckets(tensors, device, send, lambda flat: flat.to(device, non_blocking=True))


def _copy_in_buckets(
    tensors: Sequence[Tensor],
    device: torch.device,
    send: Callable[[Tensor], Tensor],
    send_flat: Callable[[Tensor], Tensor] | None = None,
) -> list[Tensor]:
    """Copy tensors to `device`, with the small ones packed together.

    Each copy ends up in memory of its own, so the result does not show which were packed.

    Args:
        send: Copies one tensor to `device`.
        send_flat: Copies a packed buffer, which is pinned if it is on the CPU. The default is
            `send`.
    """
    copies = list(tensors)
    for positions in group_for_transfer(tensors):
        if len(positions) == 1:
            copies[positions[0]] = send(tensors[positions[0]])
            continue
        bucket = [tensors[position] for position in positions]
        for position, copy in zip(positions, _copy_bucket(bucket, device, send_flat or send)):
            copies[position] = copy
    return copies


def _copy_bucket(
    tensors: list[Tensor], device: torch.device, send: Callable[[Tensor], Tensor]
) -> list[Tensor]:
    """Copy tensors of one dtype to `device` in a single transfer."""
    copies = [torch.empty_like(tensor, device=device) for tensor in tensors]
    layout = FlatLayout(TensorSpec(copy.dtype, copy.shape, copy.stride()) for copy in copies)
    arrived = send(layout.pack(tensors, tensors[0].device, pin_memory=tensors[0].is_cpu))
    copy_each(copies, layout.views(arrived))
    return copies
