"""Uses that would race if a wait or a `record_stream` were missing.

On the simulator the `lanes` fixture fails a test that could have. Elsewhere these check values.
"""

import copy

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.func import functional_call

import fpar
from tests.helpers import OUTERMOST, randn, same


def rows(w, x):
    return (x @ w).tanh()


def mean(w, x):
    return rows(w, x).mean()


def by_moves(lanes, w, x):
    options, back = lanes.options, {"device": lanes.home, "streams": lanes.streams}
    out = fpar.parallel_apply(
        rows, fpar.replicate(w, **options), fpar.scatter(x, **options), **options
    )
    return fpar.gather(out, **back)


def by_reduce(lanes, w, x):
    sums = fpar.spmd(
        lambda w, x: rows(w, x).sum(0), in_dims=(None, 0), out_dims="keep", **lanes.options
    )
    return fpar.reduce(fpar.tree_map(torch.neg, sums(w, x)), lanes.home, streams=lanes.streams)


def by_keep(lanes, w, x):
    kept = fpar.data_parallel(
        lambda w, x: (rows(w, x), x), w, x, out_dims=("keep", 0), **lanes.options
    )
    return fpar.gather(fpar.tree_map(torch.sin, kept[0]), lanes.home)


def by_resident(lanes, w, x):
    replicas = fpar.tree_map(torch.neg, fpar.replicate(-w, lanes.devices))
    return fpar.data_parallel(rows, replicas, fpar.scatter(x, lanes.devices), **lanes.options)


def by_collectives(lanes, w, x):
    def lane(w, x):
        y = rows(w, x)
        return y * fpar.psum(y.sum()) + fpar.all_gather(y, tiled=True).sum(0)

    return fpar.spmd(lane, in_dims=(None, 0), **lanes.options)(w, x)


def by_nesting(lanes, w, x):
    inner = lambda w, x: fpar.data_parallel(rows, w, x, [x.device] * 2)
    return fpar.data_parallel(inner, w, x, **lanes.options)


def by_weighted_mean(lanes, w, x):
    return fpar.data_parallel(mean, w, x, out_dims="mean", weight=len, **lanes.options)


def by_pmap(lanes, w, x):
    return fpar.pmap(rows, in_dims=(None, 0), **lanes.options)(w, x[:3])


def by_micro_batches(lanes, w, x):
    return fpar.grad_and_value(mean, micro_batch=2, create_graph=True, **lanes.options)(w, x)[0]


WAYS = {
    by_moves: rows,
    by_reduce: lambda w, x: -rows(w, x).sum(0),
    by_keep: lambda w, x: rows(w, x).sin(),
    by_resident: rows,
    by_collectives: lambda w, x: (y := rows(w, x)) * y.sum() + y.sum(0),
    by_nesting: rows,
    by_weighted_mean: mean,
    by_pmap: lambda w, x: rows(w, x[:3]),
    by_micro_batches: torch.func.grad(mean),
}


@pytest.mark.parametrize("way", WAYS)
def test_sources_and_results_may_be_overwritten_and_freed_at_once(lanes, way):
    w, x = randn(2, 2), randn(7, 2)
    ours = [tensor * 1 for tensor in lanes.put((w, x))]
    result = way(lanes, *ours)
    for tensor in ours:
        tensor.zero_()
    del ours, tensor
    doubled = result.mul_(2).clone()
    del result
    same(doubled, 2 * WAYS[way](w, x))


@pytest.mark.parametrize("way", WAYS)
def test_training_loop_with_backward_outside(lanes, way):
    def train(fn, w, x):
        optimizer = torch.optim.SGD([w], 0.1)
        for _ in range(2):
            loss = fn(w * 1, x * 1).sum().cpu() + fn(w, x).square().sum().cpu() + w.sum().cpu()
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        return w

    w, x = randn(2, 2), randn(7, 2)
    split = lambda w, x: way(lanes, w, x)
    actual = train(split, lanes.put(w).clone().requires_grad_(), lanes.put(x))
    same(actual, train(WAYS[way], w.requires_grad_(), x))


@pytest.mark.parametrize("transform", [name for name in OUTERMOST if name != "none"])
def test_every_way_under_a_transform(lanes, transform):
    w, x = randn(2, 2), randn(7, 2)
    for way, whole in WAYS.items():
        actual = OUTERMOST[transform](lambda w, x, way=way: way(lanes, w, x))(*lanes.put((w, x)))
        same(actual, OUTERMOST[transform](whole)(w, x), msg=lambda text, way=way: f"{way}: {text}")


@pytest.mark.parametrize("inner", ["jvp", "vmap", "jacfwd"])
@pytest.mark.parametrize("way", [by_keep, by_resident, by_collectives])
def test_grad_of_another_transform_of_the_call(lanes, way, inner):
    both = lambda fn: OUTERMOST["grad"](OUTERMOST[inner](fn))
    w, x = randn(2, 2), randn(7, 2)
    same(both(lambda w, x: way(lanes, w, x))(*lanes.put((w, x))), both(WAYS[way])(w, x))


