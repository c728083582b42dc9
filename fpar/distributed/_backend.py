"""The back end whose lanes are the processes of a job, one each."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping, Sequence
from types import TracebackType
from typing import Any

import torch
from torch import Tensor
from typing_extensions import Self

from fpar._comm.backend import Backend, Communicators, Reducer
from fpar._comm.moves import Parts
from fpar._comm.pieces import PieceExchange, Store
from fpar._comm.primitives import Collective
from fpar._comm.signature import Signature
from fpar._devices import streams
from fpar._devices.discovery import Streams
from fpar._devices.grid import Grid
from fpar._devices.transfer import broadcast, move
from fpar._mesh import arrange
from fpar._partition.argument import Argument
from fpar._partition.options import has_keep
from fpar._shards import entries, layout_of, make_shards
from fpar._torch.linear import Columns, apply
from fpar._torch.random import Seeds
from fpar._torch.transforms import is_differentiated
from fpar._trees.dims import first_rule
from fpar._trees.mapping import Tensors, tree_leaves
from fpar._trees.structure import Prefix, flatten
from fpar.distributed import _moves as moves
from fpar.distributed._call import CallState
from fpar.distributed._codec import OWN, Decoder, Encoder
from fpar.distributed._columns import ColumnLayout, kinds_of
from fpar.distributed._communicator import ProcessCommunicators, all_gather_tree
from fpar.distributed._devices import ProcessDevices
from fpar.distributed._engine import ProcessEngine
from fpar.distributed._groups import slice_groups
from fpar.distributed._handshake import Channel
from fpar.distributed._pieces import ProcessExchange
from fpar.distributed._reducer import BucketReducer
from fpar.distributed._transport import Transport


def process_backend(
    caller: str,
    devices: ProcessDevices,
    grid: Grid,
    chosen: Streams | None,
    arguments: Sequence[Argument],
    options: Mapping[str, object] | None,
    from_first_process: bool,
) -> Backend:
    """The back end for one call on a job's devices. See `open_backend` for the arguments."""
    connection = ProcessDevices.connection
    if (
        connection is None
        or connection.rank != devices.rank
        or connection.size <= max(devices.ranks)
    ):
        raise RuntimeError(
            f"{caller}: the devices are those of a job that this process is not in. Call "
            "fpar.distributed.init() and use the devices that it returns."
        )
    call = CallState(connection, caller, arguments, from_first_process)
    for name, value in (options or {}).items():
        call.expect(name, value)
    if chosen is not None and (not isinstance(chosen, Sequence) or len(chosen) != len(devices)):
        raise ValueError(
            f"{caller}: streams must be a list with an entry for each of the job's "
            f"{len(devices)} devices. Each process uses its own; the others may be None."
        )
    own = [chosen[devices.local[0]]] if chosen and devices.rank in devices.ranks else None
    (place,) = streams.lane_places([connection.device], own, caller)
    return ProcessBackend(call, devices, grid, place)


def announce_failure(caller: str, devices: ProcessDevices, error: BaseException) -> None:
    """Tell the other processes that a call has failed here before its back end was entered."""
    if (connection := ProcessDevices.connection) is None or connection.rank != devices.rank:
        return
    with contextlib.suppress(RuntimeError), connection.reserved(caller):
        # The call may have got as far as opening its channel.
        (connection.pending_call or Channel(connection, caller)).announce(error)
        connection.pending_call = None


