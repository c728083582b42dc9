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
from fpar._devices.discovery import devices as all_devices
from fpar._devices.zeros import zeros_with_no_gradient
from fpar._lanes.agreement import compare_lanes
from fpar._lanes.call import Call
from fpar._lanes.compiled import compiler_for_call
from fpar._lanes.default_lanes import default_lanes
from fpar._lanes.lane import Lane
from fpar._partition.argument import Argument
from fpar._partition.delivery import Delivery
from fpar._partition.extents import with_other_axes
from fpar._partition.join import Rules, join_axis
from fpar._partition.join_mesh import join
from fpar._partition.options import along_axis, check_axes
from fpar._partition.partition import Role
from fpar._partition.resident import batch_dims
from fpar._partition.sizes import Sizes, plan_partition
from fpar._partition.weights import normalized_weights, weigh
from fpar._sharding.unshard import unshard
from fpar._shards import Shards
from fpar._spans import span
from fpar._torch.lazy import LazyTensor
from fpar._training.lane_step import LaneStep, MicroBatch, fresh_leaves
from fpar._training.loss import CALLER, check_not_bypassed, require_same_loss, warn_of_same_loss
from fpar._training.parameters import Copies, Parameters
from fpar._training.replicas import ReplicaCheck
from fpar._training.resident import Pieces, find_pieces
from fpar._training.sharded import check_pieces_are_used, sharded_gradients, sum_over_other_axes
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
            if not detached:
                unshard(arguments)
            pieces = find_pieces(arguments[0])
            options = self._common_options(detached, pieces)
            everyone = open_backend(
                CALLER, self.devices, self.streams, arguments, options, choose=self._default_lanes
            )
            check_axes(self.aux_rules.dims, everyone.grid, CALLER)
        with (
            everyone,
            Call(
                everyone, arguments, batch, self.sizes, Role.INPUTS, keywords, has_gradients=True
            ) as call,
        ):
            schedule, shards = self._schedule(call)
            parameters, steps = Parameters(call.deliveries[0], pieces), {}
            for i, args in call.args.items():
                fn, others = call.with_keywords(self.fn, i), args[2] if rest else ()
                steps[i] = LaneStep(fn, self.has_aux, parameters, schedule[i], shards[i], others)
            if arguments[0].plan.resident and self._replica_check_is_due(call, pieces):
                call.flags.add(_CHECK_REPLICAS)
            reducer = call.backend.reducer(parameters.resident) if detached else None
            aux = self._run_lanes(call, parameters, steps, reducer)
            with span("move", "reduce"):
                loss, grads, copies = self._reduce(call, parameters, steps, reducer)
                if len(call.backend.devices) < len(everyone.devices):  # Idle lanes have no copies.
                    copies = {}
                value = (loss, self._join_aux(call, aux, schedule)) if self.has_aux else loss
                piece_grads = {i: step.piece_grads for i, step in steps.items()}
                sharded = self._sharded_gradients(call, everyone, steps, parameters.replicas > 0)
                grads = parameters.gradients(grads, copies, piece_grads, everyone, sharded)
            if _CHECK_REPLICAS in call.flags:
                self.replica_check.run(call.backend, arguments[0], parameters)
            return grads, value

    def _default_lanes(self) -> Sequence[torch.device]:
        if self.sizes is not None or self.streams is not None:
            return all_devices()
        return default_lanes(self.fn, self.in_dims, *[self.aux_rules.dims] * self.has_aux)

    def _sharded_gradients(
        self, call: Call, everyone: Backend, steps: dict[int, LaneStep], has_others: bool
    ) -> dict[int, Shards[Any]]:
        params, sums = call.arguments[0], call.sharded_sums
        if sums is None or not params.sharded():
            return {}
        sum_over_other_axes(everyone, params, sums)
        if not (has_others or any(sums.values())):
            check_pieces_are_used(steps[min(steps)].last_loss)
        return sharded_gradients(everyone, params, sums, self.materialize)

    def _common_options(self, detached: bool, pieces: Pieces) -> dict[str, object]:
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
        backend, partition = call.backend, call.partition
        # With no rows to split, all lanes compute one loss together, which must count once.
        has_rows = partition.rows is not None or bool(call.arguments[1].plan.resident)
        call.sums_losses = self.reduction == "sum" and has_rows
        scale = 1 / call.grid.size(partition.replica_axes) if call.sums_losses else None
        ones = (1,) * len(backend.devices)
        options = tuple(partition.rows or ones), tuple(partition.shares or ones), self.micro_batch
        schedule = _plan_schedule(*options, scale, None)
        if self.micro_batch is not None:
            call.has_micro_batch, call.micro_batches = True, max(map(len, schedule)) > 1
        shards = {i: self._cut(call, i, args[1], schedule[i]) for i, args in call.args.items()}
        if (weight := self.weight) is not None:
            each = {i: [functools.partial(weight, x) for x in own] for i, own in shards.items()}
            schedule = _plan_schedule(*options, scale, tuple(chain(*weigh(backend, each))))
        return schedule, shards

    def _cut(self, call: Call, lane: int, shard: Any, batches: list[MicroBatch]) -> list[Any]:
        """Split a lane's shard into micro-batches, just as a batch is split over lanes."""
        if len(batches) == 1:
            return [shard]
        dims = batch_dims(call.arguments[1], self.in_dims, call.grid)
        dims = along_axis(dims, call.grid, call.partition.row_axes[0])
        with streams.on(place := call.backend.places[lane]):
            argument = Argument(shard, CALLER, "inputs", dims, copy=True)
            moves, sizes = LocalMoves(CALLER, [place] * len(batches)), [b.rows for b in batches]
            partition = plan_partition(argument, moves, moves.grid, Role.INPUTS, sizes)
            return list(Delivery(argument, moves, partition).trees.values())

    def _replica_check_is_due(self, call: Call, pieces: Pieces) -> bool:
        has_copies = len(call.backend.devices) > 1
        return has_copies and self.replica_check.count_step(call.arguments[0], pieces, call.grid)

    def _run_lanes(
        self, call: Call, params: Parameters, steps: dict[int, LaneStep], reducer: Reducer | None
    ) -> dict[int, Any]:
        """Run forward and backward in every lane, and return each lane's aux."""
        can_compile = reducer is not None and call.sharded is None
        leaves, compiler = {}, compiler_for_call(self.compile and can_compile)
        # The leaves are not made in the lanes, where every small op would hand over the GIL.
        for i, place in call.backend.places.items() if reducer else ():
            with streams.on(place):
                # A pipeline's stage may have no parameters, and must still run its backward.
                spare = [torch.empty(0)] if params.has_pieces and not params.tensors[i] else []
                leaves[i] = fresh_leaves(params.tensors[i] or spare)

        def work(lane: Lane) -> Any:
            step = steps[lane.index]
            if reducer is None:
                step.run_differentiable(lane)
            else:
                step.run_detached(lane, leaves[lane.index], reducer, compiler)
            if step.piece_grads:
                step.sum_pieces(lane)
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
        rules = self.aux_rules.along(lane.call.grid, lane.call.partition.row_axes[0])
        return join_axis(moves, trees, "aux", rules, lane.device, lambda: weights)

    def _join_aux(self, call: Call, aux: dict[int, Any], schedule: Schedule) -> Any:
        weights = [sum([batch.weight for batch in batches]) for batches in schedule]
        if self.aux_rules.dims.has_dims:
            each = with_other_axes(weights, call.arguments, call.partition, self.aux_rules.dims)
            weights = normalized_weights(each)
        backend, device = call.backend, call.backend.output_device
        return join(backend, call.grid, aux, "aux", self.aux_rules, device, lambda: weights)

    def _reduce(
        self, call: Call, params: Parameters, steps: dict[int, LaneStep], reducer: Reducer | None
    ) -> tuple[Tensor, list[Tensor | None], Copies]:
        """The total loss and the replicas' gradients on the output device, and lanes' copies."""
        backend, lane = call.backend, min(steps)
        tensors, last_loss = params.tensors[lane], steps[lane].last_loss
        if call.grid.is_mesh:
            _check_losses(call, steps, reducer)
        loss, grads = reducer.result() if reducer else _reduce_kept(backend, params, steps)
        copies = reducer.copies() if reducer else {}
        if type(None) in (kinds := set(map(type, grads))):
            if reducer and len(kinds) == 1 and len(grads) == len(tensors):
                argument = call.arguments[0]
                check_not_bypassed(last_loss, argument.leaves, argument.plan.structure.paths())
            if self.materialize:
                unused = [i for i in params.resident if grads[i] is None]
                copies = {**copies, **{i: _zeros_in_lanes(backend, params, i) for i in unused}}
                grads = _materialized(grads, tensors, backend.output_device)
        return loss.to(last_loss.dtype), grads, copies


