"""Clip gradients of any layout, and give them to an optimizer."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from fpar._alerts import warn
from fpar._backends import Preparing, open_backend
from fpar._devices import streams
from fpar._devices.sums import add
from fpar._devices.transfer import move
from fpar._mesh import grid_of
from fpar._shards import Shards, entries, layout_of, make_shards
from fpar._torch.compiling import eager
from fpar._torch.context import autocast_off
from fpar._trees.leaves import holds_tensors, is_inexact, is_number
from fpar._trees.mapping import tree_leaves, tree_map
from fpar._trees.reductions import HALVES
from fpar._trees.specs import describe
from fpar._trees.structure import flatten

_CLIP = "clip_by_global_norm"
_clipped = WeakIdKeyDictionary()  # Its keys are the gradients that clipping has returned.


@eager
def set_grads(params: Any, grads: Any, *, accumulate: bool = False) -> None:
    """Store each gradient in the `.grad` of its parameter, for an optimizer to use.

    >>> params = {"w": torch.ones(2, requires_grad=True)}
    >>> fpar.set_grads(params, {"w": torch.tensor([1.0, 2.0])})
    >>> fpar.set_grads(params, {"w": torch.tensor([1.0, 2.0])}, accumulate=True)
    >>> params["w"].grad
    tensor([2., 4.])

    Call it between the step from `grad_and_value` and `optimizer.step()`.

    A tensor that appears more than once in `params` gets the sum of its gradients. If some of the
    parameters require grad, the others count as frozen and are left alone, as `backward()` would
    leave them. A gradient usually shares its memory with the new `.grad`. It is copied if its
    strides differ from its parameter's, because fused optimizers need them to match.

    Args:
        params: A pytree of tensors, which may be or contain `Shards`.
        grads: A pytree with the same structure, as `grad_and_value` returns it. An entry of `None`
            means that the parameter has no gradient.
        accumulate: Whether to add to the existing `.grad` instead of replacing it. If so, call
            `optimizer.zero_grad()` after each update.
    """
    leaves, _, structure = flatten(params, "set_grads", "params")
    remedy = "Pass the gradients that were computed for these parameters."
    found = structure.align(grads, "params", "grads", remedy)
    for position, (param, grad) in enumerate(zip(leaves, found)):
        _check_pair(param, grad, structure.path, position)
    has_frozen = any(leaf.requires_grad for leaf in leaves if isinstance(leaf, Tensor))
    is_trained = lambda param: param.requires_grad or not has_frozen
    _check_clipping(leaves, found, is_trained, structure.path)
    started, memory = set[int](), set[tuple[torch.device, int]]()
    with torch.no_grad():
        for param, grad in zip(leaves, found):
            if isinstance(param, Tensor) and is_trained(param):
                earlier = param.grad if accumulate or id(param) in started else None
                started.add(id(param))
                param.grad = _for_optimizer(add(earlier, grad), param, memory)


def _check_clipping(
    params: Sequence[Any],
    grads: Sequence[Any],
    is_trained: Callable[[Tensor], bool],
    path: Callable[[int], str],
) -> None:
    """Warn if the norm for clipping was not that of the gradients that the optimizer gets."""
    seen: set[int] = set()
    for position, (param, grad) in enumerate(zip(params, grads)):
        if isinstance(param, Tensor) and grad is not None:
            if (id(param) in seen or not is_trained(param)) and grad in _clipped:
                warn(
                    f"set_grads: {path(position)} is frozen or tied to another leaf, but {_CLIP} "
                    "counted its gradient like any other, so the norm was wrong. Pass frozen "
                    "weights to the step after the batch, and list each tied tensor only once."
                )
                return
            seen.add(id(param))


def _check_pair(param: Any, grad: Any, path: Callable[[int], str], position: int) -> None:
    if not isinstance(param, Tensor):
        if holds_tensors(param):
            raise TypeError(
                f"set_grads: {path(position)} is a {type(param).__name__}, which fpar cannot open. "
                "Pass a tree of tensors, such as dict(module.named_parameters())."
            )
        return
    facts = lambda x: (
        f"{describe(x)} on {x.device}" if isinstance(x, Tensor) else f"a {type(x).__name__}"
    )
    form = lambda x: isinstance(x, Tensor) and (x.shape, x.dtype, x.device)
    if grad is not None and form(grad) != form(param):
        raise ValueError(
            f"set_grads: {path(position)} is {facts(param)}, but its gradient is {facts(grad)}. "
            "Pass gradients in the same layout as the parameters."
        )


def _for_optimizer(
    grad: Tensor | None, param: Tensor, memory: set[tuple[torch.device, int]]
) -> Tensor | None:
    """Return the gradient with the parameter's strides, at an address that `memory` lacks."""
    if grad is None or grad.layout != torch.strided or param.layout != torch.strided:
        return grad if grad is None else grad.detach()
    address = grad.device, grad.data_ptr()
    if grad.stride() != param.stride() or address in memory or grad.is_conj() or grad.is_neg():
        return torch.empty_like(param).copy_(grad)
    memory.add(address)
    return grad.detach()


