"""The moves between processes, as linear operations in pairs that are each other's transpose.

A *whole* value is the same in every process, and so is its gradient. Taking it into the lanes needs
no message, but the backward of that does:

| Into the lanes | Out of them | Between them    |
|----------------|-------------|-----------------|
| `Spread`       | `Total`     | `Sum`           |
| `Take`         | `Collect`   | `Exchange`      |
"""

from __future__ import annotations

import copy
from collections.abc import Sequence
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fpar._comm.communicator import Signature
from fpar._lanes.lane import current_lane
from fpar._torch import transforms
from fpar._torch.context import autocast_off
from fpar._torch.graph import link
from fpar._torch.linear import (
    Columns,
    Linear,
    apply,
    as_columns,
    requiring_grad,
    track,
    with_tangent,
)
from fpar.distributed._closures import mark
from fpar.distributed._transport import Transport

_NONE, _SPARSE, _DENSE = "012"


class EffectTokens:
    """Makes a call's result depend on every node of the call whose backward sends a message.

    Otherwise a process whose lane left one unused would skip it, while the others wait there.
    Each such node has an extra, empty output for the purpose.
    """

    def __init__(self) -> None:
        self.depth = transforms.depth()  # The graphs of transforms that a lane opens end with it.
        self.tokens: dict[object, tuple[int, Tensor]] | None = {}  # None once the call has ended.

    def at_this_level(self) -> list[Tensor]:
        depth = transforms.depth()
        return [token for level, token in (self.tokens or {}).values() if level == depth]


class Blank(NamedTuple):
    """What it takes to make the gradient of a tensor that got none."""

    shape: torch.Size
    dtype: torch.dtype
    device: torch.device

    @classmethod
    def of(cls, tensor: Tensor) -> Blank:
        return cls(tensor.shape, tensor.dtype, tensor.device)

    def zeros(self, sparse: bool) -> Tensor:
        layout = torch.sparse_coo if sparse else torch.strided
        return torch.zeros(self.shape, dtype=self.dtype, device=self.device, layout=layout)


