"""Let the lanes of one call use sharded tensors as if they were whole.

The user's function gets a lazy tensor for each. When an op needs its values, the lane fetches its
bucket, and starts on the bucket that it expects to need next. Only the latest buckets are kept, so
backward fetches them again.
"""

from __future__ import annotations

import contextlib
import functools
import math
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fpar._comm.backend import Backend
from fpar._comm.pieces import PieceExchange, Sharded, Store
from fpar._devices.grid import Grid
from fpar._devices.streams import Place
from fpar._layout import Layout
from fpar._partition.argument import Argument
from fpar._torch.context import without_modes
from fpar._torch.graph import backward_id
from fpar._torch.lazy import LazyTensor, Source, lazy_tensor, materialized, source_of
from fpar._trees.plans import NO_PREFIX, PlanCache
from fpar._trees.structure import Prefix, Structure, flatten

_MAX_BUCKET_BYTES = 1 << 25


class EntryPlan(NamedTuple):
    """One lane's entry of some Shards: its structure, and its sharded leaves by position."""

    structure: Structure
    leaves: dict[int, Sharded]


def plan_entry(
    entry: Any, caller: str, name: str, layout: Layout, grid: Grid, lane: int
) -> tuple[list[Any], EntryPlan]:
    """Check a lane's entry of Shards from `fpar.shard`, and return its leaves and its plan."""
    return _entry_plans.get(entry, NO_PREFIX, caller, name, layout, grid, lane)


def _plan_entry(
    entry: Any, _: Prefix, caller: str, name: str, layout: Layout, grid: Grid, lane: int
) -> tuple[list[Any], EntryPlan]:
    leaves, _rules, structure = flatten(entry, caller, name)
    described, found = layout.describe({lane: entry}), {}
    for position, (leaf, path) in enumerate(zip(leaves, structure.paths())):
        key = path.removeprefix(name)
        if (known := described.get(key)) and known.storage:
            axis, dim, sizes = known.storage
            own = tuple(sizes[owner] for owner in grid.slice_of(lane, (axis,)))
            found[position] = Sharded(path, leaf.dtype, known.block_shape(lane), int(dim), own)
        elif key in described and not known:
            raise ValueError(
                f"{caller}: {path} is in Shards from fpar.shard, but it no longer has the shape of "
                "its piece, so the whole tensor cannot be put together. Change shapes before "
                "sharding, or inside the function."
            )
    return leaves, EntryPlan(structure, found)


_entry_plans = PlanCache(_plan_entry)


class _BucketPlan(NamedTuple):
    """How a store's tensors are grouped, and the order in which an earlier call needed the groups.

    Attributes:
        orders: The buckets in that order, by whether the call had gradients.
    """

    buckets: list[list[int]]
    bucket_of: list[int]
    limit: int
    orders: dict[bool, list[int]]


