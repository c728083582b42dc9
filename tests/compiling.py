"""A quick stand-in for Inductor, and a way to turn `compile=True` on everywhere."""

import contextlib
import inspect
import warnings
from unittest import mock

import torch

import fpar


@contextlib.contextmanager
def fresh_compiler():
    """Forget all graphs, and allow the warnings that Dynamo causes and usually hides.

    As errors, they would end the compilation, and the test would pass on eager code.
    """
    torch.compiler.reset()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The .grad attribute of a Tensor that is not a leaf")
        warnings.filterwarnings("ignore", ".*should not be instantiated")
        warnings.filterwarnings("ignore", "Dynamo (does not know how to trace|detected a call)")
        yield


@contextlib.contextmanager
def without_inductor():
    """Capture, differentiate and decompose graphs as usual, but run their ops eagerly.

    It gives a list, to which each graph is added when it has been compiled.
    """
    from functorch.compile import make_boxed_func, min_cut_rematerialization_partition
    from torch._dynamo.backends.common import aot_autograd

    from fpar._torch.compiler.dropout import DECOMPOSITIONS

    graphs = []
    interpret = lambda graph, _: make_boxed_func(graph.forward)

    def compile_fx(graph, inputs, config_patches, **_):
        def partition(joint, *args, **kwargs):
            config_patches["joint_custom_post_pass"](joint.graph)
            return min_cut_rematerialization_partition(joint, *args, **kwargs)

        code = aot_autograd(
            fw_compiler=interpret,
            partition_fn=partition,
            decompositions=DECOMPOSITIONS,
            keep_inference_input_mutations=True,
        )(graph, inputs)
        graphs.append(graph)
        return code

    with fresh_compiler(), mock.patch("torch._inductor.compile_fx.compile_fx", compile_fx):
        yield graphs


@contextlib.contextmanager
def compiling_by_default():
    with contextlib.ExitStack() as stack:
        for function in fpar.data_parallel, fpar.spmd, fpar.pmap, fpar.grad_and_value:
            defaults = inspect.unwrap(function).__kwdefaults__
            stack.enter_context(mock.patch.dict(defaults, compile=True))
        yield


def failures(caplog):
    """Return what fpar said during the test about functions that did not compile."""
    messages = [record.getMessage() for record in caplog.get_records("call")]
    return [message for message in messages if "did not compile" in message]
