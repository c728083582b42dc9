import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.func import functional_call, grad_and_value

import fpar
from tests.helpers import Batch, randn, same


def loss(params, batch):
    return ((batch.x @ params["w"] + params["b"]).tanh() - batch.y).square().mean()


def problem(rows=8, width=3):
    return {"w": randn(width, 2), "b": randn(2)}, Batch(randn(rows, width), randn(rows, 2))


@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize("micro_batch", [None, 2])
@pytest.mark.parametrize("rows", [1, 2, 8])
def test_gradient_is_the_whole_batchs(lanes, rows, micro_batch, create_graph):
    params, batch = problem(rows)
    options = {"micro_batch": micro_batch, "create_graph": create_graph, **lanes.options}
    grads, value = fpar.grad_and_value(loss, **options)(*lanes.put((params, batch)))
    same((grads, value), grad_and_value(loss)(params, batch))
    assert grads["w"].device == lanes.put(params)["w"].device


def test_large_leaves_are_summed_during_backward(lanes):
    params, batch = problem(width=40_000)
    params["w"] /= 200
    params["unused"] = randn(70_000)
    step = fpar.grad_and_value(loss, **lanes.options)
    same(step(*lanes.put((params, batch))), grad_and_value(loss)(params, batch))


@pytest.mark.parametrize("micro_batch", [None, 1])
def test_gradients_that_share_memory_are_summed_once(lanes, micro_batch):
    def shared(params, x):
        return ((params[0].view(-1) + params[1].view(-1)).sin() * x.sum()).sum()

    params, x = [randn(300, 300), randn(300, 300)], randn(7)
    step = fpar.grad_and_value(shared, reduction="sum", micro_batch=micro_batch, **lanes.options)
    same(step(*lanes.put((params, x))), grad_and_value(shared)(params, x))


@pytest.mark.parametrize("sizes", [(5, 2, 1), (0, 8, 0), lambda n: (n - 1, 0, 1)])
def test_sizes_change_nothing(lanes, sizes):
    params, batch = problem()
    step = fpar.grad_and_value(loss, sizes=sizes, **lanes.options)
    same(step(*lanes.put((params, batch))), grad_and_value(loss)(params, batch))


@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize("micro_batch", [None, 2])
def test_a_lane_of_weight_zero_adds_nothing_though_its_mean_is_nan(
    lanes, micro_batch, create_graph
):
    def masked(w, batch):
        return ((batch.x @ w).square() * batch.y).sum() / batch.y.sum()

    w, batch = randn(3), Batch(randn(8, 3), torch.tensor([1.0, 0, 1, 0, 0, 0, 1, 1]).double())
    options = {"weight": lambda shard: shard.y.sum(), **lanes.options}
    expected = grad_and_value(masked)(w, batch)
    step = fpar.grad_and_value(
        masked, micro_batch=micro_batch, create_graph=create_graph, **options
    )
    same(step(*lanes.put((w, batch))), expected)
    mapped = lambda w, batch: fpar.data_parallel(masked, w, batch, out_dims="mean", **options)
    same(grad_and_value(mapped)(*lanes.put((w, batch))), expected)


@pytest.mark.parametrize("micro_batch", [None, 2])
def test_aux_is_joined_and_rest_is_not_differentiated(lanes, micro_batch):
    def with_aux(w, x, scale):
        y = x @ w * scale
        return y.square().mean(), {"rows": y, "mean": y.mean(), "count": len(y), "tag": "a"}

    w, x, scale = randn(3), randn(8, 3), randn(1, requires_grad=True)
    dims = {"mean": "mean", "count": "sum"}
    step = fpar.grad_and_value(
        with_aux, has_aux=True, aux_dims=dims, micro_batch=micro_batch, **lanes.options
    )
    grads, (value, aux) = step(*lanes.put((w, x, scale)))
    expected, rest = with_aux(w.requires_grad_(), x, scale)
    assert aux.pop("tag") == rest.pop("tag")
    same((grads, value, aux), (torch.autograd.grad(expected, w)[0], expected, rest))
    assert scale.grad is None and not value.requires_grad and not aux["rows"].requires_grad


@pytest.mark.parametrize("create_graph", [False, True])
def test_unused_leaves_get_zeros_or_none(lanes, create_graph):
    def heads(params, x):
        head = params["first"] if fpar.axis_index() == 0 else params["others"]
        return (head * x).sum()

    params = lanes.put({name: randn(1) for name in ("first", "others", "unused")})
    x = randn(7)
    options = {"reduction": "sum", "create_graph": create_graph, **lanes.options}
    expected = {"first": x[:3].sum()[None], "others": x[3:].sum()[None], "unused": None}
    grads, _ = fpar.grad_and_value(heads, materialize_grads=False, **options)(params, lanes.put(x))
    same(grads, expected)
    grads, _ = fpar.grad_and_value(heads, **options)(params, lanes.put(x))
    same(grads, {**expected, "unused": torch.zeros(1).double()})


