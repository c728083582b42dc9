"""What the compiler cannot do runs eagerly, with the right answer."""

import copy
import gc
import html
from unittest import mock

import pytest
import torch
from torch import nn
from torch.func import functional_call, grad, grad_and_value
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import fpar
from tests.helpers import CPUS, TRANSFORMS, randn, run_script, same

pytestmark = pytest.mark.slow


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(ctx, grad):
        return 3 * ctx.saved_tensors[0] ** 2 * grad


def writes_to_an_alias_after_a_break(w, x):
    y = (x * w).sin()
    column = y[:, 0]
    torch._dynamo.graph_break()
    column.mul_(w[0])
    return y


def writes_to_an_input_after_a_break(w, x):
    y = x * w
    torch._dynamo.graph_break()
    y.mul_(w.sin())
    torch._dynamo.graph_break()
    return y.cos()


def writes_with_a_flag_after_a_break(w, x):
    y = x * w
    torch._dynamo.graph_break()
    nn.functional.elu(y, inplace=True)
    torch._dynamo.graph_break()
    return y.cos()


def derives_one_input_from_another(w, x):
    v = w.sin()
    torch._dynamo.graph_break()
    return x * v * w


FUNCTIONS = [
    lambda w, x: (x * w).sin(),
    lambda w, x: Cube.apply(x * w).sin(),
    lambda w, x: (x * w).sin() if w.sum().item() > 0 else (x * w).cos(),
    lambda w, x: checkpoint(lambda w: (x * w).sin(), w, use_reentrant=False),
    writes_to_an_alias_after_a_break,
    writes_to_an_input_after_a_break,
    writes_with_a_flag_after_a_break,
    derives_one_input_from_another,
]


@pytest.mark.parametrize("fn", FUNCTIONS)
def test_first_second_repeated_and_batched_derivatives(graphs, fn):
    w, x, cotangents = randn(3, requires_grad=True), randn(7, 3), randn(2, 7, 3)

    def derivatives(y):
        first = [torch.autograd.grad(y, w, c, retain_graph=True) for c in cotangents]
        batched = torch.autograd.grad(y, w, cotangents, retain_graph=True, is_grads_batched=True)
        (g,) = torch.autograd.grad(y.square().sum(), w, create_graph=True)
        second = torch.autograd.grad(g.square().sum(), w, retain_graph=True)
        return y, first, batched, second, torch.autograd.grad(y, w, cotangents[0])

    same(derivatives(fpar.data_parallel(fn, w, x, CPUS, compile=True)), derivatives(fn(w, x)))
    loss = lambda w, x: fn(w, x).mean()
    expected = torch.autograd.grad(loss(w, x), w)[0], loss(w, x)
    same(fpar.grad_and_value(loss, devices=CPUS, compile=True)(w, x), expected)
    assert graphs


def test_an_unused_output_adds_neither_nan_nor_zeros(graphs):
    params = {name: randn(3, requires_grad=True) for name in ("used", "unused")}
    x = randn(7, 3)

    def outputs(p, x):
        return (x * p["used"]).sin(), (0 * x * p["used"]).sqrt() + p["unused"]

    fpar.data_parallel(outputs, params, x, CPUS, compile=True)[0].sum().backward()
    expected = grad(lambda p: outputs(p, x)[0].sum())(params)["used"]
    same([p.grad for p in params.values()], [expected, None])

    def loss(p, x):
        y, aux = outputs(p, x)
        return y.sum(), aux

    options = {"has_aux": True, "reduction": "sum", "materialize_grads": False}
    grads, _ = fpar.grad_and_value(loss, devices=CPUS, compile=True, **options)(params, x)
    same(grads, {"used": expected, "unused": None})


