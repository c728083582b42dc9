"""A step on one lane can be captured in a CUDA graph, and replayed on new data."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fpar
from tests.compiling import failures
from tests.gpu import hardware
from tests.gpu.hardware import captured
from tests.gpu.training import Training, batches, network
from tests.helpers import randn, same


def replay_training(training, card):
    """Train by replays, and return the batches of all steps, including those before capture."""
    first, *others = batches(4)
    static = first.to(card)
    replay = captured(lambda: training.step(static))
    for x in others:
        static.copy_(x)
        replay()
    return [first] * hardware.WARM_UP + others


@pytest.mark.parametrize("layout", ["plain", "resident"])
def test_a_whole_step_with_its_optimizer(card, layout):
    training = Training(network(), layout, [card], card)
    training.assert_matches_plain_torch(replay_training(training, card))


def test_a_replay_updates_batch_norm_statistics(card):
    training = Training(network(nn.BatchNorm1d(300)), "plain", [card], card)
    model = training.assert_matches_plain_torch(replay_training(training, card))
    same(dict(training.model.named_buffers()), dict(model.named_buffers()))


def test_a_map_with_backward_outside(card):
    def gradient():
        w = static.clone().requires_grad_()
        y = fpar.data_parallel(lambda w, x: (x @ w).sin(), w, x, [card])
        return torch.autograd.grad(y.sum(), w)[0]

    static, x = randn(4).to(card), randn(7, 4).to(card)
    replay = captured(gradient)
    for w in randn(3, 4):
        static.copy_(w)
        same(replay(), (x.cpu() @ w).cos() @ x.cpu())


def test_each_replay_draws_a_new_dropout_mask(card):
    def loss(w, x):
        kept = F.dropout(x)
        return (kept @ w).sum(), kept

    def seeded_masks():
        torch.manual_seed(1)
        masks = []
        for _ in range(3):
            grad, (_, kept) = replay()
            same(grad, kept.sum(0))
            masks.append(tuple(kept.flatten().tolist()))
        return masks

    step = fpar.grad_and_value(loss, devices=[card], reduction="sum", has_aux=True)
    w, x = torch.randn(64).to(card), torch.ones(4, 64).to(card)
    replay = captured(lambda: step(w, x))
    masks = seeded_masks()
    assert len(set(masks)) == 3 and seeded_masks() == masks


@pytest.mark.slow
@pytest.mark.timeout(200)
@pytest.mark.filterwarnings("default")  # The compiler's advice must not end a compilation.
def test_a_compiled_step(card, caplog):
    with hardware.compiler():
        training = Training(network(), "plain", [card], card, compile=True)
        training.assert_matches_plain_torch(data := replay_training(training, card))
        with fpar.trace() as trace:
            training.step(data[0].to(card))
    assert "Compiled: " in repr(trace) and not failures(caplog)
