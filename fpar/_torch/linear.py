"""Linear operations that every transform understands, to any order.

An operation says what it does to plain tensors and what its transpose is. `apply` derives the
rest by peeling off one transform at a time: vmap's dimension becomes a leading dimension, tangents
become extra leaves, and reverse mode gets one node whose backward is the transpose.

`autograd.Function` does the same peeling but cannot serve: `functionalize` refuses it, it cannot
stop at the transforms that lanes share, and it makes exactly one node at each level.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from itertools import chain, compress, repeat
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor
from torch._C import _functorch as functorch
from torch._functorch import pyfunctorch
from torch.autograd import forward_ad

from fpar._torch import transforms
from fpar._torch.graph import link

# Lists of equal length, such as one for each lane. Position i in each is a part of leaf i.
Columns = list[list[Tensor]]
Gradients = list[list[Tensor | None]]  # Columns in which a tensor that got no gradient has None.

_requires_grad = attrgetter("requires_grad")


class Linear(ABC):
    """A map from columns to columns that is linear, and treats all leaves and shapes alike."""

    depth = 0  # How many of the outermost transforms `plain` deals with itself.

    @abstractmethod
    def plain(self, columns: Columns) -> Columns:
        """Run with no transform left to peel off, and `track` what plain autograd follows."""

    @abstractmethod
    def record(self, inputs: Columns, outputs: Columns) -> Columns:
        """Connect the outputs to the inputs by an autograd node whose backward is the transpose."""

    def agree(self, transform: str, flags: list[bool]) -> list[bool]:
        """The leaves that a transform follows in any lane, given those that it follows here."""
        return flags

    def raw_tangents(self, columns: Columns) -> list[bool]:
        """The leaves whose `forward_ad` tangents `apply` must separate before it calls `plain`."""
        return with_tangent(columns)

    def at_output(self, column: int) -> AbstractContextManager[Any]:
        """A context for work on an output column, since even a view's node records its stream."""
        return nullcontext()


class LocalLinear(Linear):
    """A linear op that one thread carries out by itself."""

    @abstractmethod
    def run(self, columns: Columns) -> Columns:
        """The values. A leaf that requires grad must come out as a new tensor object."""

    @abstractmethod
    def transpose(self, grads: Gradients) -> Gradients:
        """The inputs' gradients from the outputs', by way of `apply`."""

    def plain(self, columns: Columns) -> Columns:
        tracked = requiring_grad(columns)
        if not any(tracked):
            return self.run(columns)
        with torch.no_grad():
            outputs = self.run(columns)
        return track(self, columns, outputs, tracked)

    def record(self, inputs: Columns, outputs: Columns) -> Columns:
        return link_columns(self.transpose, inputs, outputs)


def link_columns(
    transpose: Callable[[Gradients], Gradients],
    inputs: Columns,
    outputs: Columns,
    effect_tokens: Sequence[Tensor] = (),
) -> Columns:
    """`outputs` as the results of one autograd node, whose backward is `transpose`.

    Args:
        effect_tokens: Extra inputs, which get no gradient. They make backward run the node even if
            none of `inputs` needs a gradient.
    """
    width, unused = len(inputs[0]), [None] * len(effect_tokens)

    def backward(grads: Sequence[Tensor | None]) -> list[Tensor | None]:
        return list(chain(*transpose(as_columns(grads, width)), unused))

    linked = link(backward, list(chain(*inputs, effect_tokens)), list(chain(*outputs)))
    return as_columns(linked, width)


def default_effect_tokens() -> list[Tensor]:
    """An effect token that plain autograd follows. Under a transform there can be none."""
    return [] if transforms.depth() else [torch.empty(0, device="cpu", requires_grad=True)]


def apply(op: Linear, columns: Columns) -> Columns:
    """`op` of the columns, under whatever transforms are active."""
    columns = [list(map(functorch.unwrap_if_dead, column)) for column in columns]
    depth = transforms.depth()
    if depth > op.depth:
        top = pyfunctorch.retrieve_current_functorch_interpreter()
        return _RULES[top.key()](op, columns, top)
    if not depth:
        forward = forward_ad._current_level >= 0
        # A lane does not inherit the legacy vmap, which reaches it only through batched tangents.
        legacy = forward or transforms.in_legacy_vmap()
        if legacy and any(map(functorch.is_legacy_batchedtensor, chain(*columns))):
            return _legacy_vmap(op, columns)
        if forward and any(dual := op.raw_tangents(columns)):
            return apply_to_duals(op, columns, dual)
    return op.plain(columns)


def in_forward_mode() -> bool:
    """Whether any thread of this process has opened a level of `forward_ad`."""
    return forward_ad._current_level >= 0


def with_tangent(columns: Columns) -> list[bool]:
    """The leaves that have a `forward_ad` tangent, if no transform is active."""
    if forward_ad._current_level < 0 or transforms.depth():
        return [False] * len(columns[0])
    return _any(_has_tangent, columns)


def apply_to_duals(op: Linear, columns: Columns, dual: list[bool]) -> Columns:
    """`op` of the primals, and of the `dual` leaves' tangents, which default to zeros."""
    primal = lambda tensor: forward_ad.unpack_dual(tensor).primal
    both = _with_tangents(_map(primal, columns, dual), columns, dual)
    return _as_duals(op, apply(op, both), dual)


def requiring_grad(columns: Columns) -> list[bool]:
    """The leaves that plain autograd follows."""
    if not torch.is_grad_enabled():
        return [False] * len(columns[0])
    return _any(_requires_grad, columns)


