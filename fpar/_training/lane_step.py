"""One lane's part of a training step: forward and backward for each of its micro-batches."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from fpar._comm.backend import Reducer
from fpar._comm.gradients import take_gradients
from fpar._comm.signature import Signature
from fpar._devices.grid import Axes, with_axes
from fpar._devices.sums import add, add_reusing
from fpar._devices.zeros import zeros_with_no_gradient
from fpar._lanes.lane import Lane
from fpar._torch.context import autocast_off, set_grad_mode
from fpar._torch.engine import backward_into
from fpar._torch.graph import has_grad_hooks, node_of, nodes_behind
from fpar._torch.memory import are_writable
from fpar._training.loss import CALLER, meta_loss, split_result
from fpar._training.parameters import Parameters
from fpar._training.permutes import Permutes
from fpar._trees.mapping import Tensors
from fpar._trees.reductions import accumulable

if TYPE_CHECKING:
    from fpar._torch.compiler.capture import Compiler

_NO_CONTEXT = contextlib.nullcontext()


class MicroBatch(NamedTuple):
    """The plan for one micro-batch. Without `micro_batch`, a lane's shard is its only one.

    Attributes:
        weight: Its weight in a mean over the whole batch.
        scale: The factor for its loss. It is applied before backward, because a collective's
            backward mixes the lanes' gradients.
    """

    rows: int
    weight: float
    scale: float


class LaneStep:
    """What a lane is to differentiate, and afterwards what it found.

    Args:
        fn: The user's function, with the lane's keyword arguments bound.
        shards: The inputs of each micro-batch.
        rest: The other positional arguments.

    Attributes:
        loss: The sum of the scaled losses, in at least single precision.
        last_loss: The last loss that `fn` returned, with its graph.
        aux: That of each micro-batch.
        piece_grads: The gradients of the parameters that are pieces.
    """

    loss: Tensor
    last_loss: Tensor
    piece_grads: Sequence[Tensor | None] = ()

    def __init__(
        self,
        fn: Callable[..., Any],
        has_aux: bool,
        params: Parameters,
        batches: Sequence[MicroBatch],
        shards: Sequence[Any],
        rest: Sequence[Any],
    ) -> None:
        self._fn, self._has_aux, self._params = fn, has_aux, params
        self.batches, self._shards, self._rest = batches, shards, rest
        self.aux: list[Any] = []

    def run_detached(
        self, lane: Lane, leaves: list[Tensor], reducer: Reducer, compiler: Compiler | None
    ) -> None:
        """Use plain autograd on `fresh_leaves` of the parameters, and pass on the results."""
        earlier: list[Tensor | None] = []  # The sums over the micro-batches so far.
        for i, batch in enumerate(self.batches):
            if i:  # New leaves do not have the hooks that `fn` registered on the last ones.
                leaves[:] = fresh_leaves(leaves)
            set_grad_mode(True)  # If `fn` raises, the lane restores the mode.
            fn = self._fn
            if compiler is not None:
                fn = partial(compiler.call_loss, batch.scale, fn)
            loss, aux = self._forward(lane, fn, leaves, i)
            set_grad_mode(False)
            take_gradients(leaves)  # Drop any that a `.backward()` inside `fn` has left.
            is_last = i == len(self.batches) - 1
            # A hook of `fn`'s that changes `.grad` must not find the earlier sums there.
            adds_apart = not is_last or (i > 0 and any(map(has_grad_hooks, leaves)))
            with (
                autocast_off(),
                lane.shards.sending_gradients(leaves) if lane.shards else _NO_CONTEXT,
            ):
                if adds_apart:
                    _accumulate(earlier, loss, batch.scale, leaves)
                if is_last:
                    root = loss.detach() if adds_apart else loss
                    self._last_backward(lane, earlier, root, batch.scale, leaves, reducer)
            self._note(_scaled(loss.detach(), batch), _detached(aux) if self._has_aux else None)
        reducer.add_loss(lane.index, self.loss)
        if lane.shards:  # The others may have more micro-batches, and cannot meet elsewhere yet.
            lane.shards.finish()

    def _last_backward(
        self,
        lane: Lane,
        earlier: list[Tensor | None],
        loss: Tensor,
        scale: float,
        leaves: list[Tensor],
        reducer: Reducer,
    ) -> None:
        while earlier:  # Backward will add to each of these in place.
            leaf, total = leaves[len(earlier) - 1], earlier.pop()
            if total is not None:
                total = total.to(leaf.dtype)
                leaf.grad = total if total.is_sparse or are_writable([total]) else total.clone()
        replicas, pieces = leaves[: self._params.replicas], leaves[self._params.replicas :]
        has_collectives = lane.used_collectives or lane.shards is not None
        reducer.backward(lane.index, loss, scale, replicas, pieces, has_collectives)
        if pieces:
            self.piece_grads = take_gradients(pieces)

    def run_differentiable(self, lane: Lane) -> None:
        """Use `torch.func.vjp`, and keep the gradients in `grads` for the caller to sum.

        `used` says which of them the loss depends on. The others are zeros.
        """
        tensors = self._params.tensors[lane.index]
        self.used = [False] * len(tensors)
        grads = self._vjp(lane, tensors, 0)
        for i in range(1, len(self.batches)):
            grads = list(map(add, map(accumulable, grads), self._vjp(lane, tensors, i)))
        self.grads = [grad.to(tensor.dtype) for grad, tensor in zip(grads, tensors)]
        pieces = range(self._params.replicas, len(tensors))
        # The earlier token belonged to a transform that has ended.
        lane.effect_tokens = [tensor for tensor in tensors if tensor.requires_grad][:1]
        self.piece_grads = [self.grads[i] if self.used[i] else None for i in pieces]

    def sum_pieces(self, lane: Lane) -> None:
        """Sum the gradient of each piece along the axes on which other lanes have copies of it."""
        grid, grads = lane.call.grid, list(self.piece_grads)
        pieces = self._params.tensors[lane.index][self._params.replicas :]
        for group in self._params.piece_groups(lane.index):
            if grid.size(axes := grid.others(group.axes)) > 1:
                own, leaves = [grads[k] for k in group.indices], [pieces[k] for k in group.indices]
                sums = sum_along(lane, axes, own, leaves, group.described)
                for k, total in zip(group.indices, sums):
                    grads[k] = total
        self.piece_grads = grads

    def _vjp(self, lane: Lane, tensors: list[Tensor], i: int) -> list[Tensor]:
        batch, found = self.batches[i], list[Tensors]()

        def forward(tensors: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
            # A Module's write changes the tensor that `fn` gets, and `vjp` needs its own unchanged.
            aliases = [t.view_as(t) if t.layout == torch.strided else t.clone() for t in tensors]
            loss, aux = self._forward(lane, self._fn, aliases, i)
            # A lane of weight 0 gets gradients too, if the others use what it sent them.
            if batch.scale or lane.used_collectives:
                reached = set(nodes_behind([loss]))
                self.used = [used or node_of(t) in reached for used, t in zip(self.used, tensors)]
            found.append(Tensors(aux, CALLER, "aux"))  # torch.func passes on only tensors.
            return _scaled(loss, batch), found[0].tensors

        loss, backward, aux = torch.func.vjp(forward, tensors, has_aux=True)  # type: ignore[misc]
        self._note(loss, found[0].replace(aux))
        with autocast_off():
            return backward(torch.ones_like(loss))[0]

    def _forward(
        self, lane: Lane, fn: Callable[..., Any], tensors: list[Tensor], i: int
    ) -> tuple[Tensor, Any]:
        """Micro-batch i's loss, not yet scaled, and its aux, with `tensors` as the parameters."""
        params, batch = self._params, self.batches[i]
        tree = params.build(lane.index, tensors)
        lane.differentiate(tensors, params.tensors[lane.index])
        permutes = Permutes()
        lane.on_ppermute = permutes.add
        result = lane.invoke(fn, tree, self._shards[i], *self._rest)
        lane.rows_done += batch.rows
        loss, aux = split_result(result, self._has_aux)
        if loss.is_meta and lane.place.device.type != "meta":
            raise meta_loss()
        loss = permutes.attach(loss)
        self.last_loss = loss if batch.scale else zeros_with_no_gradient([loss])[0]
        return self.last_loss, aux

    def _note(self, loss: Tensor, aux: Any) -> None:
        self.loss = self.loss + loss if self.aux else loss
        self.aux.append(aux)


