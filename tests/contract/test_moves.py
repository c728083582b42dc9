"""What holds for moved tensors on every back end, however they travelled."""

import copy
import io

import pytest
import torch
from torch.autograd import forward_ad
from torch.testing._internal.two_tensor import TwoTensor

import fpar
from fpar.testing import check_links
from tests.helpers import Tagged, randn, same


def assorted():
    """Leaves with four rows each, of the kinds that could trip up a shared buffer."""
    complex_ = torch.randn(4, 3, dtype=torch.cdouble)
    dtypes = torch.bool, torch.uint8, torch.int16, torch.int64, torch.bfloat16, torch.float32
    return {
        **{f"{dtype} {n}": (9 * torch.rand(4, n)).to(dtype) for dtype in dtypes for n in (1, 3)},
        "channels last": randn(4, 3, 2, 2).contiguous(memory_format=torch.channels_last),
        "transposed": randn(3, 4).T,
        "every other": randn(4, 6)[:, ::2],
        "expanded": randn(1, 3).expand(4, 3),
        "offset": randn(9)[5:],
        "no columns": randn(4, 0),
        "complex": complex_,
        "conjugate": complex_.conj(),
        "negative": complex_.conj().imag,
        "not numbers": torch.tensor([float("nan"), float("inf"), -0.0, 1e-320], dtype=torch.double),
        "large": randn(4, 9000),
    }


def in_every_lane(lanes, test, shards):
    """Whether `test` holds for each lane's tree."""
    answers = fpar.parallel_apply(lambda tree: [test(tree)], shards, streams=lanes.streams)
    return all(fpar.gather(answers, dim="items"))


def test_every_kind_of_leaf_comes_back_exactly(lanes):
    tree, exact = assorted(), {"rtol": 0, "atol": 0, "equal_nan": True}
    at_home = lanes.put(tree)
    at_home["conjugate"] = at_home["complex"].conj()
    at_home["negative"] = at_home["conjugate"].imag
    shards, replicas = (f(at_home, **lanes.options) for f in (fpar.scatter, fpar.replicate))
    same(fpar.gather(shards, lanes.home, streams=lanes.streams), tree, **exact)
    same(fpar.gather(replicas, "cpu", dim=None, streams=lanes.streams), tree, **exact)
    shared = fpar.parallel_apply(lambda tree: tree, at_home, **lanes.options)
    same(fpar.gather(shared, "cpu", dim=None, streams=lanes.streams), tree, **exact)


def test_replicas_are_laid_out_like_clones(lanes):
    tree = lanes.put(assorted())
    facts = lambda t: (t.stride(), t.storage_offset(), t.untyped_storage().nbytes(), t._is_view())
    expected = [facts(leaf.clone()) for leaf in tree.values()]
    replicas = fpar.replicate(tree, **lanes.options)
    assert in_every_lane(lanes, lambda tree: list(map(facts, tree.values())) == expected, replicas)
    aligned = lambda tree: all(leaf.data_ptr() % 16 == 0 for leaf in tree.values())
    assert in_every_lane(lanes, aligned, replicas)


def test_writing_to_one_leaf_spoils_no_others_backward(lanes):
    def lane(tree):
        loss = tree[0].square().sum()
        with torch.no_grad():
            tree[1].add_(1)
        return torch.autograd.grad(loss, tree[0])[0]

    tree = lanes.put([randn(2).requires_grad_() for _ in range(3)])
    replicas = fpar.replicate(tree, detach=True, **lanes.options)
    grads = fpar.parallel_apply(lane, replicas, streams=lanes.streams)
    same(fpar.gather(grads, dim=None), 2 * tree[0])


def test_one_leaf_is_saved_and_copied_without_its_neighbours(lanes):
    def small(tree):
        torch.save(tree[0], file := io.BytesIO())
        return file.tell() < 4000 and copy.deepcopy(tree[0]).untyped_storage().nbytes() == 8

    tree = lanes.put([randn(1), *(randn(1000) for _ in range(9))])
    assert in_every_lane(lanes, small, fpar.replicate(tree, **lanes.options))


