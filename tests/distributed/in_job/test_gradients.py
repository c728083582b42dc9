"""Gradients across processes: buckets, sparse ones, and lanes whose graphs differ."""

import time

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.func import grad, grad_and_value

import fpar
from tests.helpers import randn, same

BUCKET = 6 << 20  # Bytes for three processes, from "What a step costs" in docs/distributed.md.
WIDE = int((BUCKET / 8) ** 0.5) + 1


def mlp(params, x):
    for w, b in params:
        x = (x @ w + b).tanh()
    return x.square().mean()


def layers(width, count):
    return [(randn(width, width) / width**0.5, randn(width)) for _ in range(count)]


@pytest.fixture
def sums(monkeypatch):
    """The bytes of each all-reduce."""
    sizes, all_reduce = [], dist.all_reduce

    def counted(tensor, **options):
        sizes.append(tensor.nbytes)
        return all_reduce(tensor, **options)

    monkeypatch.setattr(dist, "all_reduce", counted)
    return sizes


@pytest.mark.parametrize("rows", [2, 7])
def test_buckets_give_the_one_device_gradient_at_every_step(job, rows):
    params = layers(WIDE, 2)
    params[0] = params[0][0].T.contiguous().T, params[0][1]
    step = fpar.grad_and_value(mlp)
    for _ in range(3):
        x = randn(rows, WIDE)
        grads, value = step(params, x)
        same((grads, value), grad_and_value(mlp)(params, x))
        assert grads[0][0].stride() == params[0][0].stride()


def test_many_small_leaves_go_in_one_message(job, sums):
    params, x = layers(4, 150), randn(7, 4)
    step = fpar.grad_and_value(mlp)
    step(params, x)
    sums.clear()
    grads, _ = step(params, x)
    assert len(sums) == 1
    same(grads, grad(mlp)(params, x))
    grads[0][0].zero_()
    assert grads[0][1]._version == grads[1][1]._version != grads[0][0]._version


