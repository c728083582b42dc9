"""Which devices there are, and what a user's list of them means."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from itertools import islice
from typing import Any, ClassVar

import torch

from fpar._devices.cores import usable_cores
from fpar._trees.leaves import is_integer

MAX_LANES = 1024
CPU = torch.device("cpu")

DeviceLike = int | str | torch.device
Devices = Iterable[DeviceLike]
Streams = Sequence[torch.Stream | None]


class JobDevices(Sequence[torch.device]):
    """The devices of a job of several processes, which a `torch.device` cannot name."""

    current: ClassVar[JobDevices | None] = None  # Those of the job that this process has joined.
    local: tuple[int, ...]  # The lanes that this process runs.


def devices(kind: str | None = None, count: int | None = None) -> Sequence[torch.device]:
    """Return this machine's accelerators, or one CPU device for each logical CPU if it has none.

    >>> fpar.devices("cpu", 2)
    (device(type='cpu'), device(type='cpu'))

    Pass the result as the `devices` argument of other functions. Each entry is then a *lane*,
    which runs at the same time as the others. After `fpar.distributed.init()` has joined a job,
    `fpar.devices()` with no arguments returns one device for each process of the job.

    The number of CPU entries respects the process's affinity and its container's CPU quota. On a
    large machine that is still too many to train with. So leave `devices` out of `data_parallel`
    and `grad_and_value`, which then use at most four CPU lanes.

    Args:
        kind: A device type, such as `"cpu"` or `"cuda"`. The default is the type of this machine's
            accelerators, or `"cpu"` if it has none.
        count: The number of devices to return. The default is all of them. You may ask for more
            CPU lanes than there are cores, up to 1,024, but not for more accelerators than exist.
    """
    if kind is not None and not isinstance(kind, str):
        raise TypeError(f'devices: kind must be a string such as "cpu", not {kind!r}.')
    if count is not None:
        if not is_integer(count):
            raise TypeError(f"devices: count must be an int, not {count!r}.")
        if not 1 <= count <= MAX_LANES:
            raise ValueError(f"devices: count is {count}. Ask for 1 to {MAX_LANES} lanes.")
    if kind is None and count is None and JobDevices.current is not None:
        return JobDevices.current
    found = () if kind == "cpu" else accelerators()
    if kind == "cpu" or (kind is None and not found):
        return (CPU,) * (count or min(usable_cores(), MAX_LANES))
    if not found or kind not in (None, found[0].type):
        raise ValueError(f"devices: there is no device of kind {kind!r}. {_available()}")
    if count is not None and count > len(found):
        raise ValueError(
            f"devices: count is {count}, but there are {len(found)} of kind {found[0].type!r}. To "
            "run several lanes on one device, pass a list that repeats that device."
        )
    return found[:count]


@functools.cache
def accelerators() -> tuple[torch.device, ...]:
    kind = torch.accelerator.current_accelerator(check_available=True)
    if kind is None:
        return ()
    return tuple(torch.device(kind.type, i) for i in range(torch.accelerator.device_count()))


def accelerator_in_use() -> bool:
    """Whether this process has initialised an accelerator. Asking initialises nothing."""
    return _is_initialized()()


@functools.cache
def _is_initialized() -> Callable[[], bool]:
    kind = torch.accelerator.current_accelerator()
    return getattr(kind and torch.get_device_module(kind), "is_initialized", bool)


def resolve_devices(entries: Any, caller: str) -> Sequence[torch.device]:
    """A user's `devices` as devices that exist, each with its index."""
    if entries is None:
        return devices()
    if type(entries) is not tuple and type(entries) is not list:
        if isinstance(entries, JobDevices):
            return entries
        if isinstance(entries, (str, bytes, set, frozenset)) or not isinstance(entries, Iterable):
            raise TypeError(
                f"{caller}: devices must be a list with one device for each lane, not "
                f'{entries!r:.60}. Pass fpar.devices(), or a list such as ["cpu", "cpu"].'
            )
        entries = list(islice(entries, MAX_LANES + 1))
    if not entries:
        raise ValueError(
            f"{caller}: devices is empty. Pass fpar.devices(), or a list of at least one device."
        )
    if len(entries) > MAX_LANES:
        raise ValueError(f"{caller}: devices has more than the limit of {MAX_LANES} lanes.")
    resolved = [CPU] * len(entries)
    for i, entry in enumerate(entries):
        if entry is not CPU and entry != "cpu":
            resolved[i] = resolve_device(entry, caller, f"devices[{i}]")
    return tuple(resolved)


def resolve_device(entry: Any, caller: str, name: str) -> torch.device:
    device = parse_device(entry, caller, name)
    if device.type in ("cpu", "meta"):
        return device
    found = accelerators()
    if found and device.type == found[0].type:
        index = torch.accelerator.current_device_index() if device.index is None else device.index
        if index < len(found):
            return found[index]
    raise ValueError(f"{caller}: {name} is {entry!r}, which does not exist. {_available()}")


def parse_device(entry: Any, caller: str, name: str) -> torch.device:
    """The device that `entry` names. Only an int has to exist on this machine."""
    if is_integer(entry):
        if not 0 <= entry < len(accelerators()):
            raise ValueError(f"{caller}: {name} is {entry}, which does not exist. {_available()}")
        return accelerators()[entry]
    if not isinstance(entry, (str, torch.device)):
        raise TypeError(
            f"{caller}: {name} must be an int, a string or a torch.device, not {entry!r:.60}."
        )
    try:
        device = torch.device(entry)
    except RuntimeError:
        device = None
    # torch keeps an index in eight bits, so that "cuda:256" would name cuda:0.
    if device is None or (isinstance(entry, str) and str(device) != entry):
        raise ValueError(f"{caller}: {name} is {entry!r}, which names no device. {_available()}")
    return CPU if device.type == "cpu" else device


def _available() -> str:
    names = ", ".join(f'"{device}"' for device in (CPU, *accelerators()))
    return f"This machine has {names}."
