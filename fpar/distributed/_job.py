"""Join a job and leave it."""

from __future__ import annotations

import atexit
import contextlib
import functools
import math
import numbers
import os
import socket
import sys
from collections.abc import Sequence
from datetime import timedelta

import torch
import torch.distributed as dist

from fpar import _alerts as alerts
from fpar._comm.signature import Signature
from fpar._devices.discovery import CPU, JobDevices, accelerators, devices
from fpar.distributed import _rendezvous as rendezvous
from fpar.distributed._connection import Connection
from fpar.distributed._devices import ProcessDevices
from fpar.distributed._failures import SAME_ARGUMENTS
from fpar.distributed._handshake import Channel

_JOIN_SECONDS = 60.0  # Processes start at different times, however short the timeout for a step.
_ONE_EACH = 'Start one process for each, or pass backend="gloo" for the CPU.'
_owns_default_group = False
_inherited: list[Connection | None] = []


def init(
    *, backend: str | None = None, timeout: float | timedelta = 600.0
) -> Sequence[torch.device]:
    """Join the job that started this process, and return its devices, one for each process.

    >>> fpar.distributed.init() == fpar.devices()
    True

    A job is a group of processes that run the same program. It may have been started by `torchrun`
    or `launch`, or be a default process group that you have created. Call `init` in every process.
    `fpar.devices()` then returns the job's devices too, so fpar's functions use them by default.

    If there is no job, `init` returns this machine's devices, so the same script also runs under
    plain `python`. If a job has lost a process or timed out, call `init` in every process to start
    it again.

    Args:
        backend: The name of the `torch.distributed` back end that carries the tensors. The default
            is the accelerator's own, such as `"nccl"`, or `"gloo"` if there is no accelerator. With
            `"gloo"`, the job's devices are CPUs.
        timeout: How long a call waits for another process before it raises a `RuntimeError` and
            ends the job. Give a number of seconds or a `timedelta`.
    """
    seconds = _check_timeout(timeout)
    if backend is not None and not isinstance(backend, str):
        raise TypeError(f'init: backend must be a name such as "gloo", not {backend!r:.60}.')
    if not rendezvous.in_job():
        return devices()
    connection = ProcessDevices.connection
    is_chosen = backend is not None or connection is not None
    backend = backend or (connection.backend if connection else _default_backend())
    if not dist.is_backend_available(backend):
        raise ValueError(f'init: backend is {backend!r:.60}, which this torch lacks. Try "gloo".')
    healthy = (
        connection is not None and connection.broken is None and not connection.shutdown_reason()
    )
    if (
        connection is None
        or not healthy
        or (connection.backend, connection.timeout) != (backend, seconds)
    ):
        shutdown()
        _join(backend, seconds, is_chosen)
    return devices()


def shutdown() -> None:
    """Leave the job. If this process is not in a job, do nothing.

    >>> fpar.distributed.shutdown()
    >>> fpar.distributed.process_count()
    1

    A process also leaves the job when it exits, so calling this is optional. A default process
    group that you created yourself stays in place.

    On accelerators, some checks finish only after their call has returned. If those of the last
    calls have found an error, `shutdown` leaves the job and then raises that error. At exit, you
    would get only a warning.
    """
    leave(None)


def process_index() -> int:
    """Return this process's number in the job, counting from 0.

    >>> fpar.distributed.process_index()
    0

    This is the process's rank in `torch.distributed`. It is 0 before `init`, or if there is no job.
    """
    return ProcessDevices.connection.rank if ProcessDevices.connection else 0


def process_count() -> int:
    """Return the number of processes in the job, on all hosts together.

    >>> fpar.distributed.process_count()
    1

    This is the world size in `torch.distributed`. It is 1 before `init`, or if there is no job.
    """
    return ProcessDevices.connection.size if ProcessDevices.connection else 1


