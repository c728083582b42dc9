"""Where work runs, and how work in one place is ordered after work in another."""

from __future__ import annotations

import contextlib
import functools
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch
from torch import Tensor, accelerator

from fpar._devices import CPU, accelerator_in_use, accelerators
from fpar._torch.memory import blocks


class Place(NamedTuple):
    """A device and one of its streams. The host has no streams."""

    device: torch.device
    stream: torch.Stream | None = None
    chosen: bool = False  # The user named this stream, so copies from the host use it too.
    caller: Place | None = None  # For a lane that is not on its caller's stream, that stream.


HOST = Place(CPU)
# The side streams that are not lanes'. Those count from 1.
INBOUND, PREFETCH = 0, -1
_NOTHING = contextlib.nullcontext()


def current(device: torch.device) -> Place:
    """The place where this thread's work for `device` goes."""
    if device is CPU or device.type == "cpu":
        return HOST
    if device.type == "meta":
        return Place(device)
    return Place(device, accelerator.current_stream(device))


def lane_places(devices: Sequence[torch.device], streams: Any, caller: str) -> list[Place]:
    """A place for each lane. A card's first lane is on the caller's stream, others on their own."""
    if streams is None:
        if all(device is CPU for device in devices):
            return [HOST] * len(devices)
        streams = [None] * len(devices)
    _check_streams(devices, streams, caller)
    places = []
    seen: Counter[torch.device] = Counter()
    for device, stream in zip(devices, streams):
        place = current(device)
        if place.stream is not None and stream is not None:
            place = Place(device, _generic(stream), chosen=True, caller=place)
        elif place.stream is not None and seen[device]:
            place = side_place(device, seen[device])._replace(caller=place)
        seen[device] += 1
        places.append(place)
    return places


@functools.cache
def side_place(device: torch.device, number: int) -> Place:
    """One of the streams kept for the device."""
    return (
        current(device) if device.type in ("cpu", "meta") else Place(device, torch.Stream(device))
    )


def on(place: Place) -> AbstractContextManager[Any]:
    """Make the place's device and stream current."""
    return _NOTHING if place.stream is None else _on(place.stream)


@contextlib.contextmanager
def _on(stream: torch.Stream) -> Iterator[None]:
    # `with stream:` keeps what to restore in the stream object, which threads share.
    with accelerator.device_index(stream.device_index):
        before = accelerator.current_stream(stream.device_index)
        accelerator.set_stream(stream)
        try:
            yield
        finally:
            accelerator.set_stream(before)


def ambient() -> list[Place]:
    """The places where this thread has left the default stream, which a new thread starts on."""
    if not accelerator_in_use():
        return []
    places = map(current, accelerators())
    return [place for place in places if place.stream is not None and place.stream.stream_id]


def wait(waiter: Place, other: Place) -> None:
    """Order later work in `waiter` after the work now queued in `other`."""
    if waiter.stream is not None and other.stream is not None and waiter.stream != other.stream:
        waiter.stream.wait_stream(other.stream)


def hand_over(tensors: Sequence[Tensor], source: Place, target: Place) -> None:
    """Make tensors that are ready in `source` safe to use in `target`, on the same device."""
    if target.stream is None or target.stream == source.stream:
        return
    wait(target, source)
    record(tensors, target)


def record(tensors: Iterable[Tensor], place: Place) -> None:
    """Once the tensors are freed, keep their memory from reuse until `place` has done with it."""
    if place.stream is None:
        return
    for tensor in tensors:
        for block in blocks(tensor):
            if block.device == place.device:
                block.record_stream(place.stream)


def _generic(stream: torch.Stream) -> torch.Stream:
    """A `torch.cuda.Stream` never equals the `torch.Stream` for the same queue."""
    return torch.Stream(
        stream_id=stream.stream_id, device_index=stream.device_index, device_type=stream.device_type
    )


def _check_streams(devices: Sequence[torch.device], streams: Any, caller: str) -> None:
    if not isinstance(streams, Sequence) or isinstance(streams, str):
        raise TypeError(f"{caller}: streams must be a list with one torch.Stream for each lane.")
    if len(streams) != len(devices):
        raise ValueError(
            f"{caller}: there are {len(streams)} streams for {len(devices)} devices. "
            "Pass one for each lane, or None for a lane's default."
        )
    for i, (device, stream) in enumerate(zip(devices, streams)):
        if stream is not None and not isinstance(stream, torch.Stream):
            raise TypeError(f"{caller}: streams[{i}] must be a torch.Stream, not {stream!r:.60}.")
        if stream is not None and (CPU if stream.device.type == "cpu" else stream.device) != device:
            raise ValueError(
                f"{caller}: streams[{i}] is on {stream.device}, but lane {i} is on {device}. "
                f'Make it with torch.Stream("{device}").'
            )
