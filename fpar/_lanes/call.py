"""One call of a map: deliver the arguments, run the lanes, and update the Modules they used."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from operator import attrgetter
from types import TracebackType
from typing import Any, TypeVar

import torch
from torch import Tensor
from typing_extensions import Self

from fpar import _alerts as alerts
from fpar._comm.backend import Backend
from fpar._devices.grid import Grid
from fpar._lanes.agreement import check_same_rows
from fpar._lanes.lane import Lane, current_lane
from fpar._lanes.lock import FREE
from fpar._lanes.row_sums import RowSums
from fpar._lanes.run import Run, add_note
from fpar._lanes.sharded import ShardedArguments
from fpar._lanes.shared import GatheredTensors, SharedTensors, shared_tensors
from fpar._lanes.state.merge import merge
from fpar._lanes.state.table import StateTable
from fpar._partition.argument import Argument
from fpar._partition.delivery import Delivery
from fpar._partition.partition import Partition, Role, without_idle_lanes
from fpar._partition.sizes import Sizes, plan_partition
from fpar._spans import span
from fpar._torch import transforms
from fpar._torch.context import jit_tracing, outside_checkpoint
from fpar._torch.patches.setup import prepare
from fpar._torch.random import LaneGenerators, Seeds, SplitGenerators

T = TypeVar("T")

_used_collectives = attrgetter("used_collectives")
_NO_BATCH = Argument((), "", "")
_HAS_STATE = "a lane has copies of a Module's tensors"


class Call:
    """A context in which lanes run once. Modules are updated only if it ends without an error.

    Args:
        arguments: The arguments of the user's function.
        batch: The one among `arguments` that has the rows.
        sizes: The user's option of that name.
        role: What the batch is to the function. With `Role.INPUTS`, the lanes that would get no
            rows are left out, unless lanes hold pieces of a weight.
        axis_name: The name for the axis of a plain list of devices.
        keywords: The one among `arguments` that has the keyword arguments. It comes last.
        has_gradients: Whether the lanes differentiate the first argument.

    Attributes:
        backend: The back end of the lanes that run, which leaves out the idle ones.
        grid: The axes of those lanes.
        active: The user's numbers for those lanes, if any lane is idle.
        parent: The lane that makes this call, if it is nested in another.
        depth: How many torch.func transforms enclose the call.
        differentiable: Whether a backward outside this call may come through it.
        deliveries: Each argument as the lanes get it.
        args: For each lane, the positional arguments of its function.
        flags: What this process asks to have done after the lanes. After `run`, what any asks.
        used_collectives: After `run`, whether the lanes exchanged any tensors.
        has_micro_batch: Whether `micro_batch` is set, so that lanes with other rows cannot meet.
        micro_batches: Whether a lane calls the user's function more than once.
        sums_losses: Whether the lanes' losses are added up, rather than averaged.
        sharded: The arguments' sharded tensors, if there are any, until `run` has ended.
        sharded_sums: After `run`, the sums of their gradients, by owner and by path.
        state: The lanes' copies of Module state, once a lane has called a Module.
        row_sums: The lanes' sums over the first axis of a mesh, if it splits the rows by default.
    """

    active: list[int] | None = None
    used_collectives = False
    has_micro_batch = False
    micro_batches = False
    sums_losses = False
    sharded: ShardedArguments | None = None
    sharded_sums: dict[int, dict[str, Tensor]] | None = None
    state: StateTable | None = None
    row_sums: RowSums | None = None
    _partition: Partition | None = None

    def __init__(
        self,
        backend: Backend,
        arguments: Sequence[Argument],
        batch: Argument | None = None,
        sizes: Sizes | None = None,
        role: Role = Role.ARGUMENTS,
        keywords: Argument | None = None,
        axis_name: Hashable = None,
        has_gradients: bool = False,
    ) -> None:
        prepare()
        if jit_tracing():
            raise RuntimeError(
                f"{backend.caller}: torch.jit.trace follows one thread, and would take the other "
                "lanes' results for constants. Trace the function itself."
            )
        self.backend, self.arguments, self._keywords = backend, arguments, keywords
        self.grid = grid = backend.grid if axis_name is None else _named(backend, axis_name)
        self._batch = batch = batch or _NO_BATCH
        self._role, self._everyone, self._has_gradients = role, backend, has_gradients
        if role is Role.INPUTS and batch.plan.resident:
            _check_not_sharded(batch)
        # Resident rows are counted only when they are needed. In a job that is always, because
        # counting takes a message, which a lane could not send by itself later on.
        needs_rows = role is Role.INPUTS or sizes is not None or backend.is_distributed
        if needs_rows or grid.is_mesh or batch.plan.extents or batch.plan.has_dims:
            self._partition = partition = plan_partition(batch, backend, grid, role, sizes)
            shares = partition.shares
            has_rows = batch.plan.resident and partition.batch_axes
            if role is Role.INPUTS and not (all(shares) if shares else has_rows):
                self._skip_idle_lanes(batch, partition)
            by_default = grid.is_mesh and role is Role.INPUTS and not batch.plan.has_dims
            if by_default and partition.row_axes == (0,) and self.grid.sizes[0] > 1:
                self.row_sums = RowSums()
        axes = self._partition.batch_axes if self._partition else (0,)
        self.generators = SplitGenerators(self.grid.positions(axes))
        self.parent, self.depth = current_lane(), transforms.depth()
        self.differentiable = torch.is_grad_enabled()
        self.flags: set[str] = set()

    def _skip_idle_lanes(self, batch: Argument, partition: Partition) -> None:
        if not any(other.may_have_pieces() for other in self.arguments if other is not batch):
            self.active, self._partition = without_idle_lanes(batch.plan, partition)
            self.grid = self._partition.grid
            self.backend = self.backend.subset(self.active, self.grid)

    @property
    def partition(self) -> Partition:
        """How the batch is divided over the lanes."""
        if self._partition is None:
            self._partition = plan_partition(self._batch, self.backend, self.grid, Role.ARGUMENTS)
        return self._partition

    @property
    def rows(self) -> list[int] | None:
        """Each lane's share of the batch, if that is known. On one axis, this is its rows."""
        return self.partition.shares

    def known_rows(self, purpose: str) -> list[int]:
        """`rows`, or an error which says that `purpose` needs them."""
        if (rows := self.rows) is None:
            raise ValueError(
                f"{self.backend.caller}: {purpose} needs each lane's number of rows, but no "
                "argument is split, and there are no Shards that agree on it. Pass None in "
                "in_dims for those that are not batch data."
            )
        return rows

    def why_run_without_rows(self, lane: int) -> str | None:
        """The reason why this lane runs although it has no rows, or None if it may have some."""
        if self._partition is None or (rows := self._partition.rows) is None or rows[lane]:
            return None
        if not any(rows):
            return "the whole batch is empty"
        if self._role is not Role.INPUTS:
            return f"{self.backend.caller} runs every lane"
        if self.active is None:
            return "the lanes hold pieces of scattered weights, which the others may need"
        return "other lanes along its axes have rows"

    def __enter__(self) -> Self:
        backend = self.backend.__enter__()
        self.deliveries: list[Delivery] = []
        try:
            if alerts.pending and self.parent is None:
                alerts.report_finished()
            with span("move", "scatter"):
                for argument in self.arguments:
                    if argument.plan.resident and not self.sharded and argument.sharded():
                        self.sharded = self._open_sharded()
                    opened = self.sharded.opened[len(self.deliveries)] if self.sharded else None
                    options = self._partition, self.active, self.generators, opened
                    self.deliveries.append(Delivery(argument, backend, *options))
                    if self.grid.is_mesh and argument is self._batch:
                        axes = self.partition.replica_axes if self._role is Role.INPUTS else ()
                        check_same_rows(backend, self.deliveries[-1], axes)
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

    def _open_sharded(self) -> ShardedArguments:
        everyone, places = self._everyone, self.backend.places
        active = self.active or everyone.grid.lanes
        return ShardedArguments(self.arguments, everyone, places, active, self._has_gradients)

    def with_keywords(self, fn: Callable[..., T], lane: int) -> Callable[..., T]:
        """`fn` with the lane's keyword arguments bound to it."""
        if self._keywords is None:
            return fn
        return functools.partial(fn, **self.deliveries[-1].trees[lane])

    def run(self, work: Callable[[Lane], T]) -> dict[int, T]:
        """Call `work(lane)` for each of this process's lanes, all at once."""
        backend, lanes = self.backend, []
        shared: list[SharedTensors | GatheredTensors] = []
        for delivery in self.deliveries:
            if delivery.argument.plan.shared:
                shared += shared_tensors(delivery, backend)
            for position in delivery.argument.gathered:
                shared.append(GatheredTensors(delivery.argument, position))
        lock_statuses = dict.fromkeys(backend.places, FREE)
        seeds = Seeds()
        communicators = backend.communicators(seeds if self.generators.are_shared else None)
        for index, place in backend.places.items():
            lanes.append(lane := Lane(self, index, place, lock_statuses))
            lane.communicators = communicators
        if self.sharded is not None:
            work = functools.partial(_with_sharded, self.sharded, work)
        run = Run(backend, lanes, self._lane_generators(seeds), work).results
        results = run() if len(backend.devices) == 1 else outside_checkpoint(run)
        self._close_sharded()
        if self.state is not None and self.state.entries:
            self.flags.add(_HAS_STATE)
        self.flags = backend.finish(self.flags)
        self.used_collectives = any(map(_used_collectives, lanes))
        for tensors in shared:
            tensors.check_unchanged(self.state)
        return dict(zip(backend.places, results))

    def _lane_generators(self, seeds: Seeds) -> LaneGenerators:
        places, split = self.backend.places, self.generators
        devices, blocks = [p.device for p in places.values()], [split.blocks[i] for i in places]
        alone = len(self._everyone.devices) == 1
        return LaneGenerators(seeds, devices, blocks, split.are_shared, alone)

    def _close_sharded(self) -> None:
        if (sharded := self.sharded) is not None:
            self.sharded, self.sharded_sums = None, sharded.close()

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
            if self.row_sums and (message := self.row_sums.message(self, error is not None)):
                if error is None:
                    alerts.warn(message)
                elif isinstance(error, Exception):
                    add_note(error, message)
            if error is None and (self.state is not None or _HAS_STATE in self.flags):
                self._update_modules(self.open_state())
        except BaseException as failure:
            kind, error, traceback = type(failure), failure, failure.__traceback__
            raise
        finally:
            self._close_sharded()
            if error is not None and self.state is not None:
                self.state.roll_back()
            self.backend.__exit__(kind, error, traceback)
            if not isinstance(error, KeyboardInterrupt):  # After one, a lane may still be running.
                # An autograd graph may keep this call alive, but should not keep its tensors.
                del self.arguments, self.deliveries, self.args
                self.state = self._keywords = self.sharded_sums = None
                self._batch = _NO_BATCH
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


def _check_not_sharded(batch: Argument) -> None:
    for position in (*batch.gathered, *(position for position, _, _ in batch.sharded())):
        raise ValueError(
            f"{batch.plan.structure.caller}: {batch.path(position)} is from fpar.shard, which is "
            "for weights. Split a batch with fpar.scatter."
        )


def _with_sharded(sharded: ShardedArguments, work: Callable[[Lane], T], lane: Lane) -> T:
    """Do the lane's work while it can fetch sharded tensors, and then serve the other lanes."""
    lane.shards = shards = sharded.lanes[lane.index]
    shards.is_running = True
    result = work(lane)
    shards.finish()
    return result


def _named(backend: Backend, axis_name: Hashable) -> Grid:
    """The back end's grid, with the name that a map gives to the axis of a plain list."""
    grid = backend.grid
    if axis_name in grid.names:
        return grid
    if grid.is_mesh:
        raise ValueError(
            f"{backend.caller}: axis_name is {axis_name!r:.60}, but the mesh already names its "
            f"axes {grid.describe()}. Leave axis_name out."
        )
    return Grid((axis_name,), grid.sizes)
