"""The group whose lanes are the processes of a job, one each."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Sequence
from types import TracebackType
from typing import Any

import torch
from torch import Tensor
from typing_extensions import Self

from fpar._comm.backend import Backend, Parts, Reducer
from fpar._comm.communicator import Communicator, Signature
from fpar._devices import streams
from fpar._devices.discovery import JobDevices, Streams
from fpar._devices.transfer import broadcast, move
from fpar._partition.argument import Argument
from fpar._shards import entries, layout_of, make_shards
from fpar._torch.linear import Columns, apply
from fpar._torch.transforms import is_differentiated
from fpar._trees.mapping import Tensors, tree_leaves
from fpar._trees.structure import Prefix, flatten
from fpar.distributed import _fingerprint as fingerprint
from fpar.distributed._closures import Boundary
from fpar.distributed._codec import OWN, Decoder, Encoder
from fpar.distributed._columns import Layout, kinds_of
from fpar.distributed._communicator import ProcessPeers, share_tree
from fpar.distributed._connection import Connection
from fpar.distributed._handshake import RETURN, Channel
from fpar.distributed._moves import Broadcast, Collect, EffectTokens, Lend, Spread, Take, Total
from fpar.distributed._reducer import BucketReducer
from fpar.distributed._transport import Transport


class ProcessDevices(JobDevices):
    """One device for each of some processes. They stay valid when the job is joined again."""

    connection: Connection | None = None  # That of the job which this process has joined.

    def __init__(self, devices: Sequence[torch.device], ranks: Sequence[int], rank: int) -> None:
        self._devices, self.ranks, self.rank = tuple(devices), tuple(ranks), rank
        self.local = (self.ranks.index(rank) if rank in self.ranks else 0,)

    def __len__(self) -> int:
        return len(self._devices)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):  # As a tuple they would mean lanes in this process.
            return self.subset(range(len(self))[index])
        return self._devices[index]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ProcessDevices) and vars(self) == vars(other)

    def __hash__(self) -> int:
        return hash((self._devices, self.ranks))

    def __repr__(self) -> str:
        named = (f"{device} in process {rank}" for device, rank in zip(self, self.ranks))
        return f"({', '.join(named)})"

    def subset(self, lanes: Sequence[int]) -> ProcessDevices:
        if not lanes:
            raise ValueError("fpar.distributed: that slice of the job's devices is empty.")
        return ProcessDevices([self[i] for i in lanes], [self.ranks[i] for i in lanes], self.rank)

    def backend(self, caller: str, streams: Streams | None, arguments: Sequence[Any]) -> Backend:
        connection = ProcessDevices.connection
        if connection is None or connection.rank != self.rank or connection.size <= max(self.ranks):
            raise RuntimeError(
                f"{caller}: the devices are those of a job that this process is not in. Call "
                "fpar.distributed.init() and use the devices that it returns."
            )
        return ProcessBackend(_Call(connection, caller, list(arguments)), self, streams)

    def announce(self, caller: str, error: BaseException) -> None:
        if (connection := ProcessDevices.connection) is None or connection.rank != self.rank:
            return
        with contextlib.suppress(RuntimeError), connection.reserved(caller):
            # The call may have got as far as opening its channel.
            (connection.unentered or Channel(connection, caller)).announce(error)
            connection.unentered = None


class _Call:
    """What the groups of one call share."""

    def __init__(self, connection: Connection, caller: str, arguments: list[Argument]) -> None:
        with connection.reserved(caller):
            self.channel = connection.unentered = Channel(connection, caller)
        self.arguments = arguments
        self.channel.checks += fingerprint.checks(arguments, values=caller != "replicate")
        self.ties, self.boundary = EffectTokens(), Boundary(caller)
        self.peers: ProcessPeers | None = None  # Those of a map.
        self.entered, self.moves = 0, itertools.count(1)
        self.reservation = contextlib.ExitStack()


class ProcessBackend(Backend):
    """See `Group`."""

    devices: ProcessDevices
    is_distributed = True

    def __init__(self, call: _Call, devices: ProcessDevices, chosen: Streams | None) -> None:
        self._call, self._chosen, self.devices = call, chosen, devices
        self._transport = transport = Transport(call.channel, devices.ranks)
        self.caller, self.output_device, self._lane = (
            call.channel.caller,
            transport.connection.device,
            transport.lane,
        )
        if chosen is not None and (not isinstance(chosen, Sequence) or len(chosen) != len(devices)):
            raise ValueError(
                f"{self.caller}: streams must be a list with an entry for each of the job's "
                f"{len(devices)} devices. Each process uses its own; the others may be None."
            )
        own = None if chosen is None or transport.is_idle else [chosen[transport.lane]]
        (self._place,) = streams.lane_places([self.output_device], own, self.caller)
        self.places = {transport.lane: self._place}
        self.expect("the list of processes that have rows", devices.ranks)

    def __enter__(self) -> Self:
        call = self._call
        if not call.entered:
            call.reservation.enter_context(self._transport.connection.reserved(self.caller))
            self._transport.connection.unentered = None
        call.entered += 1
        return super().__enter__()

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        call = self._call
        call.entered -= 1
        super().__exit__(kind, error, traceback)
        if call.entered:
            return
        call.arguments, call.boundary.given, call.ties.tokens, call.peers = [], [], None, None
        with call.reservation:
            if error is not None:
                call.channel.announce(error)
            elif call.channel.checks:
                call.channel.tell(RETURN)

    def expect(self, what: str, value: object) -> None:
        self._call.channel.checks.append((what, repr(value)))

    def subset(self, lanes: Sequence[int]) -> Backend:
        devices = self.devices.subset(lanes)
        for argument in self._call.arguments:
            if argument.resident:
                self._lend_to_shadows(argument, lanes[0], devices.rank not in devices.ranks)
        return ProcessBackend(
            self._call, devices, self._chosen and [self._chosen[i] for i in lanes]
        )

    def _lend_to_shadows(self, argument: Argument, first: int, is_idle: bool) -> None:
        """Give the processes with no rows the resident entries of the lane that they repeat."""
        own = [shards[self._lane] for _, shards in argument.shards()]
        data = self._transport.share(
            Signature("lending rows"), self._lane == first and Encoder()(own)
        )
        where = f"{self.caller}: {argument.structure.name}"
        found = Tensors(own, self.caller)
        tensors = self._collect(self.to_lane(self._lane, found.tensors), self.output_device, first)[
            first
        ]
        if is_idle:
            trees = Tensors(Decoder(where)(data[first], own), self.caller).replace(tensors)
            for (position, shards), tree in zip(list(argument.shards()), trees):
                argument.leaves[position] = make_shards(
                    {**entries(shards), first: tree}, self.devices, layout_of(shards)
                )

    def to_lane(self, lane: int, tree: Any) -> Any:
        if torch.is_grad_enabled():
            self._call.boundary.given += tree_leaves(tree)
        return super().to_lane(lane, tree)

    def from_lane(self, lane: int, tree: Any) -> Any:
        self._guard(tree)
        return super().from_lane(lane, tree)

    def broadcast(self, tensors: list[Tensor], *, copy: bool = False, guard: bool = False) -> Parts:
        (tensors,) = broadcast(tensors, [self._place], copy=copy, guard=guard)
        kind = Broadcast if self.caller == "replicate" else Spread
        if tensors:
            with streams.on(self._place):
                (tensors,) = apply(self._move(kind, "replicating"), [tensors])
        self._call.boundary.given += tensors
        return {self._lane: tensors}

    def scatter(self, pieces: Sequence[list[Tensor]]) -> Parts:
        shapes = [tuple(piece[0].shape) for piece in pieces if piece and not piece[0].is_nested]
        self.expect("the shapes of the shards", shapes)
        layout = Layout(list(map(kinds_of, pieces)))
        if self.output_device.type != "cpu" and any(
            t.is_cpu and is_differentiated(t) for piece in pieces for t in piece
        ):
            # Backward runs a node with only CPU outputs in another thread than the card's nodes,
            # and their messages would leave in no fixed order.
            pieces = [move(piece, streams.current(self.output_device)) for piece in pieces]
        tensors = pieces[self._lane]
        if layout.width:
            (column,) = apply(self._move(Take, "scattering"), list(map(layout.pad, pieces)))
            tensors = layout.unpad(column, self._lane)
        tensors = move(tensors, self._place, copy=True)
        self._call.boundary.given += tensors
        return {self._lane: tensors}

    def gather(self, parts: Parts, device: torch.device) -> list[list[Tensor]]:
        self._guard(parts[self._lane])
        return self._collect(parts[self._lane], device)

    def _collect(self, own: list[Tensor], device: torch.device, only: int | None = None) -> Columns:
        op = self._move(Collect if only is None else Lend, "gathering")
        layout = Layout(self._transport.share(op.signature, kinds_of(own)))
        if not layout.width:
            return [[] for _ in self.devices]
        column = layout.pad(self._at_home(own))
        if only not in (None, self._lane):  # Empty, but still followed by every transform.
            column = [t.flatten()[:0] if t.layout == torch.strided else t for t in column]
        target = streams.current(device)
        return [move(layout.unpad(c, i), target) for i, c in enumerate(apply(op, [column]))]

    def reduce(self, parts: Parts, device: torch.device) -> list[Tensor]:
        if not (own := parts[self._lane]):
            return []
        self._guard(own)
        (sums,) = apply(self._move(Total, "summing"), [self._at_home(own)])
        return move(sums, streams.current(device))

    def foretell_loss(self, loss: Tensor) -> None:
        if (
            self._call.peers is not None and self.output_device.type == "cpu"
        ):  # Else the host would wait.
            self._call.peers.report["loss"] = loss.item()

    def total_loss(self, losses: dict[int, Tensor]) -> Tensor:
        if (peers := self._call.peers) is None or "loss" not in peers.report:
            return super().total_loss(losses)
        terms = losses[self._lane].new_tensor([report["loss"] for report in peers.reports])
        return functools.reduce(torch.add, terms.unbind())

    def gather_objects(self, values: dict[int, Any]) -> list[Any]:
        return share_tree(self._transport, Signature("sharing sizes"), values[self._lane], "a lane")

    def outline(self, trees: dict[int, Any], name: str, dims: Prefix) -> list[Any]:
        self.expect(dims.option, dims.value)
        sent = own = trees[self._lane]
        if "keep" in flatten(dims.value, self.caller, dims.option)[0]:
            is_leaf = lambda _, rule: rule in ("keep", "items")
            leaves, rules, structure = flatten(own, self.caller, name, dims, is_leaf)
            sent = structure.build([OWN if r == "keep" else x for x, r in zip(leaves, rules)])
        return share_tree(self._transport, Signature("joining"), own, name, sent)

    def any_lane_has_state(self, here: bool) -> bool:
        return self._call.peers is not None and self._call.peers.has_state

    def peers(self) -> Communicator:
        self._call.peers = ProcessPeers(self._transport, self._call.ties)
        return self._call.peers

    def gradient_sum(self) -> Reducer:
        return BucketReducer(self._move(Total, "summing the gradients"))

    def _move(self, kind: Any, action: str) -> Any:
        op = kind(self._transport, self._call.ties, Signature(action))
        op.label = f" (move {next(self._call.moves)} of the call)"
        return op

    def _at_home(self, tensors: list[Tensor]) -> list[Tensor]:
        return move(tensors, streams.current(self.output_device), self._place)

    def _guard(self, results: Any) -> None:
        if (
            self._call.peers is not None
            and self._transport.connection.size > 1
            and torch.is_grad_enabled()
        ):
            self._call.boundary.guard(tree_leaves(results))
