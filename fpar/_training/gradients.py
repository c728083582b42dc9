"""One lane's gradients: by plain autograd, or as a transform where they must be differentiable."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fpar._comm.backend import Reducer
from fpar._devices.transfer import add, mute
from fpar._lanes.lane import Lane
from fpar._threads.reducer import add_reusing, discard_gradients, take_gradients
from fpar._torch.context import autocast_off, set_grad_mode
from fpar._torch.engine import backward_into
from fpar._torch.graph import node_of, nodes_behind
from fpar._torch.memory import are_writable
from fpar._trees.mapping import Tensors, only_tensors
from fpar._trees.reductions import accumulable
from fpar._trees.structure import Structure

CALLER = "grad_and_value"


class Piece(NamedTuple):
    """A lane's shard, or one micro-batch of it."""

    shard: Any
    rows: int
    scale: float  # Of its loss. It applies before backward, since collectives mix cotangents.
    share: float  # In a mean over the whole batch.


@dataclasses.dataclass
class Tape:
    """What a lane is to differentiate, and then what it found."""

    fn: Callable[..., Any]
    has_aux: bool
    leaves: list[Any]
    structure: Structure
    tensors: list[Tensor]  # What `fn` gets for the tensors among the leaves.
    pieces: list[Piece]
    rest: Sequence[Any]
    split: list[int]  # The positions among `tensors` of pieces, whose gradients are not summed.

    loss: Any = None  # In at least single precision.
    dtype: Any = None  # Of the loss that `fn` returned.
    last_loss: Any = None  # With its graph.
    aux: list[Any] = dataclasses.field(default_factory=list)
    grads: list[Tensor] = dataclasses.field(default_factory=list)
    used: list[bool] = dataclasses.field(default_factory=list)
    own_grads: list[Tensor | None] = dataclasses.field(default_factory=list)  # Those of the pieces.

    def replicated(self, values: list[Any]) -> list[Any]:
        """Of one value for each of `tensors`, those that do not belong to pieces."""
        split = set(self.split)
        return [value for i, value in enumerate(values) if i not in split] if split else values

    def forward(self, lane: Lane, tensors: list[Tensor], piece: Piece) -> tuple[Tensor, Any]:
        """The piece's loss, not yet scaled, and its aux, with `tensors` as the parameters."""
        leaves: Any = tensors
        if len(tensors) != len(self.leaves):
            remaining = iter(tensors)
            leaves = [next(remaining) if isinstance(x, Tensor) else x for x in self.leaves]
        lane.differentiate(tensors, only_tensors(self.leaves))
        result = lane.invoke(self.fn, self.structure.build(leaves), piece.shard, *self.rest)
        lane.rows_done += piece.rows
        loss, aux = split_result(result, self.has_aux)
        self.dtype = loss.dtype
        return (loss if piece.scale else mute([loss])[0]), aux

    def note(self, loss: Tensor, aux: Any) -> None:
        self.loss = loss if self.loss is None else self.loss + loss
        self.aux.append(aux)


def split_result(result: Any, has_aux: bool) -> tuple[Tensor, Any]:
    """The loss and the aux in what `fn` returned."""
    if has_aux and (not isinstance(result, tuple) or len(result) != 2):
        raise TypeError(
            f"{CALLER}: has_aux is set, so fn must return (loss, aux), not {_describe(result)}."
        )
    loss, aux = result if has_aux else (result, None)
    if not isinstance(loss, Tensor) or loss.ndim or not loss.dtype.is_floating_point:
        error = ValueError if isinstance(loss, Tensor) else TypeError
        raise error(
            f"{CALLER}: fn must return its loss as a real 0-d tensor, not {_describe(loss)}. "
            "Take its mean, or to return more, set has_aux=True."
        )
    return loss, aux


def detached(aux: Any) -> Any:
    found = Tensors(aux, CALLER, "aux")
    return found.replace([tensor.detach() for tensor in found.tensors])


def fresh_leaves(tensors: list[Tensor]) -> list[Tensor]:
    """A new autograd leaf for each path: as in torch.func, tied tensors get two gradients."""
    return [(t.clone() if t.is_inference() else t.detach()).requires_grad_() for t in tensors]


