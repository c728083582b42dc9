"""Collectives between threads on the CPU. The contract suite has what holds for every back end."""

import gc
import time
import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.func import grad
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint

import fpar
from tests.collectives.definitions import CASES, stacked
from tests.helpers import CPUS, randn, same

LAYOUTS = [torch.sparse_coo, torch.sparse_csr]


def each(fn, values):
    return list(fpar.parallel_apply(fn, fpar.Shards(values, ["cpu"] * len(values))))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_sums_of_sparse_tensors_stay_sparse(layout):
    dense = randn(3, 4, 2) * (torch.rand(3, 4, 2) < 0.4)
    sums = lambda x: (fpar.psum(x), fpar.pmean(x), fpar.pmean(x, weight=fpar.axis_index()))
    for results in each(sums, [x.to_sparse(layout=layout) for x in dense]):
        assert {result.layout for result in results} == {layout}
        expected = dense.sum(0), dense.mean(0), (dense[1] + 2 * dense[2]) / 3
        same([result.to_dense() for result in results], expected)


def test_sparse_tensors_are_summed_in_parts_and_with_dense_ones():
    dense = randn(3, 3, 2) * (torch.rand(3, 3, 2) < 0.5)
    sparse = [x.to_sparse() for x in dense]
    for tiled in False, True:
        parts = each(lambda x, tiled=tiled: fpar.psum_scatter(x, tiled=tiled).to_dense(), sparse)
        same(torch.stack(parts).view(3, 2), dense.sum(0))
    same(each(fpar.psum, [sparse[0], dense[1], sparse[2]]), [dense.sum(0)] * 3)


def test_sparse_gradients_pass_through_psum():
    def in_lane(table, ids):
        table = table.detach().requires_grad_()
        F.embedding(ids, table, sparse=True).sum().backward()
        return fpar.psum(table.grad)

    ids = torch.tensor([0, 4, 4, 1])
    for summed in fpar.spmd(in_lane, devices=CPUS, in_dims=(None, 0), out_dims="keep")(
        randn(5, 1), ids
    ):
        assert summed.is_sparse
        assert summed.to_dense().flatten().tolist() == [1, 1, 0, 0, 2]


def test_sum_of_sparse_tensors_is_differentiable():
    x = randn(3, 4).requires_grad_()
    fpar.pmap(lambda x: fpar.psum(x.to_sparse()).to_dense().sin())(x).sum().backward()
    same(x.grad, grad(lambda x: 3 * x.sum(0).sin().sum())(x))


def test_complex_gradients_equal_those_of_the_definitions():
    names = [name for name in CASES if name not in ("pmax", "pmin")]
    x = torch.randn(3, 3, 2, dtype=torch.cdouble)
    for collective, definition in map(CASES.get, names):
        real = lambda f: lambda x: f(x * x).exp().imag.sum()
        expected = grad(real(stacked(definition)))(x)
        same(fpar.pmap(grad(real(collective)))(x), expected)
        same(grad(real(fpar.pmap(collective)))(x), expected)


@pytest.mark.parametrize("count", [1, 2, 9])
def test_any_number_of_lanes_gets_results_of_its_own(count):
    def in_lane(x):
        results = [
            fpar.psum(x),
            fpar.pmax(x),
            fpar.all_reduce(x, op="prod"),
            fpar.all_gather(x, tiled=True),
            fpar.pbroadcast(x),
        ]
        return x, results

    x = randn(count, 2)
    lanes = each(in_lane, list(x.clone()))
    for _, results in lanes:
        same(results, [x.sum(0), x.amax(0), x.prod(0), x.flatten(), x[0]])
    tensors = fpar.tree_leaves(lanes)
    assert len({tensor.data_ptr() for tensor in tensors}) == len(tensors)


@pytest.mark.parametrize("collective", [fpar.psum, fpar.pmax, fpar.pbroadcast])
def test_ten_times_the_lanes_take_about_ten_times_the_operations(collective):
    def operations(count):
        calls = []

        class Counter(TorchFunctionMode):
            def __torch_function__(self, func, types, args=(), kwargs=None):
                calls.append(func)
                return func(*args, **kwargs or {})

        with Counter():
            each(collective, [torch.ones(2)] * count)
        return len(calls)

    assert operations(60) < 12 * operations(6)


