"""Count what a block of code asks of the devices, from all threads."""

import contextlib
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import accelerator

from .backend import DEVICES
from .native import device_at, library


class Copy(NamedTuple):
    source: torch.device
    destination: torch.device
    nbytes: int
    stream: torch.Stream
    non_blocking: bool
    pinned: bool


@dataclass
class Counts:
    # In order. A copy within one device, such as a clone or a cast, is here too.
    copies: list[Copy] = field(default_factory=list)
    # What the host blocked on each time: "stream", "event", "device", "copy_" or an op's name.
    host_syncs: list[str] = field(default_factory=list)
    # Indices of the devices that were made current, allocated on, or given a stream or an event.
    contexts: set[int] = field(default_factory=set)
    # For each device, the most that it held beyond what it held at the start.
    peak_bytes: list[int] = field(default_factory=list)

    def transfers(self, source=None, destination=None):
        """The copies from one device to another. An end that is left out matches any."""
        return [
            copy
            for copy in self.copies
            if copy.source != copy.destination
            and (source is None or copy.source == torch.device(source))
            and (destination is None or copy.destination == torch.device(destination))
        ]

    def bytes_moved(self, source=None, destination=None):
        return sum(copy.nbytes for copy in self.transfers(source, destination))


@contextlib.contextmanager
def counted():
    """Give `Counts` that are filled in when the block ends."""
    if library().sim_exchange_journaling(True):
        raise RuntimeError("counted() does not nest")
    counts = Counts()
    held = [accelerator.memory_allocated(index) for index in range(DEVICES)]
    for index in range(DEVICES):
        accelerator.reset_peak_memory_stats(index)
    try:
        yield counts
    finally:
        library().sim_exchange_journaling(False)
        counts.peak_bytes = [accelerator.max_memory_allocated(i) - held[i] for i in range(DEVICES)]
        for line in library().sim_take_journal().decode().splitlines():
            match line.split():
                case ["copy", *numbers]:
                    counts.copies.append(_copy(*map(int, numbers)))
                case ["sync", cause]:
                    counts.host_syncs.append(cause)
                case ["context", index]:
                    counts.contexts.add(int(index))


def contexts():
    """Indices of the devices on which CUDA would have created a context since the process began."""
    return {index for index in range(DEVICES) if library().sim_has_context(index)}


def thread_has_context():
    """Whether this thread has changed device or used an event, and so has a context on CUDA."""
    return library().sim_thread_has_context()


def _copy(source, destination, nbytes, stream_device, stream_id, non_blocking, pinned):
    kind = accelerator.current_stream(stream_device).device_type
    stream = torch.Stream(stream_id=stream_id, device_index=stream_device, device_type=kind)
    ends = device_at(source), device_at(destination)
    return Copy(*ends, nbytes, stream, bool(non_blocking), bool(pinned))
