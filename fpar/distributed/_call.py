"""What a job keeps about one call, from its first message to its last."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fpar import _alerts as alerts
from fpar._comm.signature import Signature
from fpar._partition.argument import Argument
from fpar._torch.random import Seeds
from fpar._torch.transforms import untransformed
from fpar.distributed import _fingerprint as fingerprint
from fpar.distributed._closures import Boundary
from fpar.distributed._connection import Connection
from fpar.distributed._engine import EffectTokens
from fpar.distributed._failures import RETURN
from fpar.distributed._groups import Ranks
from fpar.distributed._handshake import Channel


class CallState:
    """The state that a call's back end shares with any subset of it.

    Attributes:
        from_first_process: The arguments' values may differ, and those of process 0 count.
        runs_lanes: Whether the call runs a user's function, rather than only moving tensors.
        has_slices: Whether its lanes may have collectives in which only some processes take part.
        more_slices: The groups that it needs besides those of the lanes that run.
        report: JSON that is sent when the lanes finish, so that it needs no message of its own.
        reports: After that, every process's report.
    """

    def __init__(
        self,
        connection: Connection,
        caller: str,
        arguments: Sequence[Argument],
        from_first_process: bool,
    ) -> None:
        with connection.reserved(caller):
            self.channel = connection.pending_call = Channel(connection, caller)
        self.arguments, self.from_first_process = arguments, from_first_process
        found = fingerprint.Fingerprints(connection, caller, arguments, not from_first_process)
        self.channel.checks += found.checks
        self.channel.on_agreement = found.note_agreement
        self._earlier_downloads = alerts.of_job.handshakes  # Their highest number.
        self.tokens, self.boundary = EffectTokens(), Boundary(caller)
        self.move_numbers = itertools.count(1)
        self.runs_lanes = self.has_slices = False
        self.more_slices: Sequence[Ranks] = ()
        self.report: dict[str, Any] = {}
        self.reports: list[dict[str, Any]] = []
        self._entered, self._reservation = 0, contextlib.ExitStack()

    def expect(self, what: str, value: object) -> None:
        """Check, with the next message, that every process has the same value."""
        self.channel.checks.append((what, repr(value)))

    def enter(self) -> None:
        """Reserve the connection, and take up the checks that earlier calls have deferred.

        A call may be entered several times.
        """
        if self._entered:
            self._entered += 1
            return
        connection = self.channel.connection
        self._reservation.enter_context(connection.reserved(self.channel.caller))
        connection.pending_call, self._entered = None, 1
        try:
            alerts.of_job.deliver(self._earlier_downloads)
        except BaseException as error:
            self.exit(error)
            raise
        self.channel.checks[:0] = connection.late_checks

    def exit(self, error: BaseException | None) -> None:
        """At the last exit, tell the other processes of an error, or make any remaining checks."""
        self._entered -= 1
        if self._entered:
            return
        self.arguments, self.boundary.given, self.runs_lanes = (), [], False
        self.channel.status.in_lanes = False
        self.tokens.close()
        with self._reservation:
            if error is not None:
                self.channel.announce(error)
            elif self.channel.checks:
                self.channel.all_gather(RETURN)

    def start_lanes(self, slices: Sequence[Ranks], seeds: Seeds | None) -> None:
        """Get ready to run the user's function, given the groups that its collectives may need.

        `seeds` is as in `Backend.communicators`.
        """
        channel, connection = self.channel, self.channel.connection
        slices = list(dict.fromkeys([*slices, *self.more_slices]))
        if slices:
            connection.prepare_for_groups()
        for argument in self.arguments if seeds else ():
            for position in argument.plan.generators:
                state = fingerprint.checksums([argument.leaves[position].get_state()])
                self.expect(f"the state of {argument.path(position)}", state)
        if slices or seeds:  # A group can be made, or told of an error, only if all have it.
            first, *_ = channel.all_gather(Signature("starting the lanes"), seeds and seeds.base())
            channel.status.open = list(
                dict.fromkeys(channel.status.open + connection.own_groups(slices))
            )
            if seeds:
                seeds.replace_base(first)
        self.has_slices, channel.status.in_lanes = bool(slices), True
        self.runs_lanes, self._random_state = True, _random_state()

    def finish_lanes(self, flags: set[str]) -> set[str]:
        """The one exchange at the end of the lanes' functions. It returns every process's flags."""
        with untransformed():
            drew = not torch.equal(self._random_state, _random_state())
        notes = self.channel.all_gather(RETURN, [drew, self.report, sorted(flags)])
        draws, reports, each_flags = zip(*notes)
        self.reports = list(reports)
        if any(draws) and not drew:  # Or the processes would shuffle the next epoch differently.
            Seeds().advance_caller()
        alerts.of_job.deliver(self._earlier_downloads)  # More may be known to have arrived.
        return flags.union(*each_flags)


def _random_state() -> Tensor:
    with untransformed():
        return torch.default_generator.get_state()
