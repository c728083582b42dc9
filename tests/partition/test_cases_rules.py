"""The rules for going in and coming out, and what is refused."""

import collections
import datetime
import io
import pickle
import re
import types

import numpy as np
import pytest
import torch

import fpar
from tests.helpers import CPUS, Batch, randn, same

X = torch.arange(7.0)
LANE = fpar.axis_index


def run(fn, inputs=X, **options):
    return fpar.data_parallel(lambda _, shard: fn(shard), (), inputs, CPUS, **options)


def raises(error, *parts):
    return pytest.raises(error, match="(?s)" + ".*".join(map(re.escape, parts)))


def nested(leaf, depth):
    for _ in range(depth):
        leaf = [leaf]
    return leaf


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


@pytest.mark.parametrize("op", ["sum", "mean", "max", "min", "prod", "and", "or", "xor"])
def test_reduce_takes_every_op(op):
    a, b, c = values = list(torch.tensor([[7, 1], [6, 2], [3, 4]]))
    want = {
        "sum": a + b + c,
        "mean": (a + b + c) / 3,
        "max": a.maximum(b).maximum(c),
        "min": a.minimum(b).minimum(c),
        "prod": a * b * c,
        "and": a & b & c,
        "or": a | b | c,
        "xor": a ^ b ^ c,
    }
    same(fpar.reduce(values, op=op), want[op])


def test_gather_and_reduce_take_a_tree_with_shards_in_it():
    tree = {"x": fpar.scatter(X, CPUS), "w": fpar.replicate(X, CPUS), "step": 3}
    same(fpar.gather(tree, dim={"w": None}), {"x": X, "w": X, "step": 3})
    same(fpar.reduce([tree["w"]]), [3 * X])


def test_tree_map_pairs_up_shards_and_passes_other_leaves_through():
    a, b = fpar.scatter(Batch(X, "tag"), CPUS), fpar.scatter(Batch(2 * X, None), CPUS)
    got = fpar.gather(fpar.tree_map(torch.add, a, b))
    assert (got.x.tolist(), got.y) == ((3 * X).tolist(), "tag")
    with raises(ValueError, "tree_map: tree is a dict with keys ['a']", "['b'] in tree 2"):
        fpar.tree_map(torch.add, {"a": X}, {"b": X})


def test_shards_anywhere_in_an_argument_stay_and_choose_the_devices():
    shards = fpar.scatter(X, CPUS, sizes=(1, 4, 2))
    fn = lambda _, batch: (batch.x + batch.y, batch.x is shards[LANE()])
    same(fpar.data_parallel(fn, (), Batch(shards, X)), (2 * X, True))


def test_shards_survive_pickling_and_the_default_load():
    shards, file = fpar.scatter({"x": X}, CPUS), io.BytesIO()
    torch.save(shards, file)
    file.seek(0)
    for loaded in torch.load(file), pickle.loads(pickle.dumps(shards)):
        assert loaded.devices == shards.devices
        same(fpar.gather(loaded), {"x": X})


def test_a_tree_may_be_200_deep_and_no_more():
    same(fpar.tree_leaves(run(lambda tree: tree, nested(X, 200))), [X])
    with raises(ValueError, "inputs[0][0]", "limit on a tree's depth is 200"):
        run(len, nested(X, 100_000))


def test_a_cycle_is_named_wherever_it_is():
    cycle = {"x": X}
    cycle["more"] = [cycle]
    with raises(ValueError, "inputs['more'][0] is a dict that contains itself"):
        run(len, cycle)
    with raises(ValueError, "output['more'][0] is a dict that contains itself"):
        run(lambda _: cycle)
    with raises(ValueError, "in_dims['more'][0] is a dict that contains itself"):
        run(len, in_dims=cycle)


class Names(list):
    pass


@pytest.mark.parametrize(
    "values",
    [
        (1.0, 2.0),
        [1, None],
        [np.int64(1)],
        [[1, 2], [3]],
        [{"id": 1}, {"id": 2}],
        (datetime.date.min, datetime.date.max),
        range(7),
        collections.deque([1, 2]),
        Names("abcdefg"),
    ],
    ids=repr,
)
def test_plain_values_that_might_be_rows_are_refused(values):
    with raises(TypeError, "inputs.y is a", 'in_dims={"y": "items"}', "None"):
        run(len, Batch(X, values))


