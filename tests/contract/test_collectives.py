import operator

import pytest
import torch

import fpar
from tests.collectives import definitions as by_lists
from tests.collectives.definitions import CASES, stacked
from tests.helpers import Batch, randn, same


def pmap(lanes, fn, *args, **options):
    return fpar.pmap(fn, **options, **lanes.options)(*lanes.put(args))


@pytest.mark.parametrize("name", CASES)
def test_collective_equals_its_definition_on_a_tree(lanes, name):
    collective, definition = CASES[name]
    tree = {"batch": Batch(randn(3, 3, 2), randn(3, 3, 2).float()), "more": [randn(3, 3, 4), None]}
    same(pmap(lanes, collective, tree), fpar.tree_map(stacked(definition), tree))


@pytest.mark.parametrize("dtype", [torch.complex128, torch.int16, torch.bfloat16, torch.bool])
def test_dtypes_survive(lanes, dtype):
    x = (4 * torch.rand(3, 3, 2)).floor().to(dtype) * (1 + 2j if dtype.is_complex else True)
    names = ["prod", "all_gather", "all_to_all", "ring", "pbroadcast"]
    names += ["psum", "psum_scatter"] if dtype != torch.bool else []
    names += ["pmax", "pmin"] if not dtype.is_complex else []
    actual = pmap(lanes, lambda x: {name: CASES[name][0](x) for name in names}, x)
    same(actual, {name: stacked(CASES[name][1])(x) for name in names})


def test_booleans_are_counted(lanes):
    x = torch.rand(3, 3) < 0.7
    actual = pmap(lanes, lambda x: (fpar.psum(x), fpar.pmean(x), fpar.psum_scatter(x)), x)
    same(actual, (x.sum(0).expand(3, 3), x.float().mean(0).expand(3, 3), x.sum(0)))


def test_a_mean_does_not_overflow_where_its_sum_would(lanes):
    tree = torch.full((3, 2), 6e4, dtype=torch.half), torch.full((3, 2), 200, dtype=torch.uint8)
    same(pmap(lanes, fpar.pmean, tree), (tree[0], tree[1].float()))


@pytest.mark.parametrize("op", ["and", "or", "xor"])
def test_bitwise_reductions_equal_the_definitions(lanes, op):
    tree = torch.randint(-99, 99, (3, 5)), torch.rand(3, 9) < 0.5
    combine = getattr(operator, f"__{op}__")
    expected = fpar.tree_map(stacked(lambda xs: by_lists.all_reduce(xs, combine)), tree)
    same(pmap(lanes, lambda tree: fpar.all_reduce(tree, op=op), tree), expected)


def test_max_and_min_keep_nans(lanes):
    x = torch.eye(3).masked_fill(torch.eye(3) == 1, torch.nan)
    for result in pmap(lanes, lambda x: (fpar.pmax(x), fpar.pmin(x)), x):
        assert result.isnan().all()


def test_sums_run_in_order_and_give_every_lane_the_same_bits(lanes):
    x = torch.randn(3, 500) * 10 ** torch.randint(-4, 5, (3, 500)).float()
    sums = pmap(lanes, fpar.psum, x).cpu()
    assert torch.equal(sums, sums[:1].expand(3, -1))
    assert torch.equal(sums, pmap(lanes, fpar.psum, x).cpu())
    assert torch.equal(sums[0], x[0] + x[1] + x[2])


def test_numbers_stay_numbers_in_reductions(lanes):
    def check():
        i = fpar.axis_index()
        assert fpar.psum({"n": 1, "x": i / 2, "tag": "a"}) == {"n": 3, "x": 1.5, "tag": "a"}
        assert (fpar.pmean(i), fpar.pmax(i), fpar.pmin(-i), fpar.psum(i > 0)) == (1, 2, -2, 2)
        assert fpar.pmean(i, weight=i) == pytest.approx(5 / 3)
        assert fpar.all_reduce(i + 2, op="prod") == 24
        assert fpar.pbroadcast([i, f"lane {i}"], source=2) == [2, "lane 2"]
        assert fpar.psum(()) == ()
        return fpar.all_gather(i), fpar.ppermute(i + 1, perm=[(2, 0)])

    expected = torch.arange(3).expand(3, 3), torch.tensor([3, 0, 0])
    same(fpar.spmd(check, out_dims="stack", **lanes.options)(), expected)


def test_keys_may_come_in_any_order(lanes):
    def in_lane(x):
        items = [("a", x), ("b", 10 * x), ("n", 1)]
        summed = fpar.psum(dict(items[:: -1 if fpar.axis_index() == 1 else 1]))
        return summed["a"], summed["b"]

    x = randn(3)
    same(pmap(lanes, in_lane, x), (x.sum().expand(3), 10 * x.sum().expand(3)))


@pytest.mark.parametrize("sizes", [[3, 2, 2], [0, 7, 0], [1, 0, 6]])
def test_tiled_collectives_take_uneven_and_empty_shards(lanes, sizes):
    def in_lane(x):
        whole = fpar.all_gather(x, tiled=True)
        columns = fpar.all_to_all(x, split_dim=1, concat_dim=0, tiled=True)
        rows = fpar.row_offset() + torch.arange(len(x), device=x.device)
        return whole, columns, fpar.psum_scatter(whole, dim=1, tiled=True), rows

    x = randn(7, 2)
    mapped = fpar.spmd(in_lane, sizes=sizes, out_dims=("stack", 1, 1, 0), **lanes.options)
    same(mapped(lanes.put(x)), (x.expand(3, 7, 2), x, 3 * x, torch.arange(7)))


