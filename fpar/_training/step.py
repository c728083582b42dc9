"""One training step: split the batch, differentiate in every lane, and sum the gradients."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from itertools import chain, islice
from typing import Any

import torch
from torch import Tensor

from fpar._backends import Preparing, open_backend
from fpar._comm.backend import Backend, Reducer
from fpar._comm.moves import LocalMoves
from fpar._devices import streams
from fpar._devices.discovery import Streams
from fpar._lanes.call import Call
from fpar._lanes.compiled import compiler_for_call
from fpar._lanes.lane import Lane
from fpar._partition.argument import Argument
from fpar._partition.delivery import Delivery
from fpar._partition.join import Rules, join
from fpar._partition.options import Sizes
from fpar._partition.weights import normalized_weights, weigh
from fpar._shards import layout_of
from fpar._spans import span
from fpar._training.lane_step import LaneStep, MicroBatch, fresh_leaves
from fpar._training.loss import CALLER, check_not_bypassed
from fpar._training.parameters import Parameters, paths_of_pieces
from fpar._training.replicas import ReplicaCheck
from fpar._trees.rows import balanced
from fpar._trees.structure import Prefix

_CHECK_REPLICAS = "check that the replicas are equal"
Schedule = list[list[MicroBatch]]  # The micro-batches of each lane.


@dataclasses.dataclass(frozen=True)
class Step:
    """The checked options of `grad_and_value`, and the step that they describe."""

    fn: Callable[..., Any]
    devices: Sequence[torch.device] | None
    has_aux: bool
    reduction: str
    in_dims: Prefix
    aux_rules: Rules
    sizes: Sizes | None
    weight: Callable[[Any], Any] | None
    micro_batch: int | None
    materialize: bool
    streams: Streams | None
    compile: bool
    replica_check: ReplicaCheck = dataclasses.field(default_factory=ReplicaCheck)

    def run(
        self, params: Any, inputs: Any, rest: Any, kwargs: dict[str, Any], detached: bool
    ) -> tuple[Any, Any]:
        """The gradients and the value. Unless they are `detached`, they are differentiable."""
        with Preparing(CALLER, self.devices, params, inputs, rest, kwargs):
            batch = Argument(inputs, CALLER, "inputs", self.in_dims, copy=True)
            arguments = [Argument(params, CALLER, "params"), batch]
            if rest:
                arguments.append(Argument(rest, CALLER, "rest"))
            if keywords := Argument(kwargs, CALLER, "kwargs") if kwargs else None:
                arguments.append(keywords)
            pieces = paths_of_pieces(arguments[0])
            options = self._common_options(detached, pieces)
            everyone = open_backend(CALLER, self.devices, self.streams, arguments, options)
        with (
            everyone,
            Call(everyone, arguments, batch, self.sizes, skip_idle=True, keywords=keywords) as call,
        ):
            schedule, shards = self._schedule(call)
            parameters, steps = Parameters(call.deliveries[0], pieces), {}
            for i, args in call.args.items():
                fn, others = call.with_keywords(self.fn, i), args[2] if rest else ()
                steps[i] = LaneStep(fn, self.has_aux, parameters, schedule[i], shards[i], others)
            if arguments[0].plan.resident and self._replica_check_is_due(call):
                call.flags.add(_CHECK_REPLICAS)
            reducer = call.backend.reducer() if detached else None
            aux = self._run_lanes(call, parameters, steps, reducer)
            with span("move", "reduce"):
                value, grads = self._reduce(call, parameters, steps, reducer)
                if self.has_aux:
                    value = value, self._join_aux(call.backend, aux, schedule)
                piece_grads = {i: step.piece_grads for i, step in steps.items()}
                grads = parameters.gradients(grads, piece_grads, everyone)
            if _CHECK_REPLICAS in call.flags:
                self.replica_check.run(call.backend, parameters)
            return grads, value

    def _common_options(self, detached: bool, pieces: frozenset[str]) -> dict[str, object]:
        """The options that decide what is sent in a job, on which all processes must agree."""
        return {
            "reduction": self.reduction,
            "has_aux": self.has_aux,
            "aux_dims": self.has_aux and self.aux_rules.dims.value,
            "create_graph": not detached,
            "materialize_grads": self.materialize,
            "micro_batch": self.micro_batch,
            "whether weight is given": self.weight is not None,
            "the list of parameters that are pieces": sorted(pieces),
        }

    def _schedule(self, call: Call) -> tuple[Schedule, dict[int, list[Any]]]:
        """Plan the micro-batches of all lanes, and cut out the inputs of this process's."""
        backend, rows = call.backend, call.rows
        # With no rows to split, all lanes compute one loss together, which must count once.
        has_rows = rows is not None or bool(call.arguments[1].plan.resident)
        call.sums_losses = self.reduction == "sum" and has_rows
        options = tuple(rows or [1] * len(backend.devices)), self.micro_batch, call.sums_losses
        schedule = _plan_schedule(*options, None)
        if self.micro_batch is not None:
            call.no_collectives = "with micro_batch, a lane never has its whole shard at once"
            call.micro_batches = max(map(len, schedule)) > 1
        shards = {i: self._cut(backend, i, args[1], schedule[i]) for i, args in call.args.items()}
        if (weight := self.weight) is not None:
            each = {i: [functools.partial(weight, x) for x in own] for i, own in shards.items()}
            schedule = _plan_schedule(*options, tuple(chain(*weigh(backend, each))))
        return schedule, shards

    def _cut(self, backend: Backend, lane: int, shard: Any, batches: list[MicroBatch]) -> list[Any]:
        """Split a lane's shard into micro-batches, just as a batch is split over lanes."""
        if len(batches) == 1:
            return [shard]
        with streams.on(place := backend.places[lane]):
            argument = Argument(shard, CALLER, "inputs", self.in_dims, copy=True)
            moves, sizes = LocalMoves(CALLER, [place] * len(batches)), [b.rows for b in batches]
            return list(Delivery(argument, moves, sizes).trees.values())

    def _replica_check_is_due(self, call: Call) -> bool:
        # Parameters that have lost their layout are checked as if for the first time.
        kind = tuple([layout_of(shards) is None for _, shards in call.arguments[0].shards()])
        return len(call.backend.devices) > 1 and self.replica_check.count_step(kind)

    def _run_lanes(
        self, call: Call, params: Parameters, steps: dict[int, LaneStep], reducer: Reducer | None
    ) -> dict[int, Any]:
        """Run forward and backward in every lane, and return each lane's aux."""
        leaves, compiler = {}, compiler_for_call(self.compile and reducer is not None)
        # The leaves are not made in the lanes, where every small op would hand over the GIL.
        for i, place in call.backend.places.items() if reducer else ():
            with streams.on(place):
                leaves[i] = fresh_leaves(params.tensors[i])

        def work(lane: Lane) -> Any:
            step = steps[lane.index]
            if reducer is None:
                step.run_differentiable(lane)
            else:
                step.run_detached(lane, leaves[lane.index], reducer, compiler)
            if step.piece_grads and self.materialize:
                pieces = params.tensors[lane.index][params.replicas :]
                step.piece_grads = _materialized(step.piece_grads, pieces, None)
            if not self.has_aux or len(step.aux) == 1:
                return step.aux[0]
            return self._join_micro_batches(lane, step)

        aux = call.run(work)
        if reducer:  # Autocast may have cached casts of the leaves, which cannot be used again.
            torch.clear_autocast_cache()
        return aux

    def _join_micro_batches(self, lane: Lane, step: LaneStep) -> Any:
        """One aux for the lane, joined just as the lanes' are."""
        moves = LocalMoves(CALLER, [lane.place] * len(step.aux))
        weights = normalized_weights([batch.weight for batch in step.batches], [1] * len(step.aux))
        trees = dict(enumerate(step.aux))
        return join(moves, trees, "aux", self.aux_rules, lane.device, lambda: weights)

    def _join_aux(self, backend: Backend, aux: dict[int, Any], schedule: Schedule) -> Any:
        weights = [sum([batch.weight for batch in batches]) for batches in schedule]
        return join(backend, aux, "aux", self.aux_rules, backend.output_device, lambda: weights)

    def _reduce(
        self, call: Call, params: Parameters, steps: dict[int, LaneStep], reducer: Reducer | None
    ) -> tuple[Any, Any]:
        """The total loss and the replicas' gradients, on the output device."""
        backend, lane = call.backend, min(steps)
        loss, grads = reducer.result() if reducer else _reduce_kept(backend, params, steps)
        tensors, last_loss = params.tensors[lane], steps[lane].last_loss
        if type(None) in (kinds := set(map(type, grads))):
            if reducer and len(kinds) == 1 and len(grads) == len(tensors):
                argument = call.arguments[0]
                check_not_bypassed(last_loss, argument.leaves, argument.plan.structure.paths())
            if self.materialize:
                grads = _materialized(grads, tensors, backend.output_device)
        return loss.to(last_loss.dtype), grads