BAD_INPUTS = [
    (Batch(X, X), {"in_dims": (0, 0, 0)}, ValueError, "tuple of length 3 for inputs", "prefix"),
    (Batch(X, X), {"in_dims": {"z": 0}}, ValueError, "keys ['z']", "keys ['x', 'y']"),
    (Batch(X, X), {"in_dims": (0, (0, 0))}, ValueError, "inputs.y", "a single Tensor"),
    (Batch(X, X), {"in_dims": {"y": 1}}, ValueError, "1 for inputs.y", "shape (7,)"),
    (Batch(X, ["a"]), {}, ValueError, "inputs.y has 1 rows", "inputs.x has 7"),
    (Batch(X, [X]), {"in_dims": {"y": "items"}}, ValueError, "inputs.y has 1 rows", "has 7"),
    (Batch(X, types.SimpleNamespace(x=X)), {}, TypeError, "inputs.y", "cannot open"),
    (Batch(X, {X}), {}, TypeError, "inputs.y is a set", "cannot open"),
    (X, {"in_dims": "items"}, TypeError, '"items" for inputs', "not a list"),
    (X, {"in_dims": "mean"}, ValueError, "in_dims has 'mean'", '"items"'),
    (X, {"in_dims": 0.0}, TypeError, "in_dims has 0.0", "Use an int"),
    (X, {"in_dims": True}, TypeError, "in_dims has True", "Use an int"),
    (X, {"out_dims": "avg"}, ValueError, "out_dims has 'avg'", '"mean"'),
    (X, {"sizes": (5, 1, 2)}, ValueError, "add up to 8", "7 rows"),
    (X, {"sizes": (9, -1, -1)}, ValueError, "[9, -1, -1]", "negative"),
    (X, {"sizes": (5, 2)}, ValueError, "2 entries for 3 devices", "one for each"),
    (X, {"sizes": (5.0, 1, 1)}, TypeError, "sizes must be one int", "5.0"),
    (X, {"sizes": 3}, TypeError, "sizes must be one int", "3"),
    (X, {"sizes": lambda rows: None}, TypeError, "sizes must be one int", "None"),
    (1.0, {"sizes": (1, 1, 1)}, ValueError, "sizes is given", "no rows"),
]


@pytest.mark.parametrize("inputs, options, error, what, more", BAD_INPUTS)
def test_bad_input_is_refused_before_fn_runs(inputs, options, error, what, more):
    with raises(error, "data_parallel: ", what, more):
        run(lambda _: pytest.fail("fn ran"), inputs, **options)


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


def test_the_moves_say_what_is_wrong():
    with raises(TypeError, "gather: shards is a Tensor", "Pass Shards"):
        fpar.gather(X)
    with raises(ValueError, "reduce: shards is empty"):
        fpar.reduce([])
    with raises(ValueError, "gather: dim has 'sum'"):
        fpar.gather([X, X], dim="sum")
    with raises(ValueError, "gather: shards is 1 in lane 0, but 2", "fpar.reduce"):
        fpar.gather([1, 2])
    with raises(TypeError, "reduce: shards is torch.float32", "'xor' needs integers"):
        fpar.reduce([X, X], op="xor")
    with raises(TypeError, "replicate: tree is a Linear", "named_parameters"):
        fpar.replicate(torch.nn.Linear(1, 1), CPUS)


@pytest.mark.parametrize(("dtype", "top"), [("uint8", 255), ("int8", 127), ("float16", 60000)])
def test_a_mean_of_narrow_values_does_not_overflow(dtype, top):
    arrays = [np.array([top, low], dtype) for low in (0, 3, 6)]
    assert fpar.reduce(arrays, op="mean").tolist() == [top, 3]
    mean = fpar.reduce(list(map(torch.from_numpy, arrays)), op="mean")
    assert mean.tolist() == [top, 3]
    assert mean.dtype == (torch.from_numpy(arrays[0]) / 3).dtype
