"""Before anything moves, every process tells every other what it is about to do.

That handshake is an all-to-all of short rows. Each row has a digest of the action and a little
JSON. A process that has raised sends its error instead, so all stay in step and the job goes on.

A process can still fall out of step, if it raises when the others have already left the call, or in
a later backward. Then nothing says which of their next calls belong together, and pairing the wrong
ones would mix batches. So calls are numbered, and the job ends if the numbers differ.
"""

from __future__ import annotations

import hashlib
import json
import struct
import zlib
from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise, zip_longest
from typing import Any, NamedTuple

import torch.distributed as dist

from fpar._comm.signature import Signature, describe_absence, describe_mismatch
from fpar._lanes.lane import current_lane
from fpar.distributed._codec import loaded_class, qualified_name
from fpar.distributed._connection import Connection, as_tensor

ROW_BYTES = 1024
RETURN = Signature("return")  # The lane's function has ended.
_PREFIX = struct.Struct("<B?8sQQ")  # The fields of `_Row`.
_ROOM = ROW_BYTES - _PREFIX.size - 1  # The last byte marks a row that has arrived.
_READY, _RAISED = 1, 2
_SAME_CALLS = "Every process must make the same calls in the same order, in backward too."

Check = tuple[str, str]  # The name of something that must be alike in all processes, and its value.


class _Row(NamedTuple):
    """The start of what each process sends."""

    kind: int
    more: bool  # Whether some payload did not fit, and follows.
    digest: bytes
    length: int
    calls: int  # The number of the process's latest call.


class _Intent(NamedTuple):
    """What a row's digest stands for. It is sent in full only if the digests differ."""

    caller: str
    number: int
    action: str
    leaves: list[list[Any]]
    checks: list[Any]

    def signature(self) -> Signature:
        return Signature(self.action, tuple(map(tuple, self.leaves)))