def test_one_tensor_at_two_paths_gets_two_gradients_as_in_torch_func(lanes):
    fn = lambda params, x: (params[0] * x + params[1].square() * x).mean()
    w, x = randn(1), randn(7)
    placed = lanes.put(w)
    actual = fpar.grad_and_value(fn, **lanes.options)([placed, placed], lanes.put(x))
    same(actual, grad_and_value(fn)([w, w], x))


@pytest.mark.parametrize("rows", [2, 8])
def test_resident_params_get_the_whole_gradient_on_every_device(lanes, rows):
    params, batch = problem(rows)
    resident = fpar.replicate(lanes.put(params), **lanes.options)
    step = fpar.grad_and_value(loss, streams=lanes.streams)
    for _ in range(2):
        grads, _ = step(resident, fpar.scatter(lanes.put(batch), **lanes.options))
        resident = fpar.tree_map(lambda p, g: p - 0.1 * g, resident, grads)
        expected, _ = grad_and_value(loss)(params, batch)
        params = fpar.tree_map(lambda p, g: p - 0.1 * g, params, expected)
    same(fpar.gather(resident, dim="stack"), fpar.tree_map(lambda p: torch.stack([p] * 3), params))


@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize("passed", [False, True])
def test_batch_norm_statistics_get_the_row_weighted_mean(lanes, passed, create_graph):
    model = nn.BatchNorm1d(2).double().to(lanes.home)
    x = randn(8, 2)

    def fn(params, x, buffers):
        return F.relu(functional_call(model, (params, buffers), x)).mean()

    buffers = dict(model.named_buffers()) if passed else {}
    step = fpar.grad_and_value(fn, create_graph=create_graph, **lanes.options)
    step(dict(model.named_parameters()), lanes.put(x), buffers)
    same(model.running_mean, 0.1 * x.mean(0))
    assert model.num_batches_tracked.item() == 1


@pytest.mark.parametrize("micro_batch", [None, 2])
def test_a_backward_inside_the_loss_adds_nothing_to_the_gradient(lanes, micro_batch):
    def adversarial(w, x):
        delta = torch.zeros_like(x, requires_grad=True)
        ((x + delta) @ w).square().mean().backward()
        return ((x + 0.1 * delta.grad.sign()) @ w).square().mean()

    w, x = randn(3), randn(8, 3)
    step = fpar.grad_and_value(adversarial, micro_batch=micro_batch, **lanes.options)
    grads, _ = step(*lanes.put((w, x)))
    same(grads, torch.autograd.grad(adversarial(w.requires_grad_(), x), w)[0])


@pytest.mark.parametrize("create_graph", [False, True])
def test_many_micro_batches_in_half_precision_are_added_in_single(lanes, create_graph):
    def with_aux(w, x):
        return (x * w).mean(), {"mean": x.mean(), "sum": x.sum()}

    w, x = torch.ones(2).bfloat16(), (torch.rand(1000, 2) + 0.5).bfloat16()
    options = {"has_aux": True, "aux_dims": {"mean": "mean", "sum": "sum"}, **lanes.options}
    step = fpar.grad_and_value(
        with_aux, micro_batch=1, sizes=(600, 399, 1), create_graph=create_graph, **options
    )
    same(step(*lanes.put((w, x))), grad_and_value(with_aux, has_aux=True)(w, x))


def test_keywords_go_to_every_lane_unsplit(lanes):
    def scaled(params, batch, *, table, power):
        return loss(params, batch) * table.sum() ** power

    (params, batch), table = problem(), randn(8)
    step = fpar.grad_and_value(scaled, **lanes.options)
    got = step(*lanes.put((params, batch)), table=lanes.put(table), power=2)
    same(got, grad_and_value(scaled)(params, batch, table=table, power=2))
    mapped = fpar.spmd(lambda x, table: x * table.sum(), **lanes.options)
    derivative = lambda f, x, table: torch.func.grad(lambda t: f(x, table=t).sum())(table)
    same(derivative(mapped, *lanes.put((batch.x, table))), batch.x.sum().expand(8))


def test_a_hook_on_a_parameter_applies_once_to_each_micro_batch(lanes):
    def halved(w, x):
        w.register_hook(lambda grad: grad / 2)
        return (x @ w).sin().mean()

    w, x = randn(3), randn(8, 3)
    step = fpar.grad_and_value(halved, micro_batch=1, **lanes.options)
    same(step(*lanes.put((w, x))), grad_and_value(halved)(w, x))


@pytest.mark.parametrize("size", [3, 1 << 17])
def test_a_hook_that_changes_grad_applies_once_to_each_micro_batch(lanes, size):
    def triple(leaf):
        leaf.grad.mul_(3)

    def hooked(params, x):
        for w in params:
            w.register_post_accumulate_grad_hook(triple)
        return plain(params, x)

    plain = lambda params, x: (params[0] * params[1]).sum() * x.mean()
    params, x = [randn(size), randn(size)], randn(14)
    step = fpar.grad_and_value(hooked, micro_batch=2, **lanes.options)
    for _ in range(2):
        grads, _ = step(*lanes.put((params, x)))
        same(grads, [3 * g for g in torch.func.grad(plain)(params, x)])
