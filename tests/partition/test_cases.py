"""Inputs of the kinds that users have reported against DataParallel, pmap and their kin."""

import copy
import gc
import weakref
from typing import NamedTuple

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.func import functional_call, grad, jvp, vmap
from torch.nn.utils import parametrizations
from torch.nn.utils.rnn import pack_sequence, unpack_sequence
from torch.testing import assert_close

import fpar
from tests.helpers import CPUS, Batch, randn, same


def cpus(count):
    return fpar.devices("cpu", count)


def run(fn, inputs, devices=CPUS, **options):
    return fpar.data_parallel(lambda _, shard: fn(shard), (), inputs, devices, **options)


def weights(module):
    return dict(module.named_parameters())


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


def test_items_are_dealt_out_whole():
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


def test_a_list_of_numbers_must_say_what_it_is():
    batch = {"x": randn(3, 2), "lengths": [5, 3, 2]}
    with pytest.raises(TypeError, match=r"inputs\['lengths'\].*\"lengths\": \"items\".*None"):
        run(lambda batch: batch["x"], batch)
    lengths = lambda batch: batch["lengths"]
    assert run(lengths, batch, in_dims={"lengths": "items"}, out_dims="items") == [5, 3, 2]
    assert run(lengths, batch, in_dims={"lengths": None}, out_dims="items") == [5, 3, 2] * 3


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


def test_heads_get_gradients_only_from_the_lanes_that_use_them():
    params = {name: randn(requires_grad=True) for name in ("all", "one", "none")}
    fn = lambda p, x: x * p["all"] * (p["one"] if fpar.axis_index() == 1 else 1)
    x = randn(7)
    fpar.data_parallel(fn, params, x, CPUS).sum().backward()
    assert params["none"].grad is None
    same(params["one"].grad, x[3:5].sum() * params["all"])


def _facts(tensor):
    return tensor.dtype, tensor.layout, tensor.is_sparse or tensor.stride()


@pytest.mark.parametrize("inside", [False, True], ids=["backward", "grad_and_value"])
def test_dtype_and_layout_survive_in_gradients(inside):
    params = {
        "complex": torch.randn(2, dtype=torch.cfloat),
        "table": torch.randn(9, 2),
        "kernel": torch.randn(2, 3, 2, 2).to(memory_format=torch.channels_last),
        "half": torch.randn(2).half(),
    }
    params = fpar.tree_map(torch.Tensor.requires_grad_, params)
    images = torch.randn(7, 3, 2, 2).to(memory_format=torch.channels_last)
    inputs = {"images": images, "ids": torch.randint(9, (7,)), "coo": torch.eye(2).to_sparse()}

    def loss(p, batch):
        assert batch["coo"].is_sparse
        assert batch["images"].is_contiguous(memory_format=torch.channels_last)
        x = F.conv2d(batch["images"], p["kernel"]).flatten(1)
        x = x + F.embedding(batch["ids"], p["table"], sparse=True) + p["half"]
        return ((batch["coo"] @ x.T).T * p["complex"]).abs().mean()

    want = torch.autograd.grad(loss(params, inputs), list(params.values()))
    options = {"devices": CPUS, "in_dims": {"coo": None}}
    if inside:
        got = fpar.grad_and_value(loss, **options)(params, inputs)[0].values()
    else:
        value = fpar.data_parallel(loss, params, inputs, out_dims="mean", **options)
        got = torch.autograd.grad(value, list(params.values()))
    assert list(map(_facts, got)) == list(map(_facts, want))
    assert_close([g.to_dense() for g in got], [g.to_dense() for g in want], rtol=2e-3, atol=2e-3)


def test_per_sample_gradients_equal_a_loop():
    w, x, loss = randn(3), randn(7, 3), lambda w, x: (x @ w).sin()
    want = torch.stack([grad(loss)(w, row) for row in x])
    same(fpar.data_parallel(vmap(grad(loss), (None, 0)), w, x, CPUS), want)
    one = lambda w, row: fpar.data_parallel(loss, w, row[None], CPUS)[0]
    same(vmap(grad(one), (None, 0))(w, x), want)


def test_hessian_vector_product_equals_one_device():
    w, v, x, loss = randn(3), randn(3), randn(7, 3), lambda w, x: (x @ w).sin().mean()
    split = lambda w: fpar.data_parallel(loss, w, x, CPUS, out_dims="mean")
    same(jvp(grad(split), (w,), (v,)), jvp(grad(lambda w: loss(w, x)), (w,), (v,)))


