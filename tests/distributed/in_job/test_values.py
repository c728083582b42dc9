"""What travels between processes, and what each one ends up with."""

import collections
import copy
import dataclasses
import enum
import gc
import pathlib
import pickle
import weakref

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_sequence

import fpar
from fpar.distributed import local
from tests.display.reading import both
from tests.helpers import OUTERMOST, Batch, randn, same

DTYPES = [
    *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64),
    *(torch.complex64, torch.complex128),
]


def own(x, sizes, me):
    return x.split(sizes)[me]


def test_the_job_has_one_device_for_each_process(job, me):
    assert fpar.devices() == job and len(job) == fpar.distributed.process_count() == 3
    assert fpar.distributed.init(timeout=20) == job
    index = fpar.spmd(lambda: fpar.distributed.process_index(), out_dims="stack")
    assert index().tolist() == [0, 1, 2]
    assert list(fpar.parallel_apply(fpar.axis_index, devices=["cpu"] * 2)) == [0, 1]


def test_another_processs_shard_cannot_be_read(job, me):
    shards = fpar.scatter(torch.arange(3))
    assert shards[me].item() == me
    with pytest.raises(RuntimeError, match="belongs to another process"):
        shards[(me + 1) % 3]


def test_a_slice_of_the_jobs_devices_runs_on_those_processes(job):
    where = lambda x: x * 0 + fpar.distributed.process_index()
    assert fpar.spmd(where, devices=job[1:])(torch.arange(3)).tolist() == [1, 1, 2]


@pytest.mark.parametrize("rows", [5, 200_000])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_dtype_is_gathered_and_summed(job, dtype, rows):
    x = torch.randint(0, 2 if dtype is torch.bool else 20, (3, 2, rows)).to(dtype)
    same(fpar.gather(fpar.scatter(x, dim=2), dim=2), x, atol=0, rtol=0)
    expected = x.sum(0) if dtype is torch.bool else x[0] + x[1] + x[2]
    transposed = fpar.pmap(lambda x: fpar.psum(x.T), out_dims=None)(x)
    same(transposed, expected.T, atol=0, rtol=0)


@pytest.mark.parametrize("dtype", [torch.uint16, torch.uint64, torch.float8_e4m3fn], ids=str)
def test_dtypes_that_cannot_be_added_are_gathered(job, dtype):
    x = torch.arange(7).to(dtype)
    assert fpar.gather(fpar.scatter(x)).double().tolist() == list(range(7))


@pytest.mark.parametrize(("op", "expected"), [("and", 8), ("or", 15), ("xor", 15), ("prod", 1080)])
def test_bitwise_ops_and_products(job, me, op, expected):
    x = torch.tensor([[12, 10, 9][me]], dtype=torch.int16)
    assert fpar.reduce(local(x), op=op).item() == expected


@pytest.mark.parametrize("op", ["max", "min"])
def test_an_extreme_keeps_nan(job, me, op):
    assert fpar.reduce(local(torch.tensor([torch.nan if me == 1 else 1.0])), op=op).isnan()


def test_memory_format_and_layout_survive(job):
    images = randn(5, 3, 2, 2).contiguous(memory_format=torch.channels_last)
    sparse = randn(5, 4).relu()
    tree = images, sparse.to_sparse(), sparse.to_sparse_csr(), randn(5).cdouble().conj()
    tree += (sparse.to_sparse_bsc((1, 2)),)
    found = fpar.gather(fpar.scatter(tree))
    same(found, tree)
    assert found[0].is_contiguous(memory_format=torch.channels_last)


def test_replicate_sends_process_0s_values_and_sums_their_gradients(job, me):
    w = torch.full((2,), 1.0 + me, requires_grad=True)
    replicas = fpar.replicate({"w": w, "count": torch.tensor(me)})
    same(replicas[me], {"w": torch.ones(2), "count": torch.tensor(0)})
    fpar.reduce(
        fpar.parallel_apply(lambda p: p["w"].sum() * fpar.axis_index(), replicas)
    ).backward()
    same(w.grad, torch.full((2,), 3.0))


@pytest.mark.parametrize("sizes", [(4, 1, 2), (0, 5, 2), (0, 0, 7), (3, 0, 4)])
def test_each_process_loads_its_own_rows(job, me, sizes):
    w, x, names = randn(3), randn(7, 3), np.array(list("abcdefg"))
    batch = local(
        {"x": own(x, sizes, me), "names": list(map(str, np.split(names, np.cumsum(sizes))[me]))}
    )

    def loss(w, batch):
        assert len(batch["x"]) == len(batch["names"]) > 0
        return (batch["x"] @ w).sin().mean(), [name.upper() for name in batch["names"]]

    expected = torch.func.grad_and_value(lambda w: (x @ w).sin().mean())(w)
    for params in w, fpar.replicate(w):
        grads, (value, upper) = fpar.grad_and_value(loss, has_aux=True)(params, batch)
        same((grads if params is w else grads[me], value), expected)
        assert upper == list("ABCDEFG")


@pytest.mark.parametrize("outer", OUTERMOST)
@pytest.mark.parametrize("resident", [False, True])
def test_a_process_with_no_rows_takes_part_in_every_derivative(job, outer, resident):
    def rows(w, x, total=fpar.psum):
        y = (x @ w).tanh()
        return y * total(y.sum())

    def split(w, x):
        x = x * w.sum()
        if resident:
            return fpar.data_parallel(rows, fpar.replicate(w), fpar.scatter(x, sizes=(0, 3, 2)))
        return fpar.data_parallel(rows, w, x, sizes=(0, 3, 2))

    w, x = randn(2), randn(5, 2)
    whole = lambda w, x: rows(w, x * w.sum(), lambda y: y)
    same(OUTERMOST[outer](split)(w, x), OUTERMOST[outer](whole)(w, x))


