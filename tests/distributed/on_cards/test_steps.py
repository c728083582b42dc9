"""What a training step costs a card: its memory, and waits of the host."""

import pytest
import torch
from torch import nn
from torch.func import grad_and_value

import fpar
from fpar.distributed import _reducer, local
from tests import simulator
from tests.helpers import randn, same

WIDTH, LAYERS = 128, 24
BUCKET = 2 * WIDTH * WIDTH * 8  # Two layers, so that the test is quick.


def on(card, tree):
    return fpar.tree_map(lambda t: t.to(card), tree)


def mlp(params, x, total=None):
    for w in params:
        x = (x @ w).tanh()
    return (x * total(x.sum()) if total else x).square().mean()


@pytest.mark.parametrize("own_stream", [False, True])
@pytest.mark.parametrize("collective", [False, True])
@pytest.mark.parametrize("resident", [False, True])
def test_every_step_peaks_at_the_gradient_and_a_bucket_or_two(
    job, me, card, monkeypatch, resident, collective, own_stream
):
    monkeypatch.setattr(_reducer, "bucket_bytes", lambda _: BUCKET)
    weights, x = [randn(WIDTH, WIDTH) / WIDTH**0.5 for _ in range(LAYERS)], randn(7, WIDTH)
    expected = grad_and_value(mlp)(weights, x, torch.clone if collective else None)
    params, batch = on(card, weights), x.to(card)
    params = fpar.replicate(params, detach=True) if resident else params
    step = fpar.grad_and_value(
        lambda params, x: mlp(params, x, fpar.psum if collective else None),
        streams=[torch.Stream(card)] * 3 if own_stream else None,
    )
    for _ in range(3):
        with simulator.counted() as counts:
            grads, value = step(params, batch)
        same((grads[me] if resident else grads, value), expected)
        assert counts.peak_bytes[card.index] <= sum(w.nbytes for w in weights) + 2 * BUCKET
        del grads


def test_lending_replicas_to_a_process_with_no_rows_takes_no_copy_for_each_process(job, me, card):
    weights, x = [randn(WIDTH, WIDTH) / WIDTH**0.5 for _ in range(LAYERS)], randn(2, WIDTH)
    params = fpar.replicate(on(card, weights), detach=True)
    with simulator.counted() as counts:
        grads, value = fpar.grad_and_value(mlp, sizes=(0, 1, 1))(params, x.to(card))
    same((grads[me], value), grad_and_value(mlp)(weights, x))
    assert counts.peak_bytes[card.index] < 3.5 * sum(w.nbytes for w in weights)


@pytest.mark.parametrize("rows", [2, 7])
def test_large_late_gradients_may_be_missing_in_some_processes(job, me, card, rows):
    def loss(params, x):
        first = fpar.axis_index() == 0
        return (x @ params["all"]).sum() + ((x @ params["first"]).sum() if first else 0)

    params, x = {name: randn(300, 300) for name in ("all", "first", "none")}, randn(rows, 300)
    step = fpar.grad_and_value(loss, reduction="sum", materialize_grads=False)
    grads, _ = step(on(card, params), x.to(card))
    of_rows = lambda x: x.sum(0)[:, None].expand(300, 300)
    same(grads, {"all": of_rows(x), "first": of_rows(x.tensor_split(3)[0]), "none": None})


class Averaging(nn.Module):
    """It has a buffer that the lanes must compare, unlike a batch norm's."""

    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        return x


@pytest.mark.parametrize("how", ["plain", "local", "items", "resident", "sharded", "mesh"])
def test_a_steady_step_does_not_wait_for_the_card(job, me, card, how):
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), Averaging()).to(card)
    params, x, options = dict(model.named_parameters()), torch.randn(9, 4).to(card), {}
    if how == "local":
        x = local(x.split([4, 2, 3])[me])
    elif how == "items":
        x, options = list(x), {"in_dims": "items"}
    elif how == "resident":
        params = fpar.replicate(params, detach=True)
    elif how == "sharded":
        params = fpar.shard(params)
    elif how == "mesh":
        options = {"devices": fpar.Mesh(job, data=1, model=3)}
    forward = fpar.functional(model)
    step = fpar.grad_and_value(lambda p, x: forward(p, torch.stack(list(x))).mean(), **options)
    step(params, x)
    with simulator.counted() as counts:
        for _ in range(4):
            step(params, x)
    assert counts.host_syncs == [] and model[2].calls == 5


def test_a_process_that_has_no_lane_keeps_its_rows_on_its_own_card(job, card):
    assert local(torch.ones(2), job[:2])[fpar.distributed.process_index() % 2].device == card
