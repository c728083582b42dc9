"""How the lanes' outputs are joined, and which outputs are refused."""

import types

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import fpar
from tests.calls import X, cpus, raises, run
from tests.helpers import CPUS, randn, same

LANE = fpar.axis_index


def test_lanes_are_joined_by_key():
    x = randn(7)
    got = run(lambda x: {"a": x, "b": -x} if fpar.axis_index() else {"b": -x, "a": x}, x)
    same(got, {"a": x, "b": -x})
    with pytest.raises(ValueError, match=r"\['a'\] in lane 0.*\['a', 'c'\] in lane 1"):
        run(lambda x: {"a": x, "c": x} if fpar.axis_index() else {"a": x}, x)


def test_names_are_joined_a_tag_is_kept_and_a_float_needs_a_reduction():
    batch = {"x": torch.arange(7.0), "names": [f"{i}.png" for i in range(7)]}
    fn = lambda batch: {"names": batch["names"], "tag": "val", "score": batch["x"].mean().item()}
    got = run(fn, batch, out_dims={"score": "mean"})
    assert got == {"names": batch["names"], "tag": "val", "score": pytest.approx(3)}
    with pytest.raises(ValueError, match=r"output\['score'\] is 1.0 in lane 0, but 3.5.*\"mean\""):
        run(fn, batch)


def test_ragged_outputs_need_a_pad():
    x = randn(4, 7, 4, requires_grad=True)
    fn = lambda x: {"y": x[:, : (7, 3)[fpar.axis_index()]]}
    got = run(fn, x, cpus(2), pad=-1)["y"]
    want = torch.cat([x[:2], F.pad(x[2:, :3], (0, 0, 0, 4), value=-1)])
    same(got, want)
    same(*(torch.autograd.grad(y.square().sum(), x) for y in (got, want)))
    message = r"output\['y'\] has shape \(2, 7, 4\) in lane 0, but \(2, 3, 4\) in lane 1.*pad="
    with pytest.raises(ValueError, match=message):
        run(fn, x, cpus(2))


def test_mean_is_over_rows_not_lanes():
    losses = torch.tensor([0.0, 0.0, 3.0], requires_grad=True)
    mean = run(torch.mean, losses, cpus(2), out_dims="mean")
    mean.backward()
    assert_close((mean, losses.grad), (torch.tensor(1.0), torch.full((3,), 1 / 3)))


@pytest.mark.parametrize("rule", ["sum", "mean", "max", "min"])
def test_reductions_give_the_whole_batchs(rule):
    x, fn = randn(7, requires_grad=True), getattr(torch, rule)
    got, number = run(lambda x: (fn(x), fn(x).item()), x, out_dims=rule)
    same(
        (got, number, *torch.autograd.grad(got, x)),
        (fn(x), fn(x).item(), *torch.autograd.grad(fn(x), x)),
    )


def test_stack_has_one_entry_for_each_lane():
    sums, rows = run(lambda x: (x.sum(), len(x)), out_dims="stack")
    assert (sums.tolist(), rows.tolist()) == ([3, 7, 11], [3, 2, 2])


def test_none_returns_the_one_value_even_if_it_is_nan():
    got = run(lambda x: (torch.tensor([torch.nan]), float("nan"), ["a"]), out_dims=None)
    assert got[0].isnan().tolist() == [True] and got[1] != got[1] and got[2] == ["a"]


def test_keep_leaves_a_subtree_in_its_lanes():
    got = run(lambda x: {"x": x, "cache": types.SimpleNamespace(x=x)}, out_dims={"cache": "keep"})
    same(got["x"], X)
    same(fpar.gather(fpar.parallel_apply(lambda cache: cache.x, got["cache"])), X)


def test_a_lane_of_weight_zero_adds_nothing():
    x = X.clone().requires_grad_()
    mean = run(lambda x: x[x > 2].mean(), x, out_dims="mean", weight=lambda x: (x > 2).sum())
    same((mean, *torch.autograd.grad(mean, x)), (X[3:].mean(), (X > 2) / 4))


def test_rows_are_used_if_all_weights_are_zero():
    same(run(torch.mean, out_dims="mean", weight=lambda x: 0), X.mean())


def test_gather_and_spmd_stack_scalars():
    assert fpar.spmd(torch.sum, devices=CPUS)(X).tolist() == [3, 7, 11]
    assert fpar.gather([torch.tensor(1), torch.tensor(2)]).tolist() == [1, 2]


def test_pad_may_be_a_prefix():
    def fn(x):
        ids = torch.ones(len(x), LANE() + 1, dtype=torch.long)
        return {"ids": ids, "mask": ids.bool(), "rest": (x, ["a"] * len(x))}

    got = run(fn, pad={"ids": np.int64(-100), "mask": False})
    assert got["ids"][0].tolist() == [1, -100, -100]
    assert got["mask"][3].tolist() == [True, True, False]


BAD_OUTPUTS = [
    (torch.sum, {}, ValueError, "output is a 0-d", '"mean" or a "sum" over rows, or "stack"'),
    (lambda x: types.SimpleNamespace(x=x), {}, TypeError, "SimpleNamespace", '"keep"'),
    (lambda x: x[:1], {"out_dims": None}, ValueError, "differs between lane 0 and lane 1", "sum"),
    (lambda x: x, {"out_dims": "sum"}, ValueError, "(3,) in lane 0", "(2,) in lane 1"),
    (lambda x: x, {"out_dims": 1}, ValueError, "shape (3,)", "out_dims is 1"),
    (lambda x: x, {"out_dims": "items"}, TypeError, "torch.float32", '"items" joins lists'),
    (lambda x: (x, x), {"out_dims": (0,)}, ValueError, "length 1", "length 2"),
    (lambda x: x.tolist(), {}, ValueError, "length 3 in lane 0", '"items"'),
    (lambda x: x.long() if LANE() else x, {}, ValueError, "float32", "int64"),
    (lambda x: x.to_sparse() if LANE() else x, {}, ValueError, "in lane 0", "sparse_coo"),
    (lambda x: x if LANE() else None, {}, ValueError, "None in lane 0", "in lane 1"),
    (lambda x: None if LANE() else x, {}, ValueError, "in lane 0", "None in lane 1"),
    (lambda x: x.numpy() if LANE() else 1, {}, ValueError, "int in lane 0", "NumPy array"),
    (lambda x: [x] if LANE() else [], {}, ValueError, "only some lanes", '"items"'),
    (lambda x: [1] if LANE() else [], {}, ValueError, "[] in lane 0", '"items"'),
    (lambda x: x, {"pad": "0"}, TypeError, "pad has '0'", "number"),
    (lambda x: x, {"pad": {"a": 0}}, ValueError, "pad has a dict", "a single Tensor"),
]


@pytest.mark.parametrize("fn, options, error, what, more", BAD_OUTPUTS)
def test_outputs_that_cannot_be_joined_say_why(fn, options, error, what, more):
    with raises(error, "data_parallel: ", what, more):
        run(fn, **options)