class ProcessBackend(Backend):
    """See `Backend`. A process that has no lane here is an idle rank: see `Transport`."""

    is_distributed = True
    smallest_bucket = 1 << 20  # Each bucket costs a handshake and a transfer.

    def __init__(
        self, call: CallState, devices: ProcessDevices, grid: Grid, place: streams.Place
    ) -> None:
        caller, transport = call.channel.caller, Transport(call.channel, devices.ranks)
        self._place = place
        places, self._processes = {transport.lane: self._place}, devices
        super().__init__(caller, arrange(devices, grid), places, self._place.device)
        self._call, self._lane = call, transport.lane
        self._transport, self._engine = transport, ProcessEngine(transport, call.tokens)
        call.expect("the list of processes that have rows", devices.ranks)
        if grid.is_mesh:
            call.expect("the mesh", dict(zip(grid.names, grid.sizes)))

    def __enter__(self) -> Self:
        self._call.enter()
        return super().__enter__()

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        super().__exit__(kind, error, traceback)
        self._call.exit(error)

    def broadcast(self, tensors: list[Tensor], *, copy: bool = False, guard: bool = False) -> Parts:
        (tensors,) = broadcast(tensors, [self._place], copy=copy, guard=guard)
        kind = moves.BroadcastFromFirst if self._call.from_first_process else moves.Broadcast
        if tensors:
            with streams.on(self._place):
                (tensors,) = apply(self._op(kind, "replicating"), [tensors])
        self._call.boundary.given += tensors
        return {self._lane: tensors}

    def reduce(self, parts: Parts, device: torch.device) -> list[Tensor]:
        if not (own := parts[self._lane]):
            return []
        self._guard(own)
        (sums,) = apply(self._op(moves.Reduce, "summing"), [self._on_callers_stream(own)])
        return move(sums, streams.current(device))

    def scatter(self, pieces: Sequence[Sequence[Tensor]]) -> Parts:
        shapes = [tuple(piece[0].shape) for piece in pieces if piece and not piece[0].is_nested]
        self._call.expect("the shapes of the shards", shapes)
        columns = list(map(list, pieces))
        layout = ColumnLayout(list(map(kinds_of, columns)))
        if self.output_device.type != "cpu" and any(
            t.is_cpu and is_differentiated(t) for column in columns for t in column
        ):
            # Backward runs a node with only CPU outputs in another thread than the device's nodes,
            # and their messages would then leave in no fixed order.
            columns = [move(column, streams.current(self.output_device)) for column in columns]
        tensors = columns[self._lane]
        if layout.width:
            (own,) = apply(self._op(moves.Scatter, "scattering"), list(map(layout.pad, columns)))
            tensors = layout.unpad(own, self._lane)
        tensors = move(tensors, self._place, copy=True)
        self._call.boundary.given += tensors
        return {self._lane: tensors}

    def gather(self, parts: Parts, device: torch.device) -> list[list[Tensor]]:
        self._guard(parts[self._lane])
        return self._gather(self._op(moves.Gather, "gathering"), parts[self._lane], device)

    def gather_objects(
        self, values: dict[int, Any], name: str = "a lane", rules: Prefix | None = None
    ) -> list[Any]:
        sent = own = values[self._lane]
        if rules is not None and has_keep(rules):
            is_leaf = lambda _, rule: first_rule(rule) in ("keep", "items")
            leaves, each_rule, structure = flatten(own, self.caller, name, rules, is_leaf)
            kept = [first_rule(rule) == "keep" for rule in each_rule]
            sent = structure.build([OWN if is_kept else x for x, is_kept in zip(leaves, kept)])
        action = "sharing sizes" if rules is None else "joining"
        return all_gather_tree(self._transport, Signature(action), own, name, sent)

    def subset(self, lanes: Sequence[int], grid: Grid) -> Backend:
        devices = self._processes.subset(lanes)
        for argument in self._call.arguments:
            if len(argument.plan.resident) > len(argument.sharded()):
                self._send_to_idle_ranks(argument, lanes[0], devices.rank not in devices.ranks)
        # A process that becomes idle keeps its stream, on which it may be serving sharded tensors.
        return ProcessBackend(self._call, devices, grid, self._place)

    def communicators(self, seeds: Seeds | None) -> Communicators:
        processes = self._transport.connection.size
        self._call.start_lanes(slice_groups(self.grid, self._processes.ranks, processes), seeds)
        return ProcessCommunicators(self._transport, self._call.tokens)

    def reducer(self, resident: range) -> Reducer:
        op = self._op(moves.Reduce, "summing the gradients")
        return BucketReducer(self, self._call, self._transport, op, resident)

    def piece_exchange(
        self, store: Store, active: Sequence[int], has_gradients: bool
    ) -> PieceExchange:
        transport, lanes = self._transport, self.grid.slice_of(self._lane, (store.axis,))
        # The lanes that run may be fewer than those that hold pieces, and have other groups.
        self._call.more_slices = slice_groups(
            self.grid, self._processes.ranks, transport.connection.size
        )
        contributes = self._lane in active and not transport.is_idle
        connect = lambda: transport.for_slice(lanes)
        return ProcessExchange(store, connect, self._lane, self._place, contributes)

    def finish(self, flags: set[str]) -> set[str]:
        return self._call.finish_lanes(flags)

    def to_lane(self, lane: int, tree: Any) -> Any:
        if torch.is_grad_enabled():
            self._call.boundary.given += (tensors := tree_leaves(tree))
            self._call.tokens.arguments += tensors
        return super().to_lane(lane, tree)

    def from_lane(self, lane: int, tree: Any) -> Any:
        self._guard(tree)
        return super().from_lane(lane, tree)

    def _send_to_idle_ranks(self, argument: Argument, first: int, is_idle: bool) -> None:
        """Give the processes with no rows the resident entries of the lane that they repeat."""
        # Every process keeps its own pieces of the sharded tensors.
        sharded = {position for position, _, _ in argument.sharded()}
        lent = [pair for pair in argument.shards() if pair[0] not in sharded]
        own = [shards[self._lane] for _, shards in lent]
        encoded = self._lane == first and Encoder()(own)
        data = self._transport.all_gather_json(Signature("lending rows"), encoded)[first]
        tensors = self.to_lane(self._lane, Tensors(own, self.caller).tensors)
        if self._lane != first:  # Send nothing, but in tensors that every transform still follows.
            with streams.on(self._place):
                tensors = [t.flatten()[:0] if t.layout == torch.strided else t for t in tensors]
        op = self._op(moves.GatherForIdleRanks, "gathering", first)
        tensors = self._gather(op, tensors, self.output_device)[first]
        if is_idle:
            decoded = Decoder(f"{self.caller}: {argument.plan.structure.name}")(data, own)
            trees = Tensors(decoded, self.caller).replace(tensors)
            for (position, shards), tree in zip(lent, trees):
                values = {**entries(shards), first: tree}
                argument.leaves[position] = make_shards(values, shards.devices, layout_of(shards))

    def _gather(self, op: Collective, own: list[Tensor], device: torch.device) -> Columns:
        layout = ColumnLayout(self._transport.all_gather_json(op.signature, kinds_of(own)))
        if not layout.width:
            return [[] for _ in self.devices]
        columns = apply(op, [layout.pad(self._on_callers_stream(own))])
        target = streams.current(device)
        return [move(layout.unpad(column, i), target) for i, column in enumerate(columns)]

    def _op(self, kind: Callable[..., Collective], action: str, *args: object) -> Collective:
        label = f" (move {next(self._call.move_numbers)} of the call)"
        return kind(self._engine, Signature(action), label, *args)

    def _on_callers_stream(self, tensors: list[Tensor]) -> list[Tensor]:
        return move(tensors, streams.current(self.output_device), self._place)

    def _guard(self, results: Any) -> None:
        """Make backward raise if it reaches a tensor that the lane took from a closure."""
        several = self._transport.connection.size > 1
        if self._call.runs_lanes and several and torch.is_grad_enabled():
            self._call.boundary.guard(tree_leaves(results))