@functools.lru_cache(maxsize=64)
def _plan_schedule(
    rows: tuple[int, ...],
    shares: tuple[int, ...],
    micro_batch: int | None,
    scale: float | None,
    weights: tuple[float, ...] | None,
) -> Schedule:
    """Each lane's micro-batches, given its rows and its share of the batch.

    Args:
        scale: The factor for every loss, if they are summed. In a mean, it is the loss's weight.
        weights: The user's weight for each micro-batch.
    """
    counts = [max(1, -(-size // micro_batch)) if micro_batch else 1 for size in rows]
    each = list(map(balanced, rows, counts))
    parts = [n and n * share // sum(own) for own, share in zip(each, shares) for n in own]
    normalized = normalized_weights(weights, parts, [1] * len(parts))
    batches = (
        MicroBatch(n, weight, scale or weight) for n, weight in zip(chain(*each), normalized)
    )
    return [list(islice(batches, count)) for count in counts]


def _check_losses(call: Call, steps: dict[int, LaneStep], reducer: Reducer | None) -> None:
    """Compare the lanes' losses along the axes of a mesh on which they could be counted wrongly."""
    partition, backend, added = call.partition, call.backend, list[int]()
    if call.sums_losses:
        added = [
            a
            for a in partition.batch_axes
            if a not in partition.row_axes and call.grid.sizes[a] > 1
        ]
    if partition.replica_axes or added:
        losses = reducer.losses() if reducer else _gather_losses(backend, steps)
        losses = [loss.to(steps[min(steps)].last_loss.dtype) for loss in losses]
        if partition.replica_axes:
            compare_lanes(backend, losses, partition.replica_axes, require_same_loss)
        if added and call.used_collectives:
            compare_lanes(backend, losses, tuple(added), warn_of_same_loss)


def _gather_losses(backend: Backend, steps: dict[int, LaneStep]) -> list[Tensor]:
    parts = {lane: [step.loss.detach()] for lane, step in steps.items()}
    return [loss for (loss,) in backend.gather(parts, backend.output_device)]


def _reduce_kept(
    backend: Backend, params: Parameters, steps: dict[int, LaneStep]
) -> tuple[Tensor, list[Tensor | None]]:
    """The differentiable sums of the losses and of the replicas' gradients, which lanes kept."""
    count, device = params.replicas, backend.output_device
    # The loss is summed by itself, so that it has an autograd node of its own in a job.
    (loss,) = backend.reduce({lane: [step.loss] for lane, step in steps.items()}, device)
    used = backend.gather_objects({lane: step.used[:count] for lane, step in steps.items()})
    sums = backend.reduce({lane: step.grads[:count] for lane, step in steps.items()}, device)
    if backend.is_distributed and params.has_pieces:
        # The total loss leads back to every collective of the call. A later backward has to reach
        # them all from the pieces' gradients too, even where those are constant.
        for lane, total in backend.broadcast([loss]).items():
            with streams.on(backend.places[lane]):
                zero, step = zeros_with_no_gradient(total)[0], steps[lane]
                step.piece_grads = [g if g is None else g + zero.to(g) for g in step.piece_grads]
    return loss, [grad if any(flags) else None for grad, flags in zip(sums, zip(*used))]


def _zeros_in_lanes(backend: Backend, params: Parameters, position: int) -> dict[int, Tensor]:
    """Each lane's gradient of a replica that no lane used. It would be a waste to send zeros."""
    zeros = {}
    for lane, place in backend.places.items():
        with streams.on(place):
            zeros[lane] = torch.zeros_like(params.tensors[lane][position], device=place.device)
    return zeros


def _materialized(
    grads: Sequence[Tensor | None], params: list[Tensor], device: torch.device | None
) -> list[Tensor | None]:
    """The gradients, with zeros for those that are None, unless they are sharded."""
    return [
        torch.zeros_like(p, device=device) if g is None and type(p) is not LazyTensor else g
        for g, p in zip(grads, params)
    ]