@eager
def clip_by_global_norm(grads: Any, max_norm: float | Tensor) -> tuple[Any, Tensor]:
    """Return `(clipped, norm)`: the gradients limited to a total norm, and their original norm.

    >>> replicas = fpar.replicate(torch.tensor([3.0, 4.0]), ["cpu", "cpu"])
    >>> clipped, norm = fpar.clip_by_global_norm(replicas, 1.0)
    >>> clipped[1], norm
    (tensor([0.6000, 0.8000]), tensor(5.))

    The gradients are scaled by the same factor as in `torch.nn.utils.clip_grad_norm_`, but they
    are not changed in place. Each element counts once in the norm, whether the gradients are plain
    tensors, replicas or pieces. The call does not wait for an accelerator.

    The norm counts every gradient that it is given, and `grad_and_value` returns one for every
    floating-point tensor in `params`, even if it does not require grad. So pass frozen weights to
    the step as an argument after the batch, and not in `params`.

    If the norm is infinite or NaN, all the returned gradients are NaN. A `GradScaler` then skips
    the update in every process, even if only one process saw the overflow.

    Args:
        grads: A pytree of tensors, which may be or contain `Shards`. `Shards` that have no layout
            are treated as replicas.
        max_norm: The largest Euclidean norm that all the gradients together may have.
    """
    with Preparing(_CLIP, (), grads):
        _check_max_norm(max_norm)
        leaves, _, structure = flatten(grads, _CLIP, "grads", None, lambda x, _: type(x) is Shards)
        counted = {}
        for position, (leaf, path) in enumerate(zip(leaves, structure.paths())):
            if type(leaf) is Shards:
                counted[position] = {i: list(_counted(leaf, i, path)) for i in entries(leaf)}
            elif not isinstance(leaf, Tensor) and holds_tensors(leaf):
                raise TypeError(
                    f"{_CLIP}: {path} is a {type(leaf).__name__}. Pass a tree of tensors."
                )
    with autocast_off():
        norms = [_norm(leaf) for leaf in leaves if isinstance(leaf, Tensor)]
        norms += [_norm_of_shards(leaves[i], own) for i, own in counted.items()]
        norm = _total(norms, norms[0].device if norms else torch.device("cpu"))
        scale = (max_norm / (norm + 1e-6)).clamp(max=1.0).where(norm.isfinite(), math.nan)
        scaled = [_scaled(leaf, scale) for leaf in leaves]
    _clipped.update((grad, None) for grad in tree_leaves(scaled))
    return structure.build(scaled), norm


def _check_max_norm(max_norm: Any) -> None:
    if isinstance(max_norm, Tensor) and max_norm.ndim == 0:
        return
    if not is_number(max_norm) or isinstance(max_norm, complex):
        raise TypeError(f"{_CLIP}: max_norm must be a number, not {max_norm!r:.60}.")
    if not 0 <= max_norm <= math.inf:
        raise ValueError(f"{_CLIP}: max_norm is {max_norm}. Use a number from 0 up.")


def _counted(shards: Shards[Any], lane: int, name: str) -> Iterator[Tensor]:
    """Yield the lane's tensors, except for the copies of those that an earlier lane has."""
    grid, layout = grid_of(shards.devices), layout_of(shards)
    known = layout.describe({lane: shards[lane]}) if layout else {}
    leaves, _, structure = flatten(shards[lane], _CLIP, "")
    for leaf, path in zip(leaves, structure.paths()):
        if isinstance(leaf, Tensor):
            if layout and not known[path] and (stale := layout.leaves.get(path)) and stale.axes:
                raise ValueError(
                    f"{_CLIP}: {name}{path} no longer has the shapes of the pieces that its layout "
                    "describes. Clip the gradients before you change their shapes."
                )
            axes = described.axes if (described := known.get(path)) else ()
            if grid.positions(grid.others(axes))[lane] == 0:
                yield leaf


def _norm(tensor: Tensor) -> Tensor:
    if tensor.layout != torch.strided:
        tensor = tensor.to_sparse_coo().coalesce().values()
    if tensor.dtype in HALVES:  # Their squares would overflow or vanish.
        return torch.linalg.vector_norm(tensor, dtype=torch.float32)
    return torch.linalg.vector_norm(tensor if is_inexact(tensor) else tensor.float())


def _total(norms: list[Tensor], device: torch.device) -> Tensor:
    """Return the norm of a vector that is made of parts with these norms."""
    if not norms:
        return torch.zeros((), device=device)
    return torch.linalg.vector_norm(torch.stack(move(norms, streams.current(device))))


def _norm_of_shards(shards: Shards[Any], counted: dict[int, list[Tensor]]) -> Tensor:
    with open_backend(_CLIP, shards.devices, None) as backend:
        parts = {}
        for lane, place in backend.places.items():
            own = _total(list(map(_norm, counted[lane])), place.device)
            parts[lane] = backend.to_lane(lane, [own])
        each = backend.gather(parts, backend.output_device)
        return _total([norm for (norm,) in each], backend.output_device)


def _scaled(leaf: Any, scale: Tensor) -> Any:
    if isinstance(leaf, Tensor):
        return (leaf * move([scale], streams.current(leaf.device))[0]).to(leaf.dtype)
    if type(leaf) is not Shards:
        return leaf
    with open_backend(_CLIP, leaf.devices, None) as backend:
        factors = {i: backend.from_lane(i, own)[0] for i, own in backend.broadcast([scale]).items()}
    trees = {i: _times(entry, factors[i]) for i, entry in entries(leaf).items()}
    return make_shards(trees, leaf.devices, layout_of(leaf))


def _times(tree: Any, factor: Tensor) -> Any:
    return tree_map(lambda grad: (grad * factor).to(grad.dtype), tree)
