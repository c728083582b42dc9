"""A checkpoint's recomputation draws what its forward drew, in each kernel that has dropout.

The lanes' masks are not those of the unsplit call. So the oracle is plain torch when dropout is
off, and the same seeded call without a checkpoint when it is on.
"""

import functools
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.func import functional_call
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

import fpar
from tests.gpu.hardware import require_cuda
from tests.helpers import randn, relative_error

# Backward may add in any order, in half precision. Another mask gives an error of over 0.1.
TOLERANCE = 0.01
ROWS, WIDTH = 17, 64
ATTENTION = ["MATH", "FLASH_ATTENTION", "EFFICIENT_ATTENTION", "CUDNN_ATTENTION"]


def dropout(w, x, p):
    return F.dropout((x @ w).tanh(), p).sin()


def attention(w, x, p):
    q, k, v = (part.contiguous() for part in (x @ w).chunk(3, -1))
    return F.scaled_dot_product_attention(q, k, v, dropout_p=p).sin()


class Problem:
    """A layer with dropout, its weights and a batch, on a card."""

    def __init__(self, layer, w, x):
        self.layer, self.w, self.x = layer, w, x

    def loss(self, p, **checkpointing):
        layer = functools.partial(self.layer, p=p)
        if checkpointing:
            layer = functools.partial(checkpoint, layer, **checkpointing)
        return lambda w, x: layer(w, x).float().sum()

    def unsplit_gradient(self, loss):
        w = self.w.clone().requires_grad_()
        loss(w, self.x).backward()
        return w.grad

    def gradient(self, loss, lanes, backward="inside", seed=1):
        torch.manual_seed(seed)
        if backward == "inside":
            return fpar.grad_and_value(loss, reduction="sum", **lanes)(self.w, self.x)[0]
        return self.unsplit_gradient(
            lambda w, x: fpar.data_parallel(loss, w, x, out_dims="sum", **lanes)
        )


@pytest.fixture(params=["dropout", *ATTENTION])
def problem(request, card):
    w, x = torch.randn(WIDTH, 3 * WIDTH) / WIDTH**0.5, torch.randn(ROWS, 2, 16, WIDTH)
    if request.param == "dropout":
        yield Problem(dropout, w.to(card), x.to(card))
        return
    if request.param != "MATH":
        require_cuda("fused attention")
    problem = Problem(attention, w.to(card, torch.half), x.to(card, torch.half))
    with sdpa_kernel(getattr(SDPBackend, request.param)):
        with warnings.catch_warnings(record=True) as reasons:
            warnings.simplefilter("always")
            try:
                problem.unsplit_gradient(problem.loss(0.5))
            except RuntimeError as refusal:
                why = " ".join(str(reason.message) for reason in reasons)
                pytest.skip(f"plain torch cannot run {request.param} here: {refusal} {why}")
        yield problem


def test_without_dropout_the_gradient_is_plain_torchs(problem, lanes):
    actual = problem.gradient(problem.loss(0.0, use_reentrant=False), lanes)
    assert relative_error(actual, problem.unsplit_gradient(problem.loss(0.0))) < TOLERANCE


# `grad_and_value` takes no reentrant checkpoint.
@pytest.mark.parametrize(
    ("reentrant", "backward"), [(False, "inside"), (False, "outside"), (True, "outside")]
)
def test_a_checkpoint_does_not_change_the_gradient(problem, lanes, reentrant, backward):
    actual = problem.gradient(problem.loss(0.5, use_reentrant=reentrant), lanes, backward)
    assert relative_error(actual, problem.gradient(problem.loss(0.5), lanes, backward)) < TOLERANCE


def test_a_recomputation_with_other_masks_would_be_noticed(problem, card):
    forgetful = problem.loss(0.5, use_reentrant=False, preserve_rng_state=False)
    actual = problem.gradient(forgetful, {"devices": [card]})
    assert (
        relative_error(actual, problem.gradient(problem.loss(0.5), {"devices": [card]}))
        > 5 * TOLERANCE
    )


def test_masks_follow_the_seed_and_differ_between_lanes_and_calls(problem, lanes):
    equal_rows = problem.x[:1].repeat(len(lanes["devices"]), 1, 1, 1)
    layer = functools.partial(problem.layer, p=0.5)

    def two_calls():
        torch.manual_seed(1)
        calls = [fpar.data_parallel(layer, problem.w, equal_rows, **lanes) for _ in range(2)]
        return torch.cat(calls).cpu()

    rows = two_calls()
    assert relative_error(two_calls(), rows) < TOLERANCE
    assert all(relative_error(a, b) > 5 * TOLERANCE for i, a in enumerate(rows) for b in rows[:i])


# cuDNN keeps one dropout state for each card, so each lane has a card to itself.
@pytest.mark.filterwarnings("default:RNN module weights are not part of single contiguous")
@pytest.mark.parametrize("backward", ["inside", "outside"])
def test_an_rnn_with_dropout(card, unshared_lanes, backward):
    rnn = nn.RNN(8, 8, num_layers=2, batch_first=True).double().to(card)
    others = {name: p.detach() for name, p in rnn.named_parameters()}

    def layer(w, x, p):
        assert rnn.dropout == p
        weights = {name: weight.to(x.device).clone() for name, weight in others.items()}
        return functional_call(rnn, {**weights, "weight_ih_l0": w.clone()}, x)[0].sin()

    problem = Problem(layer, others["weight_ih_l0"], randn(ROWS, 5, 8).to(card))
    gradient = functools.partial(problem.gradient, lanes=unshared_lanes, backward=backward)
    assert (
        relative_error(gradient(problem.loss(0.0)), problem.unsplit_gradient(problem.loss(0.0)))
        < 1e-9
    )
    rnn.dropout = 0.5
    expected = gradient(problem.loss(0.5))
    assert relative_error(gradient(problem.loss(0.5, use_reentrant=False)), expected) < 1e-9
    assert relative_error(gradient(problem.loss(0.5), seed=2), expected) > 0.01


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_recomputation_after_the_call_leaves_the_shared_module_alone(card, devices, reentrant):
    """Each card's backward has a thread of its own, so swapping the weights would be a race."""

    class Watched(nn.Linear):
        def forward(self, x):
            assert is_intact()
            return super().forward(x)

    model = Watched(4, 3, bias=False).double().to(card)
    is_intact = lambda table=model._parameters, own=model.weight: table["weight"] is own
    w, x = randn(3, 4), randn(ROWS, 4)
    layer = lambda w, x, p: functional_call(model, {"weight": w}, x).sin()
    problem = Problem(layer, w.to(card), x.to(card))
    loss = problem.loss(0.0, use_reentrant=reentrant)
    actual = problem.gradient(loss, {"devices": devices}, "outside")
    assert relative_error(actual, (x @ w.T).cos().T @ x) < 1e-9
