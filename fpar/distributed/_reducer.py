"""Add up the processes' gradients in buckets, which leave while backward is still running.

All processes must send the same buckets in the same order, yet none knows beforehand which leaves
will get a gradient, or a sparse one. So the buckets hold the leaves that had a dense gradient in
the previous step, in the order that they got it. Whatever does not fit is summed afterwards, in
buckets too if it is dense and large. All of this is queued on the lane's stream.
"""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from fpar._comm.gradients import take_gradients
from fpar._comm.moves import Moves
from fpar._comm.primitives import Collective, GradientSpec
from fpar._comm.signature import Signature
from fpar._devices import streams
from fpar._devices.packing import FlatLayout
from fpar._devices.sums import add
from fpar._devices.transfer import move
from fpar._lanes.lane import current_lane
from fpar._spans import span
from fpar._torch.engine import backward_into
from fpar._torch.memory import are_writable
from fpar._trees.specs import TensorSpec, dense_strides
from fpar.distributed._call import CallState
from fpar.distributed._handshake import Handshake
from fpar.distributed._transport import DIRECT_BYTES, REDUCIBLE, Transport, add_up

_ALIGNMENT = 64
_PLANS = 16  # The bucket order is remembered for this many different sets of parameters.
_START = Signature("the sum of the gradients")
# What a process has left of a leaf's gradient after backward: nothing, something that fits in a
# bucket, or something else, such as a sparse tensor.
_NOTHING, _DENSE, _OTHER = "-", "d", "o"


def bucket_bytes(processes: int) -> int:
    """The size of a bucket. A leaf that is this large is summed in place, without one.

    It grows with the job, because a ring cuts a bucket into a piece for each process.
    """
    return min(processes << 21, 1 << 26)


