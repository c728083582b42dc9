"""Take gradients from one stream to another, where torch's engine fails to or would race."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from fpar._devices import streams
from fpar._devices.streams import Place
from fpar._torch.graph import backward_id, link
from fpar._torch.memory import tangents

# For each leaf that has been lent from one stream to another, the streams that may read its grad.
_grad_readers: Any = WeakIdKeyDictionary()


def link_across(
    backward: Callable[[list[Any]], Sequence[Any]],
    inputs: list[Tensor],
    source: Place,
    outputs: list[list[Tensor]],
    targets: Sequence[Place],
) -> list[list[Tensor]]:
    """`link` with a node on the source's stream and one on each target's.

    When a gradient goes between two streams the engine asks for its storage, which a torch.func
    wrapper does not have. So the edges between these nodes carry only None, and the gradients are
    passed by hand: `backward` gets a list for each target, ready there.
    """
    mail: dict[int, dict[int, Any]] = {}  # For each backward in progress, by target.
    nothing = [None] * len(inputs)

    def post(i: int, grads: Sequence[Any]) -> list[None]:
        target = targets[i]
        # The engine has recorded the gradients on this stream, but not their tangents.
        streams.record(tangents(grads), target)
        if target.device == source.device and target.stream != source.stream:
            # Other nodes may have the same gradient. The engine adds to it in place once they
            # have run, when their streams may not have read it yet.
            grads = [None if grad is None else grad.clone() for grad in grads]
        mail.setdefault(backward_id(), {})[i] = grads
        return [None]

    def collect(_: Any) -> Sequence[Any]:
        arrived = mail.pop(backward_id(), {})
        for target in targets:  # The engine makes the caller wait only for the leaves' streams.
            if target.caller is not None:
                streams.wait(target.caller, target)
        return backward([arrived.get(i, nothing) for i in range(len(targets))])

    # Backward runs a node on the stream that was current for its outputs' device.
    with streams.on(source):
        token = link(collect, inputs, [torch.empty(0, device=source.device)])
    linked = []
    for i, target in enumerate(targets):
        with streams.on(target):
            linked.append(link(functools.partial(post, i), token, outputs[i]))
    return linked


def share_grad(leaf: Tensor, reader: Place) -> None:
    """Backward makes `.grad` on the stream that uses the leaf, but `reader` will use it too."""
    if (readers := _grad_readers.get(leaf)) is None:
        readers = _grad_readers[leaf] = set()
        leaf.register_post_accumulate_grad_hook(functools.partial(_record_grad, readers))
    readers.add(reader)


def _record_grad(readers: set[Place], leaf: Tensor) -> None:
    if leaf.grad is not None:
        for reader in tuple(readers):
            streams.record([leaf.grad], reader)
