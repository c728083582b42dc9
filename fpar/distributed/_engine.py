"""Carry out collectives between processes.

No transform is shared between processes, so every level gets its own autograd node, whether it was
opened inside the lane or around the call.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import chain

import torch
from torch import Tensor

from fpar._comm.primitives import (
    DENSE,
    AllGather,
    AllReduce,
    AllToAll,
    Collective,
    Engine,
    ReduceScatter,
)
from fpar._comm.signature import Signature
from fpar._lanes.lane import current_lane
from fpar._torch import transforms
from fpar._torch.context import autocast_off
from fpar._torch.graph import link
from fpar._torch.linear import (
    Columns,
    Gradients,
    apply_to_duals,
    as_columns,
    default_effect_tokens,
    in_forward_mode,
    requiring_grad,
    track,
    with_tangent,
)
from fpar.distributed import _moves as moves
from fpar.distributed._closures import mark_boundary
from fpar.distributed._transport import Transport, add_up


class EffectTokens:
    """Makes a call's result depend on every node of the call whose backward sends a message.

    Otherwise a process whose lane left one of them unused would skip it in backward, while the
    others wait there. Each such node has an extra, empty output for this purpose: its token.
    """

    def __init__(self) -> None:
        self._depth = transforms.depth()
        self.arguments: list[Tensor] = []  # The lane's resident tensors.
        # Each node's transform depth and token. It is None once the call has ended.
        self._tokens: dict[object, tuple[int, Tensor]] | None = {}

    def add(self, key: object, token: Tensor) -> None:
        # The graph of a transform that was opened inside a lane ends with that transform.
        if self._tokens is not None and (depth := transforms.depth()) <= self._depth:
            self._tokens[key] = depth, token

    def discard(self, key: object) -> None:
        if self._tokens:
            self._tokens.pop(key, None)

    def at_this_level(self) -> list[Tensor]:
        depth = transforms.depth()
        return [token for level, token in (self._tokens or {}).values() if level == depth]

    def from_arguments(self) -> list[Tensor]:
        """A resident argument that the innermost transform around the call follows, if any."""
        tensors = self.arguments if transforms.depth() == self._depth else []
        return [tensor for tensor in tensors if tensor.requires_grad][:1]

    def close(self) -> None:
        self._tokens, self.arguments = None, []


class ProcessEngine(Engine):
    """See `Engine`. It also carries out the moves to and from global values."""

    def __init__(self, transport: Transport, tokens: EffectTokens) -> None:
        self.transport, self._tokens = transport, tokens

    def maximum(self, signature: Signature, values: Sequence[int]) -> list[int]:
        return self.transport.maximum(signature, values)

    def gradient_kinds(self, signature: Signature, kinds: Sequence[int]) -> Sequence[int]:
        # A process whose gradients are all dense knows the answer, and saves a round trip.
        dense = [DENSE] * len(kinds)
        each = None if kinds == dense else self.transport.channel.ask(signature, kinds)
        return list(map(max, zip(*each))) if each else dense

    def execute(self, op: Collective, columns: Columns) -> Columns:
        if in_forward_mode() and any(dual := op.agree("forward mode", with_tangent(columns))):
            return apply_to_duals(op, columns, dual)
        tracked = requiring_grad(columns)
        with torch.no_grad(), autocast_off():
            outputs, tracked = self._send(op, columns, tracked)
        return track(op, columns, outputs, tracked) if any(tracked) else outputs

    def _send(
        self, op: Collective, columns: Columns, flags: list[bool]
    ) -> tuple[Columns, list[bool]]:
        """The op's outputs, and which of the `flags` are set in any process."""
        transport, signature = self.transport, op.signature
        everyone = range(len(transport.ranks))
        match op:
            case moves.BroadcastFromFirst():
                return [
                    _on_devices_of(columns[0], transport.broadcast(signature, columns[0]))
                ], flags
            case moves.Broadcast():
                return [_aliases(columns[0])], flags
            case moves.Scatter():
                return [_aliases(columns[transport.lane])], flags
            case AllReduce():
                sums, flags = transport.all_reduce(signature, columns[0], flags)
                return [_on_devices_of(columns[0], sums)], flags
            case moves.GatherForIdleRanks():
                outputs = [[tensor.detach() for tensor in columns[0]] for _ in everyone]
                outputs[op.source] = transport.broadcast(signature, columns[0], op.source)
                return outputs, list(map(bool, transport.maximum(signature, flags)))
            case AllGather():
                return transport.all_to_all(signature, dict.fromkeys(everyone, columns[0]), flags)
            case ReduceScatter():
                arrived, flags = transport.all_to_all(signature, dict(enumerate(columns)), flags)
                return [list(map(add_up, zip(*arrived)))], flags
            case AllToAll():
                outgoing = dict(zip(op.receivers, columns))
                arrived, flags = transport.all_to_all(signature, outgoing, flags)
                return [arrived[lane] for lane in op.senders], flags
        raise NotImplementedError(type(op))

    def link(
        self,
        op: Collective,
        transpose: Callable[[Gradients], Gradients],
        inputs: Columns,
        outputs: Columns,
    ) -> Columns:
        flat, width, key = list(chain(*inputs)), len(inputs[0]), object()
        to_global = isinstance(op, (moves.Reduce, moves.Gather))
        tokens = self._tokens.at_this_level() if to_global else []
        if not any(tensor.requires_grad for tensor in flat + tokens):
            lane = current_lane()
            own = [] if lane is None else lane.effect_tokens
            # The lane's own may belong to another transform's graph, so they are not enough.
            tokens = own + self._tokens.at_this_level()
            tokens = tokens or default_effect_tokens() or self._tokens.from_arguments()
        unused = [None] * len(tokens)

        def backward(grads: Sequence[Tensor | None]) -> list[Tensor | None]:
            self._tokens.discard(key)  # If this is the lane's own backward, it frees the graph.
            return list(chain(*transpose(as_columns(grads[:-1], width)), unused))

        token = torch.empty(0, device="cpu")
        *linked, token = link(backward, flat + tokens, [*chain(*outputs), token])
        if to_global or isinstance(op, moves.FromGlobal):
            mark_boundary(
                token.grad_fn, enters=not to_global or isinstance(op, moves.GatherForIdleRanks)
            )
        if not to_global:
            self._tokens.add(key, token)
        return as_columns(linked, width)


def _aliases(tensors: list[Tensor]) -> list[Tensor]:
    return [tensor.detach() if tensor.requires_grad else tensor for tensor in tensors]


def _on_devices_of(originals: list[Tensor], tensors: list[Tensor]) -> list[Tensor]:
    return [tensor.to(original.device) for tensor, original in zip(tensors, originals)]
