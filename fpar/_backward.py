"""Run a later `.backward()` in the CPU lanes too.

The engine gives each accelerator a thread, but works through all CPU lanes' graphs in one. So where
those graphs depend on nothing but the map's arguments, one node stands in for them, and its
backward differentiates each in its own lane. Otherwise they are left to the engine.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from fpar._devices import accelerator_in_use
from fpar._group import Group
from fpar._lanes.call import Call
from fpar._lanes.gradients import add_reusing
from fpar._streams import HOST
from fpar._torch.engine import keeps_graph, only_reverse_mode, schedule_after, self_contained_graph
from fpar._torch.graph import link
from fpar._transfer import add
from fpar._trees.mapping import Tensors


def backward_in_lanes(call: Call, results: dict[int, Any]) -> dict[int, Any]:
    """The lanes' results, with the same values and derivatives."""
    places = call.group.places
    on_host = len(places) > 1 and all(place is HOST for place in places.values())
    if not (call.differentiable and on_host and only_reverse_mode()) or call.collectives:
        return results
    if accelerator_in_use():  # The order that `schedule_after` sets holds in one thread only.
        return results
    sources: dict[int, Tensor] = {}
    inputs: list[dict[int, Tensor]] = [{} for _ in places]  # By the id of each one's source.
    for delivery in call.deliveries:
        for lane, origins in delivery.origins.items():
            for source, given in (pair for lists in origins for pair in zip(*lists)):
                if given.requires_grad:
                    sources[id(source)] = source
                    if inputs[lane].setdefault(id(source), given) is not given:
                        return results
    if not sources:
        return results
    found = [Tensors(results[lane], call.group.caller, "output") for lane in places]
    outputs = [[tensor for tensor in tree.tensors if tensor.requires_grad] for tree in found]
    ends = [list(own.values()) for own in inputs]
    if not all(graphs := list(map(self_contained_graph, outputs, ends))):
        return results
    rule = _Backward(call.group, list(sources), inputs, outputs)
    values = [tensor.detach() for own in outputs for tensor in own]
    values = link(rule, list(sources.values()), values)
    # The engine frees what it has run, and may enter these graphs through a tensor that escaped.
    schedule_after(values[0].grad_fn, chain(*graphs))
    linked = iter(values)
    return {
        lane: tree.replace([next(linked) if t.requires_grad else t for t in tree.tensors])
        for lane, tree in enumerate(found)
    }


class _Backward:
    def __init__(
        self,
        group: Group,
        sources: list[int],
        inputs: list[dict[int, Tensor]],
        outputs: list[list[Tensor]],
    ) -> None:
        self.group, self.sources, self.inputs, self.outputs = group, sources, inputs, outputs

    def __call__(self, cotangents: Sequence[Any]) -> list[Tensor | None]:
        if not self.outputs:
            raise RuntimeError(
                f"{self.group.caller}: trying to backward through the graph a second time, after "
                "it was freed. Pass retain_graph=True to the first backward."
            )
        remaining, create_graph = iter(cotangents), torch.is_grad_enabled()
        pairs = [[(output, next(remaining)) for output in own] for own in self.outputs]

        def differentiate(lane: int) -> dict[int, Tensor | None]:
            if not (used := [pair for pair in pairs[lane] if pair[1] is not None]):
                return {}
            (outputs, grads), inputs = zip(*used), self.inputs[lane]
            # Retained, since the outer backward may enter this graph by another way too.
            found = torch.autograd.grad(
                outputs, list(inputs.values()), grads, True, create_graph, allow_unused=True
            )
            return dict(zip(inputs, found))

        if plain := only_reverse_mode() and not create_graph:
            with Call(self.group, ()) as call:
                parts = list(call.run(lambda lane: differentiate(lane.index)).values())
        else:
            parts = [differentiate(lane) for lane in self.group.places]
        if not keeps_graph():
            self.inputs, self.outputs = [], []
        plus = add_reusing if plain else add
        sums: dict[int, Tensor] = {}
        while parts:
            for source, grad in parts.pop(0).items():
                if grad is not None:
                    sums[source] = plus(sums[source], grad) if source in sums else grad
        return [sums.get(source) for source in self.sources]