def test_weighted_mean_ignores_the_nan_of_an_empty_shard(lanes):
    x = randn(5)
    mean = lambda x: fpar.pmean(x.mean(), weight=len(x))
    same(fpar.spmd(mean, sizes=[4, 0, 1], **lanes.options)(lanes.put(x)), x.mean().expand(3))


def test_idle_lanes_are_not_counted(lanes):
    def facts(_, x):
        values = [fpar.axis_index(), fpar.axis_size(), fpar.row_offset(), fpar.psum(1)]
        return torch.tensor([values], device=x.device)

    x = lanes.put(torch.ones(5))
    actual = fpar.data_parallel(facts, (), x, sizes=[2, 0, 3], out_dims=0, **lanes.options)
    assert actual.tolist() == [[0, 2, 0, 2], [1, 2, 2, 2]]


def test_autocast_changes_no_dtype(lanes):
    x = torch.randint(4, (3, 3, 2)).half()
    names = ["psum", "pmax", "prod", "all_gather", "tiled all_to_all"]
    with torch.autocast("cpu", torch.bfloat16):
        actual = pmap(lanes, lambda x: {name: CASES[name][0](x) for name in names}, x)
    same(actual, {name: stacked(CASES[name][1])(x) for name in names})


def test_collectives_in_inference_mode(lanes):
    x = randn(3, 3, 2)
    with torch.inference_mode():
        actual = pmap(lanes, lambda x: {name: CASES[name][0](x) for name in CASES}, x)
    same(actual, {name: stacked(CASES[name][1])(x) for name in CASES})


def test_collective_on_a_stream_that_the_lane_chose(lanes):
    def in_lane(x):
        if x.is_cpu:
            return fpar.psum(x.sin()).cos()
        own, before = torch.Stream(x.device), torch.accelerator.current_stream(x.device)
        own.wait_stream(before)
        x.record_stream(own)
        with own:
            y = fpar.psum(x.sin()).cos()
        before.wait_stream(own)
        y.record_stream(before)
        return y

    x = randn(3, 2)
    same(pmap(lanes, in_lane, x), x.sin().sum(0).cos().expand(3, 2))


def test_pmap_removes_and_restores_any_dimension(lanes):
    def in_lane(tree, scale):
        assert tree["a"].shape == (2, 4)
        return {"a": fpar.psum(tree["a"], "i") * scale, "b": tree["b"]}

    a, b = randn(2, 3, 4), randn(3)
    options = {"axis_name": "i", "in_dims": ({"a": 1}, None), "out_dims": {"a": -1}}
    actual = pmap(lanes, in_lane, {"a": a, "b": b}, torch.tensor(2.0), **options)
    same(actual, {"a": 2 * a.sum(1)[..., None].expand(2, 4, 3), "b": b})


def test_state_stays_resident_between_calls(lanes):
    step = fpar.spmd(lambda x: x + fpar.pmax(x.sum()), out_dims="keep", **lanes.options)
    x = torch.arange(7.0)
    state = step(step(lanes.put(x)))
    assert isinstance(state, fpar.Shards)
    same(fpar.gather(state, streams=lanes.streams), x + 11 + 36)


def _differs(odd, usual=fpar.psum):
    return lambda x: (odd if fpar.axis_index() == 1 else usual)(x)


def _skips_backward(x):
    total = lambda x: (fpar.psum(x) if fpar.axis_index() != 1 else fpar.psum(x).detach() * x).sum()
    return torch.func.grad(total)(x)


def _reorders_backward(x):
    x = x.detach().requires_grad_()
    sums = [fpar.psum(x).sum(), fpar.psum(x).sum()]
    return [torch.autograd.grad(y, x) for y in sums[:: -1 if fpar.axis_index() == 1 else 1]]


DISAGREEMENTS = {
    "collective": (_differs(fpar.pmax), ["called psum", "lane 1 called pmax"]),
    "op": (
        _differs(lambda x: fpar.all_reduce(x, op="min"), fpar.all_reduce),
        ["op='sum'", "op='min'"],
    ),
    "option": (_differs(lambda x: fpar.pbroadcast(x, source=1), fpar.pbroadcast), ["=0", "=1"]),
    "shape": (_differs(lambda x: fpar.psum(x[:1])), ["(2,)", "(1,)", "lane 1"]),
    "dtype": (_differs(lambda x: fpar.psum(x.float())), ["float64", "float32"]),
    "tree": (_differs(lambda x: fpar.psum({"a": x})), ["tree as", "a"]),
    "number": (_differs(lambda x: fpar.psum([x, 1]), lambda x: fpar.psum([x, x])), ["a number"]),
    "text": (
        _differs(lambda x: fpar.psum([x, "cat"]), lambda x: fpar.psum([x, "dog"])),
        ["'cat'", "'dog'"],
    ),
    "transform": (_differs(torch.vmap(fpar.psum)), ["called psum", "vmap over 2"]),
    "return": (_differs(lambda x: x), ["called psum", "lane 1 returned"]),
    "barrier": (_differs(lambda x: fpar.barrier()), ["called psum", "lane 1 called barrier"]),
    "skipped backward": (_skips_backward, ["the backward of psum", "lane 1 returned"]),
    "reordered backward": (_reorders_backward, ["collective 1", "collective 2"]),
}


@pytest.mark.parametrize("name", DISAGREEMENTS)
def test_lanes_that_disagree_get_an_error_that_names_both_sides(lanes, name):
    fn, phrases = DISAGREEMENTS[name]
    with pytest.raises(RuntimeError) as caught:
        pmap(lanes, fn, randn(3, 2))
    for phrase in phrases:
        assert phrase in str(caught.value)
    assert pmap(lanes, fpar.psum, torch.ones(3)).tolist() == [3, 3, 3]