def test_collective_in_a_nested_map_is_the_inner_maps():
    inner = fpar.pmap(lambda x: fpar.psum(x.sin(), "j"), "j")
    nested = fpar.pmap(lambda x: fpar.pmax(inner(x), "i") * x, "i")
    whole = lambda x: x.sin().sum(1).amax(0) * x
    x = randn(3, 2)
    same(torch.func.jacrev(nested)(x), torch.func.jacrev(whole)(x))


def test_backward_outside_reaches_a_leaf_that_lanes_close_over():
    w, x = randn(2).requires_grad_(), randn(7, 2)
    fpar.spmd(lambda x: x * fpar.psum((w * x).sum(0)), devices=CPUS)(x).sum().backward()
    same(w.grad, x.sum(0).square())


@pytest.mark.parametrize("outer", ["autograd", "grad"])
def test_lane_and_caller_cannot_both_drive_plain_autograd(outer):
    mapped = fpar.pmap(lambda x: torch.autograd.grad(fpar.psum(x * x), x, create_graph=True)[0])
    with pytest.raises(RuntimeError, match="both cannot differentiate it"):
        if outer == "grad":
            grad(lambda x: mapped(x).sum())(randn(3))
        else:
            mapped(randn(3).requires_grad_())


def test_lanes_in_different_grad_modes_cannot_share_the_callers_graph():
    def in_lane(x):
        with torch.set_grad_enabled(fpar.axis_index() != 1):
            return fpar.psum(x)

    with pytest.raises(RuntimeError, match="enabled in lane 0, but not in lane 1"):
        fpar.pmap(in_lane)(randn(3).requires_grad_())


@pytest.mark.parametrize("name", ["psum", "pmax", "prod", "tiled all_gather", "ring"])
def test_channels_last_survives(name):
    x = randn(2, 3, 4, 5).to(memory_format=torch.channels_last)
    for actual, expected in zip(
        each(CASES[name][0], [x, 2 * x, -x]), CASES[name][1]([x, 2 * x, -x])
    ):
        same(actual, expected)
        assert actual.is_contiguous(memory_format=torch.channels_last)


def test_backward_after_the_call_cannot_pass_a_lanes_own_collective():
    sums = fpar.pmap(lambda x: fpar.psum(x.detach().requires_grad_()))(randn(3))
    with pytest.raises(RuntimeError, match="outside the call that made it"):
        sums.sum().backward()


def test_every_lane_hears_of_an_exception_and_the_caller_gets_the_original():
    heard = {}

    def in_lane():
        if fpar.axis_index() == 2:
            time.sleep(0.02)
            raise KeyError("missing")
        try:
            fpar.psum(1)
        except RuntimeError as error:
            heard[fpar.axis_index()] = str(error)
            raise

    with pytest.raises(KeyError, match="missing"):
        fpar.parallel_apply(in_lane, devices=CPUS)
    assert sorted(heard) == [0, 1]
    assert all("called psum, but lane 2 raised KeyError" in text for text in heard.values())


def test_lanes_hear_of_a_disagreement_while_another_is_still_busy():
    heard = []

    def in_lane():
        if fpar.axis_index() == 2:
            while len(heard) < 2:
                time.sleep(0.001)
        with pytest.raises(RuntimeError, match="lane 0 called psum, but lane 1 called pmin"):
            (fpar.pmin if fpar.axis_index() == 1 else fpar.psum)(1)
        heard.append(fpar.axis_index())

    fpar.parallel_apply(in_lane, devices=CPUS)
    assert heard[2] == 2


def test_no_lane_passes_a_barrier_before_all_reach_it():
    arrived = []

    def in_lane():
        time.sleep(0.01 * fpar.axis_index())
        arrived.append(True)
        fpar.barrier()
        return len(arrived)

    assert list(fpar.parallel_apply(in_lane, devices=CPUS)) == [3, 3, 3]


@pytest.mark.parametrize(
    "call",
    [fpar.axis_index, fpar.axis_size, fpar.row_offset, fpar.barrier]
    + [lambda case=case: case[0](randn(3, 2)) for case in CASES.values()],
)
def test_outside_a_map_is_an_error(call):
    with pytest.raises(RuntimeError, match="called outside a map"):
        call()


class Opaque:
    def __init__(self, tensor):
        self.tensor = tensor


