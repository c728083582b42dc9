"""`gather` and `reduce` on values that no map made."""

import numpy as np
import pytest
import torch

import fpar
from tests.calls import X, raises
from tests.helpers import CPUS, same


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
