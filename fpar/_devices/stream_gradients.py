"""Pass gradients between streams in the cases where torch's autograd engine would fail or race."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from fpar._devices import streams
from fpar._devices.streams import Place
from fpar._torch.graph import backward_id, link
from fpar._torch.memory import tangents

Gradients = Sequence[Tensor | None]

# For each leaf that has been handed off to another stream, the set of places that may read its
# `.grad`.
_grad_readers = WeakIdKeyDictionary()


def link_across(
    backward: Callable[[list[Any]], Sequence[Gradients]],
    inputs: list[list[Tensor]],
    sources: Sequence[Place],
    outputs: list[list[Tensor]],
    targets: Sequence[Place],
) -> list[list[Tensor]]:
    """Like `link`, but with one autograd node on each source's stream and one on each target's.

    When a gradient passes between two streams, the engine asks for its storage, which a
    `torch.func` wrapper does not have. The edges between these nodes therefore carry only None, and
    the gradients bypass the engine: each target's node stores them, and the sources' nodes pick
    them up.

    Args:
        backward: Computes the inputs' gradients. It gets a list of gradients for each target, and
            returns one for each source. Each list is ready on the stream of its place.
        inputs: A list of tensors for each source.
        outputs: A list of tensors for each target.
    """
    # The gradients by the id of the backward pass, and then by target or by source.
    arrived: dict[int, dict[int, Gradients]] = {}
    results: dict[int, dict[int, Gradients]] = {}
    lock = threading.Lock()  # The engine has a thread for each card.
    no_grads = [None] * len(inputs[0])

    def target_backward(i: int, grads: Gradients) -> list[None]:
        target = targets[i]
        # The engine has recorded the gradients on this stream, but not their tangents.
        streams.record(tangents(grads), target)
        if any(target.device == s.device and target.stream != s.stream for s in sources):
            # The same gradient tensor may have gone to other nodes too. Once they have run, the
            # engine may add to it in place, although their streams may not have read it yet.
            grads = [None if grad is None else grad.clone() for grad in grads]
        arrived.setdefault(backward_id(), {})[i] = grads
        return [None] * len(sources)

    def source_backward(i: int, _: Gradients) -> Gradients:
        key = backward_id()
        with lock:  # The first source's node to run computes the gradients for all of them.
            if key not in results:
                grads = arrived.pop(key, {})
                # The engine makes the caller wait only for streams on which leaves get gradients.
                for target in targets:
                    if target.caller is not None:
                        streams.wait(target.caller, target)
                each = backward([grads.get(j, no_grads) for j in range(len(targets))])
                results[key] = dict(enumerate(each))
            own = results[key].pop(i)
            if not results[key]:
                del results[key]
            return own

    # Backward runs each node on the stream that was current, on the device of the node's outputs,
    # when the node was created.
    tokens, linked = [], []
    for i, source in enumerate(sources):
        with streams.on(source):
            token = torch.empty(0, device=source.device)
            tokens += link(functools.partial(source_backward, i), inputs[i], [token])
    for i, target in enumerate(targets):
        with streams.on(target):
            linked.append(link(functools.partial(target_backward, i), tokens, outputs[i]))
    return linked


def record_grad_stream(leaf: Tensor, reader: Place) -> None:
    """Keep the memory of the leaf's future `.grad` from being reused while `reader` needs it.

    Backward allocates `.grad` on the stream that used the leaf, but `reader` will use it too.
    """
    if (readers := _grad_readers.get(leaf)) is None:
        readers = _grad_readers[leaf] = set()
        leaf.register_post_accumulate_grad_hook(functools.partial(_record_grad, readers))
    readers.add(reader)


def _record_grad(readers: set[Place], leaf: Tensor) -> None:
    if leaf.grad is not None:
        for reader in tuple(readers):
            streams.record([leaf.grad], reader)
