"""`compile=True` gives the one-device answer with the card's generated kernels."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.func import functional_call, grad_and_value
from torch.utils.checkpoint import checkpoint

import fpar
from tests.compiling import failures
from tests.gpu import hardware
from tests.gpu.training import Training, batches, network
from tests.helpers import randn, relative_error, same

# The compiler's advice, such as to turn on TF32, must not end a compilation as an error.
pytestmark = [pytest.mark.slow, pytest.mark.timeout(200), pytest.mark.filterwarnings("default")]


@pytest.fixture(autouse=True)
def _compiler(caplog):
    with hardware.compiler():
        yield
    assert not failures(caplog)


def compiled_call(run):
    """Return the result of `run()`, which must use compiled code."""
    with fpar.trace() as trace:
        result = run()
    assert "Compiled: " in repr(trace)
    return result


@pytest.fixture
def devices():
    """A lane on each card, and at least three lanes."""
    cards = fpar.devices()
    return [cards[i % len(cards)] for i in range(max(3, len(cards)))]


def test_training_on_uneven_shards_never_waits_for_the_host(card, devices):
    training, data = Training(network(), "resident", devices, card, compile=True), batches(6)
    for x in data[:3]:
        compiled_call(lambda x=x: training.step(x))
    with hardware.no_host_waits():
        for x in data[3:]:
            training.step(x)
    training.assert_matches_plain_torch(data)


def test_a_map_with_a_collective_and_backward_outside(card, devices):
    def centred(w, x, total=fpar.psum):
        mean = total((x @ w).tanh().sum(0)) / 19
        return (x @ w - mean).sin()

    w, x = randn(4, 3, requires_grad=True), randn(19, 4)
    split = lambda: fpar.data_parallel(centred, w.to(card), x.to(card), devices, compile=True)
    results = compiled_call(split), centred(w, x, lambda y: y)
    same(*[(y, torch.autograd.grad(y.square().sum(), w)) for y in results])


@pytest.mark.parametrize("count", ["one-lane", "several"])
def test_checkpointed_dropout_has_one_mask_in_forward_and_backward(card, devices, count):
    def loss(w, x):
        y = checkpoint(lambda w, x: F.dropout(x * w).square(), w, x, use_reentrant=False)
        return y.sum(), y.detach()

    def seeded_steps():
        torch.manual_seed(1)
        return [compiled_call(lambda: step(w, x)) for _ in range(2)]

    if count == "one-lane":
        devices = [card]
    step = fpar.grad_and_value(loss, devices=devices, reduction="sum", has_aux=True, compile=True)
    w, x = torch.ones(64).to(card), torch.ones(2 * len(devices), 64).to(card)
    seeded_steps()
    steps = seeded_steps()
    same(seeded_steps(), steps)
    for grad, (_, y) in steps:
        same(grad, 2 * y.sum(0))
    rows = [tuple(row) for _, (_, y) in steps for row in y.tolist()]
    assert len(set(rows)) == len(rows)


def test_attention_under_autocast(card, devices):
    class Attention(nn.Linear):
        def forward(self, x):
            return F.scaled_dot_product_attention(*super().forward(x).chunk(3, -1))

    model, x = Attention(64, 3 * 64), torch.randn(2 * len(devices), 2, 16, 64)
    loss = lambda params, x: functional_call(model, params, x).float().square().sum()
    expected = grad_and_value(loss)(dict(model.named_parameters()), x)
    params = dict(model.to(card).named_parameters())
    step = fpar.grad_and_value(loss, devices=devices, reduction="sum", compile=True)
    with torch.autocast(card.type, torch.half):
        actual = compiled_call(lambda: step(params, x.to(card)))
    assert max(map(relative_error, *map(fpar.tree_leaves, (actual, expected)))) < 0.01
