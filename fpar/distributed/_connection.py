"""The job's process groups, and a way to wait on them that notices when a process is gone.

A process that leaves the job sends a *shutdown notice* to each of the others, which have posted a
receive for it in advance. Gloo cannot tell whether a receive has finished without blocking on it,
but it writes directly into the receive buffer. So a process that has been waiting for a while looks
in those buffers to see who has left.

On an accelerator, the main thread may be waiting for the device instead. So another thread blocks
on those receives, and if the job fails, a `Monitor` aborts the transfers.

A notice is the text "<operations> <digest> <reason>". The first field is the number of operations
that the sender had started, or "!" if the job has failed. The digest covers the checks that no call
is left to compare, and is "-" if there are none. The text is padded with zeros, and its last byte
is 1 so that the receiver can tell when all of it has arrived.
"""

from __future__ import annotations

import contextlib
import threading
import time
import zlib
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from typing import NamedTuple, NoReturn, Protocol

import torch
import torch.distributed as dist
from torch import Tensor

from fpar._comm.signature import describe_error
from fpar.distributed._groups import Group, Ranks, WaitRecords
from fpar.distributed._monitor import Monitor

_POLL_INTERVAL = timedelta(seconds=0.25)
# The time between probes for dead processes. Each probe leaves behind a receive that never
# completes, so they should not be frequent.
_PROBE_SECONDS = 1.0
_CLOSE_SECONDS = 1.0  # How long `close` waits for the other processes' notices.
_COMPARE_SECONDS = 10.0  # The same, if it needs them for the last checks.
_FOR_EVER = timedelta(days=3650)
_NOTICE_BYTES = 512
_NOTICE_TAG, _PROBE_TAG = 1, 2  # Nothing is ever sent with the probe's tag.
_RESTART_ADVICE = "Call fpar.distributed.init() in every process to start again."
_FAILED, _NO_DIGEST = "!", "-"

Check = tuple[str, str]  # The name of something that must be alike in all processes, and its value.


class _Notice(NamedTuple):
    operations: str
    digest: str
    reason: str


class JobError(RuntimeError):
    """The job has ended because of another process, or of the network."""


class PendingCall(Protocol):
    """A call that the other processes are making too, and so must be told of if it fails."""

    def announce(self, error: BaseException) -> None:
        """Tell the other processes that this one has raised."""


def as_tensor(data: bytearray) -> Tensor:
    """Return a tensor of bytes that shares the memory of `data`."""
    return torch.frombuffer(data, dtype=torch.uint8)


