"""Every kind of leaf keeps its dtype, layout, memory format and identity."""

import enum
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import Tensor
from torch.testing import assert_close

import fpar
from tests.helpers import CPUS, Tagged, randn, same


def round_trip(tree, **options):
    return fpar.gather(fpar.scatter(tree, CPUS, **options), **options)


def read_only(array):
    array.flags.writeable = False
    return array


GRID = np.arange(14).reshape(7, 2)
NUMERIC = {
    **{code: GRID.astype(code) for code in ["?", "u1", "u2", "u8", "i4", "f2", "f8", "c8"]},
    "reversed": GRID[::-1],
    "Fortran order": np.asfortranarray(GRID),
    "big-endian": GRID.astype(">f4"),
    "read-only": read_only(GRID.copy()),
    "broadcast": np.broadcast_to(np.arange(2), (7, 2)),
    "field of a record": np.ones(7, "u1,f4")["f1"],
}
OTHER = {
    "strings": GRID.astype(str),
    "bytes": GRID.astype(bytes),
    "objects": np.array([{"id": i} for i in range(14)]).reshape(7, 2),
    "dates": GRID.astype("datetime64[D]"),
    "records": GRID.astype("i4,f4"),
    "long double": GRID.astype(np.longdouble),
    "masked": np.ma.masked_less(GRID, 5),
}


@pytest.mark.parametrize("kind", NUMERIC)
def test_numeric_arrays_arrive_as_tensors(kind):
    array = NUMERIC[kind]
    shards = fpar.scatter(array, CPUS)
    assert [type(shard) for shard in shards] == [Tensor] * 3
    got = fpar.gather(shards).numpy()
    assert (got.tolist(), got.dtype) == (array.tolist(), array.dtype.newbyteorder("="))


@pytest.mark.parametrize("dim", [0, 1, -1])
@pytest.mark.parametrize("kind", OTHER)
def test_other_arrays_are_split_as_arrays(kind, dim):
    array = OTHER[kind]
    shards = fpar.scatter(array, CPUS, dim=dim)
    assert [s.tolist() for s in shards] == [s.tolist() for s in np.array_split(array, 3, dim)]
    got = fpar.gather(shards, dim=dim)
    assert (type(got), got.dtype, got.tolist()) == (type(array), array.dtype, array.tolist())


@pytest.mark.parametrize("rule", [0, "sum", "mean", "max", "min"])
def test_arrays_and_numbers_that_lanes_return_are_joined_as_numpy_would(rule):
    x = randn(7, 2)
    reduce = lambda array, axis: array if rule == 0 else getattr(array, rule)(axis)
    fn = lambda _, x: (reduce(x.numpy(), 0), reduce(x.numpy(), None))
    got = fpar.data_parallel(fn, (), x, CPUS, out_dims=rule)
    assert type(got[0]) is np.ndarray
    assert_close(got, fn((), x))


@pytest.mark.parametrize("dim", [0, None, "items"])
@pytest.mark.parametrize("make", [torch.zeros, np.zeros])
def test_writing_to_a_shard_changes_no_other_nor_the_source(make, dim):
    source = [{"x": make(3)} for _ in range(3)]
    first, second, _ = fpar.scatter(source, CPUS, dim=dim)
    first[0]["x"] += 1
    first[0]["new"] = 1
    assert list(source[0]) == list(second[0]) == ["x"]
    assert not (source[0]["x"].any() or second[0]["x"].any())


def test_plain_values_and_scalar_tensors_go_to_every_lane():
    mode = enum.Enum("Mode", "train")
    plain = [1, 0.5, "a", b"b", None, mode.train, np.float32(2), len, torch.half, torch.Size([7])]
    batch = {"x": randn(7), "step": torch.tensor(3), "array": np.array(4), "plain": tuple(plain)}
    for shard in fpar.scatter(batch, CPUS):
        assert shard["plain"] == tuple(plain)
        assert_close((shard["step"], shard["array"]), (torch.tensor(3), torch.tensor(4)))


@pytest.mark.parametrize(
    "texts",
    [
        [Path("a"), Path("b"), Path("c"), Path("d")],
        [b"a", b"b", b"c", b"d"],
        [None, None, "c", None],
        ["a", "b"],
    ],
    ids=["paths", "bytes", "missing", "empty shard"],
)
def test_every_kind_of_text_is_batch_data(texts):
    assert fpar.scatter(texts, CPUS)[0] == texts[: len(texts) // 2]
    assert round_trip(texts) == texts


@pytest.mark.parametrize("rows", [2, 7])
@pytest.mark.parametrize("dim", [0, 1])
@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr, torch.sparse_csc])
def test_sparse_batches_keep_their_layout(layout, dim, rows):
    dense = randn(rows, rows).relu()
    sparse = dense.to_sparse(layout=layout)
    shards = fpar.scatter(sparse, CPUS, dim=dim)
    assert {shard.layout for shard in shards} == {layout}
    same([shard.to_dense() for shard in shards], dense.tensor_split(3, dim))
    same(fpar.gather(shards, dim=dim), sparse)


