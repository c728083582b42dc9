"""A steady training step only queues work, and still gives the one-device answer."""

import contextlib

import pytest
import torch
from torch import nn
from torch.func import functional_call

import fpar
from tests.gpu.hardware import no_host_waits
from tests.gpu.training import LAYOUTS, Training, batches, network
from tests.helpers import randn, same

# Steps 4 and 8 also compare resident replicas.
WARM_UP, STEPS = 2, 8


def run_steadily(step, batches):
    remaining = iter(batches)
    for _ in range(WARM_UP):
        step(next(remaining))
    with no_host_waits():
        for batch in remaining:
            step(batch)


@pytest.mark.parametrize("lane", [0, 1])
def test_a_wait_in_any_lane_would_be_noticed(card, lane):
    read = lambda x: x.sum().item() if fpar.axis_index() == lane else None
    x = torch.ones(2, device=card)
    with pytest.raises(RuntimeError, match="called a synchronizing"), no_host_waits():
        fpar.parallel_apply(read, x, devices=[card, card])


@pytest.mark.parametrize("source", ["card", "host", "prefetch"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_step_with_clipping_and_an_optimizer(card, devices, layout, source):
    training, data = Training(network(), layout, devices, card), batches(STEPS)
    if source == "card":
        data = [x.to(card) for x in data]
    run_steadily(training.step, fpar.prefetch(data, devices) if source == "prefetch" else data)
    training.assert_matches_plain_torch(data)


def test_a_step_in_micro_batches(card, devices):
    training, data = Training(network(), "plain", devices, card, micro_batch=4), batches(STEPS)
    run_steadily(training.step, data)
    training.assert_matches_plain_torch(data)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("synchronized", [False, True])
def test_a_step_with_batch_norm(card, devices, layout, synchronized):
    training, data = Training(network(nn.BatchNorm1d(300)), layout, devices, card), batches(STEPS)
    if not synchronized:  # Every lane gets the same rows, and so has the whole batch's statistics.
        data = [x.repeat(len(devices), 1) for x in data]
    with fpar.sync_batch_norm() if synchronized else contextlib.nullcontext():
        run_steadily(training.step, data)
    same(training.model[1].running_mean, training.assert_matches_plain_torch(data)[1].running_mean)


def test_a_map_with_dropout_a_collective_and_backward_outside(card, devices):
    def loss(w, x):
        kept = nn.functional.dropout(x)
        return fpar.psum((kept @ w).sum()) / fpar.axis_size(), kept

    def step(x):
        w.grad = None
        total, kept = fpar.data_parallel(loss, w, x, devices, out_dims=("sum", 0))
        total.backward()
        results.append((w.grad, kept.sum(0)))

    w, results = randn(4).to(card).requires_grad_(), []
    run_steadily(step, [x.to(card) for x in batches(STEPS)])
    same(*zip(*results))


@pytest.mark.filterwarnings("default:RNN module weights are not part of single contiguous")
def test_an_rnn_with_dropout(card, unshared_lanes):
    """cuDNN waits for a new seed whenever the card's generator has been seeded or restored."""
    rnn = nn.RNN(4, 8, num_layers=2, dropout=0.5, batch_first=True).to(card)
    loss = lambda params, x: functional_call(rnn, params, x)[0].square().mean()
    step = fpar.grad_and_value(loss, **unshared_lanes)
    params, x, losses = dict(rnn.named_parameters()), torch.randn(19, 5, 4).to(card), []
    run_steadily(lambda x: losses.append(step(params, x)[1]), [x] * STEPS)
    assert len(set(torch.stack(losses).tolist())) == STEPS
