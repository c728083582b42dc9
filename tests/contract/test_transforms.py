import pytest
import torch
from torch.autograd import forward_ad, gradcheck, gradgradcheck
from torch.func import grad, jacfwd, jvp, vmap

import fpar
from tests.helpers import OUTERMOST, TRANSFORMS, randn, same


def loss(w, x):
    return (x @ w).tanh().square().sum()


@pytest.mark.parametrize("inner", TRANSFORMS)
@pytest.mark.parametrize("outer", OUTERMOST)
def test_transforms_outside_and_inside_a_call(lanes, outer, inner):
    def rows(w, x):  # Linear in the sum over rows, so that lanes' results add up.
        return TRANSFORMS[inner](lambda w, x: (x @ w).tanh().sum(0))(w, x)

    def per_row(w, x):
        return vmap(lambda row: rows(w, row[None]))(x).sum(0)

    def split(w, x):
        options = {"out_dims": "sum", "output_device": lanes.home, **lanes.options}
        return fpar.data_parallel(per_row, w, x, **options)

    w, x = randn(2, 2), randn(7, 2)
    try:
        expected = OUTERMOST[outer](per_row)(w, x)
    except RuntimeError:
        pytest.skip("torch cannot nest these two on one device")
    same(OUTERMOST[outer](split)(*lanes.put((w, x))), expected)


@pytest.mark.parametrize("outer", OUTERMOST)
def test_transforms_through_the_four_moves(lanes, outer):
    def split(w, x):
        shards = fpar.scatter(x * w.sum(), **lanes.options)
        replicas = fpar.replicate(w, **lanes.options)
        out = fpar.parallel_apply(torch.matmul, shards, replicas, **lanes.options)
        sums = fpar.parallel_apply(lambda y: y.sin().sum(0), out, **lanes.options)
        streams = lanes.streams
        rows = fpar.gather(out, lanes.home, streams=streams)
        return rows * fpar.reduce(sums, lanes.home, streams=streams)

    def whole(w, x):
        y = x * w.sum() @ w
        return y * y.sin().sum(0)

    w, x = randn(2, 2), randn(7, 2)
    same(OUTERMOST[outer](split)(*lanes.put((w, x))), OUTERMOST[outer](whole)(w, x))


@pytest.mark.parametrize("outer", OUTERMOST)
def test_transforms_around_grad_and_value(lanes, outer):
    mean = lambda w, x: loss(w, x) / len(x)
    step = fpar.grad_and_value(mean, create_graph=True, **lanes.options)
    w, x = randn(2, 2), randn(7, 2)
    actual = OUTERMOST[outer](lambda w, x: step(w, x)[0])(*lanes.put((w, x)))
    same(actual, OUTERMOST[outer](grad(mean))(w, x))


def test_second_order_forward_mode(lanes):
    options = {"out_dims": "sum", "output_device": lanes.home, **lanes.options}
    split = lambda w, x: fpar.data_parallel(loss, w, x, **options)
    w, x = randn(2), randn(7, 2)
    same(jacfwd(jacfwd(split))(*lanes.put((w, x))), jacfwd(jacfwd(loss))(w, x))


def test_derivatives_with_respect_to_the_batch(lanes):
    options = {"output_device": lanes.home, **lanes.options}
    rows = lambda w, x: (x @ w).tanh()
    split = lambda x, w: fpar.data_parallel(rows, w, x, **options)
    w, x = randn(2), randn(7, 2)
    for transform in OUTERMOST.values():
        same(transform(split)(*lanes.put((x, w))), transform(lambda x, w: rows(w, x))(x, w))


def test_raw_forward_mode_around_a_call(lanes):
    w, x, t = randn(2), randn(7, 2), randn(2)
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(lanes.put(w), lanes.put(t))
        out = fpar.data_parallel(loss, dual, lanes.put(x), out_dims="sum", **lanes.options)
        tangent = forward_ad.unpack_dual(out).tangent
    same(tangent, jvp(lambda w: loss(w, x), (w,), (t,))[1])


@pytest.mark.parametrize("name", ["scatter and gather", "replicate and reduce", "data_parallel"])
def test_derivatives_pass_gradcheck(lanes, name):
    home, streams = lanes.home, lanes.streams
    square = lambda shards: fpar.tree_map(torch.square, shards)
    fn = {
        "scatter and gather": lambda w, x: fpar.gather(
            square(fpar.scatter((x, x @ w), **lanes.options)), home, streams=streams
        ),
        "replicate and reduce": lambda w, x: fpar.reduce(
            square(fpar.replicate((w, x), **lanes.options)), home, streams=streams
        ),
        "data_parallel": lambda w, x: fpar.data_parallel(
            loss, w, x, out_dims="mean", output_device=home, **lanes.options
        ),
    }[name]
    inputs = [lanes.put(t).requires_grad_() for t in (randn(1), randn(4, 1))]
    forward = {"check_forward_ad": True, "check_batched_forward_grad": True}
    assert gradcheck(fn, inputs, check_batched_grad=True, **forward)
    # torch's device threads add a second derivative's terms as they arrive.
    second = {"check_fwd_over_rev": True, "nondet_tol": 1e-12}
    assert gradgradcheck(fn, inputs, check_batched_grad=True, **second)
