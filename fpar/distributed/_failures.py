"""The errors for a handshake that has failed: in another process, by a mismatch, or for ever."""

from __future__ import annotations

from collections.abc import Callable
from itertools import pairwise, zip_longest
from typing import Any, NamedTuple

from fpar._comm.signature import Signature, describe_absence, describe_deadlock, describe_mismatch
from fpar.distributed._codec import loaded_class, qualified_name

RETURN = Signature("return")  # The lane's function has ended.
_SAME_CALLS = "Every process must make the same calls in the same order, in backward too."
SAME_ARGUMENTS = (
    "Every process must pass the same arguments. Seed them alike, or send process 0's with "
    "fpar.replicate; for a process's own rows, use fpar.distributed.local."
)

Failure = Callable[[], BaseException]  # It makes a new exception each time that one is raised.


class Intent(NamedTuple):
    """What the digest in a handshake stands for. It is sent in full only if the digests differ."""

    caller: str
    number: int
    action: str
    leaves: list[list[Any]]
    checks: list[Any]

    def signature(self) -> Signature:
        return Signature(self.action, tuple(map(tuple, self.leaves)))


def report_of(rank: int, caller: str, error: BaseException, limit: int) -> list[Any]:
    """The arguments of `propagated_error` for this error, with at most `limit` characters of it."""
    notes = [str(note)[:100] for note in getattr(error, "__notes__", ())[:2]]
    return [rank, caller, qualified_name(type(error)), str(error)[:limit], notes]


def deadlock(cycle: list[tuple[int, str]]) -> Failure:
    """The error for processes that each wait for the next, given their ranks and actions."""
    message = describe_deadlock(cycle)
    for (waiter, action), (absent, other) in pairwise(cycle):
        if other == RETURN.action:
            message = describe_absence(waiter, Signature(action), absent, None)
    return lambda: RuntimeError(message)


def propagated_error(rank: int, caller: str, kind: str, text: str, notes: list[str]) -> Failure:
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


def mismatch(lowest: int, first: Intent, rank: int, other: Intent, nested: bool) -> Failure:
    """The error for two processes whose intents differ."""
    caller, ours, theirs = first.caller, first.signature(), other.signature()
    same_call = (caller, first.number) == (other.caller, other.number)
    if same_call:
        for a, b in zip_longest(first.checks, other.checks, fillvalue=["", ""]):
            if a != b and (ours == theirs or a[0] == b[0]):
                return lambda: ValueError(_unlike(caller, a, rank, b, nested))
    if not same_call:
        another = "another call of " if caller == other.caller else ""
        message = (
            f"{caller}: process {lowest} is in {_doing(caller, ours)}, but process {rank} is in "
            f"{another}{_doing(other.caller, theirs)}. {_SAME_CALLS}"
        )
    elif RETURN in (ours, theirs):
        sides = (rank, theirs, lowest) if ours == RETURN else (lowest, ours, rank)
        message = describe_absence(*sides, None)
    else:
        message = describe_mismatch(lowest, ours, rank, theirs)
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
            "devices too, which have only one axis. For more, make one call on a fpar.Mesh. To "
            "split a lane's own values again, pass devices of this process, such as "
            'fpar.devices("cpu", 2).'
        )
    return f"{caller}: {sides}. {SAME_ARGUMENTS}"
