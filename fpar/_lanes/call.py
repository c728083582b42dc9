"""One call of a map: deliver the arguments, run the lanes, and update the Modules they used."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from types import TracebackType
from typing import Any, TypeVar

import torch
from typing_extensions import Self

from fpar import _alerts as alerts
from fpar._comm.backend import Backend
from fpar._lanes.lane import Lane, current_lane
from fpar._lanes.lock import FREE
from fpar._lanes.run import Run
from fpar._lanes.shared import SharedTensors, shared_tensors
from fpar._lanes.state.merge import merge
from fpar._lanes.state.table import StateTable
from fpar._partition.argument import Argument
from fpar._partition.delivery import Delivery
from fpar._partition.options import Sizes, plan_sizes
from fpar._spans import span
from fpar._torch import transforms
from fpar._torch.context import jit_tracing, outside_checkpoint
from fpar._torch.patches.setup import prepare
from fpar._torch.random import SplitGenerators

T = TypeVar("T")

_HAS_STATE = "a lane has copies of a Module's tensors"


class Call:
    """A context in which lanes run once. Modules are updated only if it ends without an error.

    Args:
        arguments: The arguments of the user's function.
        batch: The one among `arguments` that has the rows.
        sizes: The user's option of that name.
        skip_idle: Leave out the lanes that would get no rows, unless they hold pieces of a weight.
        keywords: The one among `arguments` that has the keyword arguments. It comes last.

    Attributes:
        backend: The back end of the lanes that run, which leaves out the idle ones.
        active: The user's numbers for those lanes, if any lane is idle.
        parent: The lane that makes this call, if it is nested in another.
        depth: How many torch.func transforms enclose the call.
        differentiable: Whether a backward outside this call may come through it.
        deliveries: Each argument as the lanes get it.
        args: For each lane, the positional arguments of its function.
        flags: What this process asks to have done after the lanes. After `run`, what any asks.
        used_collectives: After `run`, whether the lanes exchanged any tensors.
        no_collectives: The reason why collectives cannot be used, if they cannot.
        micro_batches: Whether a lane calls the user's function more than once.
        sums_losses: Whether the lanes' losses are added up, rather than averaged.
        state: The lanes' copies of Module state, once a lane has called a Module.
    """

    active: list[int] | None = None
    used_collectives = False
    no_collectives: str | None = None
    micro_batches = False
    sums_losses = False
    state: StateTable | None = None
    _rows: list[int] | None = None

    def __init__(
        self,
        backend: Backend,
        arguments: Sequence[Argument],
        batch: Argument | None = None,
        sizes: Sizes | None = None,
        *,
        skip_idle: bool = False,
        axis_name: Hashable = None,
        keywords: Argument | None = None,
    ) -> None:
        prepare()
        if jit_tracing():
            raise RuntimeError(
                f"{backend.caller}: torch.jit.trace follows one thread, and would take the other "
                "lanes' results for constants. Trace the function itself."
            )
        self.backend, self.arguments, self.axis_name = backend, arguments, axis_name
        self._uncounted, self._keywords = batch, keywords
        # Resident rows are counted only when they are needed. In a job that is always, because
        # counting takes a message, which a lane could not send by itself later on.
        needs_rows = skip_idle or sizes is not None or backend.is_distributed
        if batch is not None and (needs_rows or batch.plan.rows is not None):
            self._rows, self._uncounted = plan_sizes(batch, backend, sizes, strict=skip_idle), None
            if skip_idle and not (all(self._rows) if self._rows else batch.plan.resident):
                self._skip_idle_lanes(batch)
        self.generators = SplitGenerators(len(self.backend.devices))
        self.parent, self.depth = current_lane(), transforms.depth()
        self.differentiable = torch.is_grad_enabled()
        self.flags: set[str] = set()

    def _skip_idle_lanes(self, batch: Argument) -> None:
        if not any(other.has_pieces() for other in self.arguments if other is not batch):
            rows = self._rows
            self.active = [i for i, count in enumerate(rows or ()) if count] or [0]
            self._rows = rows and [rows[i] for i in self.active]
            self.backend = self.backend.subset(self.active)

    @property
    def rows(self) -> list[int] | None:
        """The number of rows in each lane, if that is known."""
        if (batch := self._uncounted) is not None:
            self._rows = plan_sizes(batch, self.backend, None, strict=False)
            self._uncounted = None
        return self._rows

    def known_rows(self, purpose: str) -> list[int]:
        """`rows`, or an error which says that `purpose` needs them."""
        if (rows := self.rows) is None:
            raise ValueError(
                f"{self.backend.caller}: {purpose} needs each lane's number of rows, but no "
                "argument is split, and there are no Shards that agree on it. Pass None in "
                "in_dims for those that are not batch data."
            )
        return rows

    def __enter__(self) -> Self:
        backend = self.backend.__enter__()
        self.deliveries: list[Delivery] = []
        try:
            if alerts.pending and self.parent is None:
                alerts.report_finished()
            with span("move", "scatter"):
                for argument in self.arguments:
                    delivery = Delivery(argument, backend, self._rows, self.active, self.generators)
                    self.deliveries.append(delivery)
        except BaseException as error:
            backend.__exit__(type(error), error, error.__traceback__)
            raise
        self.args: dict[int, tuple[Any, ...]]
        if self.arguments and self.arguments[0].fields:
            self.args = self.deliveries[0].trees
        else:
            trees = [d.trees.values() for d in self.deliveries if d.argument is not self._keywords]
            self.args = dict(zip(backend.places, zip(*trees)))
        return self

    def with_keywords(self, fn: Callable[..., T], lane: int) -> Callable[..., T]:
        """`fn` with the lane's keyword arguments bound to it."""
        if self._keywords is None:
            return fn
        return functools.partial(fn, **self.deliveries[-1].trees[lane])

    def run(self, work: Callable[[Lane], T]) -> dict[int, T]:
        """Call `work(lane)` for each of this process's lanes, all at once."""
        backend, lanes = self.backend, []
        shared: list[SharedTensors] = []
        for delivery in self.deliveries:
            if delivery.argument.plan.shared:
                shared += shared_tensors(delivery, backend)
        lock_statuses = dict.fromkeys(backend.places, FREE)
        for (index, place), communicator in zip(backend.places.items(), backend.communicators()):
            lanes.append(lane := Lane(self, index, place, lock_statuses))
            lane.communicator = communicator
        run = Run(backend, lanes, work).results
        results = run() if len(backend.devices) == 1 else outside_checkpoint(run)
        if self.state is not None and self.state.entries:
            self.flags.add(_HAS_STATE)
        self.flags = backend.finish(self.flags)
        self.used_collectives = lanes[0].communicator.sequence_number > 0
        for tensors in shared:
            tensors.check_unchanged(self.state)
        return dict(zip(backend.places, results))

    def open_state(self) -> StateTable:
        if self.state is not None:
            return self.state
        table = StateTable(self.backend, self.deliveries, self.parent)
        return vars(self).setdefault("state", table)  # Lanes that ask at once get the same one.

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        try:
            if error is None and (self.state is not None or _HAS_STATE in self.flags):
                self._update_modules(self.open_state())
        except BaseException as failure:
            kind, error, traceback = type(failure), failure, failure.__traceback__
            raise
        finally:
            if error is not None and self.state is not None:
                self.state.roll_back()
            self.backend.__exit__(kind, error, traceback)
            if not isinstance(error, KeyboardInterrupt):  # After one, a lane may still be running.
                # An autograd graph may keep this call alive, but should not keep its tensors.
                del self.arguments, self.deliveries, self.args
                self.state = self._uncounted = self._keywords = None
            error = traceback = None  # They lead back to this frame.

    def _update_modules(self, table: StateTable) -> None:
        table.races.check(self.backend.caller, table.undo)
        table.has_entries_in_any_process = _HAS_STATE in self.flags
        if table.has_entries_in_any_process or table.snapshots or table.dropped:
            merge(table, self.rows, self.micro_batches)
        for change in table.on_success:
            change()
        if table.undo and self.parent is not None:
            outer = self.parent.module_state.table.undo
            outer.update(table.undo | outer)
