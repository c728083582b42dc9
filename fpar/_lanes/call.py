"""One call of a map: deliver the arguments, run the lanes, and settle what they leave behind."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from typing_extensions import Self

from fpar import _alerts as alerts
from fpar._comm.backend import Backend
from fpar._lanes.lane import Lane, current_lane
from fpar._lanes.run import Run
from fpar._lanes.state.arguments import Delivered
from fpar._lanes.state.merge import merge
from fpar._lanes.state.table import StateTable
from fpar._partition.argument import Argument
from fpar._partition.delivery import Delivery
from fpar._partition.options import plan_sizes
from fpar._spans import span
from fpar._threads.ownership import GraphOwners
from fpar._torch import transforms
from fpar._torch.context import jit_tracing, outside_checkpoint
from fpar._torch.patches.setup import prepare
from fpar._torch.random import SplitGenerators
from fpar._trees.mapping import tree_leaves
from fpar._trees.structure import Structure


class Call:
    """A context in which lanes run once. Modules are updated only if it ends without an error.

    Args:
        batch: The argument that has the rows.
        skip_idle: Leave out the lanes that would get no rows, unless they hold pieces of a weight.
        keywords: The one among `arguments` that has the keyword arguments. It comes last.
    """

    active: list[int] | None = None  # The original numbers of the lanes, if any is idle.
    no_collectives: str | None = None  # The reason, if they cannot be used.
    collectives = 0  # How many a lane made.
    micro_batches = False  # Whether a lane calls the user's function more than once.
    sums_losses = False  # Whether the lanes' losses are added up, rather than averaged.
    state: StateTable | None = None  # Once a lane has called a Module.
    _rows: list[int] | None = None
    _others: tuple[Delivered, ...] = ()
    _owners: GraphOwners | None = None

    def __init__(
        self,
        backend: Backend,
        arguments: Sequence[Argument],
        batch: Argument | None = None,
        sizes: Any = None,
        *,
        skip_idle: bool = False,
        axis_name: Any = None,
        keywords: Argument | None = None,
    ) -> None:
        prepare()
        if jit_tracing():
            raise RuntimeError(
                f"{backend.caller}: torch.jit.trace follows one thread, and would take the other "
                "lanes' results for constants. Trace the function itself."
            )
        # Counting resident rows walks their trees, so it waits for a need. Processes cannot wait.
        remote = len(backend.places) < len(backend.devices)
        if batch and (batch.split or skip_idle or sizes is not None or remote):
            rows = plan_sizes(batch, backend, sizes, strict=skip_idle)
            idle = skip_idle and not (all(rows) if rows else batch.resident)
            if idle and not any(other.has_pieces() for other in arguments if other is not batch):
                self.active = [i for i, count in enumerate(rows or ()) if count] or [0]
                rows, backend = rows and [rows[i] for i in self.active], backend.subset(self.active)
            batch, self._rows = None, rows
        self.arguments, self.axis_name, self._batch = arguments, axis_name, batch
        self._keywords = keywords
        self.backend, self.peers = backend, backend.peers()
        self.generators = SplitGenerators(len(backend.devices))
        self.parent = current_lane()
        self.depth = transforms.depth()  # How many transforms enclose the call.
        # Whether a backward outside this call may come through it.
        self.differentiable = torch.is_grad_enabled()

    @property
    def rows(self) -> list[int] | None:
        """The rows of each lane, if that is known."""
        if (batch := self._batch) is not None:
            self._rows = plan_sizes(batch, self.backend, None, strict=False)
            self._batch = None
        return self._rows

    def __enter__(self) -> Self:
        backend = self.backend.__enter__()
        self.deliveries: list[Delivery] = []
        try:
            if alerts.pending and self.parent is None:
                alerts.report_finished()
            with span("move", "scatter"):
                for argument in self.arguments:
                    self.deliveries.append(
                        Delivery(
                            argument, backend, self._rows, self.active, generators=self.generators
                        )
                    )
        except BaseException as error:
            backend.__exit__(type(error), error, error.__traceback__)
            raise
        # For each lane, the tuple that its function is called with. One argument may be all of it.
        self.args: dict[int, Any]
        if self.arguments and self.arguments[0].fields:
            self.args = self.deliveries[0].trees
        else:
            positional = [
                d.trees.values() for d in self.deliveries if d.argument is not self._keywords
            ]
            self.args = dict(zip(backend.places, zip(*positional)))
        return self

    def with_keywords(self, fn: Callable[..., Any], lane: int) -> Callable[..., Any]:
        """`fn` with the lane's keyword arguments bound to it."""
        if self._keywords is None:
            return fn
        return functools.partial(fn, **self.deliveries[-1].trees[lane])

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        try:
            if error is None:
                self._update_modules()
        except BaseException as failure:
            kind, error, traceback = type(failure), failure, failure.__traceback__
            raise
        finally:
            if error is not None and self.state is not None:
                self.state.roll_back()
            self.backend.__exit__(kind, error, traceback)
            if not isinstance(error, KeyboardInterrupt):  # Then a lane may still be on its way out.
                # A graph may keep this call alive, and should not keep its tensors.
                del self.arguments, self.deliveries, self.args
                self.state = self._owners = self._batch = self._keywords = None
                self._others = ()
            error = traceback = None  # They lead back to this frame.

    def _update_modules(self) -> None:
        table = self.state
        if table is not None:
            table.races.check(self.backend.caller, table.undo)
        has_state = table is not None and bool(table.entries or table.snapshots or table.dropped)
        if has_state or self.backend.any_lane_has_state(False):
            state = self.open_state()
            state.has_entries_in_any_process = self.backend.any_lane_has_state(False)
            merge(state, self.rows, self.micro_batches)
        for change in table.on_success if table is not None else ():
            change()
        if table is not None and table.undo and self.parent is not None:
            outer = self.parent.state.undo
            outer.update(table.undo | outer)

    def note_batch(self, rows: list[int], batch: Delivered) -> None:
        """The lanes have been given a batch that is not among the arguments."""
        self._rows, self._others = rows, (batch,)

    def open_state(self) -> StateTable:
        if self.state is not None:
            return self.state
        table = StateTable(self.backend, [*self.deliveries, *self._others], self.parent)
        return vars(self).setdefault("state", table)  # Lanes that come at once get the same.

    def run(self, work: Callable[[Lane], Any]) -> dict[int, Any]:
        """`work(lane)` for each of this process's lanes, all at once."""
        shared = []
        for delivery in self.deliveries:
            if delivery.argument.shared:
                shared += self._shared_versions(delivery)
        run = Run(self, work)
        results = (
            run.all_lanes() if len(self.backend.devices) == 1 else outside_checkpoint(run.all_lanes)
        )
        self.collectives = run.lanes[0].collectives
        for argument, tensors, before in shared:
            if self.state is not None and self.state.moved:
                tensors = [self.state.moved.get(id(tensor), tensor) for tensor in tensors]
            if (after := transforms.versions(tensors)) != before:
                self.check_writes(argument.structure, argument.shared, tensors, before, after)
        return results

    def _shared_versions(
        self, delivery: Delivery
    ) -> list[tuple[Argument, list[Tensor], list[int]]]:
        backend, argument, found = self.backend, delivery.argument, []
        # Lanes on one device get aliases, which count changes together.
        for lane in (
            [0] if backend.on_host else {backend.devices[i]: i for i in backend.places}.values()
        ):
            tensors = list(map(delivery.leaves[lane].__getitem__, argument.shared))
            found.append((argument, tensors, transforms.versions(tensors)))
        return found

    def check_writes(
        self,
        structure: Structure,
        positions: Sequence[int],
        tensors: list[Tensor],
        before: list[int],
        after: list[int],
    ) -> None:
        """Raise if one of these shared leaves has a new version, unless a Module wrote it."""
        exempt = self.state.exempt if self.state else ()
        for position, tensor, old, new in zip(positions, tensors, before, after):
            if old != new and id(transforms.unwrapped(tensor)) not in exempt:
                raise RuntimeError(
                    f"{structure.caller}: fn modified {structure.path(position)} in place, but the "
                    "lanes share it. Clone it first, or give each lane its own with fpar.replicate."
                )

    def known_rows(self, purpose: str) -> list[int]:
        if (rows := self.rows) is None:
            raise ValueError(
                f"{self.backend.caller}: {purpose} needs each lane's number of rows, but no "
                "argument is split, and there are no Shards that agree on it. Pass None in "
                "in_dims for those that are not batch data."
            )
        return rows

    def is_the_callers_graph(self, tensors: Sequence[Iterable[Tensor]]) -> bool:
        """Whether the caller's backward is the one that may come through the lanes' tensors."""
        if not self.differentiable:
            return False
        if self._owners is None:
            self._owners = GraphOwners(tree_leaves([d.trees for d in self.deliveries]))
        each = [self._owners.is_the_callers(lane, own) for lane, own in enumerate(tensors)]
        return any(each)
