"""One call of a map: deliver the arguments, run the lanes, and settle what they leave behind."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from typing_extensions import Self

from fpar._group import Group
from fpar._lanes.buffers import Delivered, Ledger
from fpar._lanes.lane import Lane
from fpar._lanes.run import Run
from fpar._spans import span
from fpar._torch import transforms
from fpar._torch.context import jit_tracing, outside_checkpoint
from fpar._torch.graph import node_of, nodes_behind
from fpar._torch.here import here
from fpar._torch.setup import prepare
from fpar._trees.mapping import tree_leaves
from fpar._trees.split import Argument, Delivery, plan_sizes
from fpar._trees.structure import Structure


class Call:
    """A context in which lanes run once. Buffers are updated only if it ends without an error.

    Args:
        batch: The argument that has the rows.
        skip_idle: Leave out the lanes that would get no rows.
    """

    active: list[int] | None = None  # The original numbers of the lanes, if any is idle.
    no_collectives: str | None = None  # The reason, if they cannot be used.
    collectives = 0  # How many a lane made.
    ledger: Ledger | None = None  # Once a lane has used a buffer.
    _rows: list[int] | None = None
    _others: tuple[Delivered, ...] = ()
    _argument_nodes: set[Any] | None = None

    def __init__(
        self,
        group: Group,
        arguments: Sequence[Argument],
        batch: Argument | None = None,
        sizes: Any = None,
        *,
        skip_idle: bool = False,
        axis_name: Any = None,
    ) -> None:
        prepare()
        if jit_tracing():
            raise RuntimeError(
                f"{group.caller}: torch.jit.trace follows one thread, and would take the other "
                "lanes' results for constants. Trace the function itself."
            )
        # Counting resident rows walks their trees, so it waits for a need. Processes cannot wait.
        remote = len(group.places) < len(group.devices)
        if batch and (batch.split or skip_idle or sizes is not None or remote):
            rows = plan_sizes(batch, group, sizes, strict=skip_idle)
            if skip_idle and not (all(rows) if rows else batch.resident):
                self.active = [i for i, count in enumerate(rows or ()) if count] or [0]
                rows, group = rows and [rows[i] for i in self.active], group.subset(self.active)
            batch, self._rows = None, rows
        self.arguments, self.axis_name, self._batch = arguments, axis_name, batch
        self.group, self.peers = group, group.peers()
        self.parent: Lane | None = here.lane
        self.depth = transforms.depth()  # How many transforms enclose the call.
        # Whether a backward outside this call may come through it.
        self.differentiable = torch.is_grad_enabled()

    @property
    def rows(self) -> list[int] | None:
        """The rows of each lane, if that is known."""
        if (batch := self._batch) is not None:
            self._rows = plan_sizes(batch, self.group, None, strict=False)
            self._batch = None
        return self._rows

    def __enter__(self) -> Self:
        group = self.group.__enter__()
        self.deliveries: list[Delivery] = []
        try:
            with span("move", "scatter"):
                for argument in self.arguments:
                    self.deliveries.append(Delivery(argument, group, self._rows, self.active))
        except BaseException as error:
            group.__exit__(type(error), error, error.__traceback__)
            raise
        # For each lane, the tuple that its function is called with. One argument may be all of it.
        self.args: dict[int, Any]
        if self.arguments and self.arguments[0].fields:
            self.args = self.deliveries[0].trees
        else:
            self.args = dict(zip(group.places, zip(*[d.trees.values() for d in self.deliveries])))
        return self

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        try:
            if self.ledger is not None and self.ledger.entries:
                if error is None:
                    self.ledger.commit(self.rows)
                else:
                    self.ledger.roll_back()
            elif error is None and not self.group.on_host:
                self.group.writers([], [])  # Another process's lane may have used buffers.
        finally:
            self.group.__exit__(kind, error, traceback)
            if not isinstance(error, KeyboardInterrupt):  # Then a lane may still be on its way out.
                # A graph may keep this call alive, and should not keep its tensors.
                del self.arguments, self.deliveries, self.args
                self.ledger = self._argument_nodes = self._batch = None
                self._others = ()

    def note_batch(self, rows: list[int], batch: Delivered) -> None:
        """The lanes have been given a batch that is not among the arguments."""
        self._rows, self._others = rows, (batch,)

    def open_ledger(self) -> Ledger:
        if self.ledger is not None:
            return self.ledger
        ledger = Ledger(self.group, [*self.deliveries, *self._others], self.parent)
        return vars(self).setdefault("ledger", ledger)  # Lanes that come at once get the same.

    def run(self, work: Callable[[Lane], Any]) -> dict[int, Any]:
        """`work(lane)` for each of this process's lanes, all at once."""
        shared = []
        for delivery in self.deliveries:
            if delivery.argument.shared:
                shared += self._shared_versions(delivery)
        run = Run(self, work)
        results = (
            run.all_lanes() if len(self.group.devices) == 1 else outside_checkpoint(run.all_lanes)
        )
        self.collectives = run.lanes[0].collectives
        for argument, tensors, before in shared:
            if (after := transforms.versions(tensors)) != before:
                self.check_writes(argument.structure, argument.shared, tensors, before, after)
        return results

    def _shared_versions(
        self, delivery: Delivery
    ) -> list[tuple[Argument, list[Tensor], list[int]]]:
        group, argument, found = self.group, delivery.argument, []
        # Lanes on one device get aliases, which count changes together.
        for lane in [0] if group.on_host else {group.devices[i]: i for i in group.places}.values():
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
        """Raise if one of these shared leaves has a new version, unless it is a buffer."""
        exempt = self.ledger.exempt if self.ledger else ()
        for position, tensor, old, new in zip(positions, tensors, before, after):
            if old != new and id(transforms.unwrapped(tensor)) not in exempt:
                raise RuntimeError(
                    f"{structure.caller}: fn modified {structure.path(position)} in place, but the "
                    "lanes share it. Clone it first, or give each lane its own with fpar.replicate."
                )

    def known_rows(self, purpose: str) -> list[int]:
        if (rows := self.rows) is None:
            raise ValueError(
                f"{self.group.caller}: {purpose} needs each lane's number of rows, but no argument "
                "is split, and there are no Shards that agree on it. Pass None in in_dims for "
                "those that are not batch data."
            )
        return rows

    def own_graph(self, tensors: Iterable[Tensor]) -> set[Any] | None:
        """The autograd nodes behind a lane's tensors, or None if they include an argument's."""
        if not self.differentiable:
            return set()
        if self._argument_nodes is None:
            given = tree_leaves(list(self.args.values()))
            self._argument_nodes = {node_of(tensor) for tensor in given if tensor.requires_grad}
        nodes = set()
        for node in nodes_behind(tensors):
            if node in self._argument_nodes:
                return None
            nodes.add(node)
        return nodes