@functools.lru_cache(maxsize=64)
def _plan_schedule(
    rows: tuple[int, ...], micro_batch: int | None, sums: bool, weights: tuple[float, ...] | None
) -> Schedule:
    """Each lane's micro-batches, given its rows. `weights` has an entry for each micro-batch."""
    counts = [max(1, -(-size // micro_batch)) if micro_batch else 1 for size in rows]
    sizes = list(chain(*map(balanced, rows, counts)))
    normalized = normalized_weights(weights, sizes, [1] * len(sizes))
    batches = (
        MicroBatch(n, weight, 1.0 if sums else weight) for n, weight in zip(sizes, normalized)
    )
    return [list(islice(batches, count)) for count in counts]


def _reduce_kept(
    backend: Backend, params: Parameters, steps: dict[int, LaneStep]
) -> tuple[Tensor, list[Tensor | None]]:
    """The differentiable sums of the losses and of the replicas' gradients, which lanes kept."""
    count, device = params.replicas, backend.output_device
    # The loss is summed by itself, so that it has an autograd node of its own in a job.
    (loss,) = backend.reduce({lane: [step.loss] for lane, step in steps.items()}, device)
    used = backend.gather_objects({lane: step.used[:count] for lane, step in steps.items()})
    sums = backend.reduce({lane: step.grads[:count] for lane, step in steps.items()}, device)
    return loss, [grad if any(flags) else None for grad, flags in zip(sums, zip(*used))]


def _materialized(
    grads: Sequence[Tensor | None], params: list[Tensor], device: torch.device | None
) -> list[Tensor | None]:
    """The gradients, with zeros for those that are None."""
    return [torch.zeros_like(p, device=device) if g is None else g for g, p in zip(grads, params)]
