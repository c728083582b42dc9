"""Checks of the autograd nodes that fpar creates, and of what it reads from the graph."""

from __future__ import annotations

import contextlib

from fpar._torch import engine, graph
from fpar._torch.checks.samples import sample
from fpar._torch.compatibility import require


def check_link() -> None:
    leaf = sample(requires_grad=True)
    (linked,) = graph.link(lambda grads: grads, [leaf], [sample()])
    require(
        graph.node_of(leaf) in graph.nodes_behind([linked]),
        "a new autograd node is not connected to its input",
    )
    output = linked.neg()
    node = graph.node_of(output)
    require(
        engine.self_contained_graph([output], [linked]) == [node],
        "the autograd graph cannot be walked",
    )
    first = graph.node_of(linked)
    engine.schedule_after(first, [node])
    require(node._sequence_nr() <= first._sequence_nr(), "autograd nodes cannot be reordered")
    require(graph.backward_id() < 0, "a backward pass seems to be running in a new thread")


def check_hooks() -> None:
    leaf = sample(requires_grad=True)
    require(not graph.has_grad_hooks(leaf), "a new tensor seems to have hooks")
    for register in leaf.register_hook, leaf.register_post_accumulate_grad_hook:
        with register(lambda _: None):
            require(graph.has_grad_hooks(leaf), "a tensor's hooks cannot be detected")
    node = graph.node_of(leaf.neg())
    for register in node.register_hook, node.register_prehook:
        with register(lambda *_: None):
            require(graph.has_node_hooks(node), "an autograd node's hooks cannot be detected")


def check_engine_signature() -> None:
    # The engine parses its arguments, and raises TypeError if it does not know them. It then raises
    # RuntimeError because the output does not require grad, before any backward pass has started.
    with contextlib.suppress(RuntimeError):
        engine.run_engine((sample(),), (sample(),), (sample(),), False, False, accumulate=False)