def leave(error: BaseException | None) -> None:
    """`shutdown`, telling the others of the `error` that is the reason."""
    global _owns_default_group
    connection = ProcessDevices.connection
    ProcessDevices.connection = JobDevices.current = None
    agreed = True
    try:
        if connection is not None and connection.drain() and error is None:
            alerts.of_job.deliver_all()
    finally:
        if connection is not None:
            alerts.of_job.clear()
            agreed = connection.close(error)
        if _owns_default_group and dist.is_initialized():
            dist.destroy_process_group()
        _owns_default_group = False
    if not agreed:
        raise ValueError(
            "shutdown: the processes passed different tensors in one of their last calls, so its "
            f"results are wrong. {SAME_ARGUMENTS}"
        )


def _join(backend: str, timeout: float, is_chosen: bool) -> None:
    global _owns_default_group
    device = _own_device(backend)
    if device is not CPU:
        torch.accelerator.set_device_index(device)
    if not dist.is_initialized():
        # With Gloo beside it, so that torch.distributed.checkpoint can also use the CPU.
        both = backend if device is CPU else f"cpu:gloo,{device.type}:{backend}"
        rendezvous.join(both, max(timeout, _JOIN_SECONDS))
        _owns_default_group = True
    _watch_this_process()
    connection = ProcessDevices.connection = Connection(backend, device, timeout)
    own = str(device), None if is_chosen or device is CPU else _identity(device)
    names, identities = zip(*Channel(connection, "init").all_gather(Signature("joining"), own))
    _check_not_shared(identities)
    found = [CPU if name == "cpu" else torch.device(name) for name in names]
    JobDevices.current = ProcessDevices(found, range(connection.size), connection.rank)


def _identity(device: torch.device) -> str | None:
    """Return a name that tells this card from all others, if its kind of device has one.

    Its index will not do, since a process that sees only one card always calls it number 0.
    """
    describe = getattr(torch.get_device_module(device), "get_device_properties", None)
    uuid = describe and getattr(describe(device), "uuid", None)
    return uuid and f"{uuid} of {socket.gethostname()}"


def _check_not_shared(identities: Sequence[str | None]) -> None:
    """Leave the job and raise if two processes have the same card."""
    owners: dict[str, int] = {}
    for rank, identity in enumerate(identities):
        if identity is not None and (first := owners.setdefault(identity, rank)) != rank:
            shutdown()
            raise ValueError(
                f"init: processes {first} and {rank} have the same accelerator, {identity}. "
                f"{_ONE_EACH}"
            )


def _default_backend() -> str:
    found = accelerators()
    if not found or (dist.is_initialized() and dist.get_backend() == "gloo"):
        return "gloo"
    # A scheduler may show each process only its own card. `_join` checks that they differ.
    if int(os.environ.get("LOCAL_WORLD_SIZE", 1)) > len(found) > 1:
        raise ValueError(
            f"init: this host runs {os.environ['LOCAL_WORLD_SIZE']} processes, but has "
            f"{len(found)} accelerators. {_ONE_EACH}"
        )
    return dist.Backend.default_device_backend_map.get(found[0].type, "gloo")


def _own_device(backend: str) -> torch.device:
    if backend == "gloo" or not (found := accelerators()):
        return CPU
    index = os.environ.get("LOCAL_RANK")
    if index is None:
        return found[torch.accelerator.current_device_index()]
    return found[int(index) % len(found)]


def _check_timeout(timeout: object) -> float:
    seconds = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
    if not isinstance(seconds, numbers.Real) or isinstance(seconds, bool):
        raise TypeError(f"init: timeout must be seconds or a timedelta, not {timeout!r:.60}.")
    if not 0 < float(seconds) < math.inf:
        raise ValueError(f"init: timeout is {timeout!r}, but must be positive and finite.")
    return float(seconds)


@functools.cache
def _watch_this_process() -> None:
    atexit.register(_leave_at_exit)
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=_forget_job)


def _leave_at_exit() -> None:
    """Errors become warnings, because an exception at exit could no longer stop anything."""
    with contextlib.suppress(Warning):
        try:
            leave(getattr(sys, "last_value", None))
        except (RuntimeError, ValueError) as error:
            alerts.warn(str(error))


def _forget_job() -> None:
    """Leave the job in a forked child, without freeing the groups: that would wait for threads."""
    global _owns_default_group
    _inherited.append(ProcessDevices.connection)
    ProcessDevices.connection, JobDevices.current, _owns_default_group = None, None, False
