"""Under `whole_batch`, a layer that mixes rows has the one-device outputs, gradients and state."""

import contextlib
import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.ao.quantization import MinMaxObserver
from torch.utils.checkpoint import checkpoint

import fpar
from tests.helpers import OUTERMOST, randn, same
from tests.state import (
    KINDS,
    WRITES,
    Stateful,
    assert_trains_as_one_device,
    hear_from,
    mean_square,
    placed,
    trainable,
    warned_once,
)


class Whiten(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(randn(3))
        self.register_buffer("rows", torch.tensor(0))

    def forward(self, x):
        self.rows += len(x)
        return (x - x.mean(0)) * self.gain + x.cumsum(0)


class Function(nn.Module):
    def __init__(self, fn):
        super().__init__()
        self.fn = fn

    def forward(self, *args, **kwargs):
        return self.fn(*args, **kwargs)


def around(layer):
    return nn.Sequential(nn.Linear(3, 3), layer, nn.Tanh(), nn.Linear(3, 2)).double()


@pytest.mark.parametrize("sizes", [None, (5, 0, 3), (8, 0, 0)])
@pytest.mark.parametrize("chosen", [lambda m: m[1], lambda m: Whiten, lambda m: m])
def test_a_layer_that_mixes_rows_trains_as_on_one_device(lanes, chosen, sizes):
    context = lambda model: fpar.whole_batch(chosen(model))
    assert_trains_as_one_device(around(Whiten()), lanes, context=context, sizes=sizes)


def test_it_may_be_entered_inside_the_function(lanes):
    def loss(model):
        def fn(params, x):
            with fpar.whole_batch(model[1]):
                return mean_square(model)(params, x)

        return fn

    assert_trains_as_one_device(around(Whiten()), lanes, loss)


def test_it_may_be_entered_on_a_replica(lanes):
    def run(replica, x):
        with fpar.whole_batch(replica[1]):
            return replica(x).square().mean()

    assert_trains_as_one_device(around(Whiten()), lanes, lambda model: fpar.functional(model, run))


@pytest.mark.parametrize("kind", KINDS)
def test_state_of_any_kind_is_the_whole_batchs(lanes, kind):
    model = around(Stateful(kind, WRITES["data"], torch.amax))
    split = assert_trains_as_one_device(model, lanes, context=lambda m: fpar.whole_batch(m[1]))
    same(split[1].state, model[1].state)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_an_observer_is_told_of_and_then_sees_the_whole_range(lanes):
    x = lanes.put(torch.tensor([[-9.0], [0], [0], [0], [0], [9]]))
    run = lambda m: fpar.data_parallel(fpar.functional(m), {}, x, **lanes.options)
    with warned_once(lanes, "'max_val'.*'min_val'.*whole_batch"):
        run(MinMaxObserver().to(lanes.home))
    with fpar.whole_batch(observer := MinMaxObserver().to(lanes.home)):
        run(observer)
    hear_from(lanes)
    assert (observer.min_val.item(), observer.max_val.item()) == (-9, 9)


@pytest.mark.parametrize("name", OUTERMOST)
def test_derivatives_are_the_whole_batchs(lanes, name):
    layer = Function(lambda y: (y - y.mean(0)).softmax(0))
    whole = lambda w, x: layer(x @ w)

    def split(w, x):
        with fpar.whole_batch(layer):
            return fpar.data_parallel(whole, w, x, **lanes.options)

    w, x = randn(3, 2), randn(7, 3)
    same(OUTERMOST[name](split)(*lanes.put((w, x))), OUTERMOST[name](whole)(w, x))


def test_a_module_that_is_called_directly_is_updated_once(lanes):
    layer, x = Whiten().requires_grad_(False), randn(7, 3)
    split = placed(layer, lanes.home)
    with fpar.whole_batch(split):
        got = fpar.spmd(lambda x: split(x), **lanes.options)(lanes.put(x))
    same((got, split.rows), (layer(x), layer.rows))


def test_dims_say_what_is_rows_and_the_rest_passes_through(lanes):
    def mix(x, table, *, scale, mask):
        y = (x * mask).cumsum(1) * scale + table.sum()
        return {"y": y, "total": y.sum(), "columns": y.mean(1), "tag": "a"}

    # Outputs that are not joined must be equal, so no kind of device may have anything to round.
    exact = lambda *shape: torch.randint(-9, 10, shape).double()
    layer, x, table, mask = Function(mix), exact(2, 8), exact(4) + 0.5, exact(8)
    fn = lambda table, b: layer(b[0], table, scale=table[0], mask=b[1])
    dims = {"y": 1, "total": None, "columns": None}
    with fpar.whole_batch(layer, in_dims={0: 1, 1: None}, out_dims={"y": -1, "columns": None}):
        args = lanes.put((table, (x, mask)))
        got = fpar.data_parallel(fn, *args, in_dims=(1, 0), out_dims=dims, **lanes.options)
    want = fn(table, (x, mask))
    assert got.pop("tag") == want.pop("tag")
    same(got, want)


def test_a_modules_own_tensors_are_not_rows(lanes):
    class Scores(Stateful):
        def forward(self, x):
            return self.mix(x, self.state, self.w)

    model = Scores("buffer", None)
    model.mix = Function(lambda x, table, w: (x * w @ table.T).softmax(0))
    assert_trains_as_one_device(model, lanes, context=lambda m: fpar.whole_batch(m.mix))


def test_an_empty_shard_takes_part(lanes):
    layer, x = Function(lambda x: x.softmax(0)), randn(2, 3)
    with fpar.whole_batch(layer):
        same(fpar.spmd(lambda x: layer(x), **lanes.options)(lanes.put(x)), layer(x))


def test_an_auxiliary_loss_counts_once_in_a_mean_and_is_refused_in_a_sum(lanes):
    layer = Function(lambda y: (y - y.mean(0), y.var()))

    def loss(w, x):
        y, penalty = layer(x @ w)
        return y.sin().mean() + penalty

    w, x = randn(3, 2), randn(8, 3)
    with fpar.whole_batch(layer):
        got = fpar.grad_and_value(loss, **lanes.options)(*lanes.put((w, x)))
        with pytest.raises(ValueError, match=r'Function\[1\] has no rows.*reduction="mean"'):
            fpar.grad_and_value(loss, reduction="sum", **lanes.options)(*lanes.put((w, x)))
    same(got, torch.func.grad_and_value(loss)(w, x))


@pytest.mark.parametrize("explicit", [False, True])
def test_draws_inside_are_the_same_in_every_lane_and_new_at_every_call(lanes, explicit):
    layer = Function(lambda x, g: torch.rand(4, generator=g))

    def draws(x, generator):
        g = generator if explicit else None
        return torch.stack([layer(x, g), layer(x, g), torch.rand(4, generator=g)])

    run = fpar.spmd(draws, in_dims=(0, None), out_dims="stack", **lanes.options)
    x, generator = lanes.put(randn(7)), torch.Generator().manual_seed(0)
    with fpar.whole_batch(layer, out_dims=None):
        found = torch.stack([run(x, generator), run(x, generator)]).cpu()
    inside, outside = found[:, :, :2], found[:, :, 2]
    assert (inside == inside[:, :1]).all() and len(inside.unique()) == 2 * 2 * 4
    assert len(outside.unique()) == 2 * 3 * 4


def test_further_contexts_inside_the_layer_do_nothing(lanes):
    def context(model):
        stack = contextlib.ExitStack()
        for each in fpar.whole_batch(model[1]), fpar.whole_batch(Whiten), fpar.sync_batch_norm():
            stack.enter_context(each)
        return stack

    inner = nn.Sequential(Whiten(), nn.Tanh(), nn.BatchNorm1d(3))
    assert_trains_as_one_device(around(inner), lanes, context=context)


@pytest.mark.parametrize("where", ["around", "inside"])
@pytest.mark.parametrize("way", ["data_parallel", "grad_and_value"])
@pytest.mark.eager_only  # Compiled dropout draws other masks than a checkpoint that is left eager.
def test_a_checkpoint_recomputes_with_all_rows_and_the_same_draws(lanes, way, where):
    centre = Function(lambda y: F.dropout(y - y.mean(0)).sin())

    def result(saving):
        saved = lambda fn, on: (lambda y: checkpoint(fn, y, use_reentrant=False)) if on else fn
        layer = Function(saved(lambda y: centre(y).cumsum(0).sin(), saving == "inside"))
        block = saved(lambda y: F.dropout(layer(y.sin())).cos(), saving == "around")
        loss = lambda w, x: block(x @ w).mean()
        torch.manual_seed(0)
        w, x = lanes.put((randn(3, 2), randn(8, 3)))
        with fpar.whole_batch(layer, centre):
            if way == "grad_and_value":
                return fpar.grad_and_value(loss, **lanes.options)(w, x)
            value = fpar.data_parallel(
                loss, w.requires_grad_(), x, out_dims="mean", **lanes.options
            )
        return torch.autograd.grad(value, w), value

    same(result(where), result(None))


def test_a_buffer_may_grow_or_be_registered(lanes):
    class Queue(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("queue", torch.zeros(0, 3))
            self.register_buffer("first", None)

        def forward(self, x):
            self.queue = torch.cat([self.queue, x.detach()])
            if self.first is None:
                self.first = x.detach().mean(0)
                self.register_buffer("later", x.detach().amax(0))
            return x + self.queue.mean(0) * self.first + self.later

    assert_trains_as_one_device(around(Queue()), lanes, context=lambda m: fpar.whole_batch(Queue))


def test_it_is_refused_under_micro_batch(lanes):
    model = placed(around(Whiten()), lanes.home)
    before = copy.deepcopy(model.state_dict())
    step = fpar.grad_and_value(mean_square(model), micro_batch=2, **lanes.options)
    with fpar.whole_batch(Whiten), pytest.raises(RuntimeError, match=r"whole_batch: .*micro_batch"):
        step(trainable(model), lanes.put(randn(8, 3)))
    same(model.state_dict(), before)
