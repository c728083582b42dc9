"""`set_grads` and `clip_by_global_norm` on every layout."""

import pytest
import torch
from torch import nn

import fpar
from tests.helpers import randn, same

LAYOUTS = {
    "plain": lambda tree, devices: tree,
    "replicate": fpar.replicate,
    "scatter": fpar.scatter,
    "shard": fpar.shard,
    "mixed": lambda tree, devices: {
        "w": fpar.shard(tree["w"], devices),
        "b": fpar.replicate(tree["b"], devices),
    },
}


def draw():
    return {"w": randn(7, 4), "b": randn(7)}


def whole(tree, layout):
    if layout == "mixed":
        return {"w": whole(tree["w"], "shard"), "b": whole(tree["b"], "replicate")}
    if layout == "plain":
        return tree
    return fpar.gather(tree, dim=None) if layout == "replicate" else fpar.gather(tree)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("max_norm", [0.5, 100, float("inf")])
def test_clipping_counts_each_element_once(lanes, layout, max_norm):
    grads = draw()
    params = fpar.tree_map(torch.zeros_like, grads)
    for key, param in params.items():
        param.grad = grads[key].clone()
    expected = nn.utils.clip_grad_norm_(params.values(), max_norm)
    placed = LAYOUTS[layout](lanes.put(grads), lanes.devices)
    clipped, norm = fpar.clip_by_global_norm(placed, max_norm)
    same((whole(clipped, layout), norm), (fpar.tree_map(lambda p: p.grad, params), expected))
    same(whole(placed, layout), grads)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_gradients_replace_or_accumulate_without_changing_the_callers(lanes, layout):
    place = lambda tree: LAYOUTS[layout](lanes.put(tree), lanes.devices)
    params, first, second = place(draw()), draw(), draw()
    stored = lambda: whole(fpar.tree_map(lambda p: p.grad, params), layout)
    fpar.set_grads(params, kept := place(first), accumulate=True)
    fpar.set_grads(params, place(second), accumulate=True)
    same(stored(), fpar.tree_map(torch.add, first, second))
    same(whole(kept, layout), first)
    fpar.set_grads(params, place(second))
    same(stored(), second)


def test_a_fused_optimizer_gets_the_parameters_strides():
    ours, theirs = (torch.ones(3, 5, requires_grad=True) for _ in range(2))
    grad = torch.randn(5, 3).T
    fpar.set_grads(ours, grad)
    theirs.grad = grad.contiguous()
    torch.optim.AdamW([ours], fused=True).step()
    torch.optim.AdamW([theirs]).step()
    same(ours, theirs)


def test_tied_frozen_and_unused_parameters():
    tied, unused, frozen = torch.ones(2, requires_grad=True), nn.Parameter(torch.ones(2)), randn(2)
    unused.grad = torch.ones(2)
    fpar.set_grads([tied, tied, unused, frozen], [torch.ones(2), torch.ones(2), None, randn(2)])
    assert tied.grad.tolist() == [2, 2] and unused.grad is None and frozen.grad is None


def test_one_gradient_for_two_parameters_is_not_shared():
    params, grad = [torch.ones(2), torch.ones(2)], torch.ones(2)
    fpar.set_grads(params, [grad, grad])
    params[0].grad.zero_()
    assert params[1].grad.tolist() == [1, 1]


def test_gradients_that_do_not_match_change_nothing():
    params = draw()
    with pytest.raises(ValueError, match=r"set_grads: params\['b'\] .* same layout"):
        fpar.set_grads(params, {**draw(), "b": randn(3)})
    with pytest.raises(ValueError, match=r"set_grads.*Pass the gradients that were computed"):
        fpar.set_grads(params, {"w": randn(7, 4)})
    with pytest.raises(TypeError, match="is a Linear"):
        fpar.set_grads(nn.Linear(2, 2), None)
    assert params["w"].grad is None


def test_clipping_half_sparse_missing_and_no_gradients():
    grads = [torch.full((4,), 6e4).half(), torch.tensor([0, 5e4]).to_sparse(), None]
    clipped, norm = fpar.clip_by_global_norm(grads, 13.0)
    same(norm, torch.tensor(13e4))
    same(
        [clipped[0], clipped[1].to_dense()], [torch.full((4,), 6.0).half(), torch.tensor([0, 5.0])]
    )
    assert clipped[2] is None and fpar.clip_by_global_norm({}, 1.0)[1] == 0


@pytest.mark.parametrize("max_norm", [-1, float("nan"), "1", None])
def test_a_bad_max_norm(max_norm):
    with pytest.raises((TypeError, ValueError), match="clip_by_global_norm: max_norm"):
        fpar.clip_by_global_norm(draw(), max_norm)


@pytest.mark.parametrize("max_norm", [1.0, float("inf")])
def test_an_overflow_in_one_piece_reaches_every_piece(lanes, max_norm):
    grads = fpar.shard(lanes.put(torch.tensor([1, 1, 1, float("inf")])), lanes.devices)
    assert fpar.gather(fpar.clip_by_global_norm(grads, max_norm)[0]).isnan().all()


@pytest.mark.parametrize("kind", ["frozen", "tied"])
def test_a_norm_that_counted_a_frozen_or_tied_leaf_gets_a_warning(kind):
    w = torch.ones(2, requires_grad=True)
    clipped, _ = fpar.clip_by_global_norm([torch.ones(2), torch.ones(2)], 1.0)
    with pytest.warns(UserWarning, match=r"params\[1\] is frozen or tied"):
        fpar.set_grads([w, w if kind == "tied" else torch.ones(2)], clipped)
