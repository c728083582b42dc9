"""A quick stand-in for Inductor, and a way to turn `compile=True` on everywhere."""

import contextlib
import inspect
from unittest import mock

import torch

import fpar


@contextlib.contextmanager
def without_inductor():
    """Capture, differentiate and decompose graphs as usual, but run their ops eagerly.

    It gives a list, to which each graph is added when it has been compiled.
    """
    from functorch.compile import make_boxed_func
    from torch._dynamo.backends.common import aot_autograd

    from fpar._torch.compiler.dropout import DECOMPOSITIONS

    graphs = []
    interpret = lambda graph, _: make_boxed_func(graph.forward)
    backend = aot_autograd(
        fw_compiler=interpret, decompositions=DECOMPOSITIONS, keep_inference_input_mutations=True
    )

    def compile_fx(graph, inputs, **_):
        code = backend(graph, inputs)
        graphs.append(graph)
        return code

    torch.compiler.reset()
    with mock.patch("torch._inductor.compile_fx.compile_fx", compile_fx):
        yield graphs


@contextlib.contextmanager
def compiling_by_default():
    with contextlib.ExitStack() as stack:
        for function in fpar.data_parallel, fpar.spmd, fpar.pmap, fpar.grad_and_value:
            defaults = inspect.unwrap(function).__kwdefaults__
            stack.enter_context(mock.patch.dict(defaults, compile=True))
        yield
