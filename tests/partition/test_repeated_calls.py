"""Calls reuse the plans of earlier calls, and that never shows in a result."""

import gc
import itertools
import tracemalloc
import weakref

import pytest
import torch
from torch.func import grad

import fpar
from tests.helpers import CPUS, Batch, randn, same


def double(_, tree):
    return fpar.tree_map(lambda t: 2 * t, tree)


def similar_trees():
    """Each differs from another in one fact on which a plan depends."""
    a, b = randn(7, 2), randn(7, 2)
    return [
        {"x": a, "y": b},
        {"y": b, "x": a},
        {"x": a, "y": a},
        {"x": a, "y": b.float()},
        {"x": a[:5], "y": b[:5]},
        {"x": a, "y": b.to_sparse()},
        {"x": a, "y": None},
        {"x": a, "y": 1},
        {"x": a, "y": 2},
        {"x": a, "y": [b]},
        (a, b),
        [a, b],
        Batch(a, b),
    ]


def test_a_tree_is_not_mistaken_for_a_similar_one():
    for pair in itertools.permutations(similar_trees(), 2):
        for tree in pair:
            result = fpar.data_parallel(double, None, tree, CPUS)
            assert type(result) is type(tree)
            assert not isinstance(tree, dict) or list(result) == list(tree)
            same(result, double(None, tree))


def test_dims_that_the_user_changes_in_place_take_effect():
    tree, dims = {"x": randn(7, 7), "y": randn(7, 7)}, {"x": 0, "y": 0}
    for dims["y"] in 0, 1, 0:
        shards = fpar.scatter(tree, CPUS, dim=dims)
        same([shard["y"] for shard in shards], list(tree["y"].tensor_split(3, dims["y"])))


def test_a_bad_call_raises_after_a_similar_good_one():
    for _ in range(2):
        fpar.data_parallel(double, None, (randn(7), randn(7)), CPUS)
        with pytest.raises(ValueError, match=r"inputs\[1\] has 6 rows"):
            fpar.data_parallel(double, None, (randn(7), randn(6)), CPUS)


def test_plain_outputs_are_compared_in_every_call():
    fpar.data_parallel(lambda _, x: len(x), None, randn(6), CPUS, out_dims=None)
    with pytest.raises(ValueError, match="output"):
        fpar.data_parallel(lambda _, x: len(x), None, randn(7), CPUS, out_dims=None)


def test_one_step_follows_parameters_that_become_tied_and_batches_that_shrink():
    loss = lambda p, x: (x * p[0] + p[1].sin()).square().mean()
    step, a, b = fpar.grad_and_value(loss, devices=CPUS), randn(2), randn(2)
    for params, rows in itertools.product([(a, b), (a, a), (a, b)], [7, 2, 7]):
        x = randn(rows, 2)
        same(step(params, x)[0], grad(loss)(params, x))


def test_a_collective_sums_the_numbers_of_each_call():
    total = fpar.spmd(lambda x, n: fpar.psum(n), devices=CPUS, in_dims=(0, None), out_dims=None)
    assert [total(randn(7), n) for n in (1, 2, 2.5)] == [3, 6, 7.5]


def test_a_call_keeps_neither_tensors_nor_keys_alive():
    class Key:
        pass

    key, x = Key(), randn(7)
    references = [weakref.ref(key), weakref.ref(x)]
    for tree in {"x": x}, {key: x}:
        references.append(weakref.ref(*fpar.data_parallel(double, None, tree, CPUS).values()))
    del key, x, tree
    gc.collect()
    assert [reference() for reference in references] == [None] * 4


def test_memory_stays_bounded_when_every_batch_has_a_new_shape():
    def peak_while_scattering(widths):
        tracemalloc.reset_peak()
        for width in widths:
            fpar.scatter(torch.empty(0, width), CPUS)
        return tracemalloc.get_traced_memory()[1]

    tracemalloc.start()
    try:
        first, later = map(peak_while_scattering, [range(600), range(600, 2400)])
    finally:
        tracemalloc.stop()
    assert later < 2 * first