@pytest.mark.parametrize("function", [fpar.scatter, fpar.replicate])
def test_shards_are_independent_of_each_other_and_of_the_source(lanes, function):
    tree = lanes.put([torch.zeros(3), torch.zeros(3)])
    shards = function(tree, **lanes.options)
    tree[1].add_(100)
    mark = lambda tree: [leaf.add_(fpar.axis_index()).mean() for leaf in tree]
    marked = fpar.spmd(mark, **lanes.options)(shards)
    same(marked, [torch.arange(3.0)] * 2)
    same(tree[0], torch.zeros(3))


def test_reduce_writes_to_none_of_its_terms(lanes):
    tree = [randn(2), randn(3)]
    replicas = fpar.replicate(lanes.put(tree), **lanes.options)
    same(fpar.reduce(replicas, lanes.home, streams=lanes.streams), [3 * leaf for leaf in tree])
    same(fpar.gather(replicas, dim=None), tree)


def test_only_leaves_that_need_a_gradient_get_one(lanes):
    tree = [lanes.put(randn(2)).requires_grad_(i < 2) for i in range(4)]
    sums = fpar.reduce(fpar.replicate(tree, **lanes.options), streams=lanes.streams)
    assert [leaf.requires_grad for leaf in sums] == [True, True, False, False]
    sums[0].sum().backward()
    same(tree[0].grad, torch.full((2,), 3.0).double())
    assert tree[1].grad is None


def test_moves_work_in_and_after_inference_mode(lanes):
    with torch.inference_mode():
        tree = lanes.put([randn(4), randn(4, 2)])
        replicas = fpar.replicate(tree, **lanes.options)
        inside = fpar.reduce(replicas, lanes.home, streams=lanes.streams)
    after = fpar.reduce(replicas, lanes.home, streams=lanes.streams)
    same([inside, after], [[3 * leaf for leaf in tree]] * 2)
    same(fpar.gather(fpar.scatter(tree, **lanes.options), streams=lanes.streams), tree)


def test_moves_ignore_autocast_and_the_default_device(lanes):
    tree = [torch.randn(4), torch.randn(4, 2)]
    default = lanes.devices[0]
    with torch.autocast(default.type, torch.bfloat16), default:
        back = fpar.gather(fpar.scatter(tree, **lanes.options), "cpu", streams=lanes.streams)
    same(back, tree, rtol=0, atol=0)


def test_subclass_stays_itself(lanes):
    tree = [lanes.put(randn(4)).as_subclass(Tagged) for _ in range(2)]
    back = fpar.gather(fpar.scatter(tree, **lanes.options), "cpu", streams=lanes.streams)
    assert [type(leaf) for leaf in back] == [Tagged, Tagged]
    same(back, tree)


def test_subclass_that_wraps_tensors_is_safe_to_share(lanes):
    if type(lanes.devices) not in (list, tuple):
        pytest.skip("a job sends only the tensors that torch.distributed can")
    a, b = randn(3), randn(3)
    lane = lambda pair: pair.a * pair.b
    products = fpar.parallel_apply(lane, TwoTensor(*lanes.put((a, b))), **lanes.options)
    same(fpar.gather(products, dim=None), a * b)


@pytest.mark.parametrize(
    "view", [lambda t: t[1:], lambda t: t[:, ::2], lambda t: t[:1].expand(4, 4)]
)
def test_tangents_of_views_follow_them(lanes, view):
    split = lambda x: fpar.data_parallel(
        lambda w, x: w.sum() * x, view(x), view(x), **lanes.options
    )
    x, t = randn(5, 4), randn(5, 4)
    expected = torch.func.jvp(lambda x: view(x).sum() * view(x), (x,), (t,))[1]
    same(torch.func.jvp(split, (lanes.put(x),), (lanes.put(t),))[1], expected)
    with forward_ad.dual_level():
        same(forward_ad.unpack_dual(split(forward_ad.make_dual(*lanes.put((x, t)))))[1], expected)
    same(
        torch.func.jacfwd(split)(lanes.put(x)),
        torch.func.jacfwd(lambda x: view(x).sum() * view(x))(x),
    )


def test_sound_links_pass_the_check(lanes):
    assert check_links(lanes.devices) is None
