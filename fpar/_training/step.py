"""The gradient of the whole batch, with backward running inside the lanes."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from itertools import chain, islice, repeat
from typing import Any

import torch
from torch import Tensor

from fpar._comm.backend import Backend
from fpar._devices import streams
from fpar._devices.discovery import Devices, Streams, is_integer, resolve_devices
from fpar._lanes.call import Call
from fpar._lanes.lane import Lane
from fpar._maps import IN_WORDS, OUT_WORDS, check_function, named_after, with_keywords
from fpar._moves import Sizes
from fpar._partition.argument import Argument
from fpar._partition.delivery import Delivery
from fpar._partition.join import Rules, join
from fpar._partition.options import check_dims
from fpar._partition.weights import check_weight, normalized_weights, weigh
from fpar._shards import layout_of
from fpar._spans import span
from fpar._threads.backend import Preparing, ThreadBackend, open_backend
from fpar._torch import transforms
from fpar._torch.compiling import eager
from fpar._torch.context import set_grad_mode
from fpar._training.gradients import (
    CALLER,
    Piece,
    Tape,
    check_not_bypassed,
    detached_gradients,
    fresh_leaves,
    transformed_gradients,
)
from fpar._training.host_step import HostStep
from fpar._training.parameters import params_in_lanes, place_gradients, tensor_paths
from fpar._training.replicas import ReplicaCheck
from fpar._trees.mapping import only_tensors
from fpar._trees.rows import balanced
from fpar._trees.structure import Prefix, flatten

_CHECK_REPLICAS = "check replicas"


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

    Gradients sit where `params` do, and have their layout: each replica from `replicate` gets the
    whole gradient, and each piece from `scatter` gets its own piece of it.
    Results are detached, unless `create_graph` is set or a `torch.func` transform is active.

    Args:
        fn: Called as `fn(params, shard, *rest, **kwargs)`, and returns the loss of its rows. `rest`
            and keywords are for frozen weights, buffers and constants: every lane gets all of them,
            and they are never differentiated.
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
    def grads_and_loss(params: Any, inputs: Any, *rest: Any, **kwargs: Any) -> tuple[Any, Any]:
        if torch.is_inference_mode_enabled():  # Like no_grad, it is no reason to give zeros.
            with torch.inference_mode(False), torch.no_grad():
                return grads_and_loss(params, inputs, *rest, **kwargs)
        detached, enabled = not (create_graph or transforms.depth()), torch.is_grad_enabled()
        try:
            set_grad_mode(enabled and not detached)
            if detached and usual and not kwargs and (result := usual.run(params, inputs, rest)):
                return result
            with span("call", CALLER):
                return step.run(params, inputs, rest, kwargs, detached)
        finally:
            set_grad_mode(enabled)

    return named_after(fn, grads_and_loss)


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
    replica_check: ReplicaCheck = dataclasses.field(default_factory=ReplicaCheck)

    def run(
        self, params: Any, inputs: Any, rest: Any, kwargs: dict[str, Any], detached: bool
    ) -> tuple[Any, Any]:
        with Preparing(CALLER, self.devices, params, inputs, rest, kwargs):
            batch = Argument(inputs, CALLER, "inputs", self.in_dims, copy=True)
            arguments = [weights := Argument(params, CALLER, "params"), batch]
            if rest:
                arguments.append(Argument(rest, CALLER, "rest"))
            arguments, keywords = with_keywords(arguments, kwargs)
            everyone = open_backend(CALLER, self.devices, self.streams, arguments)
        self.expect_same_options(everyone, detached)
        options: dict[str, Any] = {"skip_idle": True, "keywords": keywords}
        with everyone, Call(everyone, arguments, batch, self.sizes, **options) as call:
            backend = call.backend
            if self.micro_batch is not None:
                call.no_collectives = "with micro_batch, a lane never has its whole shard at once"
            tapes, lane_shares = self.prepare(call, detached, bool(rest))
            # Parameters that lose their layout are checked as if for the first time.
            kind = tuple(layout_of(shards) is None for _, shards in weights.shards())
            if kind and len(backend.devices) > 1 and self.replica_check.count_step(kind):
                call.peers.requests.add(_CHECK_REPLICAS)
            summed = backend.gradient_sum() if detached else None

            def work(lane: Lane) -> Any:
                tape = tapes[lane.index]
                if summed is None:
                    transformed_gradients(lane, tape)
                else:
                    detached_gradients(lane, tape, summed)
                    backend.foretell_loss(tape.loss)
                if self.materialize:
                    own = zip(tape.own_grads, map(tape.tensors.__getitem__, tape.split))
                    tape.own_grads = [torch.zeros_like(t) if g is None else g for g, t in own]
                return self.join_pieces(lane, tape)

            results = call.run(work)
            with span("move", "reduce"):
                tape = next(iter(tapes.values()))
                losses = {lane: tape.loss for lane, tape in tapes.items()}
                value: Any = backend.total_loss(losses).to(tape.dtype)
                grads = summed.result() if summed else _sum_kept(backend, tapes)
                if detached and not tape.split and all(grad is None for grad in grads):
                    check_not_bypassed(tape.last_loss, weights.leaves, weights.structure)
                if self.has_aux:
                    rules = Rules(self.aux_dims, None, lambda: lane_shares, stack_scalars=False)
                    value = value, join(backend, results, "aux", rules, backend.output_device)
                grads = place_gradients(grads, tapes, weights, everyone, self.materialize)
            if _CHECK_REPLICAS in call.peers.requests:
                self.check_replicas(backend, tapes)
            return grads, value

    def expect_same_options(self, backend: Backend, detached: bool) -> None:
        """In a job these decide what is sent, or what the sums mean."""
        backend.expect("reduction", self.reduction)
        backend.expect("has_aux", bool(self.has_aux))
        backend.expect("create_graph", not detached)
        backend.expect("materialize_grads", bool(self.materialize))
        backend.expect("micro_batch", self.micro_batch)
        backend.expect("whether weight is given", self.weight is not None)

    def prepare(
        self, call: Call, detached: bool, has_rest: bool
    ) -> tuple[dict[int, Tape], list[float]]:
        """What each lane is to differentiate, and each lane's share of a mean."""
        backend = call.backend
        rows, parts = _plan(tuple(call.rows or [1] * len(backend.devices)), self.micro_batch)
        call.micro_batches = any(len(own) > 1 for own in rows)
        # With no rows to split, all lanes compute one loss together, which must count once.
        same_loss = call.rows is None and not call.arguments[1].resident
        call.sums_losses = self.reduction == "sum" and not same_loss
        shards = {i: self.cut(call, i, rows[i]) for i in backend.places}
        if self.weight is not None:
            pieces: Any = {i: [(shard,) for shard in own] for i, own in shards.items()}
            parts = _shares(rows, list(chain(*weigh(backend, self.weight, pieces))))
        everyones, structure, split = params_in_lanes(call)
        tapes = {}
        for i, leaves in everyones.items():
            tensors = only_tensors(leaves)
            if detached:  # Not in the lanes, where every small op would hand over the GIL.
                with streams.on(backend.places[i]):
                    tensors = fresh_leaves(tensors)
            scales = repeat(1.0) if call.sums_losses else parts[i]
            work = list(map(Piece, shards[i], rows[i], scales, parts[i]))
            fn, rest = call.with_keywords(self.fn, i), call.args[i][2] if has_rest else ()
            tapes[i] = Tape(fn, self.has_aux, leaves, structure, tensors, work, rest, split)
        return tapes, list(map(sum, parts))

    def check_replicas(self, backend: Backend, tapes: dict[int, Tape]) -> None:
        tape = next(iter(tapes.values()))
        if paths := tape.replicated(tensor_paths(tape.leaves, tape.structure)):
            replicas = {lane: own.replicated(own.tensors) for lane, own in tapes.items()}
            self.replica_check.run(backend, replicas, paths)

    def cut(self, call: Call, lane: int, sizes: list[int]) -> list[Any]:
        shard = call.args[lane][1]
        if len(sizes) == 1:
            return [shard]
        with streams.on(place := call.backend.places[lane]):
            argument = Argument(shard, CALLER, "inputs", self.in_dims, copy=True)
            backend = ThreadBackend(CALLER, [place] * len(sizes))
            return list(Delivery(argument, backend, sizes).trees.values())

    def join_pieces(self, lane: Lane, tape: Tape) -> Any:
        """One `aux` for the lane."""
        if not self.has_aux or len(tape.aux) == 1:
            return tape.aux[0]
        backend = ThreadBackend(CALLER, [lane.place] * len(tape.aux))
        own = normalized_weights([piece.share for piece in tape.pieces], [1] * len(tape.aux))
        rules = Rules(self.aux_dims, None, lambda: own, stack_scalars=False)
        return join(backend, dict(enumerate(tape.aux)), "aux", rules, lane.device)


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
    flat = iter(normalized_weights(weights, sizes, [1] * len(sizes)))
    return [list(islice(flat, len(own))) for own in rows]


def _sum_kept(backend: Backend, tapes: dict[int, Tape]) -> list[Tensor | None]:
    """The differentiable sum of the replicas' gradients, which the lanes kept."""
    used = backend.gather_objects(
        {lane: tape.replicated(tape.used) for lane, tape in tapes.items()}
    )
    parts = {lane: tape.replicated(tape.grads) for lane, tape in tapes.items()}
    sums = backend.reduce(parts, backend.output_device)
    return [grad if any(flags) else None for grad, flags in zip(sums, zip(*used))]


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
