"""A stand-in for NCCL, so that a job can run on simulated cards. Gloo carries the bytes.

It follows torch's `ProcessGroupNCCL` in the ways that a caller has to allow for:

- An operation runs on the group's own stream, after the work that the current stream has queued.
- `wait` orders the current stream after the operation, and never reports a failure.
- Nothing calls `record_stream`. The tensors are held until `wait`, and the output for as long as
  the `Work` is.
- If a member dies, the operation stays on the card until the group is aborted, and its output is
  garbage. `torch.accelerator.synchronize` blocks for that long.

It has only the operations that fpar uses, and it has no watchdog.
"""

import contextlib
import ctypes
import functools
import threading
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import fpar
from fpar._devices import discovery, streams
from fpar._torch.context import without_modes
from fpar._torch.transforms import untransformed

from . import backend
from .native import build

_POLL_INTERVAL = timedelta(seconds=0.1)
_stuck = []  # The groups that have had an operation which cannot finish.


class Group:
    def __init__(self, gloo):
        self.gloo, self.aborted = gloo, threading.Event()
        self.place = streams.Place(card := own_card(), torch.Stream(card))

    def abort(self):
        self.aborted.set()


class Work:
    """An operation that reads `source` and writes `target`, given its Gloo counterpart."""

    def __init__(self, group, target, source, start):
        if group.aborted.is_set():
            raise dist.DistBackendError("NCCL communicator was aborted")
        for tensor in target, source:
            assert tensor.device == group.place.device and tensor.is_contiguous()
        self._group, self._target, self._held = group, target, [target, source]
        with untransformed(), without_modes():
            sent = _download(source)
            self._received = sent if target is source else _download(target)
            self._transfer = start(self._received, sent)
            group.place.stream.wait_stream(streams.current(target.device).stream)
            with streams.on(group.place):  # These show the race checker what is read and written.
                _bytes(source).any()
                _bytes(target).fill_(0xFF)
                self._done = group.place.stream.record_event()

    def is_completed(self):
        return self._transfer.is_completed()

    def wait(self):
        while not (self.is_completed() or self._group.aborted.is_set()):
            with contextlib.suppress(RuntimeError):
                self._transfer.wait(_POLL_INTERVAL)
        try:
            if self._held and self.is_completed() and self._transfer.wait():
                _copy(self._target, self._received)
        except RuntimeError:
            _stuck.append(self._group)
        streams.current(self._target.device).stream.wait_event(self._done)
        self._held = []
        return True

    def __del__(self):
        # torch would hold the tensors until the operation had finished.
        for tensor in getattr(self, "_held", ()):
            streams.record([tensor], self._group.place)


def _bytes(tensor):
    return tensor.data.view(-1).view(torch.uint8)


def _download(tensor):
    return _copy(torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu"), tensor)


def _copy(target, source):
    """Copy without the simulator's knowledge, since the host takes no part in a real transfer."""
    ctypes.memmove(target.data_ptr(), source.data_ptr(), source.nbytes)
    return target


def _all_reduce(gloo, tensor, *, group, async_op):
    return Work(group, tensor, tensor, lambda x, _: gloo(x, group=group.gloo, async_op=True))


def _broadcast(gloo, tensor, root, *, group, async_op):
    return Work(group, tensor, tensor, lambda x, _: gloo(x, root, group=group.gloo, async_op=True))


def _all_to_all_single(gloo, target, source, *sizes, group, async_op):
    start = lambda *tensors: gloo(*tensors, *sizes, group=group.gloo, async_op=True)
    return Work(group, target, source, start)


def _collective(simulated):
    def choose(original, *args, **options):
        if isinstance(options.get("group"), Group):
            return simulated(original, *args, **options)
        return original(*args, **options)

    return choose


def _new_group(original, ranks, timeout, kind):
    gloo = original(ranks, timeout, "gloo")
    return Group(gloo) if kind == "nccl" and dist.get_rank() in ranks else gloo


def _destroy_process_group(original, group=None):
    if not isinstance(group, Group):
        return original(group)
    assert group.aborted.is_set() or group not in _stuck, "NCCL would block here for ever."
    for peer in range(group.gloo.size()):
        if group.aborted.is_set() and peer != group.gloo.rank():
            with contextlib.suppress(RuntimeError):  # A timeout cancels all that Gloo has pending.
                group.gloo.recv([torch.empty(1)], peer, 0).wait(timedelta(milliseconds=1))
    original(vars(group).pop("gloo"))


def _synchronize(original, device=None):
    for group in _stuck:
        group.aborted.wait()
    original(device)


def own_card():
    return torch.device("sim", torch.accelerator.current_device_index())


@contextlib.contextmanager
def installed():
    """Make `"nccl"` a back end of `torch.distributed`, and the default for simulated cards."""
    replacements = {
        "is_backend_available": lambda original, kind: kind == "nccl" or original(kind),
        "init_process_group": lambda original, _, **options: original("gloo", **options),
        "new_group": _new_group,
        "get_process_group_ranks": lambda original, group: original(getattr(group, "gloo", group)),
        "destroy_process_group": _destroy_process_group,
        "all_reduce": _collective(_all_reduce),
        "broadcast": _collective(_broadcast),
        "all_to_all_single": _collective(_all_to_all_single),
    }
    with pytest.MonkeyPatch.context() as patch:
        for name, replacement in replacements.items():
            patch.setattr(dist, name, functools.partial(replacement, getattr(dist, name)))
        synchronize = functools.partial(_synchronize, torch.accelerator.synchronize)
        patch.setattr(torch.accelerator, "synchronize", synchronize)
        patch.setitem(dist.Backend.default_device_backend_map, "sim", "nccl")
        yield


def launch(fn, *args, processes):
    """`fpar.distributed.launch`, with a simulated card for each process."""
    build()
    return fpar.distributed.launch(on_a_card, fn, *args, processes=processes)


def on_a_card(fn, *args):
    """In a process of a job, install the simulator, join the job on it and call `fn`."""
    fpar.distributed.shutdown()  # It may have joined on the CPU, having found no card.
    backend.install()
    for value in vars(discovery).values():
        if hasattr(value, "cache_clear"):
            value.cache_clear()
    with installed():
        fpar.distributed.init(backend="nccl")
        result = fn(*args)
        fpar.distributed.shutdown()
    return result