def test_second_derivatives_do_not_update_statistics_again(graphs):
    model, x = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3)).double(), randn(10, 3)

    def penalty_step(compile):
        own = copy.deepcopy(model)
        params = dict(own.named_parameters())
        y = fpar.data_parallel(fpar.functional(own), params, x, CPUS, compile=compile)
        (g,) = torch.autograd.grad(y.sin().sum(), own[0].weight, create_graph=True)
        return torch.autograd.grad(g.square().sum(), own[0].weight), own.state_dict()

    same(penalty_step(True), penalty_step(False))
    assert graphs


def test_a_second_derivative_refuses_an_input_that_has_changed(graphs):
    w, shift = randn(3, requires_grad=True), randn(3)
    y = fpar.data_parallel(lambda w, x: (x * w + shift).sin(), w, randn(7, 3), CPUS, compile=True)
    shift.add_(1)
    with pytest.raises(RuntimeError, match="modified in place"):
        torch.autograd.grad(y.sum(), w, create_graph=True)


def test_a_collective_is_not_frozen_into_the_graph(graphs):
    loss = lambda w, x, total: (x * w / total((x * w).exp().sum())).sin().mean()
    step = fpar.grad_and_value(lambda w, x: loss(w, x, fpar.psum), devices=CPUS, compile=True)
    for _ in range(3):
        w, x = randn(3), randn(7, 3)
        same(step(w, x), grad_and_value(loss)(w, x, lambda total: total))
    assert graphs


def test_each_lane_reads_the_attribute_that_its_own_forward_set(graphs):
    class WithPenalty(nn.Linear):
        def forward(self, x):
            self.penalty = (y := super().forward(x)).square().mean()
            return y

    def loss(p, x, wait):
        y = functional_call(model, p, x)
        wait(0)
        return y.mean() + model.penalty

    model, x = WithPenalty(3, 1).double(), randn(7, 3)
    params, sleep = dict(model.named_parameters()), lambda _: torch.ones(300, 300).det().item()
    step = fpar.grad_and_value(loss, devices=CPUS, compile=True)
    for _ in range(5):
        same(step(params, x, sleep), grad_and_value(loss)(params, x, sleep))


def test_the_users_error_keeps_its_type_and_the_next_call_compiles(graphs):
    w, step = randn(3), fpar.grad_and_value(lambda w, x: (x @ w).mean(), devices=CPUS, compile=True)
    with pytest.raises(RuntimeError, match="size mismatch") as caught:
        step(w, randn(9, 2))
    assert caught.type is RuntimeError
    same(step(w, x := randn(9, 3))[0], x.mean(0))
    assert graphs


def test_a_failed_compilation_is_reported_and_not_tried_again(caplog):
    w, x, fn = randn(3), randn(7, 3), lambda w, x: (w * x).tan()
    error = OSError("no disk today")
    with mock.patch("torch._inductor.compile_fx.compile_fx", side_effect=error) as compile_fx:
        for _ in range(3):
            same(fpar.data_parallel(fn, w, x, CPUS, compile=True), fn(w, x))
    assert compile_fx.call_count == 1
    assert caplog.text.count("runs eagerly, as it did not compile: OSError: no disk today") == 1


def test_transforms_and_dispatch_modes_around_a_call_see_every_op(graphs):
    w, x = randn(3, 3), randn(7, 3)
    run = lambda w: fpar.data_parallel(lambda w, x: (x @ w).sin(), w, x, CPUS, compile=True).sum()
    same(grad(run)(w), grad(lambda w: (x @ w).sin().sum())(w))
    with FlopCounterMode(display=False) as counter:
        run(w)
    assert counter.get_total_flops() == 2 * 7 * 3 * 3
    assert not graphs
    run(w)
    assert graphs


def test_options_are_the_same_afterwards(graphs):
    configs = torch._dynamo.config, torch._functorch.config, torch._inductor.config
    before = [config.get_config_copy() for config in configs]
    fpar.data_parallel(lambda w, x: w + x, randn(3), randn(7, 3), CPUS, compile=True)
    assert graphs
    assert [config.get_config_copy() for config in configs] == before


