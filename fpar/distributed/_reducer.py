"""Add up the processes' gradients in buckets, which leave while backward is still running.

All processes must send the same buckets in the same order, yet none knows beforehand which leaves
will get a gradient, or a sparse one. So the buckets hold the leaves that had a dense gradient in
the previous step, in the order that they got it. Whatever does not fit is summed afterwards.
"""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor

from fpar._comm.communicator import Signature
from fpar._devices.transfer import add
from fpar._lanes.lane import Lane
from fpar._spans import span
from fpar._threads.reducer import take_gradients
from fpar._torch.engine import backward_into
from fpar._torch.memory import are_writable
from fpar.distributed._communicator import ProcessPeers
from fpar.distributed._handshake import Handshake
from fpar.distributed._messages import dense_strides
from fpar.distributed._moves import Blank, Total
from fpar.distributed._transport import REDUCIBLE

_ALIGNMENT = 64
_PLANS = 16
_START = Signature("the sum of the gradients")


def bucket_bytes(processes: int) -> int:
    """A ring cuts a bucket into a piece for each process. A leaf this large is summed in place."""
    return min(processes << 21, 1 << 26)


class BucketReducer:
    """See `GradientSum`."""

    def __init__(self, total: Total) -> None:
        self._total, self._transport, self._connection = (
            total,
            total.transport,
            total.transport.connection,
        )
        self._early: dict[int, Tensor] = {}  # Gradients that wait for the rest of their bucket.
        self._arrivals: list[int] = []
        self._waiting: list[list[int]] = []
        self._sent: list[tuple[list[int], list[Tensor], Any]] = []
        self._unused: list[int] = []  # Those for which zeros were sent.
        self._round: Handshake | None = None

    def backward(
        self,
        lane: Lane,
        loss: Tensor,
        scale: float,
        leaves: list[Tensor],
        own: Sequence[Tensor] = (),
    ) -> None:
        self._leaves, channel = leaves, self._transport.channel
        self._strides = [_strides(leaf) for leaf in leaves]
        facts = repr([(leaf.dtype, *leaf.shape) for leaf in leaves]).encode()
        self._key = hashlib.blake2b(facts, digest_size=8).hexdigest()
        self._plan = self._connection.gradient_orders.get(self._key, [])
        # A collective's backward would have to wait for the buckets, and they for it.
        self._waiting = [] if lane.collectives else list(self._buckets())
        planned = {i for bucket in self._waiting for i in bucket}
        hooks = [
            leaf.register_post_accumulate_grad_hook(
                functools.partial(self._arrive, i, i in planned)
            )
            for i, leaf in enumerate(leaves)
        ]
        try:
            if self._waiting:
                self._round = channel.post(_START, [self._key, hash(tuple(self._strides))])
                channel.before_round = self._flush
            backward_into([*leaves, *own], loss, scale)
        finally:
            for hook in hooks:
                hook.remove()
        late: list[Any] = take_gradients(leaves)
        with span("wait", _START.action, lane):
            self._flush()
        for i, grad in self._early.items():
            late[i] = grad if late[i] is None else add(late[i], grad)
        self._late, self._peers = late, cast(ProcessPeers, lane.call.peers)
        self._peers.report["gradients"] = [self._unused, any(grad is not None for grad in late)]

    def result(self) -> list[Tensor | None]:
        late, connection = self._late, self._connection
        unused, more = zip(*(report["gradients"] for report in self._peers.reports))
        sums: list[Any] = [None] * len(late)
        nowhere = set.intersection(*map(set, unused))
        with connection.committed():
            for bucket, grads, work in self._sent:
                connection.finish(work, self._transport.channel.caller)
                for i, grad in zip(bucket, grads):
                    sums[i] = None if i in nowhere else grad
        if any(more):
            (rest,) = self._total.of_gradients([late], [list(map(Blank.of, self._leaves))], 1)
            sums = [b if a is None else a if b is None else add(a, b) for a, b in zip(sums, rest)]
        self._replan(sums)
        return sums

    def _buckets(self) -> Iterator[list[int]]:
        filling: dict[torch.dtype, tuple[list[int], int]] = {}
        limit = bucket_bytes(self._connection.size)
        for i in self._plan:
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
        if leaf.grad is None:
            return
        self._arrivals.append(i)
        if planned and self._waiting and i not in self._early and not leaf.grad.is_sparse:
            self._early[i], leaf.grad = leaf.grad, None
            if self._round is None or self._round.done():
                self._agree()
                while self._waiting and all(j in self._early for j in self._waiting[0]):
                    self._send(self._waiting.pop(0))

    def _agree(self) -> None:
        """Nothing may be sent until every process is known to have reached backward."""
        started, self._round = self._round, None
        if started is not None:
            waiting, self._waiting = self._waiting, []
            layouts = started.result()
            self._waiting = waiting if layouts.count(layouts[0]) == len(layouts) else []

    def _flush(self) -> None:
        """Send the remaining buckets as they are, with zeros for what has not come."""
        self._transport.channel.before_round = None
        self._agree()
        while self._waiting:
            self._send(self._waiting.pop(0))

    def _send(self, bucket: list[int]) -> None:
        connection = self._connection
        with connection.committed():
            flat, grads = self._pack(bucket)
            if self._transport.is_idle:
                flat.zero_()
            self._sent.append(
                (bucket, grads, connection.start(dist.all_reduce, flat, group=connection.data))
            )

    def _pack(self, bucket: list[int]) -> tuple[Tensor, list[Tensor]]:
        """A flat tensor of the bucket's gradients, and each as a tensor on its memory."""
        grads: list[Any] = [self._early.pop(i, None) for i in bucket]
        self._unused += [i for i, grad in zip(bucket, grads) if grad is None]
        only, leaves = grads[0], [self._leaves[i] for i in bucket]
        alone = len(bucket) == 1 and only is not None and only.device == self._connection.device
        if alone and only.stride() == self._strides[bucket[0]] and are_writable([only]):
            return only.as_strided([only.numel()], [1]), [only]
        step = _ALIGNMENT // leaves[0].itemsize
        offsets = list(accumulate((-(-x.numel() // step) * step for x in leaves[:-1]), initial=0))
        size = offsets[-1] + leaves[-1].numel()
        # NCCL's optional check for NaN reads the padding too.
        allocate = torch.empty if self._connection.device.type == "cpu" else torch.zeros
        flat = allocate(size, dtype=leaves[0].dtype, device=self._connection.device)
        storage, places = flat.untyped_storage(), []
        for i, leaf, grad, offset in zip(bucket, leaves, grads, offsets):
            # Not a view, so that it counts its own versions.
            place = flat.new_empty(0).set_(storage, offset, leaf.shape, self._strides[i])
            places.append(place.zero_() if grad is None else place.copy_(grad))
        return flat, places

    def _replan(self, sums: list[Any]) -> None:
        dense = [i for i, grad in enumerate(sums) if _fits_a_bucket(grad)]
        if dense != sorted(self._plan):
            order = self._transport.share(_START, self._arrivals)[0]
            plans, wanted = self._connection.gradient_orders, set(dense)
            plans[self._key] = [i for i in dict.fromkeys(order + dense) if i in wanted]
            if len(plans) > _PLANS:
                del plans[next(iter(plans))]


def _strides(leaf: Tensor) -> tuple[int, ...]:
    if leaf.layout != torch.strided:
        return ()
    return leaf.stride() if leaf.is_contiguous() else tuple(dense_strides(leaf))


def _fits_a_bucket(grad: Tensor | None) -> bool:
    if grad is None or grad.layout != torch.strided:
        return False
    return grad.dtype in REDUCIBLE and grad.numel() > 0
