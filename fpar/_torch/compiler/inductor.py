"""Turn a graph into machine code with Inductor. The options apply to that compilation alone."""

from __future__ import annotations

import functools
import hashlib
import operator
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, fx
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch.utils.checkpoint import CheckpointPolicy

from fpar._torch.compiler.dropout import DECOMPOSITIONS

Code = Callable[..., Sequence[Any]]  # From a graph's inputs to its outputs.

_AUTOGRAD_OPTIONS = {
    "backward_pass_autocast": "off",  # As in an eager step.
    "force_non_lazy_backward_lowering": True,  # Fail while it is still possible to run eagerly.
}
_CPU_OPTIONS = {
    "cpp_wrapper": True,  # This releases the GIL around the whole graph.
    "layout_optimization": False,  # Channels-last convolutions halved the speed of a small CNN.
}


def generate(graph: fx.GraphModule, inputs: Sequence[Any]) -> Code:
    """Return code that computes the graph, and that autograd can differentiate once."""
    from torch._inductor import compile_fx

    # Random ops stay calls of torch's own kernels, so that they draw from the lane's generators.
    options: dict[str, Any] = {"fallback_random": True, "joint_custom_post_pass": _SaveDraws()}
    if all(x.is_cpu for x in inputs if isinstance(x, Tensor)):
        options |= {**_CPU_OPTIONS, "cpp.threads": torch.get_num_threads()}
    # The cache on disk refuses graphs that call functions it does not know. Its key has a hash of
    # their source instead.
    options["unsafe_marked_cacheable_functions"] = {
        **torch._inductor.config.unsafe_marked_cacheable_functions,
        "fpar._torch.compiler.loss.gradients": _version(),
    }
    with torch._functorch.config.patch(_AUTOGRAD_OPTIONS):
        code: Any = compile_fx.compile_fx(
            graph, inputs, config_patches=options, decompositions=_Decompositions()
        )
    return code


def keeps_order_of_draws() -> bool:
    """Return whether compiled code runs random ops in the order of the graph."""
    from torch._inductor.fx_passes import post_grad

    return hasattr(post_grad, "_chain_random_ops_for_ordering")


class _Decompositions(dict[Any, Callable[..., Any]]):
    """Inductor's table with fpar's dropout. The cache on disk pickles it as a part of each key."""

    def __init__(self) -> None:
        from torch._inductor.decomposition import decompositions

        super().__init__(decompositions | DECOMPOSITIONS)

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return type(self), ()  # The items cannot be pickled.


class _SaveDraws(CustomGraphPass):
    """Makes a checkpoint save what it drew, which for dropout on the CPU is just the key.

    To draw again, backward would set the state of a generator that other lanes may be using.
    """

    def __call__(self, graph: fx.Graph) -> None:
        for node in graph.nodes:
            is_draw = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
            if is_draw and "recompute" in node.meta:
                # An op with several results, such as fused dropout, is saved by its items.
                items = [user for user in node.users if user.target is operator.getitem]
                for saved in node, *items:
                    saved.meta["recompute"] = CheckpointPolicy.MUST_SAVE

    def uuid(self) -> str:
        return _version()


@functools.cache
def _version() -> str:
    """Return a hash of the modules whose code the compiler runs as it generates a graph's."""
    files = [Path(__file__).with_name(f"{name}.py") for name in ("dropout", "inductor", "loss")]
    return hashlib.sha256(b"".join(map(Path.read_bytes, files))).hexdigest()
