"""What people rely on in `torch.nn.parallel`, where it makes sense without Modules."""

import collections
import copy

import pytest
import torch
from torch import nn
from torch.autograd import gradcheck, gradgradcheck

import fpar
from tests.helpers import randn, same


def run(lanes, module, x, **options):
    params = lanes.put(dict(module.named_parameters()))
    fn = fpar.functional(module)
    return fpar.data_parallel(fn, params, lanes.put(x), **lanes.options, **options)


@pytest.mark.one_process
def test_buffer_that_requires_grad_gets_it(lanes):
    class Scale(nn.Module):
        def forward(self, x):
            return x * self.scale + self.shift

    module, x = Scale(), randn(7, 3)
    module.register_buffer("scale", randn(3, requires_grad=True))
    module.register_buffer("shift", randn(3))
    run(lanes, module, x).sum().backward()
    same(module.scale.grad, x.sum(0))


def test_rnn_may_flatten_its_parameters_with_or_without_grad(lanes):
    class Flattening(nn.RNN):
        def forward(self, x):
            self.flatten_parameters()
            return super().forward(x)[0]

    rnn, x = Flattening(2, 3, batch_first=True, bidirectional=True).double(), randn(4, 2, 2)
    with torch.no_grad():
        same(run(lanes, rnn, x), rnn(x))
    same(*(torch.autograd.grad(y.sum(), rnn.parameters()) for y in (run(lanes, rnn, x), rnn(x))))


def test_nested_inputs_and_outputs_with_plain_and_empty_values(lanes):
    def fn(_, inputs):
        (a, [b]), scale = inputs["tensors"], inputs["scale"]
        assert inputs["unused"] == ([], {}, (), None)
        return [a, (a * b * scale, [b + 1]), collections.OrderedDict(a=a, more=[b.sin()])]

    a, b = randn(7, 2, requires_grad=True), randn(7, 2)
    inputs = {"tensors": (a, [b]), "scale": 0.5, "unused": ([], {}, (), None)}
    got = fpar.data_parallel(fn, (), lanes.put(inputs), **lanes.options)
    same(got, fn((), inputs))
    assert [type(part) for part in got[1:]] == [tuple, collections.OrderedDict]
    same(torch.autograd.grad(got[1][0].sum(), a)[0], 0.5 * b)


@pytest.mark.parametrize("dtype", [torch.half, torch.float, torch.cdouble])
def test_result_has_the_dtype_and_lands_where_it_is_told(lanes, dtype):
    layer, x = nn.Linear(3, 2, dtype=dtype), torch.randn(7, 3, dtype=dtype)
    got = run(lanes, layer, x, output_device="cpu")
    tolerance = {"rtol": 2e-3, "atol": 2e-3} if dtype == torch.half else {}  # Kernels differ.
    torch.testing.assert_close(got, layer(x), **tolerance)


def test_no_grad_reaches_fn(lanes):
    call = fpar.spmd(lambda x: torch.is_grad_enabled(), **lanes.options)
    with torch.no_grad():
        assert call(randn(7)) is False
    assert call(randn(7)) is True


def test_gradient_penalty_outlives_the_first_graph(lanes):
    layer, x = nn.Linear(3, 1).double(), randn(7, 3, requires_grad=True)
    twin = copy.deepcopy(layer)
    penalty = lambda y: torch.autograd.grad(y.tanh().sum(), x, create_graph=True)[0].square().mean()
    penalty(run(lanes, layer, x)).backward()
    penalty(twin(x)).backward()
    same([p.grad for p in layer.parameters()], [p.grad for p in twin.parameters()])


def test_scatter_then_gather_passes_both_gradient_checks(lanes):
    def fn(x):
        shards = fpar.scatter(lanes.put(x), **lanes.options)
        results = fpar.parallel_apply(lambda x: (x.sin(), x.square().sum()), shards)
        return fpar.gather(results, "cpu")

    x = randn(4, requires_grad=True)
    assert [y.shape for y in fn(x)] == [(4,), (3,)]
    assert gradcheck(fn, x) and gradgradcheck(fn, x)


def test_each_lane_may_have_its_own_function(lanes):
    fns, x = [torch.sin, torch.cos, torch.neg], randn(7)
    got = fpar.gather(fpar.parallel_apply(fns, fpar.scatter(x, **lanes.options)))
    same(got, torch.cat([fn(piece) for fn, piece in zip(fns, x.tensor_split(3))]))


def test_gradients_keep_their_memory_format_over_steps(lanes):
    conv = nn.Conv2d(2, 3, 2).double().to(memory_format=torch.channels_last)
    x = randn(7, 2, 3, 3)
    (want,) = torch.autograd.grad(conv(x).sum(), conv.weight)
    for steps in 1, 2:
        run(lanes, conv, x).sum().backward()
        assert conv.weight.grad.is_contiguous(memory_format=torch.channels_last)
        same(conv.weight.grad, steps * want)
