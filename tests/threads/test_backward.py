"""A plain backward through a map runs in the CPU lanes, and is still plain autograd."""

import threading
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import fpar
from tests.helpers import CPUS, randn, same


def split(fn, w, x, **options):
    return fpar.data_parallel(fn, w, x, CPUS, **options)


def whole(fn, w, x, **_):
    return fn(w, x)


def rows(w, x):
    return (x @ w).tanh()


def test_lanes_run_backward_at_once():
    barrier, met = threading.Barrier(3, timeout=20), []

    def fn(w, x):
        y = rows(w, x)
        y.register_hook(lambda _: met.append(barrier.wait()))
        return y

    split(fn, randn(3, requires_grad=True), randn(7, 3)).sum().backward()
    assert sorted(met) == [0, 1, 2]


def gradient_penalty(call, w, x):
    y = call(rows, w, x)
    (slope,) = torch.autograd.grad(y.sum(), x, create_graph=True)
    (y.square().sum() + slope.square().sum()).backward()


def tensor_that_escapes(call, w, x):
    kept = []

    def leaky(w, x):
        kept.append(hidden := rows(w, x))
        return hidden.sin()

    (call(leaky, w, x).sum() + sum(hidden.square().sum() for hidden in kept)).backward()


def closure_beside_params(call, w, x):
    scale = w.sum().cos()
    y = call(lambda w, x: rows(w, x) * scale, w, x).sum()
    (torch.autograd.grad(y, scale, retain_graph=True)[0].item() * y).backward()


def separate_outputs(call, w, x):
    for output in call(lambda w, x: (x.sin(), rows(w, x.detach())), w, x):
        output.sum().backward()


def batch_made_from_params(call, w, x):
    call(rows, w, x * w).sum().backward()


def same_tensor_as_params_and_batch(call, w, x):
    fn = lambda params, batch: rows(params, batch["x"]) * batch["w"].sum()
    call(fn, w, {"x": x, "w": w}, in_dims={"w": None}).sum().backward()


def writes_to_its_shard(call, w, x):
    call(lambda w, x: rows(w, x.relu_()), w, x * 1).sum().backward()


def twice_with_retain_graph(call, w, x):
    y = call(rows, w, x)
    y[:2].sum().backward(retain_graph=True)
    y.square().sum().backward()


def gradient_that_is_known_to_be_zero(call, w, x):
    call(lambda w, x: w.sgn() * x, w, x).sum().backward()


def hooks_on_params_and_shard(call, w, x):
    def fn(w, x):
        w.register_hook(lambda grad: 2 * grad)
        x.register_hook(lambda grad: 3 * grad)
        return rows(w, x)

    call(fn, w, x).sum().backward()


def reentrant_checkpoint(call, w, x):
    call(lambda w, x: checkpoint(rows, w, x, use_reentrant=True), w, x).sum().backward()


@pytest.mark.parametrize(
    "program",
    [
        gradient_penalty,
        tensor_that_escapes,
        closure_beside_params,
        separate_outputs,
        batch_made_from_params,
        same_tensor_as_params_and_batch,
        writes_to_its_shard,
        twice_with_retain_graph,
        gradient_that_is_known_to_be_zero,
        hooks_on_params_and_shard,
        reentrant_checkpoint,
    ],
)
def test_programs_get_the_one_device_gradients(program):
    values, grads = (randn(3), randn(7, 3)), []
    for call in split, whole:
        w, x = (value.clone().requires_grad_() for value in values)
        program(call, w, x)
        grads.append((w.grad, x.grad))
    same(*grads)


def test_checkpointed_dropout_is_replayed_in_each_lane():
    drop = lambda w, x: checkpoint(lambda w: F.dropout(x * w * w) * w, w, use_reentrant=False)
    w = torch.ones(64, requires_grad=True)
    y = split(drop, w, torch.ones(7, 64))
    same(torch.autograd.grad(y.sum(), w)[0], 3 * y.sum(0))


def test_a_second_backward_needs_retain_graph():
    y = split(rows, randn(3, requires_grad=True), randn(7, 3)).sum()
    y.backward()
    with pytest.raises(RuntimeError, match="retain_graph=True"):
        y.backward()


def test_lanes_free_their_activations_as_backward_goes():
    alive = []

    def fn(w, x):
        early = rows(w, x)
        late = early.cos()
        ref = weakref.ref(late.untyped_storage())
        early.register_hook(lambda _: alive.append(ref() is not None))
        return late.sin()

    split(fn, randn(3, requires_grad=True), randn(7, 3)).sum().backward()
    assert alive == [False] * 3


def test_the_sum_reuses_a_lanes_gradient():
    made = []

    def fn(w, x):
        transposed = w.t()
        transposed.register_hook(lambda grad: made.append(grad.data_ptr()))
        return x @ transposed

    w = randn(4, 3, requires_grad=True)
    (grad,) = torch.autograd.grad(split(fn, w, randn(7, 3)).sum(), w)
    assert grad.data_ptr() in made