@functools.lru_cache(maxsize=16)
def _plan_buckets(tensors: tuple[Sharded, ...], smallest: int) -> _BucketPlan:
    """Group neighbours in the tree, which are usually used together.

    A lane holds a few buckets at once, so each is a small part of the whole. They are not smaller
    than the back end finds worth sending, unless that would make very few.
    """
    sizes = [math.prod(tensor.shape) * tensor.dtype.itemsize for tensor in tensors]
    limit = min(max(sum(sizes) // 64, min(smallest, sum(sizes) // 4), 1), _MAX_BUCKET_BYTES)
    buckets: list[list[int]] = []
    filled = 0
    for number, size in enumerate(sizes):
        # A large tensor counts as one bucket's worth, which leaves room for its bias beside it.
        if not buckets or filled + min(size, limit) > 1.25 * limit:
            buckets.append([])
            filled = 0
        buckets[-1].append(number)
        filled += min(size, limit)
    return _BucketPlan(buckets, [i for i, own in enumerate(buckets) for _ in own], limit, {})


class ShardedArguments:
    """The Shards from `fpar.shard` among one call's arguments.

    Args:
        everyone: The back end of all lanes, including idle ones.
        places: Those of the lanes that run in this process.
        active: For each lane that runs, its number among all.
        has_gradients: Whether the first argument is differentiated.

    Attributes:
        lanes: What each of `places` has of the sharded tensors.
        opened: For each argument and lane, the entries with lazy tensors, by their position.
    """

    def __init__(
        self,
        arguments: Sequence[Argument],
        everyone: Backend,
        places: Mapping[int, Place],
        active: Sequence[int],
        has_gradients: bool,
    ) -> None:
        caller, grid, self._has_gradients = everyone.caller, everyone.grid, has_gradients
        found = [(k, *each) for k, argument in enumerate(arguments) for each in argument.sharded()]
        if len(axes := set().union(*(layout.storage_axes for *_, layout in found))) > 1:
            raise ValueError(
                f"{caller}: the arguments are sharded over {grid.describe(tuple(axes))}. Give "
                "every fpar.shard in one call the same axis_name."
            )
        planned = {
            owner: [
                plan_entry(
                    shards[owner], caller, arguments[k].plan.resident[i], layout, grid, owner
                )
                for k, i, shards, layout in found
            ]
            for owner in everyone.places
        }
        tensors = {
            i: [x for _, plan in own for x in plan.leaves.values()] for i, own in planned.items()
        }
        pieces = {
            owner: [leaves[i].detach() for leaves, plan in own for i in plan.leaves]
            for owner, own in planned.items()
        }
        self._plan = _plan_buckets(tuple(tensors[min(tensors)]), everyone.smallest_bucket)
        self._store = Store(grid, axes.pop(), tensors, pieces, self._plan.buckets)
        self._exchange = everyone.piece_exchange(self._store, active, has_gradients)
        expected = self._plan.orders.get(has_gradients, [])
        self.lanes = {i: LaneShards(i, self._exchange, self._plan, expected) for i in places}
        self.opened: list[dict[int, dict[int, Any]]] = [{i: {} for i in places} for _ in arguments]
        for lane, place in places.items():
            # In a job, a process that repeats another lane's rows still has its own pieces.
            own = planned[min(planned) if everyone.is_distributed else active[lane]]
            for (k, position, *_), (leaves, plan) in zip(found, own):
                # Tied tensors stay one object, unless each path gets a gradient of its own.
                tie = not (has_gradients and k == 0)
                entry = self.lanes[lane].open(leaves, plan, caller, place.device, tie)
                self.opened[k][lane][position] = entry

    def close(self) -> dict[int, dict[str, Tensor]]:
        """End the run, and return the sums of the gradients by owner and by path."""
        if (order := self.lanes[min(self.lanes)].order_to_repeat) is not None:
            self._plan.orders[self._has_gradients] = order
        for shards in self.lanes.values():
            shards.close()
        tensors = self._store.tensors
        return {
            owner: {tensors[owner][number].name: total for number, total in sums.items()}
            for owner, sums in self._exchange.close().items()
        }


class LaneShards:
    """One lane's view of the sharded tensors.

    Args:
        expected: The order in which an earlier call needed the buckets.

    Attributes:
        order_to_repeat: Once the lane has finished, what the next call should expect.
        is_running: Whether the lane has started and not finished, so that it can fetch.
    """

    def __init__(
        self, lane: int, exchange: PieceExchange, plan: _BucketPlan, expected: list[int]
    ) -> None:
        self._lane, self._exchange, self._plan, self._expected = lane, exchange, plan, expected
        self._order: list[int] = []  # The buckets that this call has needed so far.
        self.order_to_repeat: list[int] | None = None
        self.is_running = False
        self._count = 0  # How many tensors `open` has seen, which is the next one's number.
        self._numbers: dict[Source, int] = {}
        self._held: dict[int, Tensor] = {}  # The whole tensors of the latest buckets, by number.
        self._next: tuple[int, Callable[[], list[Tensor]] | None] | None = None
        self._grads: dict[int, Tensor] = {}  # Those that wait for their bucket to fill.
        self._grad_bytes = 0
        self._lock = threading.Lock()  # The lanes of a nested map may use the tensors at once.

    def open(
        self, leaves: list[Any], plan: EntryPlan, caller: str, device: torch.device, tie: bool
    ) -> Any:
        """Return the next entry, with a lazy tensor in place of each piece."""
        leaves, made = leaves.copy(), dict[int, Tensor]()
        for number, (i, tensor) in enumerate(plan.leaves.items(), self._count):
            if (key := id(leaves[i]) if tie else i) not in made:
                name = f"{caller}: {tensor.name}"
                source = Source(name, functools.partial(self._whole, name, number))
                made[key] = lazy_tensor(source, tensor.shape, tensor.dtype, device)
                self._numbers[source] = number
            leaves[i] = made[key]
        self._count += len(plan.leaves)
        return plan.structure.build(leaves)

    @contextlib.contextmanager
    def sending_gradients(self, leaves: Sequence[Tensor]) -> Iterator[None]:
        """A context for one backward, in which the lazy leaves' gradients go to their owners."""
        with contextlib.ExitStack() as hooks:
            for leaf in leaves:
                if type(leaf) is LazyTensor:
                    take = functools.partial(self._take_gradient, self._numbers[source_of(leaf)])
                    hooks.enter_context(leaf.register_post_accumulate_grad_hook(take))
            yield
        self._push_gradients()

    def finish(self) -> None:
        """Serve the other lanes until they have finished too."""
        if self.is_running:
            self.close()
            with without_modes():
                may_repeat = self._exchange.finish(self._lane, self._order)
            self.order_to_repeat = self._order if may_repeat else []

    def close(self) -> None:
        self.is_running, self._next = False, None
        self._held, self._grads, self._numbers = {}, {}, {}

    def _take_gradient(self, number: int, leaf: Tensor) -> None:
        if (grad := leaf.grad) is not None:
            leaf.grad, self._grads[number] = None, materialized(grad).to_dense()
            self._grad_bytes += self._grads[number].nbytes
            del grad
            if self._grad_bytes >= self._plan.limit:
                self._push_gradients()

    def _push_gradients(self) -> None:
        grads, self._grads, self._grad_bytes = self._grads, {}, 0
        if grads:
            with without_modes():
                self._exchange.push(self._lane, grads)

    def _whole(self, name: str, number: int) -> Tensor:
        with self._lock:
            if not self.is_running:
                raise RuntimeError(
                    f"{name} is sharded, and was used while the function was not running, when its "
                    "pieces cannot be gathered. Return it from the function, or use fpar.gather."
                )
            if number not in self._held:
                with without_modes():
                    self._fetch(self._plan.bucket_of[number])
            return self._held[number]

    def _fetch(self, bucket: int) -> None:
        plan, exchange = self._plan, self._exchange
        # Ops often go back to a small neighbour, such as a norm's scale, so those stay for a while.
        latest = plan.buckets[self._order[-1]] if self._order else []
        self._held = {i: self._held[i] for i in latest if self._held[i].nbytes < plan.limit // 2}
        if self._next is None or self._next[0] != bucket:
            self._next = None  # A wrong guess is freed first.
            self._next = bucket, exchange.fetch(self._lane, bucket, ahead=False)
        assert self._next[1] is not None
        self._held.update(zip(plan.buckets[bucket], self._next[1]()))
        self._next = None
        self._order.append(bucket)
        if (guess := self._guess_next()) is not None:
            wait = exchange.fetch(self._lane, guess, ahead=True)
            self._next = (guess, wait) if wait else None

    def _guess_next(self) -> int | None:
        """Follow the earlier call while this one matches it, and otherwise the tree's order."""
        count, bucket, expected = len(self._order), self._order[-1], self._expected
        if expected[count - 1 : count] == [bucket]:
            return expected[count] if count < len(expected) else None
        following = bucket + (-1 if backward_id() >= 0 else 1)
        return following if 0 <= following < len(self._plan.buckets) else None