def detached_gradients(lane: Lane, tape: Tape, summed: Reducer) -> None:
    leaves = tape.tensors
    earlier: list[Tensor | None] = []  # The sums over the micro-batches so far.
    for piece in tape.pieces:
        if piece is not tape.pieces[0]:  # Without the hooks that `fn` registered for the last one.
            leaves[:] = fresh_leaves(leaves)
        set_grad_mode(True)  # The lane restores it if `fn` raises.
        loss, aux = tape.forward(lane, leaves, piece)
        set_grad_mode(False)
        discard_gradients(leaves)
        with autocast_off():
            if piece is tape.pieces[-1]:
                _put_back(earlier, leaves)
                own = [leaves[i] for i in tape.split]
                summed.backward(lane, loss, piece.scale, tape.replicated(leaves), own)
                tape.own_grads = take_gradients(own)
            else:
                _accumulate(earlier, loss, piece.scale, leaves)
        tape.note(_scaled(loss.detach(), piece), detached(aux) if tape.has_aux else None)
        tape.last_loss = loss
    torch.clear_autocast_cache()  # It holds casts of these leaves, which nothing can use again.


def check_not_bypassed(loss: Tensor, params: list[Any], structure: Structure) -> None:
    """With no gradient at all, raise if `fn` reached the parameters by another way."""
    reached = {id(getattr(node, "variable", None)) for node in nodes_behind([loss])}
    for position, leaf in enumerate(params):
        if isinstance(leaf, Tensor) and id(leaf) in reached:
            raise ValueError(
                f"{CALLER}: fn does not use its params, but gets {structure.path(position)} "
                "from a Module or a closure, so every gradient would be zero. Call the model as "
                "torch.func.functional_call(model, params, x)."
            )


def transformed_gradients(lane: Lane, tape: Tape) -> None:
    tensors = tape.tensors
    tape.used = [False] * len(tensors)
    for piece in tape.pieces:
        grads = _transformed(lane, tape, tensors, piece)
        tape.grads = list(map(add, map(accumulable, tape.grads), grads)) if tape.grads else grads
    tape.grads = [grad.to(tensor.dtype) for grad, tensor in zip(tape.grads, tensors)]
    tape.own_grads = [tape.grads[i] if tape.used[i] else None for i in tape.split]


def _transformed(lane: Lane, tape: Tape, tensors: list[Tensor], piece: Piece) -> list[Tensor]:
    found: list[Tensors] = []

    def forward(tensors: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
        # A Module's write changes the tensor that `fn` gets, and `vjp` needs its own unchanged.
        aliases = [t.view_as(t) if t.layout == torch.strided else t.clone() for t in tensors]
        loss, aux = tape.forward(lane, aliases, piece)
        # A lane of weight 0 gets gradients too, if the others use what it sent them.
        reached = set(nodes_behind([loss])) if piece.scale or lane.collectives else set()
        tape.used = [used or node_of(t) in reached for used, t in zip(tape.used, tensors)]
        found.append(Tensors(aux, CALLER, "aux"))  # torch.func passes only tensors.
        return _scaled(loss, piece), found[0].tensors

    loss, backward, aux = torch.func.vjp(forward, tensors, has_aux=True)  # type: ignore[misc]
    tape.note(loss, found[0].replace(aux))
    with autocast_off():
        return backward(torch.ones_like(loss))[0]


def _scaled(loss: Tensor, piece: Piece) -> Tensor:
    loss = accumulable(loss)
    return loss if piece.scale in (0, 1) else loss * piece.scale


def _accumulate(
    sums: list[Tensor | None], loss: Tensor, scale: float, leaves: list[Tensor]
) -> None:
    """Add the gradients of `scale * loss` to `sums`, which are in at least single precision."""
    sums += [None] * (len(leaves) - len(sums))

    def take(i: int, leaf: Tensor) -> None:  # During backward, so that each is freed at once.
        if (grad := take_gradients([leaf])[0]) is not None:
            total = sums[i]
            sums[i] = accumulable(grad) if total is None else add_reusing(total, accumulable(grad))

    with contextlib.ExitStack() as hooks:
        for i, leaf in enumerate(leaves):
            hooks.enter_context(leaf.register_post_accumulate_grad_hook(partial(take, i)))
        backward_into(leaves, loss, scale)


def _put_back(sums: list[Tensor | None], leaves: list[Tensor]) -> None:
    """Move the sums to the leaves, where the last backward will add to each in place."""
    while sums:
        leaf, total = leaves[len(sums) - 1], sums.pop()
        if total is not None:
            total = total.to(leaf.dtype)
            leaf.grad = total if total.is_sparse or are_writable([total]) else total.clone()


def _describe(value: Any) -> str:
    if isinstance(value, Tensor):
        return f"{value.dtype} of shape {tuple(value.shape)}"
    return f"a {type(value).__name__}"
