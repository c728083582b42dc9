"""The communicator of a lane that is a process."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeVar

from fpar._comm.communicator import BackendCommunicator
from fpar._comm.primitives import Collective
from fpar._comm.signature import Signature
from fpar._devices.grid import Grid
from fpar._lanes.lane import current_lane
from fpar._spans import span
from fpar._torch.linear import Columns
from fpar.distributed._codec import OWN, Decoder, Encoder
from fpar.distributed._engine import EffectTokens, ProcessEngine
from fpar.distributed._transport import Transport

T = TypeVar("T")


class ProcessCommunicators:
    """See `Communicators`. The transport is that of all the call's lanes."""

    failed_elsewhere = ()  # This process has one lane, so there is no choice of error to raise.

    def __init__(self, transport: Transport, tokens: EffectTokens) -> None:
        self._transport, self._tokens = transport, tokens

    def for_slice(self, lane: int, grid: Grid, lanes: Sequence[int]) -> BackendCommunicator:
        return ProcessCommunicator(self._transport.for_slice(lanes), self._tokens, grid, lanes)

    def leave(self, lane: int, error: BaseException | None) -> None:
        pass  # The other processes learn how the lane ended when the back end finishes or exits.


class ProcessCommunicator(ProcessEngine, BackendCommunicator):
    """See `BackendCommunicator`. The transport has one process for each of `lanes`."""

    def __init__(
        self, transport: Transport, tokens: EffectTokens, grid: Grid, lanes: Sequence[int]
    ) -> None:
        ProcessEngine.__init__(self, transport, tokens)
        BackendCommunicator.__init__(self, grid, transport.lane, lanes)

    def all_gather_object(self, signature: Signature, value: T) -> list[T]:
        with span("wait", signature.action, current_lane()):
            return all_gather_tree(self.transport, signature, value, signature.action)

    def execute(self, op: Collective, columns: Columns) -> Columns:
        if (lane := current_lane()) is None:  # This is a backward after the call.
            return super().execute(op, columns)
        with span("wait", op.signature.action, lane):
            return super().execute(op, columns)


def all_gather_tree(
    transport: Transport, signature: Signature, own: Any, name: str, sent: Any = OWN
) -> list[Any]:
    """Every lane's tree, with meta tensors in place of the other lanes' tensors.

    Args:
        own: This lane's tree.
        name: What the trees are, for errors.
        sent: What to send in place of `own`, if parts of that need not be sent.
    """
    encoded = transport.all_gather_json(signature, Encoder()(own if sent is OWN else sent))
    where, trees = f"{transport.channel.caller}: {name}", []
    for lane, data in enumerate(encoded):
        is_own = lane == transport.lane
        trees.append(own if is_own and not transport.is_idle else Decoder(where, is_own)(data, own))
    return trees
