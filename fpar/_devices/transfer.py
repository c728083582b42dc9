"""The two differentiable moves that all others are made of: `broadcast` and `reduce`.

Each is the backward of the other.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager
from operator import attrgetter
from typing import Any

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from fpar._devices import streams
from fpar._devices.copies import copy_tensors
from fpar._devices.packing import buckets
from fpar._devices.relay import Hop, relay_tree
from fpar._devices.stream_gradients import link_across, record_grad_stream
from fpar._devices.streams import Place
from fpar._devices.sums import RunningSums
from fpar._torch import transforms
from fpar._torch.linear import (
    Columns,
    Gradients,
    LocalLinear,
    apply,
    link_columns,
    requiring_grad,
    track,
)
from fpar._torch.memory import tangents

_device_of = attrgetter("device")
_merged_writes = WeakIdKeyDictionary()  # For a tensor, how many of its versions fpar has made.


def broadcast(
    tensors: Sequence[Tensor],
    targets: Sequence[Place],
    source: Place | None = None,
    *,
    copy: bool = False,
    guard: bool = False,
) -> Columns:
    """The tensors in each of the targets.

    Args:
        source: Where the tensors on its device are ready. All others are on the current stream.
        copy: Copy them even to the device that they are on.
        guard: Make backward raise if a tensor has since been changed in place.
    """
    return _send(_Broadcast, tensors, targets, source, copy, guard, non_blocking=False)


def move(
    tensors: Sequence[Tensor],
    target: Place,
    source: Place | None = None,
    *,
    copy: bool = False,
    non_blocking: bool = False,
) -> list[Tensor]:
    """`broadcast` to one target. Outside transforms, a leaf that is there stays one object."""
    kind = _Broadcast if copy or tangents(tensors) else _Move
    return _send(kind, tensors, [target], source, copy, False, non_blocking)[0]


def move_values(tensors: list[Tensor], target: Place, source: Place) -> list[Tensor]:
    """`move` for code that runs below autograd. All the tensors must be on the source's device."""
    return _Broadcast(source, [target], False, False, False).run([tensors])[0]


def reduce(
    parts: Sequence[Sequence[Tensor | None]],
    sources: Sequence[Place],
    target: Place,
    *,
    reuse: bool = False,
) -> list[Any]:
    """The sum of the parts in `target`, leaf by leaf and in order. None counts as zero.

    From another device one bucket arrives at a time, so the target holds little more than the sum.

    Args:
        sources: Where each part is ready.
        reuse: Nobody will use the parts again, so their memory may hold the sums.
    """
    sums = RunningSums(len(parts[0]))
    with streams.on(target):
        for part, source in zip(parts, sources):
            terms: Sequence[Any] = part
            present = [i for i, term in enumerate(terms) if term is not None]
            is_local = source.device == target.device
            for positions in [present] if is_local else buckets(present, terms):
                sent = list(map(terms.__getitem__, positions))
                (arrived,) = broadcast(sent, [target], source)
                are_copies = not is_local and target.device not in map(_device_of, sent)
                sums.add(positions, arrived, reuse or are_copies)
    return sums.values


def _send(
    kind: type[_Broadcast],
    tensors: Sequence[Tensor],
    targets: Sequence[Place],
    source: Place | None,
    copy: bool,
    guard: bool,
    non_blocking: bool,
) -> Columns:
    """Apply one op of this kind to the tensors of each device."""
    devices = list(map(_device_of, tensors))
    if len(set(devices)) != 1:
        results = [list(tensors) for _ in targets]
        for device in dict.fromkeys(devices):
            positions = [i for i, own in enumerate(devices) if own == device]
            alike = [tensors[i] for i in positions]
            columns = _send(kind, alike, targets, source, copy, guard, non_blocking)
            for result, column in zip(results, columns):
                for position, tensor in zip(positions, column):
                    result[position] = tensor
        return results
    if source is None or source.device != devices[0]:
        source = streams.current(devices[0])
    if not copy and len(targets) == 1 and targets[0][:2] == source[:2]:  # The device and stream.
        return [list(tensors)]
    with streams.on(source):  # Peeling off a transform adds views to the graph, on this stream.
        op = kind(source, targets, copy, guard, non_blocking, relay_tree(tensors, source, targets))
        return apply(op, [list(tensors)])