def test_a_trace_names_the_code_that_was_compiled(graphs):
    def predict(w, x):
        return (x * w).sin()

    predict.__code__ = predict.__code__.replace(co_name="<b>predict")
    for compile in False, True:
        with fpar.trace() as trace:
            fpar.data_parallel(predict, randn(3), randn(7, 3), CPUS, compile=compile)
        assert ("Compiled: " in repr(trace)) == ("in <b>predict (" in repr(trace)) == compile
    assert html.escape("<b>predict") in trace._repr_html_()


def test_compile_must_be_a_bool():
    for make in fpar.spmd, fpar.pmap, fpar.grad_and_value:
        with pytest.raises(TypeError, match=f"{make.__name__}: compile is 'yes'"):
            make(torch.sin, compile="yes")
    with pytest.raises(TypeError, match="data_parallel: compile is 'yes'"):
        fpar.data_parallel(torch.mul, 2, randn(3), CPUS, compile="yes")


@pytest.mark.inductor
def test_without_a_cpp_compiler_the_step_runs_eagerly(monkeypatch, tmp_path):
    monkeypatch.setenv("CXX", str(tmp_path / "missing"))
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    printed = run_script("""
        import logging, sys, torch, fpar
        logging.basicConfig(stream=sys.stdout, format="%(message)s")
        step = fpar.grad_and_value(lambda w, x: (w * x).mean(), devices=["cpu"] * 3, compile=True)
        for _ in range(2):
            print(step(torch.tensor(2.0), torch.arange(7.0)))
    """)
    assert printed.count("compiling, which may take") == printed.count("runs eagerly") == 1
    assert printed.count("(tensor(3.), tensor(6.))") == 2


def test_a_checkpoint_in_a_loss_still_recomputes(graphs):
    w, x = randn(2, 50), randn(9, 2)
    block = lambda w, x: (x @ w).tanh() @ w.T
    loss = lambda w, x: checkpoint(block, w, x, use_reentrant=False).sin().mean()
    step = fpar.grad_and_value(loss, devices=["cpu"], compile=True)
    same(step(w, x), grad_and_value(lambda w: block(w, x).sin().mean())(w))
    with torch.profiler.profile() as profile:
        step(w, x)
    assert [event.name for event in profile.events()].count("aten::tanh") == 2
    assert graphs


