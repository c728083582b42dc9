"""Before anything moves, every process tells every other what it is about to do.

That handshake is an all-to-all of short rows. Each row has a digest of the action and a little
JSON. A process that has raised sends its error instead, so all stay in step and the job goes on.

A process can still fall out of step, if it raises when the others have already left the call, or in
a later backward. Then nothing says which of their next calls belong together, and pairing the wrong
ones would mix batches. So calls are numbered, and the job ends if the numbers differ.

On a mesh, a call has a channel for each slice that the process is in. When it fails, the process
sends the error in every channel that has not had one yet. So each channel ends with one handshake
that has an error in it, and its members are still in step for the next call.
"""

from __future__ import annotations

import hashlib
import json
import struct
import zlib
from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import torch.distributed as dist

from fpar import _alerts as alerts
from fpar._comm.signature import Signature
from fpar._lanes.lane import current_lane
from fpar.distributed._connection import Check, Connection, as_tensor
from fpar.distributed._failures import (
    RETURN,
    Failure,
    Intent,
    deadlock,
    mismatch,
    propagated_error,
    report_of,
)
from fpar.distributed._groups import Group

ROW_BYTES = 1024
_PREFIX = struct.Struct("<B?8sQQQ")  # The fields of `_Row`.
_ROOM = ROW_BYTES - _PREFIX.size - 1  # The last byte marks a row that has arrived.
_READY, _RAISED, _ASKING = 1, 2, 3


class _Row(NamedTuple):
    """The start of what each process sends."""

    kind: int
    more: bool  # Whether some payload did not fit, and follows.
    digest: bytes
    length: int
    calls: int  # The number of the process's latest call.
    downloads: int  # How far its downloads have arrived: see `JobDownloads`.


class _Status:
    """What the channels of one call share.

    Attributes:
        failure: Makes the call's error, once the processes have been told that it failed.
        open: The groups in which no handshake of this call has had an error.
        in_lanes: Whether the user's function is running, perhaps with threads of its own.
    """

    def __init__(self, connection: Connection) -> None:
        # The number also tells this call's backward from another's.
        self.number = connection.calls = connection.calls + 1
        self.nested = (lane := current_lane()) is not None and lane.call.backend.is_distributed
        self.failure: Failure | None = None
        self.open = [connection.world]
        self.in_lanes = False


