"""With no devices, a call on a large machine gets a few CPU lanes, unless their number matters."""

import functools
import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import fpar
from fpar._devices import cores, discovery
from tests.helpers import TRANSFORMS, randn, same

EVERYONE = 12
ROWS = 29

pytestmark = pytest.mark.timeout(120)


@pytest.fixture(autouse=True)
def _large_machine(monkeypatch, tmp_path, set_threads):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(EVERYONE), raising=False)
    monkeypatch.setattr(cores, "_FILESYSTEM", tmp_path)
    monkeypatch.setattr(discovery, "accelerators", tuple)
    cores.usable_cores.cache_clear()
    set_threads(4)
    yield
    cores.usable_cores.cache_clear()


class Loss:
    """A loss that notes the intra-op threads of each lane that calls it."""

    def __init__(self):
        self.threads = []

    def __call__(self, w, x):
        self.threads.append(torch.get_num_threads())
        return plain_loss(w, x)

    def with_aux(self, w, x):
        return self(w, x), [w.detach()]


def plain_loss(w, x):
    return (w * x).sin().mean()


@pytest.mark.parametrize(
    ("total", "expected"),
    [
        (1, [1]),
        (2, [1, 1]),
        (3, [1, 1, 1]),
        (5, [1, 1, 1, 1]),
        (6, [2, 2, 2]),
        (8, [2, 2, 2, 2]),
        (7, [2, 2, 2]),
        (11, [5, 5]),
    ],
)
def test_at_most_four_lanes_share_the_threads_evenly(set_threads, total, expected):
    set_threads(total)
    w, x, in_map, in_step = randn(), randn(ROWS), Loss(), Loss()
    same(fpar.data_parallel(in_map, w, x, out_dims="mean"), plain_loss(w, x))
    same(fpar.grad_and_value(in_step)(w, x), torch.func.grad_and_value(plain_loss)(w, x))
    assert sorted(in_map.threads) == sorted(in_step.threads) == expected
    with ThreadPoolExecutor(1) as later:
        assert later.submit(torch.get_num_threads).result() == torch.get_num_threads() == total


def test_a_number_that_depends_only_on_the_weights_is_the_same_in_every_lane(set_threads):
    set_threads(5)
    w, x = torch.randn(1 << 18), randn(ROWS)
    _, total = fpar.data_parallel(lambda w, x: (x, w.exp().sum().item()), w, x)
    assert total == pytest.approx(w.exp().sum().item())


def test_other_functions_use_every_device():
    x = randn(ROWS)
    assert len(fpar.devices()) == len(fpar.scatter(x)) == len(fpar.replicate(x)) == EVERYONE
    assert len(fpar.spmd(torch.sum)(x)) == len(fpar.parallel_apply(int)) == EVERYONE


OPTIONS = {
    "devices": lambda: {"devices": fpar.devices()},
    "sizes": lambda: {"sizes": [ROWS - EVERYONE + 1] + [1] * (EVERYONE - 1)},
    "sizes function": lambda: {"sizes": lambda n: [n - EVERYONE + 1] + [1] * (EVERYONE - 1)},
    "streams": lambda: {"streams": [None] * EVERYONE},
}


@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
def test_options_with_an_entry_for_each_device_get_them_all(options):
    w, x, loss = randn(), randn(ROWS), Loss()
    same(fpar.data_parallel(loss, w, x, out_dims="mean", **options()), plain_loss(w, x))
    same(fpar.grad_and_value(loss, **options())(w, x)[1], plain_loss(w, x))
    assert len(loss.threads) == 2 * EVERYONE


@pytest.mark.parametrize("rule", ["keep", "items", ["stack"]])
def test_outputs_with_an_entry_for_each_lane_have_one_for_each_device(rule):
    w, x, fn = randn(), randn(ROWS), Loss().with_aux
    in_map = fpar.data_parallel(fn, w, x, out_dims=("mean", rule))[1]
    in_step = fpar.grad_and_value(fn, has_aux=True, aux_dims=rule)(w, x)[1][1]
    for out in in_map, in_step:
        assert len(out[0] if rule == ["stack"] else out) == EVERYONE