@pytest.mark.parametrize("sizes", [(4, 0, 2), (0, 6, 0), (2, 2, 2)])
def test_every_process_gets_the_batch_norm_statistics(job, me, sizes):
    model, x = nn.BatchNorm1d(2).double(), randn(6, 2)
    params = dict(model.named_parameters())
    fpar.data_parallel(fpar.functional(model), params, local(own(x, sizes, me)))
    same(model.running_mean, 0.1 * x.mean(0))
    assert model.num_batches_tracked == 1


def test_kept_results_of_a_short_batch_can_be_used_again(job):
    kept = fpar.data_parallel(torch.mul, torch.tensor(2), torch.arange(2), out_dims="keep")
    assert len(kept) == 2
    assert fpar.gather(fpar.parallel_apply(torch.neg, kept)).tolist() == [0, -2]


class Colour(enum.Enum):
    RED = 1
    BLUE = 2


@dataclasses.dataclass(frozen=True)
class Box:
    corners: torch.Tensor
    label: str


def test_plain_values_travel_without_pickle(job, me, monkeypatch):
    def items(lane):
        return [
            [f"é\ud800{lane}" * 900, b"\xff", pathlib.Path("a") / str(lane), 2**70, 1j, {lane}],
            [Colour(1 + lane % 2), torch.int8, np.float32(lane), {(1, lane): None}],
            [collections.OrderedDict({str(lane): 1}), Batch(lane, "y")][: lane + 1],
        ][: 3 - lane % 2]

    for name in "loads", "load", "Unpickler":
        monkeypatch.setattr(pickle, name, None)
    found = fpar.spmd(lambda: items(fpar.axis_index()), out_dims="items")()
    assert repr(found) == repr(items(0) + items(1) + items(2))


def test_lanes_may_return_unlike_lists_of_tensors(job):
    def detect(w, lane):
        boxes = [Box(w * (i + 1), f"{lane}.{i}") for i in range(lane)]
        return [torch.tensor([lane]), *boxes]

    w = randn(4, requires_grad=True)
    found = fpar.spmd(lambda w: detect(w, fpar.axis_index()), in_dims=None, out_dims="items")(w)
    assert [getattr(x, "label", None) for x in found] == [None, None, "1.0", None, "2.0", "2.1"]
    (found[2].corners + found[5].corners).sum().backward()
    same(w.grad, torch.full_like(w, 3))


def test_arrays_and_packed_sequences_are_joined(job):
    packed = pack_sequence([randn(n, 2) for n in (2, 5, 3, 1)], enforce_sorted=False)
    same(fpar.gather(fpar.scatter(packed)).data, packed.data)
    arrays = fpar.spmd(lambda x: x.numpy() * 2)(torch.arange(4))
    assert arrays.tolist() == [0, 2, 4, 6]


class Cache:
    def __init__(self, value):
        self.value = value


def test_an_object_that_cannot_travel_must_be_kept_or_be_the_same(job, me):
    fn = lambda x: {"y": x, "cache": Cache(x), "constant": Cache(1)}
    out = fpar.spmd(fn, out_dims={"cache": "keep"})(torch.arange(3))
    assert out["cache"][me].value.item() == me and out["constant"].value == 1
    for value in lambda x: x, lambda x: x.item():
        with pytest.raises(TypeError, match=r'spmd: output has a Cache .* "keep"'):
            fpar.spmd(lambda x, value=value: [Cache(value(x))], out_dims="items")(torch.arange(3))


def test_a_class_is_never_imported_to_read_a_tree(job, me):
    point = collections.namedtuple("Point", "x", module="this")  # Importing it would print.
    with pytest.raises(TypeError, match="has a Point"):
        fpar.spmd(lambda: [point(1)] if me == 0 else [], out_dims="items")()
        fpar.spmd(fpar.barrier)()  # Process 0 could read every tree, and learns of it here.


def test_generators_stay_in_step_when_only_one_lane_draws(job, me):
    fpar.spmd(lambda: torch.rand(1) if me == 1 else torch.zeros(1))()
    assert len(set(fpar.gather(local(torch.rand(1))).tolist())) == 1


def test_a_call_frees_its_tensors_without_the_cycle_collector(job):
    seen = []

    def fn(w, x):
        seen.append(weakref.ref(y := x * w))
        return fpar.psum(y.square().sum())

    w, x = randn(1, requires_grad=True), randn(5)
    gc.disable()
    try:
        fpar.data_parallel(fn, w, x, out_dims="sum")
        fpar.grad_and_value(fn)(w, x)
        seen += [weakref.ref(w), weakref.ref(x)]
        del w, x
        assert [ref() for ref in seen] == [None] * 4
    finally:
        gc.enable()


def test_a_process_whose_lane_draws_nothing_advances_its_generator_as_the_others_do(job):
    def state_after(drawing):
        torch.manual_seed(0)
        fpar.parallel_apply(lambda: torch.rand(1) if fpar.axis_index() in drawing else None)
        return torch.get_rng_state()

    assert state_after({1}).equal(state_after({0, 1, 2}))
    assert not state_after({1}).equal(state_after(()))


def test_shards_show_only_this_processs_entry_and_cannot_be_pickled(job, me):
    shards = fpar.scatter({"x": torch.ones(15)})
    for text in both(shards):
        assert f"this process has lane {me}" in text and "float32[5]" in text
    copied = copy.deepcopy(shards)
    assert copied.devices is shards.devices and copied[me]["x"] is not shards[me]["x"]
    with pytest.raises(RuntimeError, match=r"another process.*fpar\.gather"):
        pickle.dumps(shards)