def test_block_sparse_batch_is_split_between_blocks():
    sparse = randn(6, 4).to_sparse_bsr((2, 2))
    same(round_trip(sparse), sparse)


@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
@pytest.mark.parametrize("product", [torch.sparse.mm, torch.mm])
def test_gradient_reaches_a_sparse_batch(product, layout):
    w, x = randn(3, 2), randn(7, 3).relu().to_sparse(layout=layout).requires_grad_()
    fn = lambda w, x: product(x, w)
    outputs = fpar.data_parallel(fn, w, x, CPUS), fn(w, x), fn(w, round_trip(x))
    got, want, back = (torch.autograd.grad(y.sin().sum(), x)[0].to_dense() for y in outputs)
    same((got, back), (want, want))
    (part,) = torch.autograd.grad(fn(w, fpar.scatter(x, CPUS)[1]).sin().sum(), x)
    same(part.to_dense(), want * torch.tensor([0, 0, 0, 1, 1, 0, 0])[:, None])


@pytest.mark.parametrize("rows", [2, 7])
def test_jagged_batch_is_split_by_row(rows):
    each = [randn(n + 1, 2) for n in range(rows)]
    nested = torch.nested.nested_tensor(each, layout=torch.jagged)
    same(list(round_trip(nested).unbind()), each)
    w = randn(3, 2, requires_grad=True)
    fn = lambda w, x: torch.nn.functional.linear(x, w)
    outputs = fpar.data_parallel(fn, w, nested, CPUS), fn(w, nested)
    same(*(torch.autograd.grad(y.values().sin().sum(), w) for y in outputs))


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_strided_nested_batch_may_leave_a_shard_empty():
    each = [randn(1, 2), randn(3, 2)]
    same(list(round_trip(torch.nested.nested_tensor(each)).unbind()), each)


@pytest.mark.parametrize("rows", [2, 4, 7])
@pytest.mark.parametrize("form", [torch.channels_last, torch.channels_last_3d])
def test_memory_format_survives(form, rows):
    x = randn(rows, *[2] * (3 if form == torch.channels_last else 4)).to(memory_format=form)
    pieces = [*fpar.scatter(x, CPUS), *fpar.replicate(x, CPUS), round_trip(x)]
    assert all(piece.is_contiguous(memory_format=form) for piece in pieces if len(piece))


@pytest.mark.parametrize(
    "dtype", [torch.bool, torch.int8, torch.int64, torch.bfloat16, torch.half, torch.cdouble]
)
def test_no_dtype_is_cast_even_under_autocast(dtype):
    x = torch.arange(7).to(dtype)
    with torch.autocast("cpu"):
        assert_close(round_trip(x), x)
        assert_close(round_trip(x, dim=None), x)


@pytest.mark.parametrize("dim", [0, None])
@pytest.mark.parametrize("x", [randn(7, requires_grad=True), randn(7)], ids=["grad", "no grad"])
def test_one_tensor_at_two_paths_stays_one(x, dim):
    shards = fpar.scatter({"a": x, "b": [x]}, CPUS, dim=dim)
    assert all(tree["a"] is tree["b"][0] for tree in [*shards, fpar.gather(shards, dim=dim)])


def test_ties_hold_in_params_detached_replicas_and_arrays():
    w, array = randn(2, requires_grad=True), np.ones(7)
    tied = lambda pair: pair[0] is pair[1]
    assert all(map(tied, fpar.replicate((w, w), CPUS, detach=True)))
    fn = lambda params, batch: tied(params) and tied(batch)
    assert fpar.data_parallel(fn, (w, w), (array, array), CPUS, out_dims=None)


class Shedding(Tensor):
    """Its results are plain, as those of torchvision's images are."""

    __torch_function__ = torch._C._disabled_torch_function_impl


@pytest.mark.parametrize("requires_grad", [False, True])
@pytest.mark.parametrize("cls", [Tagged, Shedding])
def test_subclass_and_its_attributes_survive(cls, requires_grad):
    w, x = (t.as_subclass(cls).requires_grad_(requires_grad) for t in (randn(2), randn(7, 2)))
    w.unit = x.unit = "m"

    def fn(w, x):
        assert (type(w), w.unit, type(x), x.unit) == (cls, "m", cls, "m")
        return x, x @ w

    echoed, y = fpar.data_parallel(fn, w, x, CPUS)
    assert (type(echoed), echoed.unit, type(y)) == (cls, "m", type(x @ w))
    for replica in fpar.replicate(w, CPUS, detach=True):
        assert (type(replica), replica.unit, replica.is_leaf) == (cls, "m", True)
    if requires_grad:
        y.sum().backward()
        assert w.grad.tolist() == pytest.approx(x.sum(0).tolist())


def test_wrapper_subclass_survives():
    from torch.testing._internal.two_tensor import TwoTensor

    w, x = TwoTensor(randn(2), randn(2)).requires_grad_(), TwoTensor(randn(7, 2), randn(7, 2))
    y = fpar.data_parallel(lambda w, x: x @ w, w, x, CPUS)
    y.sum().backward()
    same((y.a, y.b, w.grad.a, w.grad.b), (x.a @ w.a, x.b @ w.b, x.a.sum(0), x.b.sum(0)))