def test_items_may_be_one_for_each_device():
    items = [randn(2) for _ in range(EVERYONE)]
    out = fpar.data_parallel(lambda _, own: own[0], (), items, in_dims="items")
    same(out, torch.cat(items))


def test_shards_decide_the_lanes():
    w, x, loss = randn(), randn(ROWS), Loss()
    fpar.data_parallel(loss, w, fpar.scatter(x, ["cpu"] * 7), out_dims="mean")
    fpar.grad_and_value(lambda w, x, unused: loss(w, x))(w, x, unused=fpar.replicate(w))
    assert len(loss.threads) == 7 + EVERYONE


def count_lanes():
    return fpar.psum(1)


@pytest.mark.parametrize("count", [count_lanes, lambda: len(fpar.devices())])
def test_function_that_may_count_on_the_number_of_lanes_gets_every_device(count):
    rows = []

    def fn(scale, _, x):
        rows.append(len(x))
        return x.sum() * scale / count()

    x = randn(ROWS)
    same(fpar.data_parallel(functools.partial(fn, EVERYONE), (), x, out_dims="sum"), x.sum())
    assert len(rows) == EVERYONE and sum(rows) == ROWS


def test_function_that_asks_for_the_number_of_lanes_gets_few():
    sizes = fpar.data_parallel(lambda _, x: x * fpar.axis_size(), (), torch.ones(ROWS))
    assert sizes.tolist() == [4] * ROWS


def test_contexts_that_give_the_one_device_answer_keep_few_lanes():
    norm, softmax, x, lanes = nn.BatchNorm1d(2).double(), nn.Softmax(0), randn(ROWS, 2), []
    forward = fpar.functional(nn.Sequential(norm, softmax))

    def fn(params, x):
        lanes.append(fpar.row_offset())
        return forward(params, x)

    with fpar.sync_batch_norm(), fpar.whole_batch(softmax):
        y = fpar.data_parallel(fn, {}, x)
    same(y, softmax(norm(x)))
    assert sorted(lanes) == [0, 8, 15, 22]


@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
def test_transforms_give_the_one_device_answer(transform):
    rows, w, x = lambda w, x: (x @ w).tanh(), randn(3, 2), randn(ROWS, 3)
    same(transform(functools.partial(fpar.data_parallel, rows))(w, x), transform(rows)(w, x))


def test_nested_call_has_one_lane_with_its_callers_threads(set_threads):
    set_threads(8)
    w, x, loss = randn(), randn(ROWS), Loss()
    inner = lambda w, x: fpar.data_parallel(loss, w, x, out_dims="mean")
    same(fpar.data_parallel(inner, w, x, out_dims="mean"), plain_loss(w, x))
    assert loss.threads == [2] * 4


def test_a_checkpoint_in_a_lane_repeats_the_draws_of_a_nested_call():
    inner = lambda x: fpar.data_parallel(lambda _, x: torch.dropout(x, 0.5, True), (), x)
    x = torch.ones(ROWS, 16, requires_grad=True)
    y = fpar.data_parallel(lambda _, x: checkpoint(inner, x, use_reentrant=True), (), x)
    y.sum().backward()
    same(x.grad, y)


@pytest.mark.parametrize(
    ("count", "reason"),
    [(4, None), (5, "5 CPU lanes queue"), (13, "13 CPU lanes take turns on 12")],
)
def test_trace_says_when_there_are_too_many_lanes(count, reason):
    with fpar.trace() as t:
        fpar.data_parallel(torch.mul, randn(), randn(ROWS), ["cpu"] * count)
        fpar.data_parallel(torch.mul, randn(), randn(ROWS))
    for shown in repr(t), t._repr_html_():
        assert ("Too many lanes" in shown) == (reason is not None)
        assert reason is None or reason in shown
