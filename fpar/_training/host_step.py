"""The usual training step, without the layers that it has no use for.

That is CPU lanes with rows for each, trees of plain dense tensors, and detached results. A step
pushes its own Python out of the cache, so it pays for every distinct line, and the general way
through `_training` has several times as many. Both give the same bits, and only that one reports
bad arguments.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterable
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from fpar._devices.discovery import CPU
from fpar._devices.discovery import devices as default_devices
from fpar._lanes.call import Call
from fpar._lanes.lane import Lane
from fpar._partition.argument import Argument
from fpar._partition.join import Rules, join
from fpar._partition.weights import normalized_weights
from fpar._shards import Shards
from fpar._spans import watched
from fpar._threads.backend import host
from fpar._threads.reducer import HostSum, discard_gradients
from fpar._torch.context import autocast_off, set_grad_mode
from fpar._torch.engine import only_reverse_mode
from fpar._torch.transforms import versions
from fpar._training.gradients import (
    CALLER,
    check_not_bypassed,
    detached,
    fresh_leaves,
    split_result,
)
from fpar._trees.leaves import PLAIN_TENSORS, are_dense_on_host
from fpar._trees.reductions import accumulable
from fpar._trees.rows import balanced
from fpar._trees.structure import Prefix, Structure, flatten, flatten_shallow


@dataclasses.dataclass(frozen=True)
class HostStep:
    """See `grad_and_value`. `aux_dims` is None if there is no aux."""

    fn: Callable[..., Any]
    devices: Any
    mean: bool
    aux_dims: Prefix | None
    materialize: bool

    def run(self, params: Any, inputs: Any, rest: tuple[Any, ...]) -> tuple[Any, Any] | None:
        """The gradients and the value; or None, with nothing done, if this is no usual step."""
        count = len(devices := self.devices or default_devices())
        if type(devices) is not tuple or devices.count(CPU) < count:
            return None
        tensors, structure = flatten_shallow(params, CALLER, "params") or _open(params, "params")
        columns, batch = flatten_shallow(inputs, CALLER, "inputs") or _open(inputs, "inputs")
        arguments = [Argument(rest, CALLER, "rest", fields=True)] if rest else []
        rows = _rows(tensors, columns)
        if rows < count or (rest and arguments[0].resident) or watched() or not only_reverse_mode():
            return None

        sizes, parts = _plan(rows, count)
        pieces = list(zip(*[column.split_with_sizes(sizes) for column in columns]))
        shards = [list(map(Tensor.clone, piece)) for piece in pieces]
        trees = list(map(batch.build, shards))
        leaves = list(map(fresh_leaves, [tensors] * count))
        backend, summed, has_aux = host(CALLER, count), HostSum(count), self.aux_dims is not None

        def work(lane: Lane) -> tuple[Tensor, Tensor, Any]:
            own, shard = leaves[i := lane.index], trees[i]
            others = call.args[i] if rest else ()
            scale = parts[i] if self.mean else 1.0
            lane.differentiate(own, tensors)
            set_grad_mode(True)
            result = lane.invoke(self.fn, structure.build(own), shard, *others)
            set_grad_mode(False)
            loss, aux = split_result(result, has_aux)
            discard_gradients(own)
            with autocast_off():
                summed.backward(lane, loss, scale, own)
            torch.clear_autocast_cache()  # It may hold casts of these leaves.
            return loss, accumulable(loss.detach()) * scale, detached(aux) if has_aux else None

        with Call(backend, arguments) as call:
            call.sums_losses = not self.mean
            call.note_batch(sizes, _Dealt(tensors, pieces, shards, trees))
            before = versions(tensors)
            losses, terms, auxes = zip(*call.run(work).values())
            if (after := versions(tensors)) != before:
                call.check_writes(structure, range(len(tensors)), tensors, before, after)
            value, grads = functools.reduce(torch.add, terms).to(losses[0].dtype), summed.result()
            if not PLAIN_TENSORS.issuperset(map(type, grads)):
                grads = self._fill(grads, tensors, structure, losses[0])
            if self.aux_dims is not None:
                rules = Rules(self.aux_dims, None, lambda: parts, stack_scalars=False)
                value = value, join(backend, dict(enumerate(auxes)), "aux", rules, CPU)
            return structure.build(grads), value

    def _fill(
        self, grads: list[Any], tensors: list[Tensor], structure: Structure, loss: Tensor
    ) -> list[Any]:
        if all(grad is None for grad in grads):
            check_not_bypassed(loss, tensors, structure)
        if not self.materialize:
            return grads
        return [torch.zeros_like(t) if grad is None else grad for grad, t in zip(grads, tensors)]


class _Dealt(NamedTuple):
    """See `Delivered`."""

    params: list[Tensor]
    rows: list[tuple[Tensor, ...]]
    shards: list[list[Tensor]]
    trees: list[Any]

    def given(self, lane: int) -> Iterable[tuple[Tensor, Tensor | None]]:
        return chain(zip(self.params, self.params), zip(self.shards[lane], self.rows[lane]))

    def pieces(self) -> Iterable[Tensor]:
        return chain(*self.rows)

    def replicas(self, lane: int) -> Iterable[Tensor]:
        return ()


def _open(tree: Any, name: str) -> tuple[list[Any], Structure]:
    is_leaf = lambda node, _: type(node) in (Shards, PackedSequence)
    leaves, _, structure = flatten(tree, CALLER, name, None, is_leaf)
    return leaves, structure


def _rows(params: list[Any], columns: list[Any]) -> int:
    """How many rows the batch has, or 0 if the leaves are not of the usual kind."""
    if not (are_dense_on_host(params + columns) and all(map(Tensor.is_floating_point, params))):
        return 0
    counts = {column.shape[0] if column.ndim else 0 for column in columns}
    return counts.pop() if len(counts) == 1 and len(set(map(id, columns))) == len(columns) else 0


@functools.lru_cache(maxsize=64)
def _plan(rows: int, lanes: int) -> tuple[list[int], list[float]]:
    """Each lane's rows, and its share of a mean."""
    sizes = balanced(rows, lanes)
    return sizes, normalized_weights(sizes)
