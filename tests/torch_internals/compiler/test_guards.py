"""A stale graph never runs, and a valid one is not compiled again."""

import functools
import queue
import sys
import threading

import pytest
import torch
from torch import nn
from torch.func import functional_call, grad_and_value
from torch.fx.experimental.proxy_tensor import get_proxy_mode

import fpar
from tests.helpers import CPUS, randn, same

pytestmark = pytest.mark.slow


def small_model():
    return nn.Sequential(nn.Linear(3, 4), nn.Dropout(1.0), nn.Tanh(), nn.Linear(4, 1)).double()


def replace_frozen_weight(model):
    model[3].weight = nn.Parameter(randn(1, 4))


def replace_data(model):
    model[3].weight.data = randn(1, 4)


CHANGES = {
    "mode": lambda model: model.train(),
    "rate": lambda model: setattr(model[1].train(), "p", 0.0) or model[3].bias.data.add_(1),
    "weight": replace_frozen_weight,
    "data": replace_data,
    "layer": lambda model: model.__setitem__(2, nn.Sigmoid()),
    "new layer": lambda model: model.append(nn.Sigmoid()),
    "method": lambda model: setattr(model[2], "forward", torch.sin),
    "hook": lambda model: model[2].register_forward_hook(lambda *call: 2 * call[-1]),
    "pre-hook": lambda model: model[2].register_forward_pre_hook(lambda _, x: 2 * x[0]),
    "backward hook": lambda model: model[2].register_full_backward_hook(
        lambda _, grads, __: (2 * grads[0],)
    ),
}


@pytest.mark.parametrize("change", CHANGES)
def test_the_step_after_a_change_to_the_model_is_right(graphs, change):
    model, x = small_model().eval(), randn(9, 3)
    params = {"0.weight": randn(4, 3).requires_grad_()}
    loss = lambda p, x: functional_call(model, p, x).square().mean()

    def plain():
        value = loss(params, x)
        return {"0.weight": torch.autograd.grad(value, params["0.weight"])[0]}, value

    step = fpar.grad_and_value(loss, devices=CPUS, compile=True)
    same(before := step(params, x), plain())
    assert len(graphs) == 1
    CHANGES[change](model)
    same(after := step(params, x), plain())
    assert not torch.equal(before[0]["0.weight"], after[0]["0.weight"])


@pytest.mark.parametrize("change", ["global hook", "forward", "code"])
@pytest.mark.parametrize("direct", [False, True])
def test_the_step_after_a_change_to_a_class_is_right(graphs, monkeypatch, request, change, direct):
    class Sine(nn.Module):
        def forward(self, x):
            return x.sin()

    model, w, x = nn.Sequential(nn.Tanh(), Sine()), randn(3), randn(9, 3)
    call = model if direct else lambda x: functional_call(model, {}, x)
    loss = lambda w, x: call(x * w).mean()
    step = fpar.grad_and_value(loss, devices=CPUS, compile=True)
    same(step(w, x), grad_and_value(loss)(w, x))
    if change == "global hook":
        hook = nn.modules.module.register_module_forward_hook(lambda *call: 2 * call[-1])
        request.addfinalizer(hook.remove)
    elif change == "forward":
        monkeypatch.setattr(nn.Tanh, "forward", lambda _, x: x.exp())
    else:  # IPython's autoreload does this.
        Sine.forward.__code__ = (lambda self, x: x.cos()).__code__
    same(step(w, x), grad_and_value(loss)(w, x))


def test_numbers_and_tensors_in_a_closure_are_read_in_every_call(graphs):
    w, x, options = randn(3), randn(9, 3), {"times": 2}
    loss = lambda w, x: (factor * (x @ w + shift) * options["times"]).sin().mean()
    step = fpar.grad_and_value(loss, devices=CPUS, compile=True)
    for i in range(30):
        factor, shift, options["times"] = 0.5 + i, randn(), 2 + i % 2
        same(step(w, x), grad_and_value(loss)(w, x))
    assert 1 < len(graphs) <= 4


def test_lanes_share_graphs_and_new_batch_sizes_stop_compiling(graphs):
    w, loss = randn(3), lambda w, x: (x @ w).sin().mean()
    for rows in 9, 9, *range(1, 30):
        x = randn(rows, 3)
        step = fpar.grad_and_value(loss, devices=CPUS, compile=True)
        same(step(w, x), grad_and_value(loss)(w, x))
    assert len(graphs) <= 4


