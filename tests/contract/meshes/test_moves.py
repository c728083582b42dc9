import pytest
import torch

import fpar
from fpar import Dims
from tests.helpers import OUTERMOST, Batch, randn, same


def own_lanes(shards):
    """The lanes whose entries this process can read."""
    if fpar.distributed.process_count() == 1:
        return range(len(shards))
    return [i for i in [fpar.distributed.process_index()] if i < len(shards)]


@pytest.mark.parametrize(
    ("dim", "block"),
    [
        (0, lambda x, d, m: x.tensor_split(2)[d]),
        (None, lambda x, d, m: x),
        (Dims(), lambda x, d, m: x),
        (Dims(model=-1), lambda x, d, m: x.tensor_split(3, 1)[m]),
        (Dims(data=1, model=0), lambda x, d, m: x.tensor_split(2, 1)[d].tensor_split(3)[m]),
        (Dims(model=0, data=-2), lambda x, d, m: x.tensor_split(2)[d].tensor_split(3)[m]),
    ],
)
@pytest.mark.parametrize("shape", [(9, 5), (1, 2)])
def test_scatter_makes_the_blocks_and_gather_undoes_it(lanes, mesh, dim, block, shape):
    x = randn(*shape)
    shards = fpar.scatter(lanes.put(x), mesh, dim=dim)
    assert shards.devices == mesh
    for lane in own_lanes(shards):
        same(shards[lane], block(x, *divmod(lane, 3)))
    same(fpar.gather(shards), x)
    same(fpar.gather(shards, dim=dim), x)


def test_a_tree_with_every_kind_of_leaf_goes_there_and_back(lanes, mesh):
    tree = {
        "batch": Batch(randn(7, 2), torch.arange(7)),
        "names": list("abcdefg"),
        "layers": [{"w": randn(n)} for n in (1, 2, 3, 4)],
        "weights": (randn(4, 5), randn(2), randn()),
        "rate": 0.5,
    }
    both = Dims(data=0, model=0)
    dims = {"names": both, "layers": Dims(model="items"), "weights": (Dims(model=1), both, None)}
    whole = fpar.gather(fpar.scatter(lanes.put(tree), mesh, dim=dims))
    assert whole.pop("names") == tree.pop("names") and type(whole["batch"]) is Batch
    same(whole, tree)


def test_an_explicit_dim_is_the_rule_for_the_first_axis(lanes, mesh):
    x = randn(3, 2)
    copies = fpar.replicate(lanes.put(x), mesh)
    same(fpar.gather(copies), x)
    same(fpar.gather(copies, dim=0), x.repeat(2, 1))
    same(fpar.gather(copies, dim=Dims(data="stack", model="stack")), x.expand(2, 3, 3, 2))
    same(fpar.reduce(copies), 6 * x)


def test_sizes_are_for_the_axes_that_split_the_rows(lanes, mesh):
    count = lambda shards: fpar.gather(fpar.parallel_apply(len, shards), dim=each).tolist()
    x, each = lanes.put(randn(9)), Dims(data="stack", model="stack")
    both = Dims(data=0, model=0)
    assert count(fpar.scatter(x, mesh, sizes=[2, 7])) == [[2, 2, 2], [7, 7, 7]]
    assert count(fpar.scatter(x, mesh, dim=Dims(model=0), sizes=[0, 4, 5])) == [[0, 4, 5]] * 2
    assert count(fpar.scatter(x, mesh, dim=both, sizes=[2, 7])) == [[1, 1, 0], [3, 2, 2]]
    assert count(fpar.scatter(x, mesh, dim=both, sizes=[4, 0, 1, 1, 3, 0])) == [
        [4, 0, 1],
        [1, 3, 0],
    ]


@pytest.mark.parametrize("outer", OUTERMOST)
def test_transforms_through_the_moves(lanes, mesh, outer):
    def split(w, x):
        blocks = fpar.scatter((x * w.sum(), w), mesh, dim=(0, Dims(model=1)))
        y = fpar.parallel_apply(lambda own: own[0] @ own[1], blocks)
        whole = fpar.gather(blocks, lanes.home)[1]
        return fpar.gather(y, lanes.home, dim=Dims(data=0, model=1)) * whole.sum()

    w, x = randn(2, 4), randn(5, 2)
    expected = OUTERMOST[outer](lambda w, x: x * w.sum() @ w * w.sum())(w, x)
    same(OUTERMOST[outer](split)(*lanes.put((w, x))), expected)


@pytest.mark.parametrize("dim", [0, Dims(data=0, model=0)], ids=str)
def test_prefetched_batches_are_weighted_by_their_layout(mesh, dim):
    batches, w = [randn(n, 2) for n in (9, 4, 1)], randn(2)
    loss = lambda w, x: (x @ w).square().mean()
    for batch, shards in zip(batches, fpar.prefetch(batches, mesh, dim=dim), strict=True):
        same(fpar.grad_and_value(loss)(w, shards), torch.func.grad_and_value(loss)(w, batch))


@pytest.mark.parametrize("dim", [0, Dims(data=0, model=0)], ids=str)
def test_each_process_may_load_its_own_block(lanes, mesh, dim):
    x, w = randn(9, 2), randn(2)
    blocks = fpar.scatter(x, mesh, dim=dim)
    own = x if fpar.distributed.process_count() == 1 else blocks[(*own_lanes(blocks), 0)[0]]
    shards, loss = fpar.distributed.local(own, mesh, dim=dim), lambda w, x: (x @ w).sin().mean()
    same(fpar.gather(shards), x)
    same(fpar.grad_and_value(loss)(w, shards), torch.func.grad_and_value(loss)(w, x))