@pytest.mark.parametrize("way", [by_moves, by_keep, by_resident])
def test_raw_forward_mode_over_backward(lanes, way):
    def product(fn, w, x, t):
        with forward_ad.dual_level():
            w = forward_ad.make_dual(w.clone().requires_grad_(), t)
            return forward_ad.unpack_dual(torch.autograd.grad(fn(w, x).square().sum(), w)[0])[1]

    data = randn(2, 2), randn(7, 2), randn(2, 2)
    same(product(lambda w, x: way(lanes, w, x), *lanes.put(data)), product(WAYS[way], *data))


def test_resident_leaves_are_trained_by_an_optimizer_outside(lanes):
    w, x = randn(2), randn(7, 2)
    replicas = fpar.replicate(lanes.put(w).clone().requires_grad_(), detach=True, **lanes.options)
    optimizer = torch.optim.SGD(fpar.tree_leaves(replicas), 0.1)
    expected = [w] * 3
    for _ in range(2):
        fpar.data_parallel(rows, replicas, lanes.put(x), **lanes.options).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        gradient = torch.func.grad(lambda w, x: rows(w, x).sum())
        expected = [w - 0.1 * gradient(w, x) for w, x in zip(expected, x.split([3, 2, 2]))]
    same(fpar.gather(replicas, dim="stack"), torch.stack(expected))


@pytest.mark.parametrize("resident", [False, True])
def test_training_loop_with_grad_and_value(lanes, resident):
    loss = lambda w, x: (mean(w, x), rows(w, x))
    step = fpar.grad_and_value(
        loss, has_aux=True, weight=lambda x: x.isfinite().sum(), **lanes.options
    )
    expected = randn(2)
    w = fpar.replicate(expected, lanes.devices) if resident else lanes.put(expected).clone()
    for count in 7, 2, 7:
        x = randn(count, 2)
        grads, (_, aux) = step(w, lanes.put(x))
        fpar.tree_map(lambda w, g: w.sub_(g), w, grads)
        expected = expected - torch.func.grad(mean)(before := expected, x)
    same(aux, rows(before, x))
    same(fpar.gather(w, dim=None) if resident else w, expected)


def test_closures_are_ordered_with_the_callers_work(lanes):
    state = {torch.device(device): torch.zeros(2, device=device) for device in lanes.devices}
    read = fpar.spmd(lambda x: x + state[x.device], out_dims="keep", **lanes.options)
    shards = fpar.scatter(torch.zeros(3, 2), lanes.devices)

    def lane(x):
        state[x.device].sum()  # A read that no result depends on.

    for tensor in state.values():
        tensor.add_(1)
    out = read(shards)
    fpar.spmd(lane, out_dims=None, **lanes.options)(torch.zeros(3))
    for tensor in state.values():
        tensor.add_(1)
    same(fpar.gather(out), torch.ones(3, 2))


@pytest.mark.parametrize(
    "passed", [pytest.param("nothing", marks=pytest.mark.one_process), "parameters", "everything"]
)
def test_a_modules_tensors_follow_the_call(lanes, passed):
    whole = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2), nn.Linear(2, 1)).double()
    model = copy.deepcopy(whole).to(lanes.home)
    given = {
        "nothing": {},
        "parameters": dict(model.named_parameters()),
        "everything": model.state_dict(keep_vars=True),
    }[passed]
    fn = lambda given, x: functional_call(model, given, x)
    for _ in range(2):
        x = randn(2, 2).repeat(3, 1)  # Every shard has the statistics of one pair of rows.
        out = fpar.data_parallel(fn, given, lanes.put(x), **lanes.options)
        for loss, module in (out.square().sum(), model), (3 * whole(x[:2]).square().sum(), whole):
            loss.backward()
            torch.optim.SGD(module.parameters(), 0.01).step()
            module.zero_grad()
    same(model.state_dict(), whole.state_dict())


def test_an_error_in_one_lane_leaves_the_streams_in_order(lanes):
    def lane(w, x):
        y = x @ w
        if fpar.axis_index() == 1:
            raise KeyError("lane one")
        return y

    w, x = lanes.put((randn(2), randn(7, 2)))
    with pytest.raises(KeyError, match="lane one"):
        fpar.data_parallel(lane, w, x, **lanes.options)
    w.zero_()
    same(fpar.data_parallel(rows, w, x, **lanes.options), torch.zeros(7).double())


@pytest.mark.parametrize("function", [fpar.gather, fpar.reduce])
def test_result_that_does_not_block_is_right_after_a_synchronize(lanes, function):
    tree = [randn(6), randn(6, 2)]
    shards = fpar.scatter(lanes.put(tree), **lanes.options)
    expected = function(shards, "cpu")
    result = function(shards, "cpu", non_blocking=True, streams=lanes.streams)
    fpar.tree_map(torch.Tensor.zero_, shards)
    del shards
    for device in {device for device in lanes.devices if torch.device(device).type != "cpu"}:
        torch.accelerator.synchronize(device)
    same(result, expected)
