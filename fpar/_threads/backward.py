"""Run a later `.backward()` in the CPU lanes too.

torch's engine gives each accelerator a thread, but works through all CPU lanes' graphs in a single
one. So if those graphs depend on nothing but the map's arguments, they are replaced by one node,
whose backward differentiates each graph in its own lane. Otherwise they are left to the engine.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from itertools import chain
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import Node

from fpar._comm.backend import Backend
from fpar._devices.discovery import accelerator_in_use
from fpar._devices.sums import add, add_reusing, add_rows
from fpar._lanes.call import Call
from fpar._torch.engine import (
    gradients,
    keeps_graph,
    only_reverse_mode,
    schedule_after,
    self_contained_graph,
    will_run,
)
from fpar._torch.graph import link
from fpar._torch.lookups import Rows, lookups_as_rows
from fpar._trees.mapping import Tensors


def backward_in_lanes(call: Call, results: dict[int, Any]) -> dict[int, Any]:
    """The lanes' results, with the same values and derivatives."""
    places = call.backend.places
    if not call.differentiable or call.used_collectives:
        return results
    # The order that `schedule_after` sets holds in one thread only, and an accelerator has its own.
    if not 1 < len(places) == call.backend.cpu_lanes or accelerator_in_use():
        return results
    sources: dict[int, Tensor] = {}
    inputs: list[dict[int, Tensor]] = [{} for _ in places]  # By the id of each one's source.
    for delivery in call.deliveries:
        for lane, originals, delivered in delivery.origins:
            for source, given in zip(originals, delivered):
                if given.requires_grad:
                    sources[id(source)] = source
                    if inputs[lane].setdefault(id(source), given) is not given:
                        return results
    if not (sources and only_reverse_mode()):
        return results
    found = [Tensors(results[lane], call.backend.caller, "output") for lane in places]
    outputs = [[tensor for tensor in tree.tensors if tensor.requires_grad] for tree in found]
    ends = [list(own.values()) for own in inputs]
    if not all(graphs := list(map(self_contained_graph, outputs, ends))):
        return results
    rule = _Backward(call.backend, list(sources), inputs, outputs, list(chain(*graphs)))
    values = [tensor.detach() for own in outputs for tensor in own]
    values = link(rule, list(sources.values()), values)
    # The engine frees what it has run, and may enter these graphs through a tensor that escaped.
    schedule_after(values[0].grad_fn, rule.nodes)
    linked = iter(values)
    return {
        lane: tree.replace([next(linked) if t.requires_grad else t for t in tree.tensors])
        for lane, tree in enumerate(found)
    }


@dataclasses.dataclass
class _Backward:
    """The backward of the node that replaces the lanes' graphs.

    Attributes:
        sources: The ids of the caller's tensors that need gradients.
        inputs: For each lane, the tensor that it got for each of those, by the same id.
        outputs: For each lane, its outputs that require grad.
        nodes: All the nodes of the lanes' graphs.
    """

    backend: Backend
    sources: list[int]
    inputs: list[dict[int, Tensor]]
    outputs: list[list[Tensor]]
    nodes: list[Node]

    def __call__(self, cotangents: Sequence[Tensor | None]) -> list[Tensor | None]:
        if not self.outputs:
            raise RuntimeError(
                f"{self.backend.caller}: trying to backward through the graph a second time, after "
                "it was freed. Pass retain_graph=True to the first backward."
            )
        remaining = iter(cotangents)
        pairs = [[(output, next(remaining)) for output in own] for own in self.outputs]
        plain = only_reverse_mode() and not torch.is_grad_enabled()
        # The outer backward may enter these graphs by another way too.
        retain = keeps_graph() or any(map(will_run, self.nodes))
        work = lambda lane: _differentiate(pairs[lane], self.inputs[lane], retain, plain)
        if plain:
            with Call(self.backend, ()) as call:
                parts = list(call.run(lambda lane: work(lane.index)).values())
        else:
            parts = list(map(work, self.backend.places))
        inputs = self.inputs
        if not keeps_graph():
            self.inputs, self.outputs, self.nodes = [], [], []
        plus = add_reusing if plain else add
        sums: dict[int, Tensor | None] = dict.fromkeys(self.sources)
        for grads, _ in parts:
            while grads:
                source, grad = grads.popitem()
                sums[source] = plus(sums[source], grad)
        for (_, lookups), own in zip(parts, inputs):
            for rows in lookups:
                source = list(own)[rows.table]
                sums[source] = add_rows(sums[source], rows, own[source])
        return list(sums.values())


def _differentiate(
    pairs: list[tuple[Tensor, Tensor | None]], inputs: dict[int, Tensor], retain: bool, plain: bool
) -> tuple[dict[int, Tensor | None], list[Rows]]:
    """One lane's gradients, given each of its outputs with a cotangent or None."""
    if not (used := [pair for pair in pairs if pair[1] is not None]):
        return {}, []
    (outputs, cotangents), tensors = zip(*used), list(inputs.values())
    with lookups_as_rows(outputs, tensors if plain else []) as lookups:
        grads = gradients(outputs, cotangents, tensors, retain)
    if plain:  # A view holds on to its base, which would look like a second user of the memory.
        return {k: g if g is None else g.detach() for k, g in zip(inputs, grads)}, lookups
    return dict(zip(inputs, grads)), lookups
