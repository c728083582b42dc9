"""Sum the gradients of lanes on several cards in buckets, while backward is still running.

The leaves join buckets in the order in which they first get a gradient, in any lane. A lane packs a
full bucket as soon as it has all of its gradients, and the last lane to do so starts the bucket's
`Exchange`. So no lane waits for another. Timing can change which leaves share a bucket, but not
their sums.
"""

from __future__ import annotations

import contextlib
import dataclasses
import threading
from collections.abc import Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

from fpar._devices import streams
from fpar._devices.exchange import MAX_CHUNK_BYTES, MIN_CHUNK_BYTES, Buffer, Exchange
from fpar._devices.packing import can_pack, from_flat_buffer, to_flat_buffer
from fpar._devices.streams import Place
from fpar._torch.memory import are_writable
from fpar._trees.specs import TensorSpec

# The last bucket cannot overlap with backward, so even a small model is cut into this many.
_FEWEST_BUCKETS = 4


@dataclasses.dataclass(eq=False)
class _Bucket:
    """Some leaves of one dtype that are summed together.

    Attributes:
        receivers: The lanes that get the sum.
        grads: For each lane, the gradients that it has not packed yet, by leaf.
        specs: How each leaf is laid out in the bucket, by its position among the leaves.
        buffers: The gradients that each lane has packed. They are replaced by the sum.
    """

    receivers: Sequence[int]
    grads: list[dict[int, Tensor]]
    specs: dict[int, TensorSpec] = dataclasses.field(default_factory=dict)
    nbytes: int = 0
    is_full: bool = False
    buffers: dict[int, Buffer] = dataclasses.field(default_factory=dict)
    exchange: Exchange | None = None


class CardBuckets:
    """The buckets of one training step.

    Args:
        places: Those of the lanes, all of which have streams.
        resident: The positions of the leaves whose sums every lane gets. Lane 0 gets the others.
    """

    def __init__(self, places: Sequence[Place], resident: range) -> None:
        self._places, self._resident = places, resident
        self._cards = len({place.device for place in places})
        self._lock = threading.Lock()
        self._bucket_of: dict[int, _Bucket] = {}
        self._filling: dict[tuple[torch.dtype, bool], _Bucket] = {}

    @contextlib.contextmanager
    def collecting(self, lane: int, leaves: list[Tensor]) -> Iterator[None]:
        """Take gradients from the leaves during a lane's backward. Sparse ones stay in `.grad`."""
        total = sum(leaf.numel() * leaf.itemsize for leaf in leaves)
        chunk = min(max(total // (_FEWEST_BUCKETS * self._cards), MIN_CHUNK_BYTES), MAX_CHUNK_BYTES)
        take = partial(self._take, lane, self._cards * chunk)
        with contextlib.ExitStack() as hooks:
            for i, leaf in enumerate(leaves):
                hooks.enter_context(leaf.register_post_accumulate_grad_hook(partial(take, i)))
            yield
        for i, leaf in enumerate(leaves):  # An earlier micro-batch may have left a gradient.
            take(i, leaf)

    def sums(self) -> dict[int, dict[int, Tensor]]:
        """After backward, return the sums by leaf and by lane, each ready in its lane's place."""
        buckets = list(dict.fromkeys(self._bucket_of.values()))
        for bucket in buckets:
            for lane in range(len(self._places)):
                if lane not in bucket.buffers:
                    self._pack(bucket, lane)
        sums: dict[int, dict[int, Tensor]] = {i: {} for i in self._bucket_of}
        for bucket in buckets:
            assert bucket.exchange is not None
            bucket.exchange.finish()
            specs = list(bucket.specs.values())
            for lane in bucket.receivers:
                totals = from_flat_buffer(bucket.buffers[lane].flat, specs)
                for i, total in zip(bucket.specs, totals):
                    sums[i][lane] = total
        self._bucket_of, self._filling = {}, {}
        return sums

    def _take(self, lane: int, limit: int, i: int, leaf: Tensor) -> None:
        grad, place = leaf.grad, self._places[lane]
        if grad is None or not can_pack(grad) or grad.device != place.device:
            return
        with self._lock:
            bucket = self._bucket_of.get(i) or self._assign(i, grad, limit)
            own, spec = bucket.grads[lane], bucket.specs[i]
            if lane in bucket.buffers or i in own or spec[:2] != (grad.dtype, grad.shape):
                return
            own[i], leaf.grad = grad, None
            is_complete = bucket.is_full and len(own) == len(bucket.specs)
        # The function may have used the leaf on a stream of its own, and backward follows it there.
        streams.hand_off([grad], streams.current(place.device), place)
        del grad
        if is_complete:
            self._pack(bucket, lane)

    def _assign(self, i: int, grad: Tensor, limit: int) -> _Bucket:
        """Add a leaf to the bucket that is being filled, or to its own if it would fill one."""
        key = grad.dtype, i in self._resident
        bucket = self._filling.pop(key, None) if grad.nbytes < limit else None
        if bucket is None:
            receivers = range(len(self._places) if i in self._resident else 1)
            bucket = _Bucket(receivers, [{} for _ in self._places])
        self._bucket_of[i], bucket.specs[i] = bucket, TensorSpec.like(grad)
        bucket.nbytes += grad.nbytes
        bucket.is_full = bucket.nbytes >= limit
        if not bucket.is_full:
            self._filling[key] = bucket
        return bucket

    def _pack(self, bucket: _Bucket, lane: int) -> None:
        """Pack a lane's gradients, with zeros for those it lacks. The last lane starts the sum."""
        place, own = self._places[lane], bucket.grads[lane]
        grads = [own.pop(i, None) for i in bucket.specs]
        with streams.on(place):
            copy = len(grads) == 1 and not are_writable(grads)
            flat = to_flat_buffer(grads, list(bucket.specs.values()), place.device, copy=copy)
        buffer = Buffer.now(flat, place)
        with self._lock:
            bucket.buffers[lane] = buffer
            if len(bucket.buffers) < len(self._places):
                return
        terms = [bucket.buffers[lane] for lane in range(len(self._places))]
        bucket.exchange = Exchange(terms, [terms[lane] for lane in bucket.receivers])
