"""Move plain tensors between the lanes of one call. Autograd is no concern here."""

from __future__ import annotations

import base64
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from fpar._comm.signature import Signature
from fpar._devices.packing import FlatLayout, buckets
from fpar._devices.sums import add
from fpar._trees.specs import TensorSpec
from fpar.distributed import _messages as messages
from fpar.distributed._connection import as_tensor
from fpar.distributed._groups import members
from fpar.distributed._handshake import Channel
from fpar.distributed._messages import Message, Spec

# The dtypes that all of torch.distributed's back ends add up correctly.
REDUCIBLE = (torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.int32, torch.int64)
# Up to this many bytes from the other lanes, each process gets every term and adds them itself.
# That takes one step, whereas a ring takes two for each process.
DIRECT_BYTES = 1 << 20
_INLINE_BYTES = 512


class Transport:
    """The processes of a channel, as lanes. Process `ranks[i]` runs lane i.

    Any other member of the channel's group is an *idle rank*. It repeats lane 0's work and receives
    what that lane does, but what it would send is dropped. That way it finds the same buffers and
    builds the same graph.
    """

    def __init__(self, channel: Channel, ranks: Sequence[int]) -> None:
        self.channel, self.connection, self.ranks = channel, channel.connection, ranks
        self._group = group = channel.group
        self.members = list(map(group.ranks.index, ranks))  # Each lane's position in the group.
        self.member = group.ranks.index(self.connection.rank)
        lanes = {rank: lane for lane, rank in enumerate(ranks)}
        self.lane_of = [lanes.get(rank, 0) for rank in group.ranks]
        self.lane = lanes.get(self.connection.rank, 0)
        self.is_idle = self.connection.rank not in lanes

    def for_slice(self, lanes: Sequence[int]) -> Transport:
        """The transport of some of the lanes, whose group must exist already."""
        channel, connection = self.channel, self.connection
        if len(lanes) < len(self.ranks):
            (group,) = connection.own_groups([members(lanes, self.ranks, connection.size)])
            channel = channel.for_group(group)
        return Transport(channel, list(map(self.ranks.__getitem__, lanes)))

    def all_gather_json(self, signature: Signature, value: Any) -> list[Any]:
        """Every lane's JSON value."""
        values = self.channel.all_gather(signature, value)
        return list(map(values.__getitem__, self.members))

    def maximum(self, signature: Signature, values: Sequence[int]) -> list[int]:
        """The largest of all processes' values, position by position."""
        each = self.channel.all_gather(signature, list(map(int, values)))
        return list(map(max, zip(*each)))

    def all_to_all(
        self, signature: Signature, outgoing: Mapping[int, list[Tensor]], flags: Sequence[bool] = ()
    ) -> tuple[list[list[Tensor]], list[bool]]:
        """Send `outgoing[i]` to lane i.

        Returns what each lane sent here, and which of the `flags` are set in any process.
        """
        made = {id(column): Message(column) for column in _distinct(outgoing.values())}
        sent = [
            made[id(outgoing[lane])] if lane in outgoing and not self.is_idle else None
            for lane in self.lane_of
        ]
        bits = _bits(flags)
        notes = self.channel.all_to_all(signature, [[bits, m and m.specs] for m in sent])
        specs = [note[1] for note in notes]
        arrived = self._transfer(sent, [spec or [] for spec in specs])
        columns = [[tensor.clone() for tensor in arrived[member]] for member in self.members]
        return columns, _in_any_process([note[0] for note in notes])

    def all_reduce(
        self, signature: Signature, tensors: list[Tensor], flags: Sequence[bool] = ()
    ) -> tuple[list[Tensor], list[bool]]:
        """The sums over lanes, with the same bits in every process, and the flags set in any."""
        terms = [(f"term {i}", t.dtype, t.shape) for i, t in enumerate(tensors)]
        signature = Signature(signature.action, (*signature.leaves, *terms))
        message = Message(tensors)
        notes = self.channel.all_gather(
            signature, [_bits(flags), message.specs, self._inline(message)]
        )
        _, specs, inline = zip(*(notes[member] for member in self.members))
        if None in inline:
            sums = self._sum(tensors, message, specs)
        else:
            buffers = (as_tensor(bytearray(base64.b64decode(text))) for text in inline)
            sums = list(map(add_up, zip(*map(messages.read, specs, buffers))))
        return sums, _in_any_process([note[0] for note in notes])

    def broadcast(self, signature: Signature, tensors: list[Tensor], lane: int = 0) -> list[Tensor]:
        """That lane's tensors."""
        message, connection = Message(tensors), self.connection
        specs = self.all_gather_json(signature, message.specs if self.lane == lane else None)[lane]
        with connection.committed():
            buffer = self._buffer(messages.size(specs))
            if connection.rank == self.ranks[lane]:
                message.write(buffer)
            if len(buffer):
                self._run(dist.broadcast, buffer, self.ranks[lane])
        return [tensor.clone() for tensor in messages.read(specs, buffer)]

    def _inline(self, message: Message) -> str | None:
        """The message as text, if it is on the CPU and small enough to go in the handshake."""
        size = message.size
        if self.connection.device.type != "cpu" or not 0 < size <= _INLINE_BYTES:
            return None
        data = bytearray(size)
        message.write(as_tensor(data))
        return base64.b64encode(data).decode()

    def _sum(
        self, tensors: list[Tensor], message: Message, specs: Sequence[list[Spec]]
    ) -> list[Tensor]:
        sums: dict[int, Tensor] = {}
        with self.connection.committed():
            for positions in self._large(tensors, specs):
                sums.update(zip(positions, self._ring_sum([tensors[i] for i in positions])))
            if not (rest := [i for i in range(len(tensors)) if i not in sums]):
                return [sums[i] for i in range(len(tensors))]
            if sums:
                message = Message([tensors[i] for i in rest])
            expected: list[list[Spec]] = [[] for _ in self.lane_of]
            for member, own in zip(self.members, specs):
                expected[member] = [own[i] for i in rest]
            sent = [None if self.is_idle else message] * len(expected)
            me = self.member  # It needs no copy of its own terms.
            sent[me], expected[me] = None, []
            arrived = self._transfer(sent, expected)
            arrived[me] = (tensors[i].to(self.connection.device) for i in rest)
        sums.update(zip(rest, map(add_up, zip(*map(arrived.__getitem__, self.members)))))
        return [sums[i] for i in range(len(tensors))]

    def _large(self, tensors: list[Tensor], specs: Sequence[list[Spec]]) -> list[list[int]]:
        """Buckets of the tensors that are dense in every lane, for each dtype that has enough."""
        alike: dict[torch.dtype, list[int]] = {}
        for i, tensor in enumerate(tensors):
            if tensor.dtype in REDUCIBLE and all(own[i][0] == "strided" for own in specs):
                alike.setdefault(tensor.dtype, []).append(i)
        limit = DIRECT_BYTES // max(1, len(specs) - 1)
        large = [found for found in alike.values() if sum(tensors[i].nbytes for i in found) > limit]
        return [bucket for found in large for bucket in buckets(found, tensors)]

    def _ring_sum(self, tensors: list[Tensor]) -> list[Tensor]:
        """Sum dense tensors of one dtype with one call of torch's own all-reduce."""
        dtype, device = tensors[0].dtype, self.connection.device
        layout = FlatLayout([TensorSpec(dtype, t.shape) for t in tensors], dtype.itemsize)
        flat = self._buffer(layout.nbytes).view(dtype)
        views = layout.views(flat)
        for view, tensor in zip(views, tensors):
            view.zero_() if self.is_idle else view.copy_(tensor)
        self._run(dist.all_reduce, flat)
        return [torch.empty_like(t, device=device).copy_(view) for t, view in zip(tensors, views)]

    def _transfer(
        self, sent: Sequence[Message | None], expected: list[list[Spec]]
    ) -> list[Iterator[Tensor]]:
        """Send a message to each process, and read one from each."""
        with self.connection.committed():
            sizes = [message.size if message else 0 for message in sent]
            outbox = self._buffer(sum(sizes))
            written: dict[Message, Tensor] = {}
            for message, part in zip(sent, outbox.split(sizes)):
                if message in written:
                    part.copy_(written[message])
                elif message is not None:
                    message.write(written.setdefault(message, part))
            arriving = list(map(messages.size, expected))
            inbox = self._buffer(sum(arriving))
            self._run(dist.all_to_all_single, inbox, outbox, arriving, sizes)
        return list(map(messages.read, expected, inbox.split(arriving)))

    def _buffer(self, size: int) -> Tensor:
        return torch.empty(size, dtype=torch.uint8, device=self.connection.device)

    def _run(self, operation: Callable[..., Any], *args: Any) -> None:
        connection = self.connection
        connection.finish(
            connection.start(operation, *args, group=self._group.data), self.channel.caller
        )


def add_up(parts: Sequence[Tensor]) -> Tensor:
    """The sum of the parts, in order, as a new tensor."""
    return functools.reduce(add, parts) if len(parts) > 1 else parts[0].clone()


def _distinct(columns: Iterable[list[Tensor]]) -> Iterable[list[Tensor]]:
    return {id(column): column for column in columns}.values()


def _bits(flags: Sequence[bool]) -> str:
    return "".join(["01"[flag] for flag in flags])


def _in_any_process(bits: Sequence[str]) -> list[bool]:
    return ["1" in position for position in zip(*bits)]
