"""How a batch is split between lanes, and which inputs are refused."""

import collections
import datetime
import types

import numpy as np
import pytest
import torch
from torch import nn
from torch.func import functional_call
from torch.nn.utils.rnn import pack_sequence, unpack_sequence

import fpar
from tests.calls import X, cpus, raises, run, weights
from tests.helpers import CPUS, Batch, randn, same

LANE = fpar.axis_index


@pytest.mark.parametrize("rows, sizes", [(9, [3, 2, 2, 2]), (36, [6, 5, 5, 5, 5, 5, 5])])
def test_rows_are_balanced(rows, sizes):
    w, x, devices = randn(3, 2), randn(rows, 3), cpus(len(sizes))
    assert [len(shard) for shard in fpar.scatter(x, devices)] == sizes
    same(fpar.data_parallel(lambda w, x: x @ w, w, x, devices), x @ w)


@pytest.mark.parametrize("rows", [0, 1])
def test_fn_runs_once_for_at_most_one_row(rows):
    x, calls = randn(rows, 3), []

    def fn(batch):
        calls.append(batch[1])
        return batch[0] * batch[1]

    same(run(fn, (x, 0.5), cpus(4)), x * 0.5)
    assert calls == [0.5]


def test_leaves_that_disagree_on_rows_are_both_named():
    message = r"inputs\.y has 1 rows along dim 0, but inputs\.x has 6.\n.*in_dims=\{\"y\": None\}"
    with pytest.raises(ValueError, match=message):
        run(lambda batch: batch.x, Batch(randn(6, 2), randn(1, 2)))


def test_each_id_comes_back_once_and_in_order():
    assert run(lambda ids: ids, torch.arange(17), cpus(8)).tolist() == list(range(17))


def test_each_leaf_has_its_own_batch_dimension():
    lstm = nn.LSTM(3, 4, num_layers=2, batch_first=True).double()
    inputs = randn(6, 5, 3), (randn(2, 6, 4), randn(2, 6, 4)), randn(5, 5)

    def fn(params, inputs):
        x, state, mask = inputs
        return functional_call(lstm, params, (mask @ x, state))

    dims = {"in_dims": (0, 1, None), "out_dims": (0, 1)}
    same(fpar.data_parallel(fn, weights(lstm), inputs, cpus(4), **dims), fn(weights(lstm), inputs))


@pytest.mark.parametrize("kind", [list, tuple])
def test_captions_stay_beside_their_images(kind):
    batch = {"images": torch.arange(5), "captions": kind("abcde")}
    first, second = fpar.scatter(batch, cpus(2))
    assert (first["images"].tolist(), first["captions"]) == ([0, 1, 2], kind("abc"))
    assert (second["images"].tolist(), second["captions"]) == ([3, 4], kind("de"))


def test_items_are_split_without_being_opened():
    images = [randn(3, n, n + 1, requires_grad=True) for n in (2, 3, 4, 5)]
    same(list(fpar.scatter(images, cpus(2), dim="items")), [images[:2], images[2:]])
    squares = run(lambda some: [x * x for x in some], images, in_dims="items", out_dims="items")
    grads = torch.autograd.grad(sum(x.sum() for x in squares), images)
    same(list(grads), [2 * x for x in images])


@pytest.mark.parametrize("count", [2, 3, 4])
@pytest.mark.parametrize("lengths", [(2, 5, 3), (5, 3, 2)])
def test_packed_sequence_is_split_by_sequence(lengths, count):
    lstm = nn.LSTM(3, 4).double()
    sequences = [randn(n, 3) for n in lengths]
    packed = pack_sequence(sequences, enforce_sorted=lengths[0] == 5)
    same(unpack_sequence(fpar.gather(fpar.scatter(packed, cpus(count)))), sequences)
    got = fpar.data_parallel(
        fpar.functional(lstm), weights(lstm), packed, cpus(count), out_dims=(0, 1)
    )
    want = lstm(packed)
    same(tuple(got), tuple(want))
    same(got[0].batch_sizes, want[0].batch_sizes)
    same(*(torch.autograd.grad(y.data.sin().sum(), lstm.parameters()) for y, _ in (got, want)))