def test_batch_norm_statistics_move_toward_the_whole_batch():
    norm, x = nn.BatchNorm1d(1), torch.tensor([0.0, 0.0, 10.0, 10.0])[:, None]
    fpar.data_parallel(fpar.functional(norm), weights(norm), x, cpus(2))
    assert (norm.running_mean.item(), norm.num_batches_tracked.item()) == (0.5, 1)


@pytest.mark.filterwarnings("ignore:.*weight_norm. is deprecated")
@pytest.mark.parametrize("where", [nn.utils, parametrizations], ids=["hook", "parametrization"])
@pytest.mark.parametrize("name", ["weight_norm", "spectral_norm"])
def test_normalized_layers_equal_one_device(where, name):
    def build():
        torch.manual_seed(0)
        return getattr(where, name)(nn.Linear(3, 4).double())

    ours, theirs, x = build(), build(), randn(7, 3)
    for _ in range(2):
        got, want = fpar.data_parallel(fpar.functional(ours), weights(ours), x, CPUS), theirs(x)
        same(got, want)
        same(
            torch.autograd.grad(got.sin().sum(), ours.parameters()),
            torch.autograd.grad(want.sin().sum(), theirs.parameters()),
        )
        same(ours.state_dict(), theirs.state_dict())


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


def test_features_caught_by_a_hook_come_back_in_order():
    model = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2)).double()
    first, caught, x = copy.deepcopy(model[0]), {}, randn(6, 3)
    model[0].register_forward_hook(lambda layer, args, output: caught.update(features=output))
    fn = lambda params, x: (functional_call(model, params, x), caught["features"])
    same(fpar.data_parallel(fn, weights(model), x, cpus(4))[1], first(x))


def test_fn_sees_autocast_and_inference_mode():
    w, x = torch.randn(3, 2), torch.randn(7, 3)
    fn = lambda w, x: (x @ w, torch.is_inference_mode_enabled())
    with torch.autocast("cpu", torch.bfloat16), torch.inference_mode():
        assert_close(fpar.data_parallel(fn, w, x, CPUS), (x @ w, True))


def test_seeded_dropout_repeats_and_differs_between_lanes():
    def masks():
        torch.manual_seed(1)
        return run(F.dropout, torch.ones(3, 100))

    first = masks()
    assert torch.equal(first, masks())
    assert len(first.unique(dim=0)) == 3


def test_only_what_is_returned_outlives_the_lanes():
    logits = []

    def loss(w, x):
        logits.append(weakref.ref(y := x @ w))
        return y.mean()

    value = fpar.data_parallel(loss, randn(3, 1000), randn(7, 3), CPUS, out_dims="mean")
    assert value.untyped_storage().nbytes() == 8
    assert [ref() for ref in logits] == [None] * 3


def test_resident_leaves_are_never_copied_again():
    replicas = fpar.replicate([torch.ones(1) for _ in range(3000)], CPUS)
    addresses = [[leaf.data_ptr() for leaf in replica] for replica in replicas]
    fn = lambda leaves, _: [leaf.data_ptr() for leaf in leaves] == addresses[fpar.axis_index()]
    x = randn(7)
    assert all(fpar.data_parallel(fn, replicas, x, out_dims=None) for _ in range(100))


def test_empty_containers_are_harmless():
    batch = {"x": randn(7), "list": [], "dict": {}, "tuple": (), "nested": [[], {}]}
    got = run(lambda batch: batch, batch)
    same(got.pop("x"), batch.pop("x"))
    assert got == batch


@pytest.mark.parametrize("requires_grad", [False, True])
@pytest.mark.parametrize("step", [False, True], ids=["data_parallel", "grad_and_value"])
def test_a_calls_tensors_are_freed_without_the_cycle_collector(step, requires_grad):
    seen = []

    def loss(params, batch):
        value = (batch["x"] @ params["w"]).mean()
        seen.extend(map(weakref.ref, [params["w"], batch["x"], value]))
        return value

    def call():
        args = {"w": randn(3, requires_grad=requires_grad)}, {"x": randn(7, 3)}
        if step:
            result = fpar.grad_and_value(loss, devices=CPUS)(*args)
        else:
            result = fpar.data_parallel(loss, *args, CPUS, out_dims="mean")
        seen.extend(map(weakref.ref, fpar.tree_leaves([args, result])))

    gc.disable()
    try:
        call()
        assert [ref() for ref in seen] == [None] * len(seen)
    finally:
        gc.enable()
