"""Compiled Modules and functions use the given weights, and replicas cause no recompiles."""

import threading

import pytest
import torch
from torch import nn
from torch.func import functional_call
from torch.testing import assert_close

import fpar
from tests.helpers import CPUS

# The compiler probes `.grad` and hides the warning, unless warnings are fatal.
pytestmark = pytest.mark.filterwarnings("ignore:The .grad attribute")


class Net(nn.Module):
    def __init__(self, middle=torch.tanh):
        super().__init__()
        self.a, self.middle, self.b = nn.Linear(4, 4), middle, nn.Linear(4, 2)

    def forward(self, x):
        return self.b(self.middle(self.a(x)))


@pytest.fixture
def graphs():
    torch.manual_seed(0)
    torch.compiler.reset()
    return []


@pytest.fixture
def backend(graphs):
    return lambda graph, inputs: graphs.append(graph) or graph.forward


def assert_right_and_compiled_once(fn, model, graphs, prefix="", count=1):
    for _ in range(3):
        params = {k: torch.randn_like(v).requires_grad_() for k, v in model.named_parameters()}
        x = torch.randn(9, 4)
        got = fpar.data_parallel(fn, {prefix + k: v for k, v in params.items()}, x, CPUS)
        hidden = nn.functional.linear(x, params["a.weight"], params["a.bias"]).tanh()
        want = nn.functional.linear(hidden, params["b.weight"], params["b.bias"])
        assert_close(got, want)
        assert_close(*(torch.autograd.grad(y.sum(), list(params.values())) for y in (got, want)))
    assert len(graphs) == count


def test_compiled_wrapper_uses_the_given_weights(graphs, backend):
    model = Net()
    compiled = torch.compile(model, backend=backend)
    fn = lambda p, x: functional_call(compiled, p, x)
    assert_right_and_compiled_once(fn, model, graphs, "_orig_mod.")


def test_compiled_wrapper_of_a_stock_layer_uses_the_given_weights(graphs, backend):
    model = nn.Sequential()
    model.a, model.middle, model.b = nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 2)
    fn = fpar.functional(torch.compile(model, backend=backend))
    assert_right_and_compiled_once(fn, model, graphs, "_orig_mod.")


def test_module_compiled_in_place_uses_the_given_weights(graphs, backend):
    model = Net()
    model.compile(backend=backend)
    assert_right_and_compiled_once(lambda p, x: functional_call(model, p, x), model, graphs)


def test_compiled_function_is_one_graph(graphs, backend):
    model = Net()
    fn = torch.compile(lambda p, x: functional_call(model, p, x), backend=backend, fullgraph=True)
    assert_right_and_compiled_once(fn, model, graphs)


def test_full_graphs_that_overlap_leave_the_compiler_on(graphs, backend):
    entered, left = ([threading.Event() for _ in CPUS] for _ in range(2))

    def pausing(graph, inputs):
        def run(x):
            lane = fpar.axis_index()
            entered[lane].set()
            assert (left[lane - 1] if lane else entered[-1]).wait(20)
            return graph(x)

        return run

    def fn(x):  # The lanes enter in order, and leave in the same order.
        lane = fpar.axis_index()
        assert not lane or entered[lane - 1].wait(20)
        y = double(x)
        left[lane].set()
        return y

    double = torch.compile(lambda x: 2 * x, backend=pausing, fullgraph=True, dynamic=False)
    x = torch.arange(4.0)
    assert_close(fpar.spmd(fn, devices=CPUS)(x), 2 * x)
    torch.compile(Net(torch.compiler.disable(torch.tanh)), backend=backend)(x)
    assert len(graphs) == 2


def test_compiled_functional_is_one_graph(graphs, backend):
    model = Net()
    fn = torch.compile(fpar.functional(model), backend=backend, fullgraph=True)
    assert_right_and_compiled_once(fn, model, graphs)


def test_graph_break_inside_the_module_never_swaps_its_weights(graphs, backend):
    @torch.compiler.disable
    def middle(x):
        assert list(map(id, watched())) == own
        return x.tanh()

    model = Net(middle)
    own, watched = list(map(id, model.parameters())), vars(model.a)["_parameters"].values
    own = own[:2]
    fn = torch.compile(lambda p, x: functional_call(model, p, x), backend=backend)
    assert_right_and_compiled_once(fn, model, graphs, count=2)


def test_compiled_function_gives_each_lane_its_own_buffers(graphs, backend):
    model, x = Net(nn.BatchNorm1d(4)), torch.randn(9, 4)
    fn = torch.compile(lambda p, x: functional_call(model, p, x), backend=backend)
    params = dict(model.named_parameters())
    fn(params, x[:3])  # What was compiled outside lanes must not be reused in them.
    model.middle.reset_running_stats()
    fpar.data_parallel(fn, params, x, CPUS)
    assert_close(model.middle.running_mean, 0.1 * model.a(x).mean(0))
    assert model.middle.num_batches_tracked == 1
    before = len(graphs)
    fpar.data_parallel(fn, params, x, CPUS)
    assert len(graphs) == before


@pytest.mark.parametrize("in_lane", [False, True])
def test_a_function_disabled_without_its_callees_stays_uncompiled(in_lane):
    @torch.compiler.disable(recursive=False)
    def uncompiled(x):
        return x + torch.compiler.is_dynamo_compiling()

    fn, x = torch.compile(lambda x: uncompiled(x.sin()), backend="eager"), torch.arange(7.0)
    run = fpar.spmd(fn if in_lane else torch.sin, devices=CPUS)
    assert_close([run(x), fn(x)], [x.sin()] * 2)
