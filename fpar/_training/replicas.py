"""Check that resident parameters which count as replicas really are the same in every lane."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Hashable, Sequence
from itertools import compress

import torch

from fpar._alerts import warn, when_known
from fpar._comm.backend import Backend
from fpar._devices import streams
from fpar._lanes.state.compare import checksum
from fpar._torch.context import without_modes
from fpar._torch.transforms import unwrapped
from fpar._training.parameters import Parameters

_PERIOD = 256  # Steps are checked at each power of two, and then at this interval.


class ReplicaCheck:
    """The checks for one step function. Each reads all the parameters, so they are spaced out."""

    def __init__(self) -> None:
        self._steps: Counter[Hashable] = Counter()
        self._warned = False

    def count_step(self, kind: Hashable) -> bool:
        """Count a step on parameters of this kind, and say whether to check it."""
        step = self._steps[kind] = self._steps[kind] + 1
        is_due = step % _PERIOD == 0 or (step < _PERIOD and step.bit_count() == 1)
        return is_due and not self._warned

    def run(self, backend: Backend, params: Parameters) -> None:
        """Warn if one of the replicas differs between lanes."""
        if not (paths := params.paths()[: params.replicas]):
            return
        with without_modes():
            parts = {}
            for lane, place in backend.places.items():
                with streams.on(place):
                    replicas = params.tensors[lane][: params.replicas]
                    sums = [checksum(unwrapped(tensor), place.device) for tensor in replicas]
                    parts[lane] = [torch.stack(sums)]
            each = torch.stack([sums for (sums,) in backend.gather(parts, backend.output_device)])
            report = functools.partial(self._report, backend.caller, paths)
            when_known((each != each[0]).any(0), report, wait=backend.is_distributed)

    def _report(self, caller: str, paths: Sequence[str], differ: list[bool], late: bool) -> None:
        if self._warned or not (names := list(compress(paths, differ))):
            return
        others = f" and {len(names) - 1} more" if len(names) > 1 else ""
        warn(
            f"{caller}: the lanes {'had' if late else 'have'} different values for {names[0]}"
            f"{others}, but Shards count as replicas unless their layout says otherwise, "
            "so the gradients are summed. If they are pieces, restore their layout with "
            "fpar.Shards(values, devices, like=old). If they are replicas, give each the same "
            "update: draw any noise once, and replicate it."
        )
        self._warned = True
