"""Make a compiled graph as differentiable as the eager code that it replaces.

Inductor's backward is right only for a plain first derivative. It overwrites the saved tensors, so
it can run only once, and it takes an unused output to have a gradient of zeros. So each run of a
graph becomes an autograd node of fpar's. That node uses the compiled backward where it can, and
otherwise runs the graph again eagerly and differentiates that.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.utils._python_dispatch import TorchDispatchMode

from fpar._torch import transforms
from fpar._torch.compiler import inductor
from fpar._torch.compiler.dropout import DECOMPOSITIONS
from fpar._torch.compiler.limits import CHECKPOINT
from fpar._torch.engine import NestableRule, gradients, keeps_graph, only_reverse_mode
from fpar._torch.graph import link
from fpar._torch.graph_writes import example
from fpar._torch.random_replay import Snapshot
from fpar._torch.settings import apply_settings, read_settings

Marker = Callable[[], contextlib.AbstractContextManager[object]]


class CompiledGraph:
    """Compiled code for any graph that Dynamo has captured.

    Args:
        written: The positions of the inputs that the graph writes to.
        marker: Returns a context to hold open while the compiled backward runs.

    Attributes:
        eager: The graph itself, which runs op by op.
        may_draw: Whether the graph may draw random numbers. Its first run finds that out.
    """

    def __init__(
        self, graph: fx.GraphModule, inputs: Sequence[Any], written: list[int], marker: Marker
    ) -> None:
        self.written, self.marker, self.may_draw = written, marker, True
        self.devices = {x.device for x in map(example, graph.graph.nodes) if isinstance(x, Tensor)}
        self.eager = _eager_copy(graph)  # Inductor changes the graph that it is given.
        self._code = inductor.generate(graph, inputs)

    def __call__(self, *inputs: Any) -> Sequence[Any]:
        if not only_reverse_mode():  # The function has opened a transform around this graph.
            return self.eager(*inputs)
        if not (tracked := [i for i, x in enumerate(inputs) if _requires_grad(x)]):
            return self._code(*inputs)
        return _Run(self, inputs, tracked).forward(self._code)


class _Run(NestableRule):
    """One run of a graph, and the backward of its autograd node.

    Args:
        tracked: The positions of the inputs that require grad.
    """

    def __init__(self, graph: CompiledGraph, inputs: Sequence[Any], tracked: list[int]) -> None:
        self._graph, self._inputs, self._tracked = graph, list(inputs), tracked
        for i in graph.written:
            self._inputs[i] = inputs[i].clone()
        self._originals, self._settings = inputs, read_settings()
        self._generators = Snapshot(graph.devices) if graph.may_draw else None

    def forward(self, code: inductor.Code) -> list[Any]:
        """Run the code on leaves of its own, and connect its outputs to the real inputs."""
        inputs, self._originals = list(self._originals), ()
        sources = [inputs[i] for i in self._tracked]
        self._leaves = [source.detach().requires_grad_() for source in sources]
        for i, leaf in zip(self._tracked, self._leaves):
            inputs[i] = leaf
        outputs = list(code(*inputs))
        if self._generators is not None:
            self._graph.may_draw = self._generators.note_end()
        self._versions = self._current_versions()
        self._positions = [i for i, output in enumerate(outputs) if _requires_grad(output)]
        self._outputs = [outputs[i] for i in self._positions]
        if self._outputs:
            with torch.enable_grad():  # The graph may have enabled it for itself.
                linked = link(self, sources, [output.detach() for output in self._outputs])
            for i, output in zip(self._positions, linked):
                outputs[i] = output
        return outputs

    def __call__(self, cotangents: Sequence[Tensor | None]) -> Sequence[Tensor | None]:
        if not self._outputs:
            raise RuntimeError(
                "Trying to backward through the graph a second time, after it was freed. Pass "
                "retain_graph=True to the first backward."
            )
        used = {i: grad for i, grad in enumerate(cotangents) if grad is not None}
        if not used:
            return [None] * len(self._leaves)
        grads = None
        if only_reverse_mode() and not (torch.is_grad_enabled() or keeps_graph()):
            grads = self._compiled_backward(used)
        if grads is None:
            grads = self._eager_backward(used)
        if not keeps_graph():
            self._inputs, self._outputs, self._leaves = [], [], []
        return grads

    def _compiled_backward(self, used: dict[int, Tensor]) -> Sequence[Tensor | None] | None:
        """Return the gradients, or None if the zeros for unused outputs may have spoilt them."""
        outputs = tuple([self._outputs[i] for i in used])
        with self._graph.marker():
            grads = gradients(outputs, tuple(used.values()), self._leaves, retain=False)
        if len(used) == len(self._outputs):
            return grads
        # A zero times an infinite derivative is NaN. A gradient of nothing but zeros may belong to
        # an input that only unused outputs depend on, and should then be None.
        present = [grad for grad in grads if grad is not None]
        if not all(grad.is_floating_point() and grad.layout == torch.strided for grad in present):
            return None
        return (
            grads
            if not present or bool((torch.stack(torch._foreach_norm(present)) > 0).all())
            else None
        )

    def _eager_backward(self, used: dict[int, Tensor]) -> Sequence[Tensor | None]:
        if self._current_versions() != self._versions:
            raise RuntimeError(
                "compile=True: this backward has to run compiled code again eagerly, but one of "
                "its inputs has been modified in place. Modify a clone, or leave out compile=True."
            )
        if self._generators and self._generators.has_draws and not inductor.keeps_order_of_draws():
            raise RuntimeError(
                "compile=True: this backward has to run compiled code again eagerly, but this "
                "version of torch cannot repeat its random draws. Upgrade torch, or leave out "
                "compile=True."
            )
        before = apply_settings(self._settings)
        try:
            with contextlib.ExitStack() as stack:
                if self._generators is not None:
                    stack.enter_context(self._generators.replaying())
                    stack.enter_context(_SameDropout())
                inputs = list(map(_stand_in, self._inputs))
                outputs = self._graph.eager(*inputs)
        finally:
            apply_settings(before)
        return gradients(
            tuple([outputs[self._positions[i]] for i in used]),
            tuple(used.values()),
            [inputs[i] for i in self._tracked],
            retain=True,
        )

    def _current_versions(self) -> list[int]:
        return transforms.versions([x for x in self._inputs if isinstance(x, Tensor)])


class _SameDropout(TorchDispatchMode):
    """Makes eager code compute its dropout masks as compiled code does."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = NotImplemented
        if op in DECOMPOSITIONS:
            result = DECOMPOSITIONS[op](*args, **kwargs or {})
        return op(*args, **kwargs or {}) if result is NotImplemented else result


def _stand_in(value: Any) -> Any:
    """Return a copy of an input for the graph's second run, which must not update anything.

    The copy also keeps backward from following one input's history to another input.
    """
    if not isinstance(value, Tensor):
        return value
    with torch.enable_grad():
        return value.clone()


def _requires_grad(value: object) -> bool:
    return isinstance(value, Tensor) and value.requires_grad


def _eager_copy(graph: fx.GraphModule) -> fx.GraphModule:
    """Copy the graph without its checkpoints, which would recompute with torch's own dropout."""
    nodes = fx.Graph()
    nodes.output(nodes.graph_copy(graph.graph, {}))
    for node in nodes.nodes:
        if getattr(node.target, "__name__", "") == CHECKPOINT:
            node.op, node.target, node.kwargs = "call_method", "forward", {}
    copy = fx.GraphModule(graph, nodes)
    for name, part in list(copy.named_children()):
        if isinstance(part, fx.GraphModule):
            copy.add_module(name, _eager_copy(part))
    return copy
