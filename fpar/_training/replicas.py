"""Check that the lanes' copies of each resident parameter, or of each piece, really are equal."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Container, Hashable, Sequence
from itertools import compress

import torch

from fpar._alerts import warn, when_known
from fpar._comm.backend import Backend
from fpar._devices import streams
from fpar._devices.grid import Axes, Grid
from fpar._lanes.state.compare import checksum
from fpar._partition.argument import Argument
from fpar._shards import entries, layout_of
from fpar._torch.context import without_modes
from fpar._torch.transforms import unwrapped
from fpar._training.parameters import Parameters
from fpar._training.resident import Pieces

_PERIOD = 256  # Steps are checked at each power of two, and then at this interval.
_RESTORE = "If they are pieces, restore their layout with fpar.Shards(values, devices, like=old)."


class ReplicaCheck:
    """The checks for one step function. Each reads all the parameters, so they are spaced out."""

    def __init__(self) -> None:
        self._steps: Counter[Hashable] = Counter()
        self._warned = False

    def count_step(self, params: Argument, pieces: Pieces, grid: Grid) -> bool:
        """Count a step, and say whether to check it."""
        # Parameters that have lost their layout are checked as if for the first time.
        lost = tuple([layout_of(shards) is None for _, shards in params.shards()])
        step = self._steps[lost, pieces] = self._steps[lost, pieces] + 1
        is_due = step % _PERIOD == 0 or (step < _PERIOD and step.bit_count() == 1)
        if grid.is_mesh:  # What is found there may be an error, which no step must get past.
            return is_due or any(lost)
        return is_due and not self._warned

    def run(self, backend: Backend, argument: Argument, params: Parameters) -> None:
        """Warn if the copies of a tensor differ. On a mesh, raise if it has no layout."""
        grid, first = backend.grid, min(backend.places)
        if not (groups := _copies(params, first, grid)):
            return
        with without_modes():
            parts = {}
            for lane, place in backend.places.items():
                with streams.on(place):
                    total = lambda i: checksum(unwrapped(params.tensors[lane][i]), place.device)  # noqa: B023
                    parts[lane] = [torch.stack(list(map(total, own))) for _, own in groups]
            flags = []
            for (axes, _), sums in zip(groups, zip(*backend.gather(parts, backend.output_device))):
                originals = [sums[grid.slice_of(lane, axes)[0]] for lane in grid.lanes]
                flags.append((torch.stack(sums) != torch.stack(originals)).any(0))
            paths = params.paths(first)
            names = [paths[i] for _, own in groups for i in own]
            known = _with_layout(argument) if grid.is_mesh else set(names)
            report = functools.partial(self._report, backend.caller, grid, names, known)
            when_known(torch.cat(flags), report, in_job=backend.is_distributed)

    def _report(
        self,
        caller: str,
        grid: Grid,
        paths: Sequence[str],
        known: Container[str],
        differ: list[bool],
        late: bool,
    ) -> None:
        names = sorted(compress(paths, differ), key=known.__contains__)
        if not names:
            return
        others = f" and {len(names) - 1} more" if len(names) > 1 else ""
        start = f"{caller}: the lanes {'had' if late else 'have'} different values for {names[0]}"
        if names[0] not in known:
            self._steps.clear()
            raise ValueError(
                f"{start}{others}, and no layout says which of the axes {grid.describe()} split "
                f"it. Make the parameters with fpar.scatter or fpar.replicate. {_RESTORE}"
            )
        if not self._warned:
            warn(
                f"{start}{others}, but Shards count as replicas unless their layout says "
                f"otherwise, so the gradients are summed. {_RESTORE} If they are replicas, give "
                "each the same update: draw any noise once, and replicate it."
            )
            self._warned = True


def _copies(params: Parameters, lane: int, grid: Grid) -> list[tuple[Axes, Sequence[int]]]:
    """Return the positions of the tensors that have copies, and the axes along which they do."""
    groups: list[tuple[Axes, Sequence[int]]] = [(grid.axes, range(params.replicas))]
    for group in params.piece_groups(lane):
        if not group.are_items:  # Those are not the same tensors in every lane.
            groups.append((grid.others(group.axes), [params.replicas + k for k in group.indices]))
    return [(axes, own) for axes, own in groups if own and grid.size(axes) > 1]


def _with_layout(params: Argument) -> set[str]:
    """Return the paths of the resident tensors that a layout describes."""
    return {
        params.plan.resident[position] + path
        for position, shards in params.shards()
        if (layout := layout_of(shards))
        for path, leaf in layout.describe(entries(shards)).items()
        if leaf
    }
