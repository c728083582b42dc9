"""Where work runs, and how work in one place is ordered after work in another."""

from __future__ import annotations

import contextlib
import functools
import threading
import weakref
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch
from torch import Tensor, accelerator

from fpar._devices.discovery import CPU, accelerator_in_use, accelerators
from fpar._spans import NOTHING
from fpar._torch.memory import blocks, can_record


class Place(NamedTuple):
    """A device and one of its streams. The host has no streams."""

    device: torch.device
    stream: torch.Stream | None = None
    chosen: bool = False  # The user named this stream, so copies from the host use it too.
    caller: Place | None = None  # For a lane that is not on its caller's stream, that stream.


CPU_PLACE = Place(CPU)
# The side streams that are not lanes'. Those count from 1.
INBOUND, PREFETCH = 0, -1
_thread = threading.local()


def current(device: torch.device) -> Place:
    """The place where this thread's work for `device` goes."""
    if device is CPU or device.type == "cpu":
        return CPU_PLACE
    if device.type == "meta":
        return Place(device)
    _open(device)
    return Place(device, accelerator.current_stream(device))


@functools.cache
def _open(device: torch.device) -> None:
    """CUDA sets up its streams when first asked for one, in the current card's context."""
    with accelerator.device_index(device.index):
        accelerator.current_stream(device)


def lane_places(devices: Sequence[torch.device], streams: Any, caller: str) -> list[Place]:
    """A place for each lane. A card's first lane is on the caller's stream, others on their own."""
    if streams is None:
        streams = [None] * len(devices)
    check_streams(devices, streams, caller)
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
    return NOTHING if place.stream is None else _on(place.stream, place.caller is not None)


@contextlib.contextmanager
def _on(stream: torch.Stream, aside: bool) -> Iterator[None]:
    # `with stream:` keeps what to restore in the stream object, which threads share.
    with accelerator.device_index(stream.device_index):
        if not hasattr(_thread, "has_context"):
            # A new thread is on card 0 already, so nothing has given it that card's context.
            # cuBLAS would warn of that, and calls to the driver would fail.
            stream.record_event()
            _thread.has_context = True
        before = accelerator.current_stream(stream.device_index)
        caching = torch.is_autocast_cache_enabled()
        try:
            accelerator.set_stream(stream)
            # All threads share autocast's casts of the weights, with no regard to streams.
            torch.set_autocast_cache_enabled(caching and not (aside or stream.stream_id))
            yield
        finally:
            torch.set_autocast_cache_enabled(caching)
            accelerator.set_stream(before)


def ambient() -> list[Place]:
    """The places where this thread has left the default stream, which a new thread starts on."""
    if not accelerator_in_use():
        return []
    found = map(accelerator.current_stream, accelerators())
    return [Place(stream.device, stream) for stream in found if stream.stream_id]


def wait(waiter: Place, other: Place) -> None:
    """Order later work in `waiter` after the work now queued in `other`."""
    if waiter.stream is not None and other.stream is not None and waiter.stream != other.stream:
        with _for_events(waiter):
            waiter.stream.wait_stream(other.stream)


class Event:
    """The work now queued in a place, which can be waited for later without what follows it."""

    def __init__(self, place: Place) -> None:
        assert place.stream is not None
        with _for_events(place):
            self._events = [place.stream.record_event()]
        self._place = place
        weakref.finalize(self, _free, self._events, place).atexit = False

    def is_reached(self, wait: bool = False) -> bool:
        """Whether the marked work has finished. The host waits for that only if told to."""
        with _for_events(self._place):
            if wait:
                self._events[0].synchronize()
            return self._events[0].query()

    def precede(self, waiter: Place) -> None:
        """Order later work in `waiter`, on the same device, after the marked work."""
        assert waiter.stream is not None
        with _for_events(waiter):
            waiter.stream.wait_event(self._events[0])


def _free(events: list[torch.Event], place: Place) -> None:
    with _for_events(place):
        events.clear()


def _for_events(place: Place) -> AbstractContextManager[Any]:
    # Up to torch 2.13 at least, using or freeing an event makes a context on the current card.
    return accelerator.device_index(place.device.index)


def hand_off(tensors: Sequence[Tensor], source: Place, target: Place) -> None:
    """Make tensors that are ready in `source` safe to use in `target`, on the same device."""
    if target.stream is None or target.stream == source.stream:
        return
    wait(target, source)
    record(tensors, target)


def record(tensors: Iterable[Tensor], place: Place) -> None:
    """Once the tensors are freed, keep their memory from reuse until `place` has done with it."""
    if place.stream is None:
        return
    if not (place.stream.stream_id or can_record(place.device.type)):
        return  # A device with only its default stream, as MPS is in torch 2.13, has no such op.
    for tensor in tensors:
        for block in blocks(tensor):
            if block.device == place.device:
                block.record_stream(place.stream)


def _generic(stream: torch.Stream) -> torch.Stream:
    """A `torch.cuda.Stream` never equals the `torch.Stream` for the same queue."""
    return torch.Stream(
        stream_id=stream.stream_id, device_index=stream.device_index, device_type=stream.device_type
    )


def check_streams(devices: Sequence[torch.device], streams: Any, caller: str) -> None:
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