class Channel:
    """The handshakes of one call and its backward.

    Attributes:
        checks: Consistency checks. They go with the next handshake, so they need none of their own.
        failure: Makes the call's error, once the processes have been told that it failed.
        before_handshake: Finishes a transfer that the other processes expect first.
    """

    def __init__(self, connection: Connection, caller: str) -> None:
        self.connection, self.caller = connection, caller
        # The number also tells this call's backward from another's.
        self.number = connection.calls = connection.calls + 1
        self.nested = (lane := current_lane()) is not None and lane.call.backend.is_distributed
        self.checks: list[Check] = [("the call", caller)]
        self.failure: Callable[[], BaseException] | None = None
        self.before_handshake: Callable[[], None] | None = None

    def all_gather(self, signature: Signature, value: Any = None) -> list[Any]:
        """Every process's JSON value."""
        with self.connection.reserved(self.caller):
            return self.post(signature, value).result()

    def all_to_all(self, signature: Signature, values: Sequence[Any]) -> list[Any]:
        """Give `values[i]` to process i, and return what each gave to this one."""
        return self._post(signature, list(map(_dumps, values))).result()

    def post(self, signature: Signature, value: Any = None) -> Handshake:
        """Start `all_gather`, without waiting for it."""
        return self._post(signature, [_dumps(value)] * self.connection.size)

    def compare(self, intent: _Intent | None) -> list[Any]:
        """Every process's intent in full, after their digests have differed."""
        return Handshake(self, None, [], [_dumps(intent)] * self.connection.size, _READY).result()

    def announce(self, error: BaseException) -> None:
        """Tell the others that this process has raised, unless they know that the call failed."""
        try:
            self._catch_up()
            notes = [str(note)[:100] for note in getattr(error, "__notes__", ())[:2]]
            kind, text = qualified_name(type(error)), str(error)[:_ROOM]
            while len(report := _dumps([self.caller, kind, text, notes])) > _ROOM and text:
                text = text[: len(text) * 3 // 4]
            self.connection.last_fault = f"{type(error).__name__}: {text}"
            Handshake(self, RETURN, [], [report] * self.connection.size, _RAISED).result()
        except Exception:  # That is the error just announced, which the caller will raise.
            pass

    def _catch_up(self) -> None:
        if self.before_handshake is not None:
            self.before_handshake()
        if self.failure is not None:
            raise self.failure()

    def _post(self, signature: Signature, payloads: list[bytes]) -> Handshake:
        self._catch_up()
        self.connection.last_fault = None
        checks, self.checks = self.checks, []
        return Handshake(self, signature, checks, payloads, _READY)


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
        self._intent: _Intent | None = None
        if signature is not None:
            leaves = list(map(_plain_leaf, signature.leaves))
            self._intent = _Intent(channel.caller, channel.number, signature.action, leaves, checks)
        self._name = channel.caller
        digest = hashlib.blake2b(repr(self._intent).encode(), digest_size=8).digest()
        more = any(len(payload) > _ROOM for payload in payloads)
        rows = b"".join(
            _PREFIX.pack(kind, more, digest, len(p), self._connection.calls)
            + p[:_ROOM].ljust(_ROOM, b"\0")
            + b"\1"
            for p in payloads
        )
        self._inbox = bytearray(len(rows))
        buffers = as_tensor(self._inbox), as_tensor(bytearray(rows))
        self._work = self._connection.start(
            dist.all_to_all_single, *buffers, group=self._connection.control
        )

    def done(self) -> bool:
        return self._work.is_completed()

    def result(self) -> list[Any]:
        """The values, if all processes agree."""
        connection, rows = self._connection, self._arrived()
        if any(row.calls != connection.calls for row in rows):
            connection.abort_job(self._name, self._out_of_step())
        if raisers := self._raisers():
            raise self._fail(_propagated_error(raisers[0], *_loads(self._inline(raisers[0]))))
        digests = [row.digest for row in rows]
        if len(set(digests)) > 1:
            other = next(rank for rank, digest in enumerate(digests) if digest != digests[0])
            details = self._channel.compare(self._intent)
            intents = _Intent(*details[0]), other, _Intent(*details[other])
            raise self._fail(_mismatch(*intents, self._channel.nested))
        if any(row.more for row in rows):
            return list(map(_loads, self._in_full([row.length for row in rows])))
        return [_loads(self._inline(rank)) for rank in range(connection.size)]

    def _arrived(self) -> list[_Row]:
        """The rows, once all are here or one says that its process has raised."""
        with self._connection.committed():
            self._connection.wait(
                self._work, self._name, lambda: bool(self._raisers()), self._missing
            )
        return self._rows()

    def _rows(self) -> list[_Row]:
        starts = range(0, len(self._inbox), ROW_BYTES)
        arrived = (start for start in starts if self._inbox[start + ROW_BYTES - 1])
        return [_Row(*_PREFIX.unpack_from(self._inbox, start)) for start in arrived]

    def _out_of_step(self) -> str:
        reason = "the processes are in different calls, so their results could mix batches"
        for rank in self._raisers()[:1]:
            reason += f", after {_propagated_error(rank, *_loads(self._inline(rank)))()}"
        return reason

    def _fail(self, failure: Callable[[], BaseException]) -> BaseException:
        self._channel.failure = failure
        return failure()

    def _missing(self) -> list[int]:
        return [i for i, mark in enumerate(self._inbox[ROW_BYTES - 1 :: ROW_BYTES]) if not mark]

    def _raisers(self) -> list[int]:
        rows = zip(self._inbox[ROW_BYTES - 1 :: ROW_BYTES], self._inbox[::ROW_BYTES])
        return [rank for rank, (mark, kind) in enumerate(rows) if mark and kind == _RAISED]

    def _inline(self, rank: int) -> bytearray:
        length = _PREFIX.unpack_from(self._inbox, rank * ROW_BYTES)[3]
        start = rank * ROW_BYTES + _PREFIX.size
        return self._inbox[start : start + length]

    def _in_full(self, lengths: Sequence[int]) -> list[bytearray]:
        connection = self._connection
        with connection.committed():
            inbox, outbox = bytearray(sum(lengths)), bytearray().join(self._payloads)
            sizes = list(lengths), list(map(len, self._payloads))
            arguments = as_tensor(inbox), as_tensor(outbox), *sizes
            connection.wait(
                connection.start(dist.all_to_all_single, *arguments, group=connection.control),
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


def _propagated_error(
    rank: int, caller: str, kind: str, text: str, notes: list[str]
) -> Callable[[], BaseException]:
    """A function that makes this process's copy of another process's exception.

    The copy has the original's type if that is loaded here and can show the message.
    """
    message = f"{caller}: process {rank} raised {kind.rpartition(':')[2]}: {text}"

    def build() -> BaseException:
        error: Any = RuntimeError(message)
        if (cls := loaded_class(kind)) is not None and issubclass(cls, Exception):
            try:
                instance = cls.__new__(cls)
                instance.args = (message,)
                error = instance if f"process {rank} raised" in str(instance) else error
            except Exception:  # It needs what its constructor would have set.
                pass
        error.__notes__, error.raised_in_process = list(notes), rank
        return error

    return build


def _mismatch(
    first: _Intent, rank: int, other: _Intent, nested: bool
) -> Callable[[], BaseException]:
    caller, ours, theirs = first.caller, first.signature(), other.signature()
    same_call = (caller, first.number) == (other.caller, other.number)
    if same_call:
        for a, b in zip_longest(first.checks, other.checks, fillvalue=["", ""]):
            if a != b and (ours == theirs or a[0] == b[0]):
                return lambda: ValueError(_unlike(caller, a, rank, b, nested))
    if not same_call:
        another = "another call of " if caller == other.caller else ""
        message = (
            f"{caller}: process 0 is in {_doing(caller, ours)}, but process {rank} is in "
            f"{another}{_doing(other.caller, theirs)}. {_SAME_CALLS}"
        )
    elif RETURN in (ours, theirs):
        sides = (rank, theirs, 0) if ours == RETURN else (0, ours, rank)
        message = describe_absence(*sides, None)
    else:
        message = describe_mismatch(0, ours, rank, theirs)
    return lambda: RuntimeError(message)


def _doing(caller: str, signature: Signature) -> str:
    return caller if signature == RETURN else f"{caller} (at {signature.action})"


def _unlike(caller: str, ours: list[str], rank: int, theirs: list[str], nested: bool) -> str:
    if ours[0] == theirs[0]:
        sides = f"{ours[0]} is {ours[1]:.200} in process 0, but {theirs[1]:.200} in process {rank}"
    else:
        sides = f"process 0 has {ours[0] or 'no more'}, but process {rank} has "
        sides += theirs[0] or "no more"
    if nested:
        return (
            f"{caller}: {sides}. This call is inside a lane of the job, yet it runs on the job's "
            "devices too, and a job has only one axis. To split a lane's own values again, pass "
            'devices of this process, such as fpar.devices("cpu", 2).'
        )
    return (
        f"{caller}: {sides}. Every process must pass the same arguments. Seed them alike, or send "
        "process 0's with fpar.replicate; for a process's own rows, use fpar.distributed.local."
    )
