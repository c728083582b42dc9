"""What sharded training costs, by counting memory, copies and waits of the host."""

import pytest
import torch
from torch import nn
from torch.func import functional_call

import fpar
from fpar._threads.pieces import ThreadExchange
from tests import simulator
from tests.helpers import same

CARDS = [torch.device("sim", index) for index in range(4)]


@pytest.fixture(autouse=True)
def _no_races():
    with simulator.checked():
        yield


def deep_model():
    layer = lambda: nn.Sequential(nn.LayerNorm(64), nn.Linear(64, 64), nn.Tanh())
    model = nn.Sequential(*(layer() for _ in range(24)))
    return dict(model.named_parameters()), lambda p, x: functional_call(model, p, x).square().mean()


def test_weights_gradients_and_adamw_state_peak_at_035_of_one_devices():
    params, loss = deep_model()
    x = torch.randn(4, 64)
    with simulator.counted() as counts:
        sharded = fpar.shard(params, CARDS)
        optimizer, step = torch.optim.AdamW(fpar.tree_leaves(sharded)), fpar.grad_and_value(loss)
        for _ in range(3):
            fpar.set_grads(sharded, fpar.clip_by_global_norm(step(sharded, x)[0], 1.0)[0])
            optimizer.step()
            optimizer.zero_grad()
    one_device = 4 * sum(param.nbytes for param in params.values())
    assert 0.25 <= max(counts.peak_bytes) / one_device <= 0.35


def test_small_leaves_travel_in_buckets():
    params = [torch.randn(8) for _ in range(400)]
    step = fpar.grad_and_value(lambda params, x: sum((x * w).mean() for w in params))
    sharded, x = fpar.shard(params, CARDS), fpar.scatter(torch.randn(4, 8), CARDS)
    with simulator.counted() as counts:
        step(sharded, x)
    assert len(counts.transfers(CARDS[1], CARDS[2])) <= 20


def test_the_next_weights_are_on_their_way_while_a_layer_computes(monkeypatch):
    fetch, waited = ThreadExchange.fetch, []

    def watched(self, lane, bucket, ahead):
        waited.extend([bucket] if lane == 0 and not ahead else [])
        return fetch(self, lane, bucket, ahead)

    params, loss = deep_model()
    sharded, step = fpar.shard(params, CARDS), fpar.grad_and_value(loss)
    step(sharded, torch.randn(4, 64))
    monkeypatch.setattr(ThreadExchange, "fetch", watched)
    step(sharded, torch.randn(4, 64))
    assert waited == [0]


@pytest.mark.parametrize("place", [fpar.shard, fpar.replicate, lambda p, cards: p.to(cards[0])])
def test_a_step_with_clipping_never_waits_for_the_host(place):
    w, x = torch.randn(6, 5), torch.randn(7, 6)
    loss = lambda w, x: (x @ w).square().mean()
    params, batch, step = place(w, CARDS), fpar.scatter(x, CARDS), fpar.grad_and_value(loss)
    step(params, batch)
    with simulator.counted() as counts:
        grads, norm = fpar.clip_by_global_norm(step(params, batch)[0], 0.1)
        fpar.set_grads(params, grads)
        fpar.set_grads(params, grads, accumulate=True)
    assert counts.host_syncs == []
    same(norm, torch.func.grad(loss)(w, x).norm())
