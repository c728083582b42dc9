"""A tree keeps its shape through a call, and one that has no end is refused."""

import io
import pickle
from typing import NamedTuple

import torch

import fpar
from tests.calls import X, raises, run
from tests.helpers import CPUS, Batch, randn, same


def test_nested_named_tuples_keep_their_classes():
    class Outer(NamedTuple):
        inner: Batch
        missing: None

    def fn(outer):
        assert (type(outer), type(outer.inner), outer.missing) == (Outer, Batch, None)
        return outer, outer.inner.x.max(1)

    inputs = Outer(Batch(randn(7, 2), randn(7)), None)
    got = fpar.gather(run(fn, inputs, out_dims="keep"), "cpu")
    same(got, fn(inputs))
    assert (type(got[0]), type(got[0].inner)) == (Outer, Batch)
    assert type(got[1]) is torch.return_types.max


def test_empty_containers_are_harmless():
    batch = {"x": randn(7), "list": [], "dict": {}, "tuple": (), "nested": [[], {}]}
    got = run(lambda batch: batch, batch)
    same(got.pop("x"), batch.pop("x"))
    assert got == batch


def nested(leaf, depth):
    for _ in range(depth):
        leaf = [leaf]
    return leaf


def test_tree_map_pairs_up_shards_and_passes_other_leaves_through():
    a, b = fpar.scatter(Batch(X, "tag"), CPUS), fpar.scatter(Batch(2 * X, None), CPUS)
    got = fpar.gather(fpar.tree_map(torch.add, a, b))
    assert (got.x.tolist(), got.y) == ((3 * X).tolist(), "tag")
    with raises(ValueError, "tree_map: tree is a dict with keys ['a']", "['b'] in tree 2"):
        fpar.tree_map(torch.add, {"a": X}, {"b": X})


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
