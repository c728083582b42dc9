"""The job's process groups, and a wait on them that notices when a process is gone.

Gloo cannot say whether a receive is done without waiting for it, but it writes straight into the
buffer. So a process that has waited for a while looks there, for whoever has said farewell.
"""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor

from fpar._threads.rendezvous import summary

_SLICE = timedelta(seconds=0.25)
_PROBE_SECONDS = 1.0  # Each probe leaves a receive that never completes, so they are spaced out.
_LINGER_SECONDS = 1.0
_FAREWELL_BYTES = 512
_FAREWELL, _NEVER_SENT = 1, 2  # Tags.
_AGAIN = "Call fpar.distributed.init() in every process to start again."


class JobError(RuntimeError):
    """The job has ended because of another process, or of the network."""


def as_tensor(data: bytearray) -> Tensor:
    return torch.frombuffer(data, dtype=torch.uint8)


class Connection:
    """This process's connection to the others.

    Attributes:
        control: A Gloo group, for headers.
        data: The group for tensors, which on the CPU is the same one.
        operations: How many headers and transfers have been started.
        calls: The number of the latest call. Processes that are in step agree on it.
        broken: Why the link can no longer be used.
    """

    def __init__(self, backend: str, device: torch.device, timeout: float) -> None:
        self.backend, self.device, self.timeout = backend, device, timeout
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        late = timedelta(seconds=timeout + 10)  # So that ours comes first, and names the process.
        self.control: Any = dist.new_group(backend="gloo", timeout=late)
        self.data: Any = self.control
        if backend != "gloo":
            self.data = dist.new_group(backend=backend, timeout=late)
        self.operations = self.calls = 0
        self.unentered: Any = None  # The channel of a call that is still checking its arguments.
        self._user = threading.RLock()
        self.broken: str | None = None
        self.last_fault: str | None = None  # This process's, if it is the last thing that it sent.
        self.unfinished: list[Any] = []  # Operations that nobody waits for.
        self.gradient_orders: dict[str, list[int]] = {}
        self._farewells = {
            peer: bytearray(_FAREWELL_BYTES) for peer in range(self.size) if peer != self.rank
        }
        self._posted: list[Any] = [
            dist.irecv(as_tensor(inbox), peer, self.control, _FAREWELL)
            for peer, inbox in self._farewells.items()
        ]

    def start(self, operation: Callable[..., Any], *args: Any, group: Any) -> Any:
        """Begin a collective of `torch.distributed`."""
        if self.broken is not None:
            raise JobError(f"fpar.distributed: the job has ended: {self.broken}. {_AGAIN}")
        self.operations += 1
        return operation(*args, group=group, async_op=True)

    def finish(self, work: Any, action: str) -> None:
        """Wait for an operation on the data group."""
        if self.data is self.control:
            self.wait(work, action)
        else:
            work.wait()  # It orders the streams. With a timeout it would block the host.

    def wait(
        self,
        work: Any,
        action: str,
        enough: Callable[[], bool] = bool,
        missing: Callable[[], list[int]] = list,
    ) -> None:
        """Wait for Gloo, or until what has arrived is `enough`. `missing` is who has not come."""
        began = probed = time.monotonic()
        while not _completes(work):
            if enough():
                self.unfinished = [w for w in (*self.unfinished, work) if not w.is_completed()]
                return
            now, failure = time.monotonic(), _failure(work)
            reason = None
            if failure is not None or now - probed > _PROBE_SECONDS:
                reason, probed = self._death(), now
            reason = reason or self.departure(finished_too=failure is not None) or failure
            if reason is None and now - began > self.timeout:
                who = _names(missing()) or "another process"
                reason = f"{who} did not answer within the timeout of {self.timeout:g} s"
            if reason is not None:
                self.give_up(action, reason)

    def give_up(self, action: str, reason: str) -> NoReturn:
        """End the job in every process."""
        self._end(f"! {reason}", reason)
        raise JobError(f"{action}: {reason}. {_AGAIN}")

    @contextlib.contextmanager
    def reserved(self, caller: str) -> Iterator[None]:
        """A stretch in which no other thread may talk: messages are paired by their order."""
        if not self._user.acquire(blocking=False):
            raise RuntimeError(
                f"{caller}: another thread of this process is in a call on the job's devices. "
                "Make those calls from one thread, in the same order in every process."
            )
        try:
            yield
        finally:
            self._user.release()

    @contextlib.contextmanager
    def committed(self) -> Iterator[None]:
        """A stretch in which the others count on this process, so that an error ends the job."""
        try:
            yield
        except BaseException as error:
            reason = f"process {self.rank} raised {summary(error)}"
            self._end(f"! {reason}", reason)
            raise

    def departure(self, finished_too: bool = False) -> str | None:
        """Why another process has left. One that did its part of every operation may not count."""
        for inbox in self._farewells.values():
            if inbox[-1]:
                done, _, reason = inbox[:-1].rstrip(b"\0").decode(errors="ignore").partition(" ")
                if finished_too or done == "!" or int(done) < self.operations:
                    return reason
        return None

    def close(self, error: BaseException | None = None) -> None:
        """Leave the job, after `error` if that is why."""
        if self.broken is not None and self.data is not self.control:
            self.data.abort()  # Destroying it would wait for what is in flight to a dead process.
        reason = f"process {self.rank} has left the job"
        if fault := self.last_fault if error is None else summary(error):
            reason += f" after {fault}"
        self._end(f"{self.operations} {reason}", reason)
        # Closing a connection discards what is still on its way.
        deadline = time.monotonic() + _LINGER_SECONDS
        while time.monotonic() < deadline and not all(box[-1] for box in self._farewells.values()):
            time.sleep(0.005)
        for peer in self._farewells:
            # A group cannot be destroyed while it waits. A receive that times out ends all waits.
            with contextlib.suppress(RuntimeError):
                self._probe(peer).wait(timedelta(milliseconds=1))
        self._posted, self.unfinished = [], []
        for group in dict.fromkeys([self.data, self.control]):
            with contextlib.suppress(ValueError, AssertionError):  # Its owner destroyed all groups.
                dist.destroy_process_group(group)
        self.control = self.data = None

    def _end(self, farewell: str, reason: str) -> None:
        if self.broken is not None:
            return
        self.broken = reason
        text = farewell.encode(errors="replace")[: _FAREWELL_BYTES - 1]
        message = as_tensor(bytearray(text.ljust(_FAREWELL_BYTES - 1, b"\0") + b"\1"))
        for peer in self._farewells:
            with contextlib.suppress(RuntimeError):
                self._posted.append(self.control.send([message], peer, _FAREWELL))

    def _death(self) -> str | None:
        """Name the processes whose connections closed with no farewell."""
        dead = []
        for peer, inbox in self._farewells.items():
            try:
                self._probe(peer)
            except RuntimeError:
                dead += [] if inbox[-1] else [peer]
        return f"{_names(dead)} died or lost its connection" if dead else None

    def _probe(self, peer: int) -> Any:
        return self.control.recv([as_tensor(bytearray(1))], peer, _NEVER_SENT)


def _completes(work: Any) -> bool:
    try:
        return work.wait(_SLICE)
    except RuntimeError:
        return work.is_completed() and _failure(work) is None


def _failure(work: Any) -> str | None:
    try:
        if work.is_completed():
            work.wait()
    except RuntimeError as error:
        return f"the connection failed ({error!s:.200})"
    return None


def _names(ranks: list[int]) -> str:
    more = f" and {len(ranks) - 8} more" if len(ranks) > 8 else ""
    return ", ".join(f"process {rank}" for rank in ranks[:8]) + more