@pytest.mark.parametrize("sizes", [(5, 2, 1), (0, 8, 0), lambda n: (n - 3, 2, 1)])
def test_sizes_change_neither_loss_nor_gradient(sizes):
    w, x, loss = randn(3), randn(8, 3), lambda w, x: (x @ w).square().mean()
    step = fpar.grad_and_value(loss, devices=CPUS, sizes=sizes)
    same(step(w, x), torch.func.grad_and_value(loss)(w, x))


def test_a_list_of_numbers_must_say_what_it_is():
    batch = {"x": randn(3, 2), "lengths": [5, 3, 2]}
    with pytest.raises(TypeError, match=r"inputs\['lengths'\].*\"lengths\": \"items\".*None"):
        run(lambda batch: batch["x"], batch)
    lengths = lambda batch: batch["lengths"]
    assert run(lengths, batch, in_dims={"lengths": "items"}, out_dims="items") == [5, 3, 2]
    assert run(lengths, batch, in_dims={"lengths": None}, out_dims="items") == [5, 3, 2] * 3


def test_first_layer_may_work_in_place():
    model = nn.Sequential(nn.ReLU(inplace=True), nn.Linear(3, 2)).double()
    x = randn(7, 3, requires_grad=True)
    got = fpar.data_parallel(fpar.functional(model), weights(model), x * 1, CPUS)
    want = model(x * 1)
    same(got, want)
    same(*(torch.autograd.grad(y.sum(), [x, *model.parameters()]) for y in (got, want)))


def test_lazy_parameter_is_named():
    lazy = nn.LazyLinear(2)
    with pytest.raises(ValueError, match=r"params\['weight'\] is an uninitialized parameter"):
        fpar.data_parallel(fpar.functional(lazy), weights(lazy), randn(7, 3), CPUS)


def test_resident_leaves_are_never_copied_again():
    replicas = fpar.replicate([torch.ones(1) for _ in range(3000)], CPUS)
    addresses = [[leaf.data_ptr() for leaf in replica] for replica in replicas]
    fn = lambda leaves, _: [leaf.data_ptr() for leaf in leaves] == addresses[fpar.axis_index()]
    x = randn(7)
    assert all(fpar.data_parallel(fn, replicas, x, out_dims=None) for _ in range(100))


def test_shards_anywhere_in_an_argument_stay_and_choose_the_devices():
    shards = fpar.scatter(X, CPUS, sizes=(1, 4, 2))
    fn = lambda _, batch: (batch.x + batch.y, batch.x is shards[LANE()])
    same(fpar.data_parallel(fn, (), Batch(shards, X)), (2 * X, True))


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


def test_patches_beside_their_counts_are_pointed_to_items():
    batch = {"counts": torch.ones(7), "patches": randn(19, 4)}
    with pytest.raises(ValueError, match=r'several entries for each row.*"items"'):
        fpar.scatter(batch, CPUS)


def test_keywords_reach_pmap_and_weight_and_may_be_shards():
    x, scales = randn(3, 2), fpar.scatter(torch.arange(3.0), CPUS)
    same(fpar.pmap(lambda x, scale: x * scale)(x, scale=scales), x * torch.arange(3.0)[:, None])
    weight = lambda x, power: len(x) ** power
    mean = fpar.spmd(lambda x, power: x.mean(), devices=CPUS, out_dims="mean", weight=weight)
    same(mean(rows := randn(7), power=1), rows.mean())


def test_shards_on_other_devices_are_refused():
    with pytest.raises(ValueError, match=r"params\['w'\] is Shards on .* the call runs on"):
        fpar.data_parallel(torch.mul, {"w": fpar.replicate(randn(1), CPUS[:2])}, randn(7), CPUS)