class BucketReducer:
    """See `Reducer`.

    Args:
        reduce: The op with which to sum the gradients that are in no bucket.
        resident: As in `Backend.reducer`.
    """

    def __init__(
        self,
        moves: Moves,
        call: CallState,
        transport: Transport,
        reduce: Collective,
        resident: range,
    ) -> None:
        self._place, self._resident = moves.places[transport.lane], resident
        self._moves, self._call, self._reduce = moves, call, reduce
        self._transport, self._connection = transport, transport.connection
        self._early: dict[int, Tensor | None] = {}  # They wait for the rest of their bucket.
        self._arrivals: list[int] = []  # The leaves, in the order that they got their gradients.
        self._waiting: list[list[int]] = []  # The buckets that have not been sent.
        self._sent: list[tuple[list[int], list[Tensor], dist.Work]] = []
        self._unused: list[int] = []  # The leaves for which zeros were sent.
        self._handshake: Handshake | None = None

    def backward(
        self,
        lane: int,
        loss: Tensor,
        scale: float,
        replicas: list[Tensor],
        pieces: list[Tensor],
        has_collectives: bool,
    ) -> None:
        self._leaves = leaves = replicas
        channel = self._transport.channel
        self._strides = [_strides(leaf) for leaf in leaves]
        facts = repr([(leaf.dtype, *leaf.shape) for leaf in leaves]).encode()
        self._key = hashlib.blake2b(facts, digest_size=8).hexdigest()
        self._layout = [self._key, hash(tuple(self._strides))]
        self._plan = self._connection.gradient_orders.get(self._key, [])
        # Buckets cannot leave early if backward has collectives: the two could wait for each other.
        # If there are slices, another process may have collectives although this one has none.
        can_overlap = not (has_collectives or self._call.has_slices)
        self._waiting = list(self._buckets(self._plan)) if can_overlap else []
        planned = {i for bucket in self._waiting for i in bucket}
        hooks = [
            leaf.register_post_accumulate_grad_hook(
                functools.partial(self._arrive, i, i in planned)
            )
            for i, leaf in enumerate(leaves)
        ]
        try:
            if self._waiting:
                self._handshake = channel.post(_START, self._layout)
                channel.before_handshake = self._flush
            backward_into(leaves + pieces, loss, scale)
        finally:
            for hook in hooks:
                hook.remove()
        late = take_gradients(leaves)
        with span("wait", _START.action, current_lane()):
            self._flush()
        while self._early:
            i, grad = self._early.popitem()
            late[i] = add(late[i], grad)
        self._late = late
        kinds = "".join(map(_kind, late)).rstrip(_NOTHING)
        self._call.report["gradients"] = [self._unused, kinds, self._layout]

    def add_loss(self, lane: int, loss: Tensor) -> None:
        self._loss = loss
        if self._connection.device.type == "cpu":  # On an accelerator, `item` would have to wait.
            self._call.report["loss"] = loss.item()

    def losses(self) -> list[Tensor]:
        if "loss" in self._call.report:
            each = [self._call.reports[rank]["loss"] for rank in self._transport.ranks]
            return list(self._loss.new_tensor(each).unbind())
        parts = {self._transport.lane: [self._loss]}
        return [loss for (loss,) in self._moves.gather(parts, self._moves.output_device)]

    def result(self) -> tuple[Tensor, list[Tensor | None]]:
        loss, output = self._total_loss(), streams.current(self._moves.output_device)
        with streams.on(self._place):
            self._sums = sums = self._gradients()
        moved = iter(move([grad for grad in sums if grad is not None], output, self._place))
        return loss, [None if grad is None else next(moved) for grad in sums]

    def copies(self) -> dict[int, dict[int, Tensor]]:
        lane, sums, device = self._transport.lane, self._sums, self._place.device
        found = ((i, sums[i]) for i in self._resident)
        return {i: {lane: g} for i, g in found if g is not None and g.device == device}

    def _total_loss(self) -> Tensor:
        if "loss" in self._call.report:
            return add_up(self.losses())
        parts = {self._transport.lane: [self._loss]}
        return self._moves.reduce(parts, self._moves.output_device)[0]

    def _gradients(self) -> list[Tensor | None]:
        reports = [report["gradients"] for report in self._call.reports]
        unused, kinds, _ = zip(*map(reports.__getitem__, self._transport.ranks))
        nowhere = set.intersection(*map(set, unused))
        sums: list[Tensor | None] = [None] * len(self._leaves)
        for i, grad in self._receive():
            sums[i] = None if i in nowhere else grad
        left = {i for own in kinds for i, kind in enumerate(own) if kind != _NOTHING}
        if left and all(layout == self._layout for _, _, layout in reports):
            others = {i for _, own, _ in reports for i, kind in enumerate(own) if kind == _OTHER}
            for i, grad in self._sum_in_buckets(sorted(left - others)):
                sums[i] = add(sums[i], grad)
                left.remove(i)
        if left:
            specs = list(map(GradientSpec.of, self._leaves))
            sums = list(map(add, sums, *self._reduce.apply_to_gradients([self._late], [specs], 1)))
        self._replan(sums)
        return sums

    def _sum_in_buckets(self, positions: list[int]) -> Iterator[tuple[int, Tensor]]:
        """Sum and free these late gradients, unless they are small enough to send directly."""
        size = sum(self._leaves[i].nbytes for i in positions)
        if size * (len(self._transport.ranks) - 1) <= DIRECT_BYTES:
            return
        self._transport.channel.all_gather(_START)  # A process may have raised since the last one.
        for bucket in self._buckets(positions):
            for i in bucket:
                self._early[i], self._late[i] = self._late[i], None
            self._send(bucket)
        yield from self._receive()

    def _receive(self) -> list[tuple[int, Tensor]]:
        """The positions and sums of the leaves in the buckets that have been sent."""
        sent, self._sent = self._sent, []
        with self._connection.committed():
            for _, _, work in sent:
                self._connection.finish(work, self._transport.channel.caller)
        return [pair for bucket, grads, _ in sent for pair in zip(bucket, grads)]

    def _buckets(self, positions: Iterable[int]) -> Iterator[list[int]]:
        """The leaves at these positions, in groups of one dtype that are sent together."""
        filling: dict[torch.dtype, tuple[list[int], int]] = {}
        limit = bucket_bytes(self._connection.size)
        for i in positions:
            leaf = self._leaves[i]
            if leaf.nbytes >= limit:
                yield [i]
                continue
            bucket, size = filling.pop(leaf.dtype, ([], 0))
            bucket.append(i)
            if size + leaf.nbytes >= limit:
                yield bucket
            else:
                filling[leaf.dtype] = bucket, size + leaf.nbytes
        yield from (bucket for bucket, _ in filling.values())

    def _arrive(self, i: int, planned: bool, leaf: Tensor) -> None:
        """The hook for leaf `i`: take its gradient, and send the buckets that are now full."""
        if leaf.grad is None:
            return
        self._arrivals.append(i)
        if self._place.stream is not None:  # The loss may have used the leaf on another stream.
            streams.hand_off([leaf.grad], streams.current(self._place.device), self._place)
        if planned and self._waiting and i not in self._early and not leaf.grad.is_sparse:
            self._early[i], leaf.grad = leaf.grad, None
            if self._handshake is None or self._handshake.done():
                self._agree()
                while self._waiting and all(j in self._early for j in self._waiting[0]):
                    self._send(self._waiting.pop(0))

    def _agree(self) -> None:
        """Wait until every process has reached backward. Until then nothing may be sent."""
        started, self._handshake = self._handshake, None
        if started is not None:
            waiting, self._waiting = self._waiting, []
            layouts = started.result()
            self._waiting = waiting if layouts.count(layouts[0]) == len(layouts) else []

    def _flush(self) -> None:
        """Send the remaining buckets as they are, with zeros for what has not come."""
        self._transport.channel.before_handshake = None
        self._agree()
        while self._waiting:
            self._send(self._waiting.pop(0))

    def _send(self, bucket: list[int]) -> None:
        connection = self._connection
        with connection.committed(), streams.on(self._place):
            flat, grads = self._pack(bucket)
            if self._transport.is_idle:
                flat.zero_()
            self._sent.append(
                (
                    bucket,
                    grads,
                    connection.start(dist.all_reduce, flat, group=connection.world.data),
                )
            )

    def _pack(self, bucket: list[int]) -> tuple[Tensor, list[Tensor]]:
        """A flat tensor of the bucket's gradients, and each as a tensor on its memory."""
        grads: list[Any] = [self._early.pop(i, None) for i in bucket]
        self._unused += [i for i, grad in zip(bucket, grads) if grad is None]
        only, leaves = grads[0], [self._leaves[i] for i in bucket]
        alone = len(bucket) == 1 and only is not None and only.device == self._connection.device
        if alone and only.stride() == self._strides[bucket[0]] and are_writable([only]):
            return only.as_strided([only.numel()], [1]), [only]
        dtype, device = leaves[0].dtype, self._connection.device
        specs = [TensorSpec(dtype, x.shape, self._strides[i]) for i, x in zip(bucket, leaves)]
        # A single gradient gets no padding, because another process may be sending it in place.
        layout = FlatLayout(specs, _ALIGNMENT if len(specs) > 1 else dtype.itemsize)
        # NCCL's optional check for NaN reads the padding too.
        allocate = torch.empty if device.type == "cpu" else torch.zeros
        flat = allocate(layout.nbytes // dtype.itemsize, dtype=dtype, device=device)
        storage, places = flat.untyped_storage(), []
        for view, grad in zip(layout.views(flat), grads):
            # This is not a view, so that it counts its own versions.
            place = flat.new_empty(0).set_(
                storage, view.storage_offset(), view.shape, view.stride()
            )
            places.append(place.zero_() if grad is None else place.copy_(grad))
        return flat, places

    def _replan(self, sums: list[Tensor | None]) -> None:
        """If other leaves had dense gradients than was planned, use lane 0's order from now on."""
        dense = [i for i, grad in enumerate(sums) if _fits_a_bucket(grad)]
        if dense != sorted(self._plan):
            order = self._transport.all_gather_json(_START, self._arrivals)[0]
            plans, wanted = self._connection.gradient_orders, set(dense)
            plans[self._key] = [i for i in dict.fromkeys(order + dense) if i in wanted]
            if len(plans) > _PLANS:
                del plans[next(iter(plans))]


def _strides(leaf: Tensor) -> tuple[int, ...]:
    return dense_strides(leaf) if leaf.layout == torch.strided else ()


def _kind(grad: Tensor | None) -> str:
    return _NOTHING if grad is None else _DENSE if _fits_a_bucket(grad) else _OTHER


def _fits_a_bucket(grad: Tensor | None) -> bool:
    if grad is None or grad.layout != torch.strided:
        return False
    return grad.dtype in REDUCIBLE and grad.numel() > 0