def sum_along(
    lane: Lane,
    axes: Axes,
    grads: list[Tensor | None],
    leaves: list[Tensor],
    described: tuple[tuple[Any, ...], ...] = (),
) -> list[Tensor | None]:
    """Sum the leaves' gradients over the lane's slice. `described` is as in `Signature`."""
    communicator = lane.slice_over(axes)
    signature = Signature(with_axes("the sum of the gradients", communicator.grid), described)
    with autocast_off():
        return communicator.sum_gradients(signature, grads, leaves)


def fresh_leaves(tensors: list[Tensor]) -> list[Tensor]:
    """A new autograd leaf for each path. As in torch.func, tied tensors get two gradients."""
    return [(t.clone() if t.is_inference() else t.detach()).requires_grad_() for t in tensors]


def _detached(aux: Any) -> Any:
    found = Tensors(aux, CALLER, "aux")
    return found.replace([tensor.detach() for tensor in found.tensors])


def _scaled(loss: Tensor, batch: MicroBatch) -> Tensor:
    """The loss times its scale. One whose scale is 0 has been replaced by zero already."""
    loss = accumulable(loss)
    return loss if batch.scale in (0, 1) else loss * batch.scale


def _accumulate(
    sums: list[Tensor | None], loss: Tensor, scale: float, leaves: list[Tensor]
) -> None:
    """Add the gradients of `scale * loss` to `sums`, which are in at least single precision."""
    sums += [None] * (len(leaves) - len(sums))

    def take(i: int, leaf: Tensor) -> None:  # This runs during backward, to free each one at once.
        if (grad := take_gradients([leaf])[0]) is not None:
            sums[i] = add_reusing(sums[i], accumulable(grad))

    with contextlib.ExitStack() as hooks:
        for i, leaf in enumerate(leaves):
            hooks.enter_context(leaf.register_post_accumulate_grad_hook(partial(take, i)))
        backward_into(leaves, loss, scale)