def test_a_function_mode_applies_inside_a_checkpoint(graphs):
    class SineIsCosine(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            return (torch.cos if func is torch.sin else func)(*args, **kwargs or {})

    fn = lambda w, x: checkpoint(lambda w: torch.sin(x * w), w, use_reentrant=False)
    w, x = randn(3), randn(7, 3)
    with SineIsCosine():
        y = fpar.data_parallel(fn, w, x, CPUS, compile=True)
    same(y, (x * w).cos())


def test_a_buffer_that_is_assigned_in_evaluation_mode_is_kept(graphs):
    class Counts(nn.Module):
        def forward(self, x):
            self.calls = self.calls + 1
            return x * self.calls

    model, x = Counts().eval(), randn(7, 3)
    model.register_buffer("calls", torch.tensor(0))
    for calls in 1, 2:
        same(fpar.data_parallel(fpar.functional(model), {}, x, CPUS, compile=True), x * calls)
        assert model.calls == calls


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("micro_batch", [None, 2])
def test_a_large_embedding_is_summed_by_rows(graphs, tied, micro_batch):
    table, tokens = randn(1 << 18, 4), torch.randint(5, (12, 3))

    def loss(table, tokens):
        shifted = tokens + 1
        y = nn.functional.embedding(shifted, table, padding_idx=2)
        y += nn.functional.embedding(tokens, table)
        return (y @ table[:9].T if tied else y).sin().mean()

    step = fpar.grad_and_value(loss, devices=CPUS, micro_batch=micro_batch, compile=True)
    same(step(table, tokens), grad_and_value(loss)(table, tokens))
    assert len(graphs) == 1
    assert "requires_grad_" in graphs[0].code


@pytest.mark.parametrize("norm", [nn.functional.batch_norm, nn.functional.instance_norm])
def test_a_kernel_that_updates_a_buffer_gets_the_lanes_own_copy(graphs, norm):
    class Norm(nn.Module):
        def forward(self, x):
            return norm(x, self.mean, self.var, None, None, True)

    model, x, mean = Norm(), randn(7, 3, 4), torch.zeros(3).double()
    model.mean, model.var = nn.Buffer(mean.clone()), nn.Buffer(mean + 1)
    with pytest.warns(UserWarning, match="The Module gets their mean"):
        fpar.data_parallel(fpar.functional(model), {}, x, CPUS, compile=True)
    same(model.mean, 0.1 * x.mean((0, 2)))


@pytest.mark.inductor
def test_a_second_process_finds_the_step_in_the_cache_on_disk(monkeypatch, tmp_path):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    script = """
        import torch, fpar
        loss = lambda w, x: torch.nn.functional.dropout(w * x).mean()
        fpar.grad_and_value(loss, devices=["cpu"] * 3, compile=True)(torch.ones(()), torch.ones(9))
        print(torch._dynamo.utils.counters["aot_autograd"]["autograd_cache_hit"])
    """
    assert [run_script(script).strip() for _ in range(2)] == ["0", "1"]


@pytest.mark.parametrize("how", ["plain", "in place", "checkpoint"])
def test_a_derivative_with_respect_to_an_intermediate_value(graphs, how):
    def saliency(w, x):
        hidden = (x * w).sin()
        if how == "checkpoint":
            y = checkpoint(torch.exp, hidden, use_reentrant=False)
        else:
            y = hidden.exp() if how == "plain" else (x * w).add_(hidden)
        return torch.autograd.grad(y.sum(), hidden, materialize_grads=True)[0]

    w, x = randn(3, requires_grad=True), randn(7, 3)
    same(fpar.data_parallel(saliency, w, x, CPUS, compile=True), saliency(w, x))


@pytest.mark.parametrize("shape", [(), (1,)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("is_used", [False, True])
def test_a_buffer_that_is_updated_in_place(graphs, shape, dtype, is_used):
    class Counts(nn.Module):
        def forward(self, x):
            self.calls.add_(1)
            return x / self.calls if is_used else x.sin()

    model, w, x = Counts(), randn(3), randn(9, 3)
    model.calls = nn.Buffer(torch.zeros(shape, dtype=dtype))
    loss = lambda w, x: functional_call(model, {}, x * w).mean()
    step = fpar.grad_and_value(loss, devices=CPUS, compile=True)
    for calls in 1, 2, 3:
        plain = lambda w, calls=calls: (x * w / calls if is_used else (x * w).sin()).mean()
        same(step(w, x), grad_and_value(plain)(w))
        assert model.calls == calls


def test_a_list_gets_what_every_lane_appends(graphs):
    def loss(w, x):
        log.append(value := (x * w).sin().mean())
        return value

    log, step = [], fpar.grad_and_value(loss, devices=CPUS, compile=True)
    for _ in range(12):
        step(randn(3), randn(9, 3))
    assert len(log) == 36


def test_a_failed_trace_leaves_nothing_that_turns_autograd_off_later(graphs):
    def curvature(w, x):  # torch 2.13 fails to trace this.
        hessian = TRANSFORMS["hessian"](lambda w, x: (x @ w).tanh().sum(0))
        return torch.vmap(lambda row: hessian(w, row[None]))(x)

    w, x = randn(2, 2), randn(7, 2)
    same(fpar.data_parallel(curvature, w, x, ["cpu"], compile=True), curvature(w, x))
    gc.collect()
    assert (w.requires_grad_() * 2).requires_grad
