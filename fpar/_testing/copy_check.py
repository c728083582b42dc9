"""`check_links`: find pairs of devices between which copies are silently corrupted.

That happens on some misconfigured machines.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from fpar._collectives.axis import axis_index, axis_size, running_lane
from fpar._collectives.functions import all_gather
from fpar._devices.discovery import CPU, Devices, JobDevices, resolve_devices
from fpar._devices.streams import current
from fpar._devices.transfer import move
from fpar._maps import spmd
from fpar._mesh import flat_devices

# Several lengths are tested, because drivers and fpar both treat small and large copies
# differently.
_LENGTHS = (1, 1000, 1 << 18)
# A lost copy leaves the memory's previous contents in place, so each pattern is used only once.
_salts = itertools.count(1)


def check_links(devices: Devices | None = None) -> None:
    """Check that data arrives intact between every pair of devices, including the CPU.

    >>> fpar.testing.check_links()

    On some misconfigured machines, copies between two GPUs are corrupted with no error. This
    function sends a test pattern in each direction, and returns `None` if all of them arrive. Run
    it once on a new machine. In a distributed job, every process must call it.

    Args:
        devices: The devices to check, as a list or a `Mesh`. The default is `fpar.devices()`.

    Raises:
        RuntimeError: If a pattern is corrupted. The message names every pair that failed.
    """
    lanes = resolve_devices(flat_devices(devices), "check_links")
    broken = _between_processes(lanes) if isinstance(lanes, JobDevices) else _in_process(lanes)
    if broken:
        raise RuntimeError(
            f"check_links: data was corrupted on its way from {', from '.join(broken)}. Any result "
            "that is copied between those devices could be wrong, with no error. Between GPUs, "
            "the usual cause is an IOMMU or PCIe ACS setting that breaks peer-to-peer copies."
        )


def _in_process(devices: Sequence[torch.device]) -> list[str]:
    ends = dict.fromkeys(device for device in (CPU, *devices) if device.type != "meta")
    return [
        f"{a} to {b}" for a, b in itertools.permutations(ends, 2) if not _copies_correctly(a, b)
    ]


def _copies_correctly(source: torch.device, target: torch.device) -> bool:
    # Each device computes the pattern for itself, so that no other copy can be the cause of a
    # mismatch.
    salt = next(_salts)
    arrived = move([_pattern(length, salt, source) for length in _LENGTHS], current(target))
    return all(torch.equal(got, _pattern(len(got), salt, target)) for got in arrived)


def _between_processes(devices: JobDevices) -> list[str]:
    def find_corrupt_senders() -> list[str]:
        me, device = axis_index(), running_lane("axis_index").device
        salts = all_gather(torch.tensor(next(_salts), device=device)).tolist()
        pattern = lambda i: _pattern(_LENGTHS[-1], salts[i] * axis_size() + i, device)
        return [
            f"lane {i} ({devices[i]}) to lane {me} ({device})"
            for i, got in enumerate(all_gather(pattern(me)))
            if i != me and not torch.equal(got, pattern(i))
        ]

    return spmd(find_corrupt_senders, devices=devices, out_dims="items")()


def _pattern(length: int, salt: int, device: torch.device) -> Tensor:
    """Return pseudo-random integers that are never zero, and that set and clear every bit."""
    scrambled = (torch.arange(length, device=device) + salt * 7919) % (1 << 31) * 2654435761
    return (scrambled % ((1 << 32) - 1) + 1).to(torch.int32)