def track(op: Linear, inputs: Columns, outputs: Columns, tracked: list[bool]) -> Columns:
    """Record the tracked leaves only, so that the others do not start to require grad."""
    if all(tracked):
        return op.record(inputs, outputs)
    select = lambda columns: [list(compress(column, tracked)) for column in columns]
    recorded = map(iter, op.record(select(inputs), select(outputs)))
    return [
        [next(new) if flag else tensor for tensor, flag in zip(column, tracked)]
        for column, new in zip(outputs, recorded)
    ]


def _grad(op: Linear, columns: Columns, top: Any) -> Columns:
    level, enabled = top.level(), torch.is_grad_enabled()
    followed = lambda t: enabled and functorch.maybe_get_level(t) == level and t.requires_grad
    tracked = op.agree("grad", _any(followed, columns))
    bare = _map(lambda t: functorch._unwrap_for_grad(t, level), columns)
    with top.lower():
        outputs = apply(op, bare)
    wrap = lambda t: functorch._wrap_for_grad(t, level)
    outputs = _map(wrap, outputs)
    if not any(tracked):
        return outputs
    lift = lambda t: t if functorch.maybe_get_level(t) == level else wrap(t)
    return track(op, _map(lift, columns, tracked), outputs, tracked)


def _jvp(op: Linear, columns: Columns, top: Any) -> Columns:
    level = top.level()
    followed = lambda t: functorch.maybe_get_level(t) == level and _has_tangent(t)
    dual = op.agree("jvp", _any(followed, columns))
    both = _with_tangents(columns, columns, dual, followed)
    bare = _map(lambda t: functorch._unwrap_for_grad(t, level), both)
    with top.lower():
        outputs = apply(op, bare)
    return _as_duals(op, _map(lambda t: functorch._wrap_for_grad(t, level), outputs), dual)


def _vmap(op: Linear, columns: Columns, top: Any) -> Columns:
    level, size = top.level(), top.batch_size()
    followed = lambda t: functorch.maybe_get_level(t) == level
    batched = op.agree(f"vmap over {size}", _any(followed, columns))

    def batch_first(tensor: Tensor) -> Tensor:
        tensor, dim = functorch._unwrap_batched(tensor, level)
        if dim is None:
            return tensor.expand(size, *tensor.shape)
        return tensor.movedim(dim, 0) if dim else tensor

    with top.lower():
        outputs = apply(op, _map(batch_first, columns, batched))
    return _map(lambda t: functorch._add_batch_dim(t, 0, level), outputs, batched)


def _functionalize(op: Linear, columns: Columns, top: Any) -> Columns:
    level, originals = top.level(), {}

    def unwrap(tensor: Tensor) -> Tensor:
        if functorch.maybe_get_level(tensor) != level:
            return tensor
        torch._sync(tensor)
        bare = functorch._unwrap_functional_tensor(tensor, top.functionalize_add_back_views())
        originals[id(bare)] = tensor
        return bare

    def wrap(tensor: Tensor) -> Tensor:
        if id(tensor) in originals:  # It was passed through, so writes to it must show.
            return originals[id(tensor)]
        return functorch._wrap_functional_tensor(tensor, level)

    bare = _map(unwrap, columns)
    with top.lower():
        outputs = apply(op, bare)
    return _map(wrap, outputs)


def _legacy_vmap(op: Linear, columns: Columns) -> Columns:
    sample = next(filter(functorch.is_legacy_batchedtensor, chain(*columns)))
    # Such a tensor does not tell its level: removing that one keeps a size other than 0.
    sizes = ((level, len(torch._remove_batch_dim(sample, level, 0, 0))) for level in range(1, 64))
    level, size = next((level, size) for level, size in sizes if size)
    batched = op.agree(f"vmap over {size}", _any(functorch.is_legacy_batchedtensor, columns))
    unbatch = lambda t: torch._remove_batch_dim(t, level, size, 0)
    outputs = apply(op, _map(unbatch, columns, batched))
    return _map(lambda t: torch._add_batch_dim(t, 0, level), outputs, batched)


_RULES: dict[Any, Callable[[Linear, Columns, Any], Columns]] = {
    functorch.TransformType.Grad: _grad,
    functorch.TransformType.Jvp: _jvp,
    functorch.TransformType.Vmap: _vmap,
    functorch.TransformType.Functionalize: _functionalize,
}


def _has_tangent(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and forward_ad.unpack_dual(tensor).tangent is not None


def _with_tangents(
    primals: Columns,
    duals: Columns,
    dual: list[bool],
    followed: Callable[[Tensor], bool] = _has_tangent,
) -> Columns:
    def tangent(tensor: Tensor) -> Any:
        if followed(tensor):
            return forward_ad.unpack_dual(tensor).tangent
        return torch.zeros_like(tensor)

    return [p + [tangent(t) for t in compress(d, dual)] for p, d in zip(primals, duals)]


def _as_duals(op: Linear, columns: Columns, dual: list[bool]) -> Columns:
    results = []
    for i, column in enumerate(columns):
        rest, pairs = iter(column[len(dual) :]), zip(column, dual)
        with op.at_output(i):
            results.append([forward_ad.make_dual(t, next(rest)) if on else t for t, on in pairs])
    return results


def _any(test: Callable[[Tensor], bool], columns: Columns) -> list[bool]:
    """For each leaf, whether any of its parts passes the test."""
    return list(map(any, zip(*map(map, repeat(test), columns))))


def _map(
    fn: Callable[[Tensor], Tensor], columns: Columns, only: list[bool] | None = None
) -> Columns:
    if only is None:
        return [list(map(fn, column)) for column in columns]
    return [[fn(t) if flag else t for t, flag in zip(column, only)] for column in columns]


def as_columns(flat: Sequence[Any], width: int) -> list[list[Any]]:
    return [list(flat[start : start + width]) for start in range(0, len(flat), width)]
