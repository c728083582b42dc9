"""The gradient of the whole batch, with backward running inside the lanes."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from itertools import chain, islice, repeat
from typing import Any

import torch
from torch import Tensor

from fpar import _streams
from fpar._devices import Devices, Streams, is_integer, resolve_devices
from fpar._gradients import (
    CALLER,
    Piece,
    Tape,
    check_not_bypassed,
    detached_gradients,
    fresh_leaves,
    transformed_gradients,
)
from fpar._group import Group
from fpar._host_step import HostStep
from fpar._lanes.call import Call
from fpar._lanes.lane import Lane
from fpar._lanes.threads import Threads, open_group
from fpar._maps import IN_WORDS, OUT_WORDS, check_function
from fpar._moves import Sizes
from fpar._shards import Shards, make_shards
from fpar._spans import span
from fpar._torch import transforms
from fpar._torch.compiling import eager
from fpar._torch.context import set_grad_mode
from fpar._transfer import move
from fpar._trees.join import Rules, join
from fpar._trees.leaves import PLAIN_TENSORS, holds_tensors, is_array, is_inexact
from fpar._trees.mapping import Tensors, only_tensors
from fpar._trees.rows import balanced
from fpar._trees.split import Argument, Delivery, check_dims
from fpar._trees.structure import Prefix, Structure, flatten
from fpar._weights import check_weight, shares, weigh


def grad_and_value(
    fn: Callable[..., Any],
    *,
    devices: Devices | None = None,
    has_aux: bool = False,
    reduction: str = "mean",
    in_dims: Any = 0,
    aux_dims: Any = 0,
    sizes: Sizes | None = None,
    weight: Callable[[Any], Any] | None = None,
    micro_batch: int | None = None,
    create_graph: bool = False,
    materialize_grads: bool = True,
    streams: Streams | None = None,
) -> Callable[..., tuple[Any, Any]]:
    """A function from `(params, inputs, *rest)` to `(grads, loss)` for the whole batch.

    >>> step = fpar.grad_and_value(lambda w, x: (w * x).mean(), devices=["cpu", "cpu"])
    >>> step(torch.tensor(2.0), torch.arange(5.0))
    (tensor(2.), tensor(4.))

    Gradients sit where `params` do, and resident `params` get the whole gradient on every device.
    Results are detached, unless `create_graph` is set or a `torch.func` transform is active.

    Args:
        fn: Called as `fn(params, shard, *rest)`, and returns the loss of its rows. `rest` is for
            frozen weights, buffers and constants: replicated, and never differentiated.
        devices: By default those of any `Shards`, or else `fpar.devices()`.
        has_aux: `fn` returns `(loss, aux)`, and the result is `(grads, (loss, aux))`.
        reduction: Whether the loss is a `"mean"` or a `"sum"` over rows.
        in_dims: As `dim` in `scatter`.
        aux_dims: As `out_dims` in `data_parallel`, for `aux`.
        sizes: As in `scatter`.
        weight: A function from a shard to its weight in a mean, such as its count of tokens.
        micro_batch: Work through each shard in pieces of at most this many rows, to save memory.
            Collectives cannot be used then.
        create_graph: Keep the results differentiable.
        materialize_grads: Give zeros for leaves that the loss does not use, rather than `None`.
        streams: A stream for each lane to run on.
    """
    check_function(fn, CALLER)
    check_weight(weight, CALLER)
    if reduction not in ("mean", "sum"):
        raise ValueError(f'{CALLER}: reduction is {reduction!r:.60}. Use "mean" or "sum".')
    if micro_batch is not None:
        _check_micro_batch(micro_batch, aux_dims if has_aux else 0)
    step = _Step(
        fn,
        None if devices is None else resolve_devices(devices, CALLER),
        has_aux,
        reduction,
        check_dims(in_dims, CALLER, "in_dims", IN_WORDS),
        check_dims(aux_dims, CALLER, "aux_dims", OUT_WORDS),
        sizes,
        weight,
        micro_batch,
        materialize_grads,
        streams,
    )
    usual = None
    if step.in_dims.value == 0 and all(x is None for x in (sizes, weight, micro_batch, streams)):
        dims = step.aux_dims if has_aux else None
        usual = HostStep(fn, step.devices, reduction == "mean", dims, materialize_grads)

    @eager
    def grads_and_loss(params: Any, inputs: Any, *rest: Any) -> tuple[Any, Any]:
        if torch.is_inference_mode_enabled():  # Like no_grad, it is no reason to give zeros.
            with torch.inference_mode(False), torch.no_grad():
                return grads_and_loss(params, inputs, *rest)
        detached, enabled = not (create_graph or transforms.depth()), torch.is_grad_enabled()
        try:
            set_grad_mode(enabled and not detached)
            if detached and usual and (result := usual.run(params, inputs, rest)):
                return result
            with span("call", CALLER):
                return step.run(params, inputs, rest, detached)
        finally:
            set_grad_mode(enabled)

    return grads_and_loss


@dataclasses.dataclass(frozen=True)
class _Step:
    fn: Callable[..., Any]
    devices: Any
    has_aux: bool
    reduction: str
    in_dims: Prefix
    aux_dims: Prefix
    sizes: Any
    weight: Any
    micro_batch: int | None
    materialize: bool
    streams: Any

    def run(self, params: Any, inputs: Any, rest: Any, detached: bool) -> tuple[Any, Any]:
        batch = Argument(inputs, CALLER, "inputs", self.in_dims, copy=True)
        arguments = [Argument(params, CALLER, "params"), batch]
        if rest:
            arguments.append(Argument(rest, CALLER, "rest"))
        everyone = open_group(CALLER, self.devices, self.streams, arguments)
        everyone.expect("reduction", self.reduction)
        with everyone, Call(everyone, arguments, batch, self.sizes, skip_idle=True) as call:
            group = call.group
            if self.micro_batch is not None:
                call.no_collectives = "with micro_batch, a lane never has its whole shard at once"
            tapes, lane_shares = self.prepare(call, detached)
            summed = group.gradient_sum() if detached else None

            def work(lane: Lane) -> Any:
                tape = tapes[lane.index]
                if summed is None:
                    transformed_gradients(lane, tape)
                else:
                    detached_gradients(lane, tape, summed)
                    group.foretell_loss(tape.loss)
                return self.join_pieces(lane, tape)

            results = call.run(work)
            with span("move", "reduce"):
                value: Any = group.total_loss({lane: tape.loss for lane, tape in tapes.items()})
                grads = summed.result() if summed else _sum_kept(group, tapes)
                tape = next(iter(tapes.values()))
                if detached and all(grad is None for grad in grads):
                    check_not_bypassed(tape.last_loss, arguments[0].leaves, arguments[0].structure)
                if self.has_aux:
                    rules = Rules(self.aux_dims, None, lambda: lane_shares, stack_scalars=False)
                    value = value, join(group, results, "aux", rules, group.home)
                return self.place(grads, tape, arguments[0], everyone), value

    def prepare(self, call: Call, detached: bool) -> tuple[dict[int, Tape], list[float]]:
        """What each lane is to differentiate, and each lane's share of a mean."""
        group = call.group
        rows, parts = _plan(tuple(call.rows or [1] * len(group.devices)), self.micro_batch)
        shards = {i: self.cut(call, i, rows[i]) for i in group.places}
        if self.weight is not None:
            pieces: Any = {i: [(shard,) for shard in own] for i, own in shards.items()}
            parts = _shares(rows, list(chain(*weigh(group, self.weight, pieces))))
        everyones, structure = _params_in_lanes(call)
        tapes = {}
        for i, leaves in everyones.items():
            tensors = only_tensors(leaves)
            if detached:  # Not in the lanes, where every small op would hand over the GIL.
                with _streams.on(group.places[i]):
                    tensors = fresh_leaves(tensors)
            scales = parts[i] if self.reduction == "mean" else repeat(1.0)
            work = list(map(Piece, shards[i], rows[i], scales, parts[i]))
            rest = call.args[i][2] if len(call.arguments) > 2 else ()
            tapes[i] = Tape(self.fn, self.has_aux, leaves, structure, tensors, work, rest)
        return tapes, list(map(sum, parts))

    def cut(self, call: Call, lane: int, sizes: list[int]) -> list[Any]:
        shard = call.args[lane][1]
        if len(sizes) == 1:
            return [shard]
        with _streams.on(place := call.group.places[lane]):
            argument = Argument(shard, CALLER, "inputs", self.in_dims, copy=True)
            group = Threads(CALLER, [place] * len(sizes))
            return list(Delivery(argument, group, sizes).trees.values())

    def join_pieces(self, lane: Lane, tape: Tape) -> Any:
        """One `aux` for the lane."""
        if not self.has_aux or len(tape.aux) == 1:
            return tape.aux[0]
        group = Threads(CALLER, [lane.place] * len(tape.aux))
        own = shares([piece.share for piece in tape.pieces], [1] * len(tape.aux))
        rules = Rules(self.aux_dims, None, lambda: own, stack_scalars=False)
        return join(group, dict(enumerate(tape.aux)), "aux", rules, lane.device)

    def place(self, grads: list[Any], tape: Tape, params: Argument, group: Group) -> Any:
        """The tree of gradients, with each where its parameter is."""
        if self.materialize and not PLAIN_TENSORS.issuperset(map(type, grads)):
            zeros = functools.partial(torch.zeros_like, device=group.home)
            grads = [zeros(t) if grad is None else grad for grad, t in zip(grads, tape.tensors)]
        leaves = grads
        if len(grads) < len(tape.leaves):
            found = iter(grads)
            leaves = [next(found) if isinstance(x, Tensor) else None for x in tape.leaves]
        if params.resident:
            leaves = params.structure.align(tape.structure.build(leaves), "", "", "")
        away: dict[torch.device, list[int]] = {}
        for i in params.shared:
            if leaves[i] is not None and (device := params.leaves[i].device) != group.home:
                away.setdefault(device, []).append(i)
        for device, positions in away.items():
            moved = move([leaves[i] for i in positions], _streams.current(device))
            for i, grad in zip(positions, moved):
                leaves[i] = grad
        if params.resident:
            replicas = _replicate([leaves[i] for i in params.resident], group)
            for i, shards in zip(params.resident, replicas):
                leaves[i] = shards
        return params.structure.build(leaves)


