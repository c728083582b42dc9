"""The usual calls on CPU lanes skip most of the general code, and must not show it."""

import copy
import dataclasses
import time
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.func import functional_call, grad_and_value

import fpar
from tests.helpers import CPUS, Batch, Tagged, randn, same

LARGE = 40_000  # Two columns of this many are a large leaf.
SIZES = [3, 2, 2]


@pytest.fixture(params=[2, 3])
def threads(request):
    """With three, each of three lanes has a thread of the team, and waits on its core."""
    before = torch.get_num_threads()
    torch.set_num_threads(request.param)
    yield
    torch.set_num_threads(before)


@pytest.mark.parametrize("width", [3, LARGE])
@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_a_step_has_the_same_bits_either_way(threads, reduction, width):
    def loss(params, batch, shift):
        y = F.dropout(batch.x @ params["layer"][0] + params["layer"][1]) + shift
        y = y - fpar.pmean(y.mean(), weight=len(y))
        aux = {"y": y, "row": torch.arange(len(y)) + fpar.row_offset()}
        return getattr((y - batch.y).square(), reduction)(), aux

    params = {"layer": [randn(width, 2), randn(2)], "unused": randn(4)}
    args = params, Batch(randn(7, width), randn(7, 2)), randn(2)
    results = []
    for sizes in None, SIZES:
        torch.manual_seed(0)
        options = {"devices": CPUS, "has_aux": True, "reduction": reduction, "sizes": sizes}
        results.append(fpar.grad_and_value(loss, **options)(*args))
    same(*results, rtol=0, atol=0)


@pytest.mark.parametrize(
    "batch",
    [
        lambda x: (x[:2], x[:2]),
        lambda x: (x, x),
        lambda x: (x, torch.tensor(2.0, dtype=x.dtype)),
        lambda x: (x.as_subclass(Tagged), x + 1),
        lambda x: (x.to_sparse(), x + 1),
    ],
    ids=["idle lane", "twice", "constant", "subclass", "sparse"],
)
def test_an_unusual_batch_goes_the_general_way(batch):
    loss = lambda w, batch: (batch[0].to_dense() * batch[1] @ w).sin().mean()
    w, batch = randn(3), batch(randn(7, 3))
    same(fpar.grad_and_value(loss, devices=CPUS)(w, batch), grad_and_value(loss)(w, batch))


def test_a_step_refuses_a_write_to_its_params_and_keeps_the_buffers():
    norm = nn.BatchNorm1d(3).double()

    def loss(params, x):
        params["bias"].detach().add_(1)
        return functional_call(norm, {"weight": params["weight"]}, x).mean()

    with pytest.raises(RuntimeError, match=r"fn modified params\['bias'\] in place"):
        fpar.grad_and_value(loss, devices=CPUS)(dict(norm.named_parameters()), randn(7, 3))
    assert norm.num_batches_tracked == 0


def test_a_buffer_with_a_row_for_each_sample_is_updated():
    class Recurrent(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("state", randn(7, LARGE))

        def forward(self, x):
            self.state.add_(x)
            return self.state * 2

    def loss(w, batch):
        return (functional_call(model, {"state": batch.y}, batch.x) @ w).mean()

    model, w, batch = Recurrent(), randn(LARGE), Batch(randn(7, LARGE), randn(7, LARGE))
    ours = copy.deepcopy(batch)
    grads, value = fpar.grad_and_value(loss, devices=CPUS)(w, ours)
    expected = loss(w.requires_grad_(), batch)
    same((grads, value, ours), (*torch.autograd.grad(expected, w), expected, batch))


@pytest.mark.parametrize("weighed", [False, True])
@pytest.mark.parametrize("form", ["rows", "columns", "channels last", "expanded", "conjugate"])
def test_a_large_shard_is_the_lanes_own_copy(threads, form, weighed):
    x = {
        "rows": lambda: randn(7, LARGE),
        "columns": lambda: randn(LARGE, 7).T,
        "channels last": lambda: randn(7, 4, 100, 100).to(memory_format=torch.channels_last),
        "expanded": lambda: randn(LARGE).expand(7, -1),
        "conjugate": lambda: torch.complex(randn(7, LARGE), randn(7, LARGE)).conj(),
    }[form]()
    before, sums = x.clone(), []
    weight = (lambda shard: sums.append(shard.sum()) or 1) if weighed else None
    doubled = fpar.spmd(lambda x: x.mul_(2), devices=CPUS, out_dims="keep", weight=weight)(x)
    same((x, fpar.gather(doubled)), (before, 2 * before))
    assert [s.stride() for s in doubled] == [p.clone().stride() for p in x.split(SIZES)]
    same(sums, [piece.sum() for piece in x.split(SIZES)] if weighed else [])


@dataclasses.dataclass
class Masked:
    x: torch.Tensor

    def __post_init__(self):
        self.mask = self.x > 0


torch.export.register_dataclass(Masked, serialized_type_name="tests.Masked")


def test_a_container_may_read_its_shard_as_it_is_built():
    loss = lambda w, batch: (batch.x * batch.mask @ w).mean()
    w, batch = randn(LARGE), Masked(randn(7, LARGE))
    same(fpar.grad_and_value(loss, devices=CPUS)(w, batch), grad_and_value(loss)(w, batch))
    same(fpar.data_parallel(loss, w, batch, CPUS, out_dims="mean"), loss(w, batch))


@pytest.mark.parametrize("sizes", [None, [7]])
def test_a_step_leaves_no_cast_behind_in_a_disabled_autocast(sizes):
    seen = []

    def loss(w, x):
        with torch.autocast("cpu"):
            y = x @ w
        seen.append(weakref.ref(w))
        return y.float().mean()

    with torch.autocast("cpu", enabled=False):
        # One lane, since any other thread would clear the cache as it left its own autocast.
        step = fpar.grad_and_value(loss, devices=["cpu"], sizes=sizes)
        step(torch.randn(3, 2), torch.randn(7, 3))
        assert [ref() for ref in seen] == [None]


@pytest.mark.parametrize("tracked", range(3))
@pytest.mark.parametrize("last", range(3))
def test_a_sum_is_differentiable_if_any_lanes_term_is(threads, tracked, last):
    def fn(w, x):
        time.sleep(0.01 * (fpar.axis_index() == last))
        term = x.sum() * (w if fpar.axis_index() == tracked else 1)
        return x * fpar.psum(term) + fpar.psum(x.sum())

    w, x = randn(requires_grad=True), randn(7)
    y = fpar.data_parallel(fn, w, x, CPUS)
    expected = x * (x.sum() + (w - 1) * x.split(SIZES)[tracked].sum()) + x.sum()
    gradient = lambda y: torch.autograd.grad(y.sin().sum(), w)
    same((y, gradient(y)), (expected, gradient(expected)))


def test_each_lane_owns_its_sum(threads):
    def fn(x):
        whole = fpar.psum(x.sum()).add_(fpar.axis_index())
        fpar.barrier()
        return whole

    x = randn(7)
    same(fpar.spmd(fn, devices=CPUS)(x), x.sum() + torch.arange(3))


def test_a_bare_tensor_and_a_tree_disagree_by_name():
    fn = lambda x: fpar.psum([x.sum()] if fpar.axis_index() else x.sum())
    with pytest.raises(RuntimeError, match=r"has tree as torch.float64.* has tree\[0\] as"):
        fpar.spmd(fn, devices=CPUS)(randn(7))