class Connection:
    """This process's connection to the other processes of the job.

    Attributes:
        world: The group of all processes, which also carries the shutdown notices.
        groups: The groups that have been made for the slices of meshes, by their members. One that
            this process is not in is None.
        waits: The records for finding deadlocks, once there are such groups.
        operations: The number of handshakes and transfers that have been started in `world`.
        calls: The number of the latest call. Processes that are in step agree on it.
        pending_call: The channel of a call that is still checking its arguments, if there is one.
        broken: The reason why the connection can no longer be used, or None while it works.
        last_fault: This process's latest error, if it has sent nothing since reporting that.
        unfinished: Operations that nobody waits for any more, held until they complete.
        gradient_orders: For each recent set of parameters, the order in which their gradients
            became ready. The reducer plans its buckets from this.
        kinds_of_call: Those in which the processes have agreed, so that checks may be deferred.
        late_checks: Deferred checks that the next call compares.
    """

    def __init__(self, backend: str, device: torch.device, timeout: float) -> None:
        self.backend, self.device, self.timeout = backend, device, timeout
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self._monitor = None if backend == "gloo" else Monitor()
        world = self._new_group(tuple(range(self.size)))
        assert world is not None
        self.world = world
        self.groups: dict[Ranks, Group | None] = {}
        self.waits: WaitRecords | None = None
        self.operations = self.calls = 0
        self.pending_call: PendingCall | None = None
        self._thread_lock, self._ending = threading.RLock(), threading.Lock()
        self.broken: str | None = None
        self.last_fault: str | None = None
        self.unfinished: list[dist.Work] = []
        self.gradient_orders: dict[str, list[int]] = {}
        self.kinds_of_call: set[int] = set()
        self.late_checks: list[Check] = []
        self._notices = {
            peer: bytearray(_NOTICE_BYTES) for peer in range(self.size) if peer != self.rank
        }
        # The sends and receives of notices, which must be kept alive while they are in flight.
        self._posted: list[dist.Work | None] = [
            dist.irecv(as_tensor(inbox), peer, world.control, _NOTICE_TAG)
            for peer, inbox in self._notices.items()
        ]
        self._listener = None
        if self._monitor is not None:
            receives = dict(zip(self._notices, self._posted))
            self._listener = threading.Thread(
                target=self._listen, args=(receives,), name="fpar-listener", daemon=True
            )
            self._listener.start()

    def _listen(self, receives: dict[int, dist.Work]) -> None:
        """End the job if the next process that is still in it dies, or says that the job failed.

        The processes thus form a ring, round which the news of a failure travels.
        """
        for peer in sorted(receives, key=lambda peer: (peer - self.rank) % self.size):
            with contextlib.suppress(RuntimeError):
                receives[peer].wait(_FOR_EVER)
            notice = _read(self._notices[peer])
            if notice is None or notice.operations == _FAILED:
                return self._fail(notice.reason if notice else _died([peer]))

    def _new_group(self, ranks: Ranks) -> Group | None:
        # The group's own timeout is longer so that ours, which names the process, expires first.
        limit = timedelta(seconds=self.timeout + 10)
        control = data = dist.new_group(list(ranks), limit, "gloo")
        if self.backend != "gloo":
            data = dist.new_group(list(ranks), limit, self.backend)
        if self.rank not in ranks:
            return None
        if self._monitor is not None:
            self._monitor.watch(data)
        return Group(ranks, control, data)

    def prepare_for_groups(self) -> None:
        """Call this before the handshake that precedes `own_groups`."""
        if self.waits is None and self.broken is None:
            self.waits = WaitRecords(self.world.control.get_group_store(), self.rank, self.size)

    def own_groups(self, wanted: Sequence[Ranks]) -> list[Group]:
        """Return those of the wanted groups that this process is in, and make any that are new.

        Every process must ask for the same groups in the same order.
        """
        with self.committed():
            for ranks in wanted:
                if ranks not in self.groups:
                    self.groups[ranks] = self._new_group(ranks)
        return [group for ranks in wanted if (group := self.groups[ranks])]

    def all_groups(self) -> list[Group]:
        return [self.world, *filter(None, self.groups.values())]

    def start(
        self, operation: Callable[..., dist.Work], *args: object, group: dist.ProcessGroup
    ) -> dist.Work:
        """Start a collective of `torch.distributed` without waiting for it."""
        self._check_not_broken()
        self.operations += group is self.world.control or group is self.world.data
        try:
            return operation(*args, group=group, async_op=True)
        finally:
            self._check_not_broken()  # If NCCL was blocked, an abort may be what has released it.

    def _check_not_broken(self) -> None:
        if self.broken is not None:
            raise JobError(f"fpar.distributed: the job has ended: {self.broken}. {_RESTART_ADVICE}")

    def finish(self, work: dist.Work, action: str) -> None:
        """Wait for an operation on the data group. `action` starts the message of any error."""
        if self.backend == "gloo":
            self.wait(work, action)
        else:
            work.wait()  # This only orders the streams. With a timeout it would block the CPU.
            self._check_not_broken()

    def wait(
        self,
        work: dist.Work,
        action: str,
        enough: Callable[[], bool] = bool,
        missing: Callable[[], list[int]] = list,
    ) -> None:
        """Wait for a Gloo operation, and raise `JobError` if a process has gone or time runs out.

        Args:
            action: The start of an error's message.
            enough: Returns True if the data that has arrived so far makes further waiting
                pointless. By default it never does.
            missing: Returns the ranks that have not answered, for the message about a timeout.
        """
        began = probed = time.monotonic()
        while not _completes(work):
            if enough():
                return self.abandon(work)
            now, failure = time.monotonic(), _failure(work)
            reason = None
            if failure is not None or now - probed > _PROBE_SECONDS:
                reason, probed = self._find_dead_peers(), now
            reason = reason or self.shutdown_reason(finished_too=failure is not None) or failure
            reason = reason or self.broken
            if reason is None and now - began > self.timeout:
                who = _names(missing()) or "another process"
                reason = f"{who} did not answer within the timeout of {self.timeout:g} s"
            if reason is not None:
                self.abort_job(action, reason)

    def abandon(self, work: dist.Work) -> None:
        """Keep an operation alive until it completes, without waiting for it."""
        self.unfinished = [w for w in (*self.unfinished, work) if not w.is_completed()]

    def abort_job(self, action: str, reason: str) -> NoReturn:
        """End the job in every process, and raise `JobError` in this one."""
        self._fail(reason)
        raise JobError(f"{action}: {reason}. {_RESTART_ADVICE}")

    @contextlib.contextmanager
    def reserved(self, caller: str) -> Iterator[None]:
        """Reserve the connection for this thread, or raise if another thread is using it.

        Processes pair their messages by order, so two threads must not send at once.
        """
        if not self._thread_lock.acquire(blocking=False):
            raise RuntimeError(
                f"{caller}: another thread of this process is in a call on the job's devices. "
                "Make those calls from one thread, in the same order in every process."
            )
        try:
            yield
        finally:
            self._thread_lock.release()

    @contextlib.contextmanager
    def committed(self) -> Iterator[None]:
        """Enclose code that the other processes rely on, so that an error in it ends the job."""
        try:
            yield
        except BaseException as error:
            self._fail(f"process {self.rank} raised {describe_error(error)}")
            raise

    def shutdown_reason(self, finished_too: bool = False) -> str | None:
        """Return the reason from another process's shutdown notice, or None if there is none.

        A process that left normally, after starting every operation that this one has started,
        holds nothing up. Its notice counts only if `finished_too` is true.
        """
        for done, _, reason in self._arrived():
            if finished_too or done == _FAILED or int(done) < self.operations:
                return reason
        return None

    def _arrived(self) -> list[_Notice]:
        return list(filter(None, map(_read, self._notices.values())))

    def drain(self) -> bool:
        """Wait for the device's transfers, and return whether the job still works after that."""
        if self._monitor is not None and self.broken is None:
            # Nothing could abort a transfer once its group is being destroyed.
            torch.accelerator.synchronize(self.device)
        return self.broken is None

    def close(self, error: BaseException | None = None) -> bool:
        """Leave the job and destroy the groups. `error` is the reason for leaving, if any.

        Returns False if a process that left at the same point had different `late_checks`.
        """
        groups, reason = self.all_groups(), f"process {self.rank} has left the job"
        if fault := self.last_fault if error is None else describe_error(error):
            reason += f" after {fault}"
        compares = self.late_checks and self.broken is None and not fault
        digest = f"{zlib.crc32(repr(self.late_checks).encode()):x}" if compares else _NO_DIGEST
        self._end(own := _Notice(str(self.operations), digest, reason))
        # Closing a socket discards the data that is still in flight, so wait for the others first.
        deadline = time.monotonic() + (_COMPARE_SECONDS if compares else _CLOSE_SECONDS)
        while time.monotonic() < deadline and not all(box[-1] for box in self._notices.values()):
            time.sleep(0.005)
        digests = {n.digest for n in (own, *self._arrived()) if n.operations == own.operations}
        for group in groups:
            for position in (i for i, rank in enumerate(group.ranks) if rank != self.rank):
                # A group cannot be destroyed while it has pending receives. When one receive times
                # out, Gloo cancels them all.
                with contextlib.suppress(RuntimeError):
                    _probe(group, position).wait(timedelta(milliseconds=1))
        if self._monitor is not None and self._listener is not None:
            self._listener.join()  # Its receive has been cancelled too.
            self._monitor.close()
        self._posted, self.unfinished, self.groups, self.waits = [], [], {}, None
        for group in reversed(groups):
            group.destroy()
        return not compares or digests <= {digest, _NO_DIGEST}

    def _fail(self, reason: str) -> None:
        """End the job in every process, unless this one has left it already."""
        self._end(_Notice(_FAILED, _NO_DIGEST, reason))

    def _end(self, notice: _Notice) -> None:
        """Mark the connection as broken and send the shutdown notice, unless already done."""
        with self._ending:
            if self.broken is not None:
                return
            self.broken = notice.reason
            if notice.operations == _FAILED and self._monitor is not None:
                self._monitor.abort(notice.reason)
        text = " ".join(notice).encode(errors="replace")[: _NOTICE_BYTES - 1]
        message = as_tensor(bytearray(text.ljust(_NOTICE_BYTES - 1, b"\0") + b"\1"))
        for peer in self._notices:
            with contextlib.suppress(RuntimeError):
                self._posted.append(self.world.control.send([message], peer, _NOTICE_TAG))

    def _find_dead_peers(self) -> str | None:
        """Return a message naming any processes whose sockets closed without a notice."""
        dead = []
        for peer, inbox in self._notices.items():
            try:
                _probe(self.world, peer)
            except RuntimeError:
                dead += [] if inbox[-1] else [peer]
        return _died(dead) if dead else None