@pytest.mark.parametrize(
    ("rows", "norm", "headers"), [("whole", 0, 2), ("own", 0, 3), ("own", 1, 8)]
)
def test_a_step_sends_what_the_cost_model_says(job, sums, monkeypatch, rows, norm, headers):
    def counted(inbox, outbox, *sizes, **options):
        sent.append(outbox.nbytes // 3)
        return all_to_all(inbox, outbox, *sizes, **options)

    model = nn.Sequential(nn.Linear(1600, 1024), nn.Linear(1024, 16), *[nn.BatchNorm1d(16)] * norm)
    params, x, sent = dict(model.named_parameters()), torch.randn(6, 1600), []
    x = fpar.distributed.local(x) if rows == "own" else x
    step = fpar.grad_and_value(lambda p, x: fpar.functional(model)(p, x).mean())
    step(params, x)
    all_to_all = dist.all_to_all_single
    monkeypatch.setattr(dist, "all_to_all_single", counted)
    sums.clear()
    step(params, x)
    assert sent.count(1024) == headers and len(sent) == headers + 2 * norm
    assert len(sums) == 2 and sum(sums) == sum(param.nbytes for param in params.values())


def test_buckets_leave_while_backward_is_still_running(job, sums):
    def loss(params, x):
        x = x @ params[0]
        x.register_hook(lambda _: sent.append(len(sums)))
        x = mlp(params[1], x)
        x.register_hook(lambda _: settle())
        return x

    def settle():  # Until every process is in backward, nothing may be sent.
        dist.barrier()
        time.sleep(0.05)

    params, x, sent = (randn(WIDE, WIDE), layers(WIDE, 2)), randn(7, WIDE), []
    step = fpar.grad_and_value(loss)
    for _ in range(5):
        sums.clear()
        step(params, x)
    assert max(sent) >= 2 and len(sums) == 4


def test_leaves_may_change_between_dense_sparse_and_unused(job):
    def loss(params, ids, sparse, head):
        lane = int(ids[0]) // 2
        rows = F.embedding(ids, params["table"], sparse=lane in sparse)
        return rows.sin().sum() + (params[head].sum() if lane == 1 else 0)

    params = {"table": randn(9, 2), "a": randn(2), "b": randn(2)}
    ids = torch.arange(6)
    step = fpar.grad_and_value(loss, reduction="sum", materialize_grads=False)
    table = grad(lambda table: table[:6].sin().sum())(params["table"])
    for sparse, head in [((), "a"), ((), "a"), ((1,), "b"), ((0, 1, 2), "b"), ((), "a")]:
        grads, _ = step(params, ids, sparse, head)
        grads["table"] = grads["table"].to_dense()
        same(grads, {"table": table, "a": None, "b": None, head: torch.ones(2).double()})


@pytest.mark.parametrize("rows", [2, 6])
def test_sparse_gradients_stay_sparse(job, sums, rows):
    def loss(table, ids):
        if fpar.axis_index() == 1:
            return torch.zeros((), dtype=table.dtype)
        return F.embedding(ids, table, sparse=True).sum()

    table, ids = randn(100_000, 4, requires_grad=True), torch.arange(rows)
    expected = torch.zeros_like(table).index_fill(0, torch.tensor([0, 1, 4, 5][: rows * 2 // 3]), 1)
    fpar.data_parallel(loss, table, ids, out_dims="sum").backward()
    step = fpar.grad_and_value(loss, reduction="sum")
    for found in table.grad, step(table, ids)[0], step(table, ids)[0]:
        assert found.is_sparse and not sums
        same(found.to_dense(), expected)


def test_a_collective_that_only_backward_calls_does_not_cross_the_buckets(job):
    def loss(params, x):
        x = x @ params[0]
        x.register_hook(lambda g: g * fpar.psum(1) / 3)
        return mlp(params[1], x)

    params, x = (randn(WIDE, WIDE) / 30, layers(WIDE, 1)), randn(7, WIDE)
    for _ in range(2):
        same(fpar.grad_and_value(loss)(params, x)[0], grad(lambda p: mlp(p[1], x @ p[0]))(params))


@pytest.mark.parametrize("how", ["backward", "autograd.grad", "func.grad"])
def test_a_lane_that_ignores_its_inputs_or_a_collective_still_joins_in_backward(job, how):
    def fn(w, x):
        total = fpar.psum((w * x).sum())
        return [total.sin(), torch.ones((), dtype=w.dtype), (w * x).sum()][fpar.axis_index()]

    w, x = randn(1, requires_grad=True), randn(6)
    split = lambda w: fpar.data_parallel(fn, w, x, out_dims="sum")
    if how == "backward":
        split(w).backward()
    found = {
        "backward": lambda: w.grad,
        "autograd.grad": lambda: torch.autograd.grad(split(w), w)[0],
        "func.grad": lambda: grad(split)(w),
    }[how]()
    same(found, grad(lambda w: (w * x).sum().sin() + (w * x[4:]).sum())(w))


@pytest.mark.parametrize("out_dims", [0, "sum", "keep"])
def test_the_gradient_of_a_closure_is_refused(job, out_dims):
    def split(w):
        out = fpar.spmd(lambda x: (w * x).sum(0, True), out_dims=out_dims)(x)
        return (fpar.gather(out) if out_dims == "keep" else out).sum()

    w, x = randn(1, requires_grad=True), randn(6, requires_grad=True)
    with pytest.raises(RuntimeError, match=r"shape \(1,\) that fn took from a closure"):
        split(w).backward()
    with pytest.raises(RuntimeError, match="took from a closure"):
        grad(split)(w)
    assert w.grad is None
    same(torch.autograd.grad(split(w), x)[0], w.expand(6))


def test_the_gradient_of_an_earlier_result_in_a_closure_is_refused(job):
    w, x = randn(1, requires_grad=True), randn(6)
    total = fpar.data_parallel(lambda w, x: (w * x).sum(), w, x, out_dims="sum")
    with pytest.raises(RuntimeError, match="took from a closure"):
        fpar.spmd(lambda x: total * x)(x).sum().backward()


def test_a_leaf_that_a_lane_makes_is_no_closure(job):
    def penalty(w, x):
        x = x.clone().requires_grad_()
        (slope,) = torch.autograd.grad((w * x).sin().sum(), x, create_graph=True)
        return slope.square().sum()

    w, x = randn(1, requires_grad=True), randn(6)
    fpar.data_parallel(penalty, w, x, out_dims="sum").backward()
    same(w.grad, torch.autograd.grad(penalty(w, x), w)[0])