@pytest.mark.parametrize(
    ("fn", "error", "message"),
    [
        (lambda x: fpar.psum(x, "j"), ValueError, "axis_name is 'j'"),
        (lambda x: fpar.psum({"a": Opaque(x)}), TypeError, "is a Opaque"),
        (lambda x: fpar.psum(np.ones(2)), TypeError, "ndarray"),
        (lambda x: fpar.pmean(x, weight=-1), ValueError, "not negative"),
        (lambda x: fpar.pmean(x, weight=x), ValueError, "one number"),
        (lambda x: fpar.pmax(x * 1j), TypeError, "needs real numbers"),
        (lambda x: fpar.pmax(x.to_sparse()), TypeError, "needs dense"),
        (lambda x: fpar.all_reduce(x, op="xor"), TypeError, "needs integers"),
        (lambda x: fpar.all_reduce(x, op="median"), ValueError, "Use one of"),
        (lambda x: fpar.all_gather(x, dim=2), ValueError, "dim=2 is out of range"),
        (lambda x: fpar.all_gather(x[0], tiled=True), ValueError, "out of range"),
        (lambda x: fpar.all_gather(x, dim="0"), TypeError, "must be an int"),
        (lambda x: fpar.all_gather(x[: fpar.axis_index()]), RuntimeError, "tiled=False"),
        (lambda x: fpar.psum_scatter(x), ValueError, "2 entries along dim=0, but there are 3"),
        (lambda x: fpar.all_to_all(x, split_dim=0, concat_dim=0), ValueError, "tiled=True"),
        (lambda x: fpar.ppermute(x, perm=[(0, 1), (2, 1)]), ValueError, "at most once"),
        (lambda x: fpar.ppermute(x, perm=[(0, 3)]), ValueError, "from 0 to 2"),
        (lambda x: fpar.ppermute(x, perm=[0, 1]), TypeError, "pairs of ints"),
        (lambda x: fpar.pbroadcast(x, source=-1), ValueError, "source is -1"),
    ],
)
def test_bad_arguments_are_refused(fn, error, message):
    with pytest.raises(error, match=message):
        fpar.pmap(fn, "i")(randn(3, 2))


def test_collectives_raise_under_micro_batch():
    step = fpar.grad_and_value(lambda w, x: fpar.psum(w * x).mean(), devices=CPUS, micro_batch=2)
    with pytest.raises(RuntimeError, match="psum: collectives cannot be used here"):
        step(randn(), randn(9))


@pytest.mark.parametrize("checkpointed", [False, True])
def test_tensors_are_freed_without_the_cycle_collector(checkpointed):
    seen = []

    def note(x):
        seen.extend(map(weakref.ref, (x, y := fpar.pmax(fpar.psum(x)))))
        return y.sin()

    def loss(w, x):
        x = w * x.sum()
        return checkpoint(note, x, use_reentrant=False) if checkpointed else note(x)

    w, x = randn().requires_grad_(), randn(4)
    loss_in_lanes = lambda: fpar.data_parallel(loss, w, x, CPUS, out_dims="sum").backward()
    loss_in_lanes()  # The first checkpoint imports the compiler, which makes cycles.
    seen.clear()
    gc.disable()
    try:
        loss_in_lanes()
        fpar.grad_and_value(loss, devices=CPUS)(w, x)
        assert seen and not any(ref() is not None for ref in seen)
    finally:
        gc.enable()


@pytest.mark.parametrize("count", [1, 3])
def test_checkpoint_around_a_map_in_a_checkpoint_in_a_lane(count):
    inner = fpar.spmd(lambda x: x * fpar.psum(x.sum()), devices=["cpu"] * count)
    block = lambda x: (inner(x.sin()) * fpar.psum(x.sum())).sin()
    split = fpar.pmap(lambda x: checkpoint(block, x, use_reentrant=False))
    whole = lambda x: (x.sin() * x.sin().sum(1, True) * x.sum()).sin().sum()
    x = randn(3, 4).requires_grad_()
    checkpoint(lambda x: split(x).square().sqrt(), x, use_reentrant=False).sum().backward()
    expected = grad(lambda x: (x.sin() * x.sin().sum(1, True) * x.sum()).sin().abs().sum())(x)
    same((x.grad, split(x).sum()), (expected, whole(x)))


@pytest.mark.filterwarnings("ignore:The .grad attribute")  # The compiler reads it at a break.
def test_compiled_function_may_call_collectives():
    fn = torch.compile(lambda x: fpar.psum(x.sin()).cos() * fpar.axis_index(), backend="aot_eager")
    x = randn(3, 2).requires_grad_()
    whole = lambda x: x.sin().sum(0).cos() * torch.arange(3)[:, None]
    y = fpar.pmap(fn)(x)
    same((y, *torch.autograd.grad(y.sum(), x)), (whole(x), grad(lambda x: whole(x).sum())(x)))