def _read(inbox: bytearray) -> _Notice | None:
    """Return the notice in a receive buffer, if all of it has arrived."""
    if not inbox[-1]:
        return None
    return _Notice(*inbox[:-1].rstrip(b"\0").decode(errors="ignore").split(" ", 2))


def _died(ranks: list[int]) -> str:
    return f"{_names(ranks)} died or lost its connection"


def _probe(group: Group, position: int) -> dist.Work:
    """Post a receive that nothing will match. Gloo raises if that member's socket has closed."""
    return group.control.recv([as_tensor(bytearray(1))], position, _PROBE_TAG)


def _completes(work: dist.Work) -> bool:
    """Wait for up to one poll interval, and return whether the operation has succeeded."""
    try:
        return work.wait(_POLL_INTERVAL)
    except RuntimeError:
        return work.is_completed() and _failure(work) is None


def _failure(work: dist.Work) -> str | None:
    """Return a description of the operation's error, or None if it has not failed."""
    try:
        if work.is_completed():
            work.wait()
    except RuntimeError as error:
        return f"the connection failed ({error!s:.200})"
    return None


def _names(ranks: list[int]) -> str:
    more = f" and {len(ranks) - 8} more" if len(ranks) > 8 else ""
    return ", ".join(f"process {rank}" for rank in ranks[:8]) + more