@functools.lru_cache(maxsize=16)
def _plan(
    rows: tuple[int, ...], micro_batch: int | None
) -> tuple[list[list[int]], list[list[float]]]:
    """The rows of each lane's pieces, and their shares of a mean by rows."""
    counts = [max(1, -(-size // micro_batch)) if micro_batch else 1 for size in rows]
    sizes = list(map(balanced, rows, counts))
    return sizes, _shares(sizes, None)


def _shares(rows: list[list[int]], weights: list[float] | None) -> list[list[float]]:
    sizes = list(chain(*rows))
    flat = iter(shares(weights, sizes, [1] * len(sizes)))
    return [list(islice(flat, len(own))) for own in rows]


def _params_in_lanes(call: Call) -> tuple[dict[int, list[Any]], Structure]:
    """Each lane's parameters, as leaves in one order."""
    delivery = call.deliveries[0]
    params = delivery.argument
    if not params.resident:
        _check_differentiable(params.leaves, params.structure)
        return delivery.leaves, params.structure
    (first, tree), *others = delivery.trees.items()
    leaves, _, structure = flatten(tree, CALLER, "params")
    _check_differentiable(leaves, structure)
    found = {first: leaves}
    for i, tree in others:
        found[i] = structure.align(tree, "the first lane", f"lane {i}", "Replicas must be alike.")
        _check_alike(leaves, found[i], structure, i)
    return found, structure


def _replicate(trees: list[Any], group: Group) -> list[Shards[Any]]:
    found = Tensors(trees, CALLER)
    parts = group.spread(found.tensors, copy=True).items()
    copies = {lane: group.reclaim(lane, found.replace(tensors)) for lane, tensors in parts}
    return [
        make_shards({lane: copy[i] for lane, copy in copies.items()}, group.devices)
        for i in range(len(trees))
    ]


def _sum_kept(group: Group, tapes: dict[int, Tape]) -> list[Tensor | None]:
    """The differentiable sum of gradients that the lanes kept."""
    used = map(any, zip(*group.share({lane: tape.used for lane, tape in tapes.items()})))
    sums = group.total({lane: tape.grads for lane, tape in tapes.items()}, group.home)
    return [grad if flag else None for grad, flag in zip(sums, used)]


def _check_micro_batch(micro_batch: Any, aux_dims: Any) -> None:
    if not is_integer(micro_batch) or micro_batch < 1:
        error = ValueError if is_integer(micro_batch) else TypeError
        raise error(f"{CALLER}: micro_batch is {micro_batch!r:.60}. Use a positive int, or None.")
    for rule in flatten(aux_dims, CALLER, "aux_dims")[0]:
        if rule in ("stack", "keep"):
            raise ValueError(
                f'{CALLER}: aux_dims has "{rule}", which is one value for each lane, but with '
                "micro_batch a lane has several. Use an int or a reduction."
            )


def _check_differentiable(leaves: Sequence[Any], structure: Structure) -> None:
    if PLAIN_TENSORS.issuperset(map(type, leaves)) and all(map(Tensor.is_floating_point, leaves)):
        return
    for i, leaf in enumerate(leaves):
        if isinstance(leaf, Tensor):
            if is_inexact(leaf):
                continue
            found = f"a tensor of {leaf.dtype}"
        elif is_array(leaf) or holds_tensors(leaf):
            found = f"a {type(leaf).__name__}"
        else:
            continue
        raise TypeError(
            f"{CALLER}: {structure.path(i)} is {found}, which cannot be differentiated. params "
            "takes a tree of floating tensors, such as dict(module.named_parameters()); pass "
            "buffers and constants after inputs."
        )


def _check_alike(ours: list[Any], theirs: list[Any], structure: Structure, lane: int) -> None:
    facts = lambda x: f"{x.dtype} {tuple(x.shape)}" if isinstance(x, Tensor) else "no tensor"
    for i, (a, b) in enumerate(zip(ours, theirs)):
        tensors = isinstance(a, Tensor) + isinstance(b, Tensor)
        if tensors == 1 or (tensors and (a.shape != b.shape or a.dtype != b.dtype)):
            raise ValueError(
                f"{CALLER}: {structure.path(i)} is {facts(a)} in the first lane, but {facts(b)} "
                f"in lane {lane}. Resident params must be replicas; for sharded ones, use spmd."
            )