class Channel:
    """The handshakes of one call and its backward, in one group.

    Args:
        group: By default that of all processes.
        status: That of the call, if this is not its first channel.

    Attributes:
        checks: Consistency checks. They go with the next handshake, so they need none of their own.
        on_agreement: Called once, when the first of those checks have passed.
        before_handshake: Finishes a transfer that the other processes expect first.
    """

    def __init__(
        self,
        connection: Connection,
        caller: str,
        group: Group | None = None,
        status: _Status | None = None,
    ) -> None:
        self.connection, self.caller, self.group = connection, caller, group or connection.world
        self.status = status or _Status(connection)
        self.checks: list[Check] = [] if status else [("the call", caller)]
        self.on_agreement: Callable[[], None] | None = None
        self.before_handshake: Callable[[], None] | None = None

    def for_group(self, group: Group) -> Channel:
        """The same call's channel in another group."""
        return Channel(self.connection, self.caller, group, self.status)

    def all_gather(self, signature: Signature, value: Any = None) -> list[Any]:
        """Every member's JSON value."""
        if self.status.in_lanes:  # The call has reserved the connection for them.
            return self.post(signature, value).result()
        with self.connection.reserved(self.caller):
            return self.post(signature, value).result()

    def all_to_all(self, signature: Signature, values: Sequence[Any]) -> list[Any]:
        """Give `values[i]` to member i, and return what each gave to this one."""
        return self._post(signature, list(map(_dumps, values))).result()

    def ask(self, signature: Signature, value: Any) -> list[Any] | None:
        """`all_gather` for a question that only some members may have, or None if not all do.

        The others are then at their next handshake, which they repeat.
        """
        payloads = [_dumps(value)] * len(self.group.ranks)
        return self._post(signature, payloads, _ASKING).result() or None

    def post(self, signature: Signature, value: Any = None) -> Handshake:
        """Start `all_gather`, without waiting for it."""
        return self._post(signature, [_dumps(value)] * len(self.group.ranks))

    def compare(self, intent: Intent | None) -> list[Any]:
        """Every member's intent in full, after their digests have differed."""
        return Handshake(self, None, [], [_dumps(intent)] * len(self.group.ranks), _READY).result()

    def announce(self, error: BaseException) -> None:
        """Tell the others that this process has raised, unless they know that the call failed."""
        try:
            self._catch_up()
            report = self._report(error)
            self.connection.last_fault = f"{type(error).__name__}: {report[3]}"
            self._spread(report, [group for group in self.status.open if group is not self.group])
            Handshake(self, RETURN, [], [_dumps(report)] * len(self.group.ranks), _RAISED).result()
        except Exception:  # That is the error just announced, which the caller will raise.
            pass

    def fail(self, failure: Failure, report: list[Any] | None = None) -> BaseException:
        """Note that a handshake in this group has failed, tell the other groups, and return why.

        Args:
            report: The other process's report, if that is where the error comes from.
        """
        self.status.failure, error = failure, failure()
        self.status.open = [group for group in self.status.open if group is not self.group]
        if self.status.open:
            self._spread(report or self._report(error), self.status.open)
        return error

    def _report(self, error: BaseException) -> list[Any]:
        """The error as JSON that fits in a row."""
        report = report_of(self.connection.rank, self.caller, error, _ROOM)
        while len(_dumps(report)) > _ROOM and report[3]:
            report[3] = report[3][: len(report[3]) * 3 // 4]
        return report

    def _spread(self, report: list[Any], groups: list[Group]) -> None:
        """Send a report in each of the groups, without waiting for their members."""
        self.status.open = [group for group in self.status.open if group not in groups]
        for group in groups:
            payloads = [_dumps(report)] * len(group.ranks)
            Handshake(self.for_group(group), RETURN, [], payloads, _RAISED).abandon()

    def _catch_up(self) -> None:
        if self.before_handshake is not None:
            self.before_handshake()
        if self.status.failure is not None:
            raise self.status.failure()

    def _post(self, signature: Signature, payloads: list[bytes], kind: int = _READY) -> Handshake:
        self._catch_up()
        self.connection.last_fault = None
        checks, self.checks = self.checks, []
        return Handshake(self, signature, checks, payloads, kind)


class Handshake:
    """A handshake that has been started."""

    def __init__(
        self,
        channel: Channel,
        signature: Signature | None,  # None if all processes are known to agree.
        checks: list[Check],
        payloads: list[bytes],
        kind: int,
    ) -> None:
        self._channel, self._connection, self._payloads = channel, channel.connection, payloads
        self._intent: Intent | None = None
        if signature is not None:
            leaves = list(map(_plain_leaf, signature.leaves))
            self._intent = Intent(
                channel.caller, channel.status.number, signature.action, leaves, checks
            )
        self._name, self._group = channel.caller, channel.group
        self._cycle: list[tuple[int, str]] = []  # Any processes that wait for each other.
        digest = hashlib.blake2b(repr(self._intent).encode(), digest_size=8).digest()
        more = any(len(payload) > _ROOM for payload in payloads)
        self._kind, self._is_of_job = kind, self._group is self._connection.world
        downloads = alerts.of_job.arrived_here() if self._is_of_job and kind != _RAISED else 0
        self._outbox = bytearray().join(
            _PREFIX.pack(kind, more, digest, len(p), self._connection.calls, downloads)
            + p[:_ROOM].ljust(_ROOM, b"\0")
            + b"\1"
            for p in payloads
        )
        self._start()

    def _start(self) -> None:
        self._inbox = bytearray(len(self._outbox))
        buffers = as_tensor(self._inbox), as_tensor(self._outbox)
        self._work = self._connection.start(
            dist.all_to_all_single, *buffers, group=self._group.control
        )
        self._group.handshakes += 1
        alerts.of_job.handshakes += self._is_of_job

    def done(self) -> bool:
        return self._work.is_completed()

    def abandon(self) -> None:
        self._connection.abandon(self._work)

    def result(self) -> list[Any]:
        """The values, if all members agree. It is empty if only some of them were asking."""
        channel, connection, rows = self._channel, self._connection, self._arrived()
        if any(row.calls != connection.calls for row in rows):
            connection.abort_job(self._name, self._out_of_step())
        if raisers := self._raisers():
            report = _loads(self._inline(raisers[0]))
            raise channel.fail(propagated_error(*report), report)
        if self._cycle:
            raise channel.fail(deadlock(self._cycle))
        if len({row.kind for row in rows}) > 1:
            if self._kind == _ASKING:
                channel.checks[:0] = self._intent.checks if self._intent else ()  # None was made.
                return []
            self._start()
            return self.result()
        digests, ranks = [row.digest for row in rows], self._group.ranks
        if self._is_of_job and self._intent is not None:
            self._note_comparison(rows, agreed=len(set(digests)) == 1)
        if len(set(digests)) > 1:
            other = next(i for i, digest in enumerate(digests) if digest != digests[0])
            details = channel.compare(self._intent)
            sides = ranks[0], Intent(*details[0]), ranks[other], Intent(*details[other])
            raise channel.fail(mismatch(*sides, channel.status.nested))
        if any(row.more for row in rows):
            return list(map(_loads, self._in_full([row.length for row in rows])))
        return [_loads(self._inline(i)) for i in range(len(ranks))]

    def _note_comparison(self, rows: list[_Row], agreed: bool) -> None:
        """Update the deferred checks. Every process of the job does so at the same handshake."""
        channel = self._channel
        alerts.of_job.arrived_everywhere = min(row.downloads for row in rows)
        on_agreement, channel.on_agreement = channel.on_agreement, None
        if on_agreement is not None:
            self._connection.late_checks = []
            if agreed:
                on_agreement()

    def _arrived(self) -> list[_Row]:
        """The rows, once all are here, one says that its process has raised, or one never can."""
        with self._connection.committed():
            self._connection.wait(self._work, self._name, self._is_hopeless, self._missing)
        return self._rows()

    def _is_hopeless(self) -> bool:
        connection = self._connection
        if self._raisers():
            return True
        if connection.waits is not None and self._intent is not None:
            groups = connection.all_groups()
            self._cycle = connection.waits.find_deadlock(self._group, self._intent.action, groups)
        return bool(self._cycle)

    def _rows(self) -> list[_Row]:
        starts = range(0, len(self._inbox), ROW_BYTES)
        arrived = (start for start in starts if self._inbox[start + ROW_BYTES - 1])
        return [_Row(*_PREFIX.unpack_from(self._inbox, start)) for start in arrived]

    def _out_of_step(self) -> str:
        reason = "the processes are in different calls, so their results could mix batches"
        for member in self._raisers()[:1]:
            reason += f", after {propagated_error(*_loads(self._inline(member)))()}"
        return reason

    def _missing(self) -> list[int]:
        marks = self._inbox[ROW_BYTES - 1 :: ROW_BYTES]
        return [rank for rank, mark in zip(self._group.ranks, marks) if not mark]

    def _raisers(self) -> list[int]:
        rows = zip(self._inbox[ROW_BYTES - 1 :: ROW_BYTES], self._inbox[::ROW_BYTES])
        return [i for i, (mark, kind) in enumerate(rows) if mark and kind == _RAISED]

    def _inline(self, member: int) -> bytearray:
        length = _PREFIX.unpack_from(self._inbox, member * ROW_BYTES)[3]
        start = member * ROW_BYTES + _PREFIX.size
        return self._inbox[start : start + length]

    def _in_full(self, lengths: Sequence[int]) -> list[bytearray]:
        connection = self._connection
        with connection.committed():
            inbox, outbox = bytearray(sum(lengths)), bytearray().join(self._payloads)
            sizes = list(lengths), list(map(len, self._payloads))
            arguments = as_tensor(inbox), as_tensor(outbox), *sizes
            connection.wait(
                connection.start(dist.all_to_all_single, *arguments, group=self._group.control),
                self._name,
            )
        return [inbox[start:stop] for start, stop in pairwise(accumulate(lengths, initial=0))]


def _dumps(value: Any) -> bytes:
    text = json.dumps(value, separators=(",", ":")).encode()
    return text if len(text) <= _ROOM else b"z" + zlib.compress(text, 1)


def _loads(data: bytearray) -> Any:
    return json.loads(zlib.decompress(data[1:]) if data.startswith(b"z") else data)


def _plain_leaf(leaf: tuple[Any, ...]) -> list[Any]:
    return [list(part) if isinstance(part, tuple) else str(part) for part in leaf]