def test_a_new_closure_or_partial_for_each_call_is_compiled_once(graphs):
    def scaled(w, x, *, by):
        return (w * x).sin() * by

    w, x = randn(3), randn(9, 3)
    for _ in range(3):
        by = randn()
        for fn in functools.partial(scaled, by=by), lambda w, x, by=by: scaled(w, x, by=by):
            same(fpar.data_parallel(fn, w, x, CPUS, compile=True), fn(w, x))
    assert len(graphs) == 2


def test_many_functions_do_not_use_up_one_limit(graphs):
    w, x = randn(3), randn(9, 3)
    for power in range(2, 22):
        fn = eval(f"lambda w, x: w * x**{power}")
        same(fpar.data_parallel(fn, w, x, CPUS, compile=True), fn(w, x))
    assert len(graphs) == 20


def test_autocast_and_grad_mode_have_their_own_graphs(graphs):
    w, x = torch.randn(3, 3, requires_grad=True), torch.randn(9, 3)
    run = fpar.spmd(lambda x: x @ w, devices=CPUS, compile=True)
    for mode in torch.enable_grad, torch.no_grad, lambda: torch.autocast("cpu"), torch.enable_grad:
        with mode():
            same(y := run(x), expected := x @ w)
            assert y.requires_grad == expected.requires_grad


def test_compiled_lanes_never_empty_the_dicts_of_the_module_that_they_share(graphs):
    model, x, emptied = small_model().eval(), randn(9, 3), []
    params = dict(model.named_parameters())
    run = lambda: fpar.data_parallel(fpar.functional(model), params, x, ["cpu"], compile=True)
    run()
    sys.setprofile(lambda *_: model[0]._parameters or emptied.append(True))
    try:
        same(run(), model(x))
    finally:
        sys.setprofile(None)
    assert len(graphs) == 1
    assert not emptied


def test_a_loss_on_detached_parameters_is_one_graph(graphs):
    model, x = small_model().eval(), randn(9, 3)
    params = {name: p.detach() for name, p in model.named_parameters()}
    loss = lambda p, x: functional_call(model, p, x).sin().mean()
    step = fpar.grad_and_value(loss, devices=CPUS, compile=True)
    same(step(params, x), grad_and_value(loss)(params, x))
    assert len(graphs) == 1


def test_other_lanes_do_not_notice_that_one_is_compiling(graphs):
    started, seen = threading.Event(), queue.Queue()
    cosine = torch.compile(lambda x: x.cos(), backend="eager")
    cosine(x := randn(3))

    @torch.compiler.allow_in_graph
    def pause(y):  # The compiler calls this, the second time under FX's tracer.
        if get_proxy_mode() and not started.is_set():
            started.set()
            results.append(seen.get(timeout=30))
        return y.sin()

    def lane():
        if fpar.axis_index() == 0:
            return fpar.spmd(lambda y: pause(y), devices=["cpu"], compile=True)(x)
        started.wait(30)
        seen.put((bool(torch.compiler.is_compiling()), cosine(x)))

    results = []
    fpar.parallel_apply(lambda: cosine(x), devices=CPUS)
    fpar.parallel_apply(lane, devices=CPUS[:2])
    same(results, [(False, x.cos())])


def test_a_module_that_writes_to_its_input_does_not_break_a_full_graph(graphs):
    model, x = nn.ReLU(inplace=True), randn(9, 3)
    fn = torch.compile(lambda p, x: functional_call(model, p, x), backend="eager", fullgraph=True)
    same(fpar.data_parallel(fn, {}, x, CPUS), x.relu())


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_call_without_gradients_compiles_and_a_later_one_has_them(graphs, mode):
    model, x = nn.Linear(3, 2).double(), randn(7, 3)
    params = dict(model.named_parameters())
    run = lambda: fpar.data_parallel(
        lambda p, x: functional_call(model, p, x).sin(), params, x, CPUS, compile=True
    )
    with mode():
        same(run(), model(x).sin())
    assert graphs
    weight_grad = lambda y: torch.autograd.grad(y.sum(), model.weight)
    same(weight_grad(run()), weight_grad(model(x).sin()))
