"""Devices' streams, and the waits that order work on one stream after work on another."""

from __future__ import annotations

import contextlib
import functools
import threading
import weakref
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple

import torch
from torch import Tensor, accelerator

from fpar._devices.discovery import CPU, Streams, accelerator_in_use, accelerators
from fpar._torch.memory import blocks, can_record


class Place(NamedTuple):
    """A device together with one of its streams.

    Attributes:
        stream: None on the CPU and the meta device, which have no streams.
        chosen: Whether the user named this stream. If so, copies from the CPU use it too.
        caller: For a lane that does not run on its caller's stream, the caller's place.
    """

    device: torch.device
    stream: torch.Stream | None = None
    chosen: bool = False
    caller: Place | None = None


CPU_PLACE = Place(CPU)
# The numbers of the side streams for copies from the CPU, for `prefetch`, for sharded tensors and
# for sums across cards. The side streams on which lanes run are numbered from 1.
INBOUND, PREFETCH, GATHER, SEND, RECEIVE = 0, -1, -2, -3, -4
_NO_STREAM = contextlib.nullcontext()
_thread = threading.local()


def current(device: torch.device) -> Place:
    """Return the place where this thread's work for `device` is queued."""
    if device is CPU or device == CPU or device.type == "cpu":  # The cheapest test comes first.
        return CPU_PLACE
    if device.type == "meta":
        return Place(device)
    _initialize_streams(device)
    return Place(device, accelerator.current_stream(device))


@functools.cache
def _initialize_streams(device: torch.device) -> None:
    """Ask for a stream while `device` is current.

    CUDA sets up its streams when it is first asked for one, and does so in the context of the
    current device, which could otherwise be a different one.
    """
    with accelerator.device_index(device.index):
        accelerator.current_stream(device)


def lane_places(
    devices: Sequence[torch.device], streams: Streams | None, caller: str
) -> list[Place]:
    """Return a place for each lane.

    A lane uses the stream that the user gave for it in `streams`. If there is none, the first lane
    on each device uses the caller's stream, and each further lane gets a side stream of its own.
    """
    if streams is None:
        streams = [None] * len(devices)
    check_streams(devices, streams, caller)
    places = []
    seen: Counter[torch.device] = Counter()
    for device, stream in zip(devices, streams):
        place = current(device)
        if place.stream is not None and stream is not None:
            place = Place(device, _as_generic_stream(stream), chosen=True, caller=place)
        elif place.stream is not None and seen[device]:
            place = side_place(device, seen[device])._replace(caller=place)
        seen[device] += 1
        places.append(place)
    return places


@functools.cache
def side_place(device: torch.device, number: int) -> Place:
    """Return the device's side stream with this number, which is created on first use."""
    return (
        current(device) if device.type in ("cpu", "meta") else Place(device, torch.Stream(device))
    )


def on(place: Place) -> AbstractContextManager[object]:
    """Return a context in which the place's device and stream are current."""
    stream = place.stream
    return _NO_STREAM if stream is None else _on(stream, place.caller is not None)


@contextlib.contextmanager
def on_all(places: Iterable[Place]) -> Iterator[None]:
    """Return a context in which each place's stream is the current one for its device."""
    with contextlib.ExitStack() as stack:
        for place in places:
            stack.enter_context(on(place))
        yield


@contextlib.contextmanager
def _on(stream: torch.Stream, is_side_stream: bool) -> Iterator[None]:
    # `with stream:` is not thread-safe, because it saves the previous stream in the stream object.
    with accelerator.device_index(stream.device_index):
        if not hasattr(_thread, "has_context"):
            # A new thread starts on device 0, so switching to that device does nothing and leaves
            # the thread without a CUDA context. cuBLAS would warn about that, and calls to the
            # driver would fail. Recording an event binds the context.
            stream.record_event()
            _thread.has_context = True
        before = accelerator.current_stream(stream.device_index)
        caching = torch.is_autocast_cache_enabled()
        try:
            accelerator.set_stream(stream)
            # Autocast's cache of cast weights is shared by all threads and ignores streams, so it
            # is safe only on the caller's default stream.
            torch.set_autocast_cache_enabled(caching and not (is_side_stream or stream.stream_id))
            yield
        finally:
            torch.set_autocast_cache_enabled(caching)
            accelerator.set_stream(before)


def ambient() -> list[Place]:
    """Return this thread's current streams that are not their device's default stream.

    A new thread starts on the default streams, so a lane has to enter these places to match its
    caller.
    """
    if not accelerator_in_use():
        return []
    found = map(accelerator.current_stream, accelerators())
    return [Place(stream.device, stream) for stream in found if stream.stream_id]


def wait(waiter: Place, other: Place) -> None:
    """Make later work in `waiter` wait for the work that is now queued in `other`."""
    if waiter.stream is not None and other.stream is not None and waiter.stream != other.stream:
        with _on_device_of(waiter):
            waiter.stream.wait_stream(other.stream)


class Event:
    """Marks the work that is now queued in a place, so that it can be waited for later.

    Unlike waiting for the stream, waiting for the event does not include work queued after it.
    """

    def __init__(self, place: Place) -> None:
        assert place.stream is not None
        with _on_device_of(place):
            self._events = [place.stream.record_event()]
        self._place = place
        weakref.finalize(self, _free_events, self._events, place).atexit = False

    def is_reached(self, wait: bool = False) -> bool:
        """Return whether the marked work has finished. With `wait`, block the CPU until it has."""
        with _on_device_of(self._place):
            if wait:
                self._events[0].synchronize()
            return self._events[0].query()

    def make_wait(self, waiter: Place) -> None:
        """Make later work in `waiter`, which is on the same device, wait for the marked work."""
        assert waiter.stream is not None
        with _on_device_of(waiter):
            waiter.stream.wait_event(self._events[0])


def synchronize(place: Place) -> None:
    """Block until the work that is queued in a place has finished."""
    # MPS cannot synchronize a stream in torch 2.13, but every accelerator can wait for an event.
    if place.stream is not None:
        Event(place).is_reached(wait=True)


def _free_events(events: list[torch.Event], place: Place) -> None:
    with _on_device_of(place):
        events.clear()


def _on_device_of(place: Place) -> AbstractContextManager[object]:
    """Return a context in which to use or free an event of this place.

    Up to torch 2.13 at least, doing either creates a context on whichever device is current.
    """
    return accelerator.device_index(place.device.index)


def hand_off(tensors: Sequence[Tensor], source: Place, target: Place) -> None:
    """Make tensors that are ready in `source` safe to use in `target`, on the same device."""
    if target.stream is None or target.stream == source.stream:
        return
    wait(target, source)
    record(tensors, target)


def record(tensors: Iterable[Tensor], place: Place) -> None:
    """Keep the tensors' memory from being reused until `place` has finished with it.

    This is `record_stream` for any kind of tensor. It skips tensors on other devices.
    """
    if place.stream is None:
        return
    if not (place.stream.stream_id or can_record(place.device.type)):
        # A device with only a default stream, such as MPS in torch 2.13, has no `record_stream`.
        return
    for tensor in tensors:
        for block in blocks(tensor):
            if block.device == place.device:
                block.record_stream(place.stream)


def _as_generic_stream(stream: torch.Stream) -> torch.Stream:
    """Convert to a `torch.Stream`, since a `torch.cuda.Stream` never compares equal to one."""
    return torch.Stream(
        stream_id=stream.stream_id, device_index=stream.device_index, device_type=stream.device_type
    )


def check_streams(devices: Sequence[torch.device], streams: object, caller: str) -> None:
    """Raise unless the user's `streams` has, for each lane, None or a stream on its device."""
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