class Move(Linear):
    """A move of one call. All processes must apply it together, unless it is `from_whole`."""

    from_whole = False
    to_whole = False
    label = ""  # What tells its backward from that of others like it in the same call.

    def __init__(self, transport: Transport, ties: EffectTokens, signature: Signature) -> None:
        self.transport, self.ties, self.signature = transport, ties, signature

    def partner(self) -> Move | None:
        """The transpose, or None if that is zero."""
        raise NotImplementedError

    def send(self, columns: Columns, flags: list[bool]) -> tuple[Columns, list[bool]]:
        """The values, and the `flags` that are set in any process."""
        return self.run(columns), flags

    def agree(self, transform: str, flags: list[bool]) -> list[bool]:
        if self.from_whole:
            return flags
        return self.transport.any(self._named("{} under " + transform), flags)

    def raw_tangents(self, columns: Columns) -> list[bool]:
        return self.agree("forward mode", with_tangent(columns))

    def plain(self, columns: Columns) -> Columns:
        tracked = requiring_grad(columns)
        with torch.no_grad(), autocast_off():
            outputs, tracked = self.send(columns, tracked)
        return track(self, columns, outputs, tracked) if any(tracked) else outputs

    def effect_tokens(self) -> list[Tensor]:
        own = lane.effect_tokens if (lane := current_lane()) is not None else []
        return own or self.ties.at_this_level() or super().effect_tokens()

    def record(self, inputs: Columns, outputs: Columns) -> Columns:
        flat, width, key = list(chain(*inputs)), len(inputs[0]), object()
        effect_tokens = self.ties.at_this_level() if self.to_whole else []
        if not any(tensor.requires_grad for tensor in flat + effect_tokens):
            effect_tokens = self.effect_tokens()
        blanks = [list(map(Blank.of, column)) for column in outputs]
        devices, unused = [tensor.device for tensor in flat], [None] * len(effect_tokens)

        def backward(grads: Sequence[Any]) -> list[Any]:
            if self.ties.tokens:  # The lane's own backward, which frees what is behind this.
                self.ties.tokens.pop(key, None)
            if (op := self.partner()) is None:
                return [None] * len(devices) + unused
            op.label, op.signature = "", self._named("the backward of {}" + self.label)
            columns = as_columns(grads[:-1], width)
            found = chain(*op.of_gradients(columns, blanks, len(devices) // width))
            return [g if g is None else g.to(device) for g, device in zip(found, devices)] + unused

        token = torch.empty(0, device="cpu")
        *linked, token = link(backward, flat + effect_tokens, [*chain(*outputs), token])
        if self.from_whole or self.to_whole:
            mark(token.grad_fn, enters=self.from_whole or isinstance(self, Lend))
        depth = transforms.depth()
        if self.ties.tokens is not None and not self.to_whole and depth <= self.ties.depth:
            self.ties.tokens[key] = depth, token
        return as_columns(linked, width)

    def of_gradients(
        self, grads: list[list[Any]], blanks: list[list[Blank]], count: int
    ) -> list[list[Any]]:
        """`count` columns from gradients that may be None. A leaf stays None if it is so in all."""
        kinds = "".join(max(map(_kind, leaf)) for leaf in zip(*grads))
        if not self.from_whole:
            kinds = "".join(map(max, zip(*self.transport.channel.tell(self.signature, kinds))))
        results: list[list[Any]] = [[None] * len(kinds) for _ in range(count)]
        if present := [i for i, kind in enumerate(kinds) if kind != _NONE]:
            columns = [
                [own[i].zeros(kinds[i] == _SPARSE) if got[i] is None else got[i] for i in present]
                for got, own in zip(grads, blanks)
            ]
            for result, column in zip(results, apply(self, columns)):
                for i, tensor in zip(present, column):
                    result[i] = tensor
        return results

    def _named(self, template: str) -> Signature:
        return Signature(template.format(self.signature.action), self.signature.leaves)


class Spread(Move):
    """The whole in each lane."""

    from_whole = True

    def run(self, columns: Columns) -> Columns:
        return [_aliases(columns[0])]

    def partner(self) -> Move:
        return Total(self.transport, self.ties, self.signature)


class Broadcast(Spread):
    """`Spread` of process 0's values, which the others need not have."""

    def run(self, columns: Columns) -> Columns:
        return [_like(self.transport.broadcast(self.signature, columns[0]), columns[0])]


class Sum(Move):
    """The sum over lanes, in each lane."""

    def send(self, columns: Columns, flags: list[bool]) -> tuple[Columns, list[bool]]:
        sums, flags = self.transport.sum(self.signature, columns[0], flags)
        return [_like(sums, columns[0])], flags

    def partner(self) -> Move:
        return copy.copy(self)


class Total(Sum):
    """The sum over lanes, as a whole."""

    to_whole = True

    def partner(self) -> Move:
        return Spread(self.transport, self.ties, self.signature)


class Take(Move):
    """Column i of the whole, in lane i."""

    from_whole = True

    def run(self, columns: Columns) -> Columns:
        return [_aliases(columns[self.transport.lane])]

    def partner(self) -> Move | None:
        return Collect(self.transport, self.ties, self.signature)


class Collect(Move):
    """Every lane's column, as a whole."""

    to_whole = True

    def send(self, columns: Columns, flags: list[bool]) -> tuple[Columns, list[bool]]:
        outgoing = dict.fromkeys(range(len(self.transport.ranks)), columns[0])
        arrived, flags = self.transport.exchange(self.signature, outgoing, flags)
        return [column or [] for column in arrived], flags

    def partner(self) -> Move:
        return Take(self.transport, self.ties, self.signature)


class Lend(Collect):
    """`Collect` for shadows. Only they use the result, so no backward of it may send anything."""

    def partner(self) -> Move:
        return _GiveBack(self.transport, self.ties, self.signature)


class _GiveBack(Take):
    """A shadow's own column, which it did not use: zeros that keep its graph in one piece."""

    def partner(self) -> None:
        return None


class Exchange(Move):
    """Column k goes to lane `to[k]`, and one comes from each of `senders`."""

    def __init__(
        self,
        transport: Transport,
        ties: EffectTokens,
        signature: Signature,
        to: Sequence[int],
        senders: Sequence[int],
    ) -> None:
        super().__init__(transport, ties, signature)
        self.to, self.senders = to, senders

    def send(self, columns: Columns, flags: list[bool]) -> tuple[Columns, list[bool]]:
        arrived, flags = self.transport.exchange(self.signature, dict(zip(self.to, columns)), flags)
        return [arrived[lane] or [] for lane in self.senders], flags

    def partner(self) -> Move:
        return Exchange(self.transport, self.ties, self.signature, self.senders, self.to)


def _kind(grad: Tensor | None) -> str:
    return _NONE if grad is None else _SPARSE if grad.is_sparse else _DENSE


def _aliases(tensors: list[Tensor]) -> list[Tensor]:
    return [tensor.detach() if tensor.requires_grad else tensor for tensor in tensors]


def _like(tensors: list[Tensor], originals: list[Tensor]) -> list[Tensor]:
    return [tensor.to(original.device) for tensor, original in zip(tensors, originals)]