class _Broadcast(LocalLinear):
    """Copy one column, whose tensors are on one device, to each of the targets.

    Args:
        hops: The copies that cards make to each other. The source sends to any other devices.
    """

    def __init__(
        self,
        source: Place,
        targets: Sequence[Place],
        copy: bool,
        guard: bool,
        non_blocking: bool,
        hops: Sequence[Hop] = (),
    ) -> None:
        self.source, self.targets, self.hops = source, targets, hops
        self.copy, self.guard, self.non_blocking = copy, guard, non_blocking

    def copies_to(self, target: Place) -> bool:
        return self.copy or target.device != self.source.device

    def at_output(self, column: int) -> AbstractContextManager[Any]:
        return streams.on(self.targets[column])

    def run(self, columns: Columns) -> Columns:
        (tensors,) = columns
        # The tensors are sent to each device once, and its other lanes get them from there.
        nearest = {self.source.device: (tensors, self.source)}
        relayed = {self.source.device: tensors}
        for sender, receiver in self.hops:
            relayed[receiver.device] = copy_tensors(relayed[sender.device], sender, receiver)
        outputs = []
        for target in self.targets:
            if target.device not in nearest:
                if (arrived := relayed.get(target.device)) is None:
                    arrived = copy_tensors(tensors, self.source, target, self.non_blocking)
                nearest[target.device] = arrived, target
            elif self.copy:
                arrived = copy_tensors(*nearest[target.device], target)
            else:
                there, place = nearest[target.device]
                streams.hand_off(there, place, target)
                arrived = [t.detach() if old.requires_grad else t for t, old in zip(there, tensors)]
            outputs.append(arrived)
        return outputs

    def transpose(self, grads: Gradients) -> Gradients:
        parts, places = list(grads), list(self.targets)
        adders = [place.device for place in places]  # The card that adds each part to others.
        for sender, receiver in reversed(self.hops):
            own = [k for k, adder in enumerate(adders) if adder == receiver.device]
            total = reduce([parts[k] for k in own], [places[k] for k in own], receiver)
            for k in reversed(own):
                del parts[k], places[k], adders[k]
            parts.append(total)
            places.append(receiver)
            adders.append(sender.device)
        return [reduce(parts, places, self.source)]

    def record(self, inputs: Columns, outputs: Columns) -> Columns:
        (tensors,) = inputs
        guarded = tensors if self.guard and any(map(self.copies_to, self.targets)) else []
        versions = _users_versions(guarded)

        def backward(grads: Gradients) -> Gradients:
            for i, (then, now) in enumerate(zip(versions, _users_versions(guarded))):
                if then != now and any(column[i] is not None for column in grads):
                    raise _stale(guarded[i])
            return self.transpose(grads)

        if all(place.stream is None for place in (self.source, *self.targets)):
            return link_columns(backward, inputs, outputs)
        return link_across(backward, inputs, [self.source], outputs, self.targets)


class _Move(_Broadcast):
    """A broadcast to one target that adds no autograd node to a leaf which stays on its device."""

    def plain(self, columns: Columns) -> Columns:
        (target,) = self.targets
        if self.copies_to(target):
            return super().plain(columns)
        # A leaf must remain the tensor that gets `.grad`, and a lane's write to a tensor must show
        # in that tensor's history. The engine can take their gradients across streams by itself.
        (tensors,) = columns
        streams.hand_off(tensors, self.source, target)
        for tensor in tensors:
            if tensor.requires_grad and tensor.is_leaf:
                record_grad_stream(tensor, self.source)
        results = [flag and not t.is_leaf for flag, t in zip(requiring_grad(columns), tensors)]
        if self.source.caller is None or not any(results):
            return columns
        aliases = [tensor.detach() if flag else tensor for tensor, flag in zip(tensors, results)]
        return track(self, columns, [aliases], results)


def allow_new_version(tensor: Tensor) -> None:
    """Note that the tensor was just updated from its replicas, which does not make them stale."""
    if tensor.requires_grad:
        _merged_writes[tensor] = _merged_writes.get(tensor, 0) + 1


def _users_versions(tensors: Sequence[Tensor]) -> list[int]:
    versions = transforms.versions(tensors)
    if not _merged_writes:
        return versions
    return [v - _merged_writes.get(transforms.unwrapped(t), 0) for t, v in zip(tensors, versions)]


def _stale(tensor: Tensor) -> RuntimeError:
    return RuntimeError(
        f"replicate: a tensor of shape {tuple(tensor.shape)} was modified in place after it was "
        "replicated, so its replicas are stale and their gradient is not its gradient. Replicate "
        "it again after each update, or train the replicas themselves with detach=True."
    )
